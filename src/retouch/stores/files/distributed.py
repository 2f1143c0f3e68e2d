"""Distributed checkpoints (DCP), read without a process group and without running their pickles.

`.metadata` is a pickle that places each tensor's chunks in the `.distcp` files.
"""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from retouch.base import private
from retouch.base.errors import RetouchError, RetouchValueError
from retouch.base.names import quote
from retouch.stores.files.chunks import Chunk, Heads, Window, damaged
from retouch.stores.files.extent import OpenFile
from retouch.stores.files.locations import shard_path
from retouch.stores.files.standins import Inert, stand_in
from retouch.stores.mapping import MAX_DEPTH
from retouch.stores.mosaic import Mosaic
from retouch.stores.values import Box, Shape, Value

MAX_METADATA = 1 << 28  # bytes


def read(index: OpenFile) -> tuple[dict[str, Any], list[OpenFile]]:
    """The saved tree, with a value for each tensor, and the files behind it."""
    try:
        if index.size > MAX_METADATA:
            raise ValueError(f"it is larger than {MAX_METADATA:,} bytes")
        reader = _Reader(index.path, Inert(io.BytesIO(index.read(0, index.size))).load().state)
        return reader.tree(), [index, *reader.files.values()]
    except (RetouchError, OSError):
        raise
    except Exception as error:  # damaged bytes can fail in any way inside the unpickler
        raise damaged(index.path, error) from None


def _size(size: Any) -> Shape:
    numbers = tuple(size.args[0])
    if not all(type(n) is int and 0 <= n < 2**62 for n in numbers):
        raise ValueError("a size is not made of whole numbers")
    return numbers


class _Reader:
    def __init__(self, path: Path, metadata: dict[str, Any]) -> None:
        self.path, self.metadata = path, metadata
        self.files: dict[str, OpenFile] = {}
        self.heads: Heads = {}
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

    def _window(self, name: str, offsets: Shape | None) -> Window:
        place = self.places[name, offsets]
        if place.get("transform_descriptors"):
            raise RetouchValueError(
                f"{self.path.parent} is compressed. Save it again without stream extensions."
            )
        file_name, start, length = place["relative_path"], place["offset"], place["length"]
        if file_name not in self.files:
            self.files[file_name] = OpenFile(shard_path(self.path, file_name))
        if not 0 <= start <= start + length <= self.files[file_name].size:
            raise damaged(self.files[file_name].path, f"it ends before {quote(name)} does")
        return Window(self.files[file_name], start, length)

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
                tiles[starts] = box, Chunk(self._window(name, starts), sizes, dtype, self.heads)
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
