"""A distributed checkpoint's chunks: `torch.save` archives, opened when some of one is wanted."""

import io
import sys
import zipfile
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from retouch.base.errors import RetouchValueError
from retouch.base.tables import dtype_name
from retouch.stores.files.extent import Extent, OpenFile
from retouch.stores.files.standins import Inert
from retouch.stores.memory import span
from retouch.stores.values import Box, Lazy, Shape, Value

MAX_CHUNK_HEADER = 1 << 16


class _Head(NamedTuple):
    """The bytes of an archive that come before its elements, and what they say."""

    data: bytes
    first: int
    strides: Shape | None  # None when contiguous


Heads = dict[Hashable, _Head]  # the last one read for each shape, dtype and length


def damaged(path: Path, error: object) -> RetouchValueError:
    """The error for a file that cannot be understood."""
    return RetouchValueError(
        f"{path} is a damaged part of a distributed checkpoint ({error!r:.200}). Copy it again."
    )


class Window(io.RawIOBase):
    """Some bytes of a file, as a file."""

    def __init__(self, file: OpenFile, start: int, length: int) -> None:
        self.file, self.start, self.length, self._at = file, start, length, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        """Move within the window."""
        self._at = max((0, self._at, self.length)[whence] + offset, 0)
        return self._at

    def seekable(self) -> bool:
        """It always is."""
        return True

    def read(self, size: int = -1) -> bytes:
        """Never past its end."""
        left = max(self.length - self._at, 0)
        data = self.file.read(self.start + self._at, left if size < 0 else min(size, left))
        self._at += len(data)
        return data


class Chunk(Value):
    """One saved shard."""

    def __init__(self, window: Window, shape: Shape, dtype: torch.dtype, heads: Heads) -> None:
        self.window, self.shape, self.dtype, self._heads = window, shape, dtype, heads
        if self.nbytes > window.length:
            raise ValueError("a chunk is shorter than its shape needs")

    @property
    def identity(self) -> Hashable:
        """The place in the file."""
        return self.window.file.identity, self.window.start

    @cached_property
    def _elements(self) -> Value:
        try:
            return self._locate()
        except OSError:
            raise
        except Exception as error:  # damaged bytes can fail in any way
            file, start = self.window.file, self.window.start
            if start + 10 <= file.size and file.read(start + 8, 2) == b'{"':
                raise RetouchValueError(
                    f"{file.path.parent} was saved with SerializationFormat.SAFETENSORS, which "
                    "dcp.load cannot read either. Save it again in the default format."
                ) from None
            raise damaged(self.window.file.path, error) from None

    def _locate(self) -> Value:
        window, key = self.window, (self.shape, self.dtype, self.window.length)
        # Layers repeat, and comparing a head takes far less than opening its archive.
        head = self._heads.get(key)
        if not head or window.file.read(window.start, len(head.data)) != head.data:
            head = self._heads[key] = self._head(Window(window.file, window.start, window.length))
        start, shape, strides = window.start + len(head.data), self.shape, head.strides
        extent = Extent(window.file, start, shape, dtype_name(self.dtype), self.dtype.itemsize)
        if strides is None:
            return extent
        return Lazy(
            shape,
            self.dtype,
            lambda: extent.run(0, extent.numel)[head.first :].as_strided(shape, strides),
            [extent],
        )

    def _head(self, window: Window) -> _Head:
        with zipfile.ZipFile(window) as archive:
            entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            small = entries["data.pkl"], entries["byteorder"]
            if any(info.file_size > MAX_CHUNK_HEADER for info in small):
                raise ValueError("a chunk is no plain tensor")
            header, order = map(archive.read, small)
        storage, first, shape, strides = Inert(io.BytesIO(header)).load().args[:4]
        data = entries[f"data/{storage[2]}"]
        start = window.file.zip_data(window.start + data.header_offset)
        plain = order.decode() == sys.byteorder and not data.compress_type
        inside = 0 <= start - window.start <= min(window.length - self.nbytes, MAX_CHUNK_HEADER)
        # Else equal heads would not be enough to tell that two chunks are laid out alike.
        inside = inside and all(info.header_offset < data.header_offset for info in small)
        if not (plain and inside and (shape, data.file_size) == (self.shape, self.nbytes)):
            raise ValueError("a chunk is not what the metadata says")
        outline = torch.empty(self.numel, device="meta").as_strided(shape, strides, first)
        if first + span(outline) > self.numel:
            raise ValueError("a chunk's strides lead outside it")
        head = window.file.read(window.start, start - window.start)
        return _Head(head, first, None if outline.is_contiguous() else strides)

    def ready(self) -> Value:
        """Open the archive."""
        return self._elements.ready()

    def piece(self, box: Box) -> Tensor:
        """Read a box."""
        return self._elements.piece(box)

    def cut(self, box: Box) -> Value:
        """A box of the elements."""
        return self._elements.cut(box)
