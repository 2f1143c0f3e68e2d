"""Snapshots: tensors that belong to retouch."""

from collections.abc import Callable, Iterable, Sequence

import torch

from retouch.stores.memory import Memory, empty, layout_of
from retouch.stores.slot import Slot
from retouch.stores.store import Store


class Copied(Slot):
    """Stands for another slot under its name, without keeping its module alive."""

    def __init__(self, like: Slot, memory: Memory) -> None:
        super().__init__(like.name, memory, like.buffer)
        self.memory = memory
        self.persistent, self.hidden = like.persistent, like.hidden
        self._key, self._owner_type = like.key, like.owner_type

    @property
    def key(self) -> str:
        """The original's state-dict key."""
        return self._key

    @property
    def owner_type(self) -> type | None:
        """The class of the original's module."""
        return self._owner_type

    def refusal(self) -> str | None:
        """A snapshot cannot recompute a weight from its raw tensors."""
        return "a snapshot keeps raw tensors only to restore them" if self.hidden else None

    def refresh(self) -> None:
        """Once the value is edited, the raw tensors no longer describe it."""
        self.raws, self.form = {}, ""


class SnapshotStore(Store):
    """Copies that own their memory."""

    def __init__(self, slots: Iterable[Slot], of_gradients: bool, source: Store) -> None:
        super().__init__(slots)
        self.of_gradients = of_gradients
        self._metadata, self._companions = source.metadata(), source.companions_later()

    def metadata(self) -> dict[str, str]:
        """The source's."""
        return self._metadata

    def companions_later(self) -> Callable[[], dict[str, bytes]]:
        """The source's."""
        return self._companions

    def widen(self, slots: Sequence[Slot]) -> Callable[[], None] | None:
        """Move 16-bit tensors to float32, where small updates are not rounded away."""
        listing = self.listing()
        narrow = [
            s for s in slots if s.value.dtype.is_floating_point and s.value.dtype.itemsize < 4
        ]
        wider = []
        for slot in listing.distinct(narrow):
            copy = Memory(empty(layout_of(slot.value, torch.float32)).copy_(slot.value.load()))
            wider += [Copied(tied, copy) for tied in listing.tied(slot)]
        if not wider:
            return None
        undo = self.bindings(None)
        self.replace(wider)
        return undo
