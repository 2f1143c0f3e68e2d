"""Computes a formula into memory of its own."""

import torch

from retouch.engines import dispatch
from retouch.formula.nodes import Program
from retouch.plan.results import Results
from retouch.plan.view import View
from retouch.stores.memory import Memory, empty, layout_of
from retouch.stores.owned import Copied, SnapshotStore
from retouch.stores.shards import in_place_of, local
from retouch.stores.slot import Slot
from retouch.stores.values import Value


def copy_of(
    program: Program, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> View:
    """The formula's results, as a snapshot. Call it inside `reading(program)`."""
    results = Results(program, dtype, saving=False)
    copier = _Copier(results, device)
    slots = [copier.slot(slot, value) for slot, value in results.all("copied")]
    dispatch.run(list(map(local, copier.copies.values())), copier.values)
    for slot in slots:
        slot.hidden, slot.parent_name = (
            False,
            slot.parent_name if results.binder.on_gradients else None,
        )
        if slot.raws:
            slot.seal()
    store = SnapshotStore(slots, results.binder.on_gradients, results.first.view.store)
    return View(store)


class _Copier:
    """Allocates each tensor once, and notes the value that belongs in it."""

    def __init__(self, results: Results, device: torch.device | None) -> None:
        self.results, self.device = results, device
        self.copies: dict[tuple[str, int], Value] = {}
        self.values: list[Value] = []

    def slot(self, original: Slot, value: Value) -> Copied:
        results = self.results
        key = results.listing.first_name(original), id(value)
        if key not in self.copies:
            # Laid out like the original, so that copies in both directions run in memory order.
            own, like = local(value), local(original.value)
            shape, dtype, place, strides = layout_of(
                like if like.shape == own.shape else own, own.dtype
            )
            self.copies[key] = in_place_of(
                value, Memory(empty((shape, dtype, self.device or place, strides)))
            )
            self.values.append(own)
        made = Copied(original, self.copies[key])
        if original.raws_hold() and results.program.is_copy and not results.first.view.index:
            if all(results.copy_of(raw).dtype == raw.value.dtype for raw in original.leaves()):
                made.form = original.form
                made.raws = {
                    k: self.slot(raw, results.copy_of(raw)) for k, raw in original.raws.items()
                }
        return made
