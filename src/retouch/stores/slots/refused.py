"""Tensors that cannot take a write: they are listed, read where possible, and restored."""

from collections.abc import Hashable
from typing import NoReturn

import torch
from torch import Tensor

from retouch.base.errors import RetouchValueError
from retouch.stores.memory import dense
from retouch.stores.slot import Slot
from retouch.stores.values import Lazy, Shape, Value


class Refused(Slot):
    """A tensor with values, in a form that a plain write would miss or corrupt."""

    def __init__(self, name: str, value: Value, buffer: bool, reason: str, held: Tensor) -> None:
        super().__init__(name, value, buffer)
        self.reason, self.held = reason, held

    @property
    def device(self) -> torch.device:
        """Where the tensor lives, which may be the meta device."""
        return self.held.device

    @property
    def identity(self) -> Hashable:
        """Tied by object."""
        return id(self.held)

    def peek(self) -> Tensor:
        """The object itself."""
        return self.held

    def refusal(self) -> str | None:
        """The standing reason."""
        return self.reason

    def counted(self) -> list[Tensor]:
        """The outer tensor, which autograd sees."""
        return [self.held]


class Absent(Refused):
    """A meta or lazy tensor, which has no values yet."""

    def __init__(self, name: str, held: Tensor, shape: Shape, buffer: bool, reason: str) -> None:
        super().__init__(name, Lazy(shape, held.dtype, self.source), buffer, reason, held)

    def source(self) -> NoReturn:
        """There is nothing to read."""
        raise RetouchValueError(f"cannot read {self.name}: {self.reason}.")


def opaque(tensor: Tensor) -> Value:
    """The dense float reading of a sparse, quantized or wrapped tensor."""

    def read() -> Tensor:
        detached = tensor.detach()
        if tensor.layout is not torch.strided:
            try:
                return dense(detached)
            except RuntimeError as error:  # a few stored values can stand for any shape
                raise RetouchValueError(
                    f"cannot read a sparse tensor of shape {tuple(tensor.shape)} as a dense one "
                    f"({str(error)[:200]}). Select the other tensors."
                ) from error
        if tensor.is_nested:
            raise RetouchValueError("cannot read a nested tensor; pad it into an ordinary one.")
        return detached.dequantize().to(dtype)

    dtype = torch.float32 if tensor.is_quantized else tensor.dtype
    return Lazy((tensor.numel(),) if tensor.is_nested else tensor.shape, dtype, read)


def is_lazy(slot: Slot) -> bool:
    """Whether a slot belongs to a lazy module that has not run yet."""
    return isinstance(slot, Absent) and torch.nn.parameter.is_lazy(slot.held)
