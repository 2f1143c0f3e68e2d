"""Parts of a value, picked by a torch index."""

import operator
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from retouch.base.errors import RetouchIndexError
from retouch.stores.memory import Memory
from retouch.stores.values import Box, Shape, Value, box_shape, meet


class Index:
    """A torch index. Tensors and lists in it are copied, so it cannot change under a write."""

    def __init__(self, key: Any) -> None:
        self.key = tuple(map(_own, key if isinstance(key, tuple) else (key,)))
        if sum(k is Ellipsis for k in self.key) > 1:
            raise RetouchIndexError("an index can hold ... only once.")
        # Ints, slices and `...` pick a box, which is a view and can be read in pieces.
        self.is_box = all(type(k) in (int, slice) or k is Ellipsis for k in self.key)

    def shape(self, name: str, shape: Shape) -> Shape:
        """The shape of the region; raises if the index does not fit."""
        try:
            return tuple(
                self.pick(torch.zeros((), dtype=torch.bool, device="cpu").expand(shape)).shape
            )
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise RetouchIndexError(
                f"the index does not fit {name}, of shape {tuple(shape)}: {error}"
            ) from None

    def digest(self) -> Hashable:
        """Equal for equal indices, in any process."""
        return tuple(
            (key.dtype, key.shape, zlib.crc32(key.cpu().contiguous().numpy().tobytes()))
            if isinstance(key, Tensor)
            else repr(key)
            for key in self.key
        )

    def on(self, device: torch.device) -> Any:
        """The index for a tensor on `device`."""
        return tuple(k.to(device) if isinstance(k, Tensor) else k for k in self.key)

    def pick(self, tensor: Tensor) -> Tensor:
        """`tensor[index]`."""
        return tensor[self.on(tensor.device)]

    def box(self, shape: Shape) -> tuple[Box, list[int]]:
        """The box that the index picks, and the axes that it keeps."""
        key: list[Any] = list(self.key) if Ellipsis in self.key else [*self.key, Ellipsis]
        at = key.index(Ellipsis)
        key[at : at + 1] = [slice(None)] * (len(shape) - len(key) + 1)
        box = tuple(
            slice(*k.indices(n)) if isinstance(k, slice) else slice(k % n, k % n + 1, 1)
            for k, n in zip(key, shape, strict=True)
        )
        return box, [axis for axis, k in enumerate(key) if isinstance(k, slice)]


def _own(key: Any) -> Any:
    if key is None or key is Ellipsis or isinstance(key, bool | slice):
        return key
    try:
        tensor = (
            torch.as_tensor(key, device=key.device if isinstance(key, Tensor) else "cpu")
            .detach()
            .clone()
        )
    except (TypeError, ValueError, RuntimeError):
        raise RetouchIndexError(
            f"cannot index a tensor with {key!r}; use ints, slices, lists or tensors"
        ) from None
    if tensor.numel() == 0 and tensor.is_floating_point():
        return tensor.long()
    whole_number = tensor.ndim == 0 and tensor.dtype in (torch.int64, torch.int32)
    return operator.index(tensor) if whole_number else tensor


def region(name: str, value: Value, index: Index | None) -> Value:
    """`value[index]`, without reading anything."""
    return value if index is None else value.at(name, index)


class Region(Value):
    """Part of another value. On live memory it can also be written."""

    def __init__(self, whole: Value, index: Index, shape: Shape) -> None:
        self.whole, self.index, self.shape, self.dtype = whole, index, shape, whole.dtype

    @property
    def device(self) -> torch.device:
        """The device of the whole."""
        return self.whole.device

    @property
    def identity(self) -> Hashable:
        """The whole and the index."""
        return self.whole.identity, repr(self.index.key) if self.index.is_box else self.index

    @property
    def inputs(self) -> Sequence[Value]:
        """The whole."""
        return (self.whole,)

    def piece(self, box: Box) -> Tensor:
        """Translate the box into one of the whole."""
        if not self.index.is_box:
            return self.index.pick(self.whole.load())[box]
        return self.whole.piece(self._outer(box)[0]).reshape(box_shape(box))

    def cut(self, box: Box) -> Value:
        """Cut the whole instead, which may then read less."""
        if not self.index.is_box:
            return super().cut(box)
        outer, kept = self._outer(box)
        inner = self.whole.cut(outer)
        key = tuple(slice(None) if axis in kept else 0 for axis in range(len(outer)))
        return inner if len(kept) == len(outer) else inner.at("", Index(key))

    def _outer(self, box: Box) -> tuple[Box, list[int]]:
        outer, kept = self.index.box(self.whole.shape)
        parts = list(outer)
        for axis, part in zip(kept, box, strict=True):
            picked = range(outer[axis].start, outer[axis].stop, outer[axis].step)[part]
            parts[axis] = slice(picked.start, picked.stop, picked.step)
        return tuple(parts), kept

    def ready(self) -> Value:
        """Gather once where the index is not a box."""
        if self.index.is_box:
            return Region(self.whole.ready(), self.index, self.shape)
        return Memory(self.load())


class Patched(Value):
    """A value with one region replaced."""

    def __init__(self, whole: Value, index: Index, patch: Value) -> None:
        self.whole, self.index, self.patch = whole, index, patch
        self.shape, self.dtype = whole.shape, whole.dtype

    @property
    def device(self) -> torch.device:
        """The device of the whole."""
        return self.whole.device

    @property
    def inputs(self) -> Sequence[Value]:
        """The whole and the patch."""
        return self.whole, self.patch

    def piece(self, box: Box) -> Tensor:
        """Read the box, then lay over it the part of the patch that falls inside."""
        if not self.index.is_box:
            result = self.whole.load().clone()
            result[self.index.on(result.device)] = self.patch.load().to(result)
            return result[box]
        cover = tuple(slice(s.start, s.stop, 1) for s in box)
        result = self.whole.piece(cover).clone()
        outer, kept = self.index.box(self.shape)
        if found := meet(outer, cover):
            inside, part = found[0], result[found[1]]
            if self.patch.shape:
                part.copy_(self.patch.piece(tuple(inside[a] for a in kept)).reshape(part.shape))
            else:
                part.copy_(self.patch.load())
        return result[tuple(slice(None, None, s.step) for s in box)]

    def ready(self) -> Value:
        """Apply the patch once where the index is not a box."""
        if self.index.is_box:
            return Patched(self.whole.ready(), self.index, self.patch.ready())
        return Memory(self.load())
