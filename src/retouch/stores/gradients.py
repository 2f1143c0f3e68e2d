"""The gradients of another store's raw parameters."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from retouch.stores.memory import unmoved
from retouch.stores.slot import Slot
from retouch.stores.slots.plain import Plain, slot_for
from retouch.stores.store import Listing, Store


class GradientStore(Store):
    """Holds no gradient between uses, so `zero_grad` frees them as usual."""

    of_gradients = True

    def __init__(self, parent: Store, names: tuple[str, ...] | None) -> None:
        self.parent, self.names = parent, names

    @property
    def origin(self) -> Hashable:
        """The parent's, marked."""
        return "grad", self.parent.origin

    def _gradients(self, listing: Listing) -> list[tuple[Slot, Tensor]]:
        slots = listing.listed if self.names is None else map(listing.get, self.names)
        raws = [raw for slot in slots for raw in slot.leaves()] if listing.computed else slots
        held = ((raw, raw.held) for raw in raws if isinstance(raw, Plain))
        return [(raw, t.grad) for raw, t in held if t.is_leaf and t.grad is not None]

    def listing(self) -> Listing:
        """The gradients that exist now."""
        return Listing(self._slots(self._gradients(self.parent.listing())))

    def _slots(self, gradients: Sequence[tuple[Slot, Tensor]]) -> list[Slot]:
        return [_Gradient.of(raw, gradient) for raw, gradient in gradients]

    def serial(self) -> int:
        """Stays the same while the gradients lie at the same addresses, step after step."""
        parent = self.parent.listing()
        found = self._gradients(parent)
        owners, tensors = [raw for raw, _ in found], [gradient for _, gradient in found]
        known: Any = parent.plans.get(("grad", self.names))
        if known and known[0] == owners and not any(t.is_sparse for t in tensors):
            if known[1](tensors):
                return int(known[2])
        listing = Listing(self._slots(found))
        memories = [slot.memory for slot in listing.listed if slot.memory]
        if len(memories) == len(found):
            parent.plans["grad", self.names] = owners, unmoved(memories), listing.serial
        return listing.serial


class _Gradient(Plain):
    owner: Slot

    @classmethod
    def of(cls, owner: Slot, gradient: Tensor) -> Slot:
        if type(gradient) is not Tensor or gradient.is_sparse or not gradient.is_contiguous():
            slot = slot_for(owner.name, gradient, False)
            if type(slot) is not Plain:
                return slot
        made = cls(owner.name, gradient, False)
        made.owner = owner
        return made

    @property
    def owner_type(self) -> type | None:
        return self.owner.owner_type

    def refusal(self) -> str | None:
        return None
