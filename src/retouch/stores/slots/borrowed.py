"""Tensors whose elements belong to another."""

from collections.abc import Hashable, Iterable

from torch import Tensor

from retouch.stores.memory import Memory
from retouch.stores.shards import Shard
from retouch.stores.slot import Slot
from retouch.stores.slots.refused import Refused


class Part(Slot):
    """A view of a slot's memory, written in the slot's name."""

    memory: Memory

    def __init__(self, slot: Slot, view: Tensor) -> None:
        self.memory = Memory(view)
        super().__init__(slot.name, self.memory, slot.buffer)
        self.whole, self.site = slot, slot.site

    @property
    def place(self) -> Hashable:
        """Which of the slot's bytes it covers; equal for the same view in another process."""
        own, whole = self.memory, self.whole.memory
        assert whole
        return own.numel and own.address - whole.address, tuple(own.shape), own.strides

    def refusal(self) -> str | None:
        """The slot's."""
        return self.whole.refusal()


class Borrowed(Refused):
    """A view of a copy that FSDP has gathered. It can be read until FSDP frees that."""

    REASON = (
        "it is a view of a copy that FSDP gathered for one pass, not of the weight; pass "
        "the module or the parameter itself, without .data or .detach(), and slice with .at[...]"
    )


class Standing(Refused):
    """`w[name]` of a sharded tensor, given as a value."""

    def __init__(
        self, name: str, buffer: bool, reason: str, held: Tensor, value: Shard, origin: Slot
    ) -> None:
        super().__init__(name, value, buffer, reason, held)
        self.share, self._origin = value.share, origin

    def holders(self) -> Iterable[Slot]:
        """The tensor that it stands for, so that a write to that counts as one to this."""
        return (self._origin,)
