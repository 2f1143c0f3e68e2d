"""Tells formulas and held tensors what retouch has written since they were made."""

import weakref
from collections.abc import Hashable, Iterable

from retouch.stores.slot import Slot

Marks = frozenset[Hashable]

_watches: dict[int, "weakref.ref[Watch]"] = {}


def marks_of(slots: Iterable[Slot]) -> Marks:
    """What identifies the memory behind some slots."""
    return frozenset(
        leaf.memory.address if leaf.memory else leaf.identity
        for slot in slots
        for leaf in (slot.leaves() if slot.raws and not slot.memory else (slot,))
    ) - {0}


class Watch:
    """Collects the marks of every write made while it lives."""

    __slots__ = ("__weakref__", "writes")

    def __init__(self) -> None:
        self.writes: list[Marks] = []
        key = id(self)
        _watches[key] = weakref.ref(self, lambda _, forget=_watches.pop: forget(key, None))  # type: ignore[misc]

    def saw(self, slots: Iterable[Slot]) -> list[Slot]:
        """Those of `slots` that were written."""
        written = frozenset().union(*self.writes)
        return [slot for slot in slots if written and not written.isdisjoint(marks_of([slot]))]


def record(marks: Marks) -> None:
    """Tell every watch of a write."""
    for reference in list(_watches.values()):
        if (watch := reference()) is not None:
            watch.writes.append(marks)
            if len(watch.writes) > 64:
                watch.writes = [frozenset().union(*watch.writes)]
