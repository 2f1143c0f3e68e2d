"""Distributed checkpoints (DCP), read without a process group and without running their pickles.

`.metadata` is a pickle that places each tensor's chunks. Each chunk is a `torch.save` archive
inside one of the `.distcp` files, and is opened only when some of it is wanted.
"""

import io
import pickle
import sys
import zipfile
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from retouch.base import private
from retouch.base.errors import RetouchError, RetouchValueError
from retouch.base.names import quote
from retouch.base.tables import dtype_name
from retouch.stores.files.extent import Extent, OpenFile
from retouch.stores.files.locations import shard_path
from retouch.stores.files.standins import stand_in
from retouch.stores.mapping import MAX_DEPTH
from retouch.stores.memory import span
from retouch.stores.mosaic import Mosaic
from retouch.stores.values import Box, Lazy, Shape, Value

MAX_METADATA = 1 << 28  # bytes
MAX_CHUNK_HEADER = 1 << 16


class _Inert(pickle._Unpickler):  # noqa: SLF001 (the C one allocates whatever an index asks for)
    """Makes a stand-in of every class and function."""

    def find_class(self, module: str, name: str) -> type:
        return stand_in(f"{module}.{name}", set())

    def persistent_load(self, pid: Any) -> Any:
        return pid


def read(index: OpenFile) -> tuple[dict[str, Any], list[OpenFile]]:
    """The saved tree, with a value for each tensor, and the files behind it."""
    try:
        if index.size > MAX_METADATA:
            raise ValueError(f"it is larger than {MAX_METADATA:,} bytes")
        reader = _Reader(index.path, _Inert(io.BytesIO(index.read(0, index.size))).load().state)
        return reader.tree(), [index, *reader.files.values()]
    except (RetouchError, OSError):
        raise
    except Exception as error:  # damaged bytes can fail in any way inside the unpickler
        raise _damaged(index.path, error) from None


def _damaged(path: Path, error: object) -> RetouchValueError:
    return RetouchValueError(
        f"{path} is a damaged part of a distributed checkpoint ({error!r:.200}). Copy it again."
    )


def _size(size: Any) -> Shape:
    numbers = tuple(size.args[0])
    if not all(type(n) is int and 0 <= n < 2**62 for n in numbers):
        raise ValueError("a size is not made of whole numbers")
    return numbers


class _Reader:
    def __init__(self, path: Path, metadata: dict[str, Any]) -> None:
        self.path, self.metadata = path, metadata
        self.files: dict[str, OpenFile] = {}
        self.places = {
            (key.state["fqn"], key.state.get("offset") and _size(key.state["offset"])): info.state
            for key, info in metadata["storage_data"].items()
        }

    def tree(self) -> dict[str, Any]:
        tree: dict[Any, Any] = {}
        for name, entry in self.metadata["state_dict_metadata"].items():
            *parents, last = path = (self.metadata.get("planner_data") or {}).get(name, [name])
            if len(path) > MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
            node = tree
            for key in parents:
                node = node.setdefault(key, {})
            extra = any(str(key).endswith(private.EXTRA_STATE) for key in path)
            if entry.named.endswith(".TensorStorageMetadata"):
                value = self._tensor(name, entry.state)
                node[last] = value.load() if extra else value
            else:  # a step count, a learning rate or the like
                node[last] = self._object(name) if extra else None
        return {key: _with_lists(node) for key, node in tree.items()}

    def _window(self, name: str, offsets: Shape | None) -> "_Window":
        place = self.places[name, offsets]
        if place.get("transform_descriptors"):
            raise RetouchValueError(
                f"{self.path.parent} is compressed. Save it again without stream extensions."
            )
        file_name, start, length = place["relative_path"], place["offset"], place["length"]
        if file_name not in self.files:
            self.files[file_name] = OpenFile(shard_path(self.path, file_name))
        if not 0 <= start <= start + length <= self.files[file_name].size:
            raise _damaged(self.files[file_name].path, f"it ends before {quote(name)} does")
        return _Window(self.files[file_name], start, length)

    def _object(self, name: str) -> Any:
        try:
            return torch.load(io.BytesIO(self._window(name, None).read()), weights_only=True)
        except pickle.UnpicklingError:
            return stand_in(name, set())()

    def _tensor(self, name: str, entry: dict[str, Any]) -> Value:
        properties = entry["properties"].state
        kind = properties["dtype"] if isinstance(properties, dict) else properties[0]
        dtype, shape = vars(torch)[kind.named.removeprefix("torch.")], _size(entry["size"])
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{quote(name)} has no dtype")
        tiles = {}
        for chunk in entry["chunks"]:
            starts, sizes = _size(chunk.state["offsets"]), _size(chunk.state["sizes"])
            if 0 not in sizes:
                box = tuple(slice(a, a + n, 1) for a, n in zip(starts, sizes, strict=True))
                tiles[starts] = box, _Chunk(self._window(name, starts), sizes, dtype)
        if not _cover([box for box, _ in tiles.values()], shape):
            raise ValueError(f"the chunks of {quote(name)} overlap or leave gaps")
        return Mosaic(shape, dtype, list(tiles.values()))


def _cover(boxes: list[Box], shape: Shape) -> bool:
    """Whether boxes hold each element of a shape once."""
    if not shape or 0 in shape:
        return len(boxes) == (not shape)
    edges = sorted({0, shape[0], *(edge for box in boxes for edge in (box[0].start, box[0].stop))})
    slabs: list[list[Box]] = [[] for _ in edges[1:]]
    number = {edge: n for n, edge in enumerate(edges)}
    for box in boxes:
        for slab in slabs[number[box[0].start] : number[box[0].stop]]:
            slab.append(box[1:])
    return edges[-1] == shape[0] and all(_cover(slab, shape[1:]) for slab in slabs)


def _with_lists(node: Any) -> Any:
    """Whole-number keys stand for the positions of a list."""
    if type(node) is not dict:
        return node
    items = {key: _with_lists(child) for key, child in node.items()}
    return list(items.values()) if items and list(items) == list(range(len(items))) else items


class _Window(io.RawIOBase):
    """Some bytes of a file, as a file."""

    def __init__(self, file: OpenFile, start: int, length: int) -> None:
        self.file, self.start, self.length, self._at = file, start, length, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max((0, self._at, self.length)[whence] + offset, 0)
        return self._at

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        left = max(self.length - self._at, 0)
        data = self.file.read(self.start + self._at, left if size < 0 else min(size, left))
        self._at += len(data)
        return data


class _Chunk(Value):
    """One saved shard."""

    def __init__(self, window: _Window, shape: Shape, dtype: torch.dtype) -> None:
        self.window, self.shape, self.dtype = window, shape, dtype
        if self.nbytes > window.length:
            raise ValueError("a chunk is shorter than its shape needs")

    @property
    def identity(self) -> Hashable:
        return self.window.file.identity, self.window.start

    @cached_property
    def _elements(self) -> Value:
        try:
            return self._locate(_Window(self.window.file, self.window.start, self.window.length))
        except OSError:
            raise
        except Exception as error:  # as above
            file, start = self.window.file, self.window.start
            if start + 10 <= file.size and file.read(start + 8, 2) == b'{"':
                raise RetouchValueError(
                    f"{file.path.parent} was saved with SerializationFormat.SAFETENSORS, which "
                    "dcp.load cannot read either. Save it again in the default format."
                ) from None
            raise _damaged(self.window.file.path, error) from None

    def _locate(self, window: _Window) -> Value:
        with zipfile.ZipFile(window) as archive:
            entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            small = entries["data.pkl"], entries["byteorder"]
            if any(info.file_size > MAX_CHUNK_HEADER for info in small):
                raise ValueError("a chunk is no plain tensor")
            header, order = map(archive.read, small)
        storage, first, shape, strides = _Inert(io.BytesIO(header)).load().args[:4]
        data = entries[f"data/{storage[2]}"]
        start = window.file.zip_data(window.start + data.header_offset)
        plain = order.decode() == sys.byteorder and not data.compress_type
        inside = window.start <= start <= window.start + window.length - self.nbytes
        if not (plain and inside and (shape, data.file_size) == (self.shape, self.nbytes)):
            raise ValueError("a chunk is not what the metadata says")
        extent = Extent(window.file, start, shape, dtype_name(self.dtype), self.dtype.itemsize)
        outline = torch.empty(self.numel, device="meta").as_strided(shape, strides, first)
        if first + span(outline) > self.numel:
            raise ValueError("a chunk's strides lead outside it")
        if outline.is_contiguous():
            return extent
        return Lazy(
            shape,
            self.dtype,
            lambda: extent.run(0, extent.numel)[first:].as_strided(shape, strides),
            [extent],
        )

    def ready(self) -> Value:
        return self._elements.ready()

    def piece(self, box: Box) -> Tensor:
        return self._elements.piece(box)

    def cut(self, box: Box) -> Value:
        return self._elements.cut(box)
