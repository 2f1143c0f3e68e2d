"""Live tensors as values, with the address ranges that reveal ties and overlap."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from operator import gt
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from retouch.base import private
from retouch.stores.values import Box, Shape, Value, index_strides, whole_box

if TYPE_CHECKING:
    from retouch.stores.regions import Index

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Memory(Value):
    """An ordinary strided tensor, described once so that planning never asks torch twice."""

    __slots__ = ("address", "direct", "dtype", "end", "shape", "strides", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape = tensor.shape
        self.dtype = dtype = tensor.dtype
        # Whether the elements are exactly the bytes from `address` to `end`, on the CPU.
        self.direct = tensor.is_cpu and not (
            tensor.is_neg() or (dtype.is_complex and tensor.is_conj())
        )
        self.address = tensor.data_ptr() if self.direct else _address(tensor)
        self.strides: Shape | None = None  # None when contiguous
        if tensor.is_contiguous():
            self.end = self.address + tensor.nbytes
        else:
            self.strides = tensor.stride()
            self.end = self.address + span(tensor) * tensor.itemsize
            self.direct = self.direct and is_dense(tensor)

    @property
    def device(self) -> torch.device:
        """The tensor's device."""
        return self.tensor.device

    @property
    def identity(self) -> Hashable:
        """Where the elements are and how they are read."""
        if self.address == self.end:
            return id(self.tensor)
        flipped = not self.direct and (self.tensor.is_neg() or self.tensor.is_conj())
        return self.address, self.shape, self.strides, self.dtype, flipped

    def piece(self, box: Box) -> Tensor:
        """A view of the box."""
        return self.tensor.detach()[box]

    def load(self) -> Tensor:
        """The tensor, detached."""
        return self.tensor.detach()

    def cut(self, box: Box) -> Value:
        """A view of the box."""
        return self if box == whole_box(self.shape) else Memory(self.piece(box))

    def at(self, name: str, index: "Index") -> Value:
        """A view, where the index picks a box."""
        picked = super().at(name, index)
        return Memory(index.pick(self.load())) if index.is_box else picked

    def has_moved(self) -> bool:
        """Whether the tensor's bytes are no longer at `address`."""
        return (self.tensor.data_ptr() if self.direct else _address(self.tensor)) != self.address


def _address(tensor: Tensor) -> int:
    if tensor.is_cpu or tensor.is_cuda:
        return tensor.data_ptr()
    # Elsewhere a pointer may be a handle, so each storage gets an address space of its own.
    storage = tensor.untyped_storage().data_ptr() or id(tensor)
    return (storage << 64) + int(tensor.storage_offset()) * tensor.itemsize


def span(tensor: Tensor) -> int:
    """Elements from the first to the last one of a tensor that is not empty."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def same_place(block: Tensor, whole: Tensor, part: Tensor) -> Tensor:
    """Where `part`, a view of `whole`, lies in a block with the same strides."""
    offset = part.storage_offset() - whole.storage_offset()
    return block.as_strided(part.shape, part.stride(), offset)


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements may share memory, as after `expand` or `unfold`."""
    reach = 0
    for stride, n in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if n > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += (n - 1) * stride
    return False


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill their span once each, in any order."""
    return span(tensor) == tensor.numel() and not overlaps_itself(tensor)


def bits(tensor: Tensor) -> Tensor:
    """The elements' bit patterns as integers; complex128 gains an axis of two."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.itemsize == 16:
        tensor = torch.view_as_real(tensor)
    return tensor.view(BITS[tensor.itemsize])


def dense(tensor: Tensor) -> Tensor:
    """A tensor of any layout as a strided one."""
    if not tensor.is_sparse:
        return tensor.to_dense()
    # `to_dense` can drop values whose strides are 0, as the gradient of a sum has them.
    tensor = tensor.detach().coalesce()
    out = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return out.index_put_(tuple(tensor.indices()), tensor.values())


Layout = tuple[Shape, torch.dtype, torch.device, Shape | None]


def layout_of(value: Value, dtype: torch.dtype | None = None) -> Layout:
    """The layout of a copy of `value`; a dense order such as channels_last is kept."""
    kept = isinstance(value, Memory) and value.strides and is_dense(value.tensor)
    strides = value.strides if isinstance(value, Memory) and kept else None
    return value.shape, dtype or value.dtype, value.device, strides


def empty(layout: Layout) -> Tensor:
    """An ordinary tensor, even in inference mode."""
    shape, dtype, device, strides = layout
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    with torch.inference_mode(False):
        if device.type == "cpu" and nbytes >= 1 << 22:
            return view(new_bytes(nbytes), 0, layout)
        if strides is None:
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def copied(tensor: Tensor) -> Tensor:
    """`tensor.clone()` as an ordinary tensor, in memory that is cheaper to fill."""
    return empty(layout_of(Memory(tensor))).copy_(tensor.detach())


def new_bytes(nbytes: int) -> Tensor:
    """Aligned CPU memory. NumPy asks for huge pages, which makes first writes far cheaper."""
    block = np.empty(nbytes + 64, np.uint8)
    start = -block.ctypes.data % 64
    with torch.inference_mode(False):
        return torch.from_numpy(block[start : start + nbytes])


def view(block: Tensor, offset: int, layout: Layout) -> Tensor:
    """A tensor laid out in a block of bytes."""
    shape, dtype, device, strides = layout
    return torch.empty(0, dtype=dtype, device=device).set_(
        block.untyped_storage(), offset // dtype.itemsize, shape, strides or index_strides(shape)
    )


class Span(NamedTuple):
    """A range of addresses, which keeps no tensor alive."""

    address: int
    end: int


class Ranges:
    """A set of address ranges."""

    def __init__(self, memories: Sequence[Memory | Span]) -> None:
        pairs = sorted([(m.address, m.end) for m in memories if m.address != m.end])
        self.starts = [start for start, _ in pairs]
        self.ends = list(accumulate([end for _, end in pairs], max))

    def overlaps(self, memory: Memory | Span) -> bool:
        """Whether `memory` reaches into any range."""
        before = bisect_left(self.starts, memory.end)
        return before > 0 and self.ends[before - 1] > memory.address != memory.end


def shares_elements(a: Memory, b: Memory) -> bool:
    """Whether two tensors have a byte in common; interleaved ones may not, in the same range."""
    if a.device != b.device or max(a.address, b.address) >= min(a.end, b.end):
        return False

    def outline(memory: Memory) -> Any:  # NumPy works on the addresses, and never reads them
        size = memory.dtype.itemsize
        interface = {
            "data": (4096 + memory.address - min(a.address, b.address), True),
            "shape": tuple(memory.shape),
            "strides": tuple(step * size for step in memory.tensor.stride()),
            "typestr": f"|V{size}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(np.shares_memory(outline(a), outline(b)))


def clusters(memories: Sequence[Memory]) -> list[list[int]]:
    """The positions of memories whose ranges overlap, in groups of two or more."""
    starts = [m.address for m in memories]
    if not any(map(gt, sorted([m.end for m in memories]), sorted(starts)[1:])):
        return []
    groups: list[list[int]] = []
    end = -1
    for i in sorted(range(len(starts)), key=starts.__getitem__):
        if starts[i] == memories[i].end:
            continue
        if starts[i] >= end:
            groups.append([])
        groups[-1].append(i)
        end = max(end, memories[i].end)
    return [sorted(group) for group in groups if len(group) > 1]


def memories_in(value: Value) -> Sequence[Memory]:
    """All live memory that a value reads."""
    if isinstance(value, Memory):
        return (value,)
    return [memory for part in value.inputs for memory in memories_in(part)]


def unmoved(memories: Sequence[Memory]) -> Callable[[Sequence[Tensor]], bool]:
    """A quick test that tensors have these addresses and layouts. It holds no tensor."""
    tensors = [m.tensor for m in memories]
    pointers = [m.address if m.direct else m.tensor.data_ptr() for m in memories]
    same_layouts = private.layout_check(tensors)
    return lambda now: list(map(Tensor.data_ptr, now)) == pointers and same_layouts(*now)
