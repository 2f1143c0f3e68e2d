"""Some of a store's tensors, or a region of each."""

from collections.abc import Hashable
from functools import cached_property

from retouch.stores.regions import Index
from retouch.stores.slot import Slot
from retouch.stores.store import Listing, Store


class View:
    """Holds names, not tensors, and so stays true when the model is moved or rebuilt."""

    def __init__(
        self, store: Store, names: tuple[str, ...] | None = None, index: Index | None = None
    ) -> None:
        self.store, self.names, self.index = store, names, index

    @cached_property
    def name_set(self) -> frozenset[str] | None:
        """The names, or None for all that the store lists."""
        return None if self.names is None else frozenset(self.names)

    @property
    def origin(self) -> Hashable:
        """Equal for views of the same tensors."""
        return self.store.origin

    def slots(self, listing: Listing) -> list[Slot]:
        """The slots of this view in a listing of its store."""
        return listing.listed if self.names is None else list(map(listing.get, self.names))

    def has(self, slot: Slot | None) -> bool:
        """Whether a slot of the store belongs to the view; raw tensors follow their weight."""
        if slot is None or self.name_set is None:
            return slot is not None
        return slot.name in self.name_set or (slot.parent_name in self.name_set)
