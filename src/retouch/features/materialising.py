"""Gives tensors on the meta device real memory, keeping their objects and so their ties."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from retouch.base import private
from retouch.base.errors import RetouchValueError
from retouch.plan.view import View
from retouch.stores.memory import empty
from retouch.stores.slot import Slot
from retouch.stores.slots.plain import slot_for
from retouch.stores.slots.refused import Absent
from retouch.stores.slots.sharded import is_distributed
from retouch.stores.store import Listing


def stand_ins(view: View, listing: Listing, device: torch.device) -> dict[str, Slot]:
    """New memory for each meta tensor, by its first name, to be written before it is adopted."""
    fresh = {}
    for slot in listing.distinct(view.slots(listing)):
        if slot.raws and any(isinstance(raw, Absent) for raw in slot.leaves()):
            raise RetouchValueError(
                f"nothing was initialised: {slot.name} is computed from meta tensors. "
                "Materialise the model first, then prune or parametrize it."
            )
        if view.index and isinstance(slot, Absent):
            raise RetouchValueError(
                f"nothing was initialised: {slot.name} needs a rule for all of it."
            )
        offloaded = slot.site and hasattr(slot.site.module, "_hf_hook")
        if isinstance(slot, Absent) and slot.held.is_meta and not offloaded:
            name = listing.first_name(slot)
            with torch.inference_mode(False), torch.no_grad():
                new = (
                    torch.empty_like(slot.held, device=device)
                    if is_distributed(slot.held)
                    else empty((slot.value.shape, slot.value.dtype, device, None))
                )
            fresh[name] = slot_for(name, new, slot.buffer)
    return fresh


def adopt(listing: Listing, fresh: Mapping[str, Slot]) -> None:
    """Swap the new contents into the model's tensor objects: all of them, or none."""
    recurrent = [s.module for s in listing.sites if fresh and isinstance(s.module, nn.RNNBase)]
    swapped: list[tuple[Tensor, Tensor]] = []
    try:
        with private.without_weak_references(recurrent):
            for name, stand_in in fresh.items():
                held, new = listing.all[name].peek(), stand_in.peek()
                new = (
                    nn.Parameter(new, held.requires_grad) if isinstance(held, nn.Parameter) else new
                )
                vars(new).update(vars(held))
                try:
                    torch.utils.swap_tensors(held, new)
                except RuntimeError:
                    for pair in swapped:
                        torch.utils.swap_tensors(*pair)
                    raise
                swapped.append((held, new))
    except RuntimeError as error:
        raise RetouchValueError(
            f"nothing was initialised: something still refers to the meta tensor {name}, such as "
            "the output of a forward pass. Delete that first."
        ) from error
