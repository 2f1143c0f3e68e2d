"""A value is a shape, a dtype and a way to read the elements, whole or in pieces."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from retouch.base.tables import dtype_name

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from retouch.stores.regions import Index

Shape = tuple[int, ...]
Box = tuple[slice, ...]  # one slice per axis, with explicit start, stop and a positive step

PIECE = 1 << 20  # elements that one read may hold


def whole_box(shape: Shape) -> Box:
    """The box of everything."""
    return tuple([slice(0, n, 1) for n in shape])


def boxes(shape: Shape, limit: int = PIECE) -> Iterator[Box]:
    """Cut a shape into boxes of at most `limit` elements that are consecutive in index order."""
    whole = whole_box(shape)
    if math.prod(shape) <= limit:
        yield whole
        return
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= limit)
    rows = limit // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        head = tuple(slice(i, i + 1, 1) for i in outer)
        for start in range(0, shape[axis], rows):
            yield (*head, slice(start, min(start + rows, shape[axis]), 1), *whole[axis + 1 :])


def box_shape(box: Box) -> Shape:
    """The shape of what a box selects."""
    return tuple(len(range(s.start, s.stop, s.step)) for s in box)


def box_key(box: Box) -> Hashable:
    """A box as something hashable."""
    return tuple((s.start, s.stop, s.step) for s in box)


def meet(box: Box, area: Box) -> tuple[Box, Box] | None:
    """The elements of `box` that lie in `area`, whose steps are 1: where they are in each."""
    in_box, in_area = [], []
    for b, a in zip(box, area, strict=True):
        first, last = (len(range(b.start, min(n, b.stop), b.step)) for n in (a.start, a.stop))
        if first >= last:
            return None
        start = b.start + first * b.step - a.start
        in_box.append(slice(first, last, 1))
        in_area.append(slice(start, start + (last - first - 1) * b.step + 1, b.step))
    return tuple(in_box), tuple(in_area)


def is_run(box: Box, shape: Shape) -> bool:
    """Whether a box's elements are consecutive in index order."""
    return box_span(box, shape) == math.prod(box_shape(box))


def box_span(box: Box, shape: Shape) -> int:
    """The flat indices from a box's first element to its last."""
    steps = zip(box_shape(box), box, index_strides(shape), strict=True)
    return 1 + sum((n - 1) * s.step * stride for n, s, stride in steps)


def index_strides(shape: Shape) -> Shape:
    """The strides of a contiguous tensor."""
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[: len(shape)][::-1]


def box_start(box: Box, shape: Shape) -> int:
    """The flat index of a box's first element."""
    return sum(s.start * stride for s, stride in zip(box, index_strides(shape), strict=True))


class Value:
    """Elements that can be read. Subclasses override `piece`."""

    __slots__ = ()
    shape: Shape
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        """Where reads are delivered."""
        import torch

        return torch.device("cpu")

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements in bytes."""
        return self.numel * self.dtype.itemsize

    @property
    def dtype_name(self) -> str:
        """The dtype as text; files know it without importing torch."""
        return dtype_name(self.dtype)

    @property
    def identity(self) -> Hashable:
        """Equal for two values only if they are the same elements in the same place."""
        return id(self)

    @property
    def inputs(self) -> Sequence[Value]:
        """The values that this one is computed from."""
        return ()

    def piece(self, box: Box) -> Tensor:
        """The elements in a box. The result may be live memory, so it is never written."""
        raise NotImplementedError

    def load(self) -> Tensor:
        """All elements; like a piece, possibly live memory."""
        return self.piece(whole_box(self.shape))

    def ready(self) -> Value:
        """The same value with its `Lazy` parts computed, so that pieces are cheap."""
        return self

    def cut(self, box: Box) -> Value:
        """A box as a value of its own, without reading anything."""
        from retouch.stores.regions import Index, Region

        return self if box == whole_box(self.shape) else Region(self, Index(box), box_shape(box))

    def at(self, name: str, index: Index) -> Value:
        """`self[index]`, without reading anything. `name` is for the error."""
        from retouch.stores.regions import Region

        return Region(self, index, index.shape(name, self.shape))


class Flat(Value):
    """A value that can produce any run of consecutive elements."""

    __slots__ = ()

    def run(self, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` in index order, as a new vector."""
        raise NotImplementedError

    def piece(self, box: Box) -> Tensor:
        """Read the run that covers a box, in halves where most of it would be skipped."""
        import torch

        from retouch.base.modes import without_autocast

        shape = box_shape(box)
        strides = [s.step * n for s, n in zip(box, index_strides(self.shape), strict=True)]
        if 0 in shape:
            return self.run(0, 0).reshape(shape)
        span = box_span(box, self.shape)
        if span > max(PIECE, math.prod(shape)):
            axis = next(a for a, n in enumerate(shape) if n > 1)
            start, stop, step = box[axis].start, box[axis].stop, box[axis].step
            middle = start + shape[axis] // 2 * step
            halves = slice(start, middle, step), slice(middle, stop, step)
            parts = [self.piece((*box[:axis], h, *box[axis + 1 :])) for h in halves]
            with without_autocast(self.device):
                return torch.cat(parts, axis)
        first = box_start(box, self.shape)
        return self.run(first, first + span).as_strided(shape, strides).contiguous()


class Lazy(Value):
    """A value that a function computes whole, each time it is needed."""

    __slots__ = ("_inputs", "compute", "dtype", "shape")

    def __init__(
        self,
        shape: Shape,
        dtype: torch.dtype,
        compute: Callable[[], Tensor],
        inputs: Sequence[Value] = (),
    ) -> None:
        self.shape, self.dtype, self.compute, self._inputs = shape, dtype, compute, inputs

    @property
    def inputs(self) -> Sequence[Value]:
        """What the function reads."""
        return self._inputs

    def piece(self, box: Box) -> Tensor:
        """Compute everything and keep the box."""
        return self._computed()[box]

    def ready(self) -> Value:
        """The computed tensor."""
        from retouch.stores.memory import Memory

        return Memory(self._computed())

    def _computed(self) -> Tensor:
        from retouch.base.modes import without_autocast

        with without_autocast((self._inputs[0] if self._inputs else self).device):
            return self.compute()
