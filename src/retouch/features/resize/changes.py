"""What happens to each tensor in a resize, and which others must follow it."""

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from retouch.base.errors import RetouchIndexError, RetouchValueError
from retouch.features.adapters.base import output_axis
from retouch.features.resize.layers import NORMS, is_affine
from retouch.stores.slot import Slot
from retouch.stores.store import Listing
from retouch.stores.values import Shape


@dataclass
class Change:
    """A new shape, and for some axes the old indices that make them up."""

    shape: list[int]
    picks: dict[int, Tensor] = field(default_factory=dict)

    def picked(self, tensor: Tensor) -> Tensor:
        """A tensor, or optimizer state that is broadcast against it, with the picks applied."""
        for axis, index in self.picks.items():
            if tensor.shape[axis] > int(index.max()):
                tensor = tensor.index_select(axis, index.to(tensor.device))
        return tensor


def change_for(name: str, old: Shape, wanted: Any) -> Change:
    """A tuple is a shape, where None keeps an axis; other sequences and `{axis: ...}` are indices."""
    if isinstance(wanted, int | tuple):
        sizes = [wanted, *[None] * (len(old) - 1)] if isinstance(wanted, int) else wanted
        valid = len(sizes) == len(old) and all(
            n in (None, -1) or (hasattr(n, "__index__") and n > 0) for n in sizes
        )
        if not valid:
            raise RetouchValueError(
                f"{wanted} is not a new shape for {name}, which has {tuple(old)}."
            )
        return Change(
            [o if n in (None, -1) else operator.index(n) for o, n in zip(old, sizes, strict=True)]
        )
    if isinstance(wanted, list) and len(wanted) == len(old):
        raise RetouchValueError(
            f"{wanted} for {name} could be a shape or rows. Write {tuple(wanted)} or {{0: {wanted}}}."
        )
    change = Change(list(old))
    for axis, rows in wanted.items() if isinstance(wanted, Mapping) else [(0, wanted)]:
        try:
            index = torch.arange(old[axis], device="cpu")[torch.as_tensor(rows).cpu()].flatten()
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise RetouchIndexError(
                f"cannot pick along axis {axis} of {name}, of shape {tuple(old)}: {error}"
            ) from None
        if not len(index):
            raise RetouchValueError(f"the indices for {name} pick nothing.")
        change.picks[axis % len(old)], change.shape[axis] = index, len(index)
    return change


def _linked(slot: Slot, listing: Listing) -> Iterator[tuple[int, Slot, int]]:
    """Each axis of a tensor that another tensor of its module shares, with that tensor and axis."""
    module = slot.site.module if slot.site else None
    for attribute in "weight", "bias", "running_mean", "running_var":
        other = listing.all.get(slot.site.name + attribute) if slot.site else None
        if other is None or other is slot:
            continue
        if is_affine(module) and getattr(module, "groups", 1) > 1 and output_axis(module):
            continue  # the bias spans all groups, and the weight's axis only one
        if is_affine(module) and {slot.attribute, attribute} == {"weight", "bias"}:
            axis = output_axis(module)
            yield (axis, other, 0) if attribute == "bias" else (0, other, axis)
        elif isinstance(module, NORMS) or "Norm" in type(module).__name__:
            if other.value.shape == slot.value.shape:
                yield from ((axis, other, axis) for axis in range(len(slot.value.shape)))


def add_followers(changes: dict[str, Change], listing: Listing) -> None:
    """Extend the changes to biases and statistics, through ties as well."""
    waiting = list(changes)
    while waiting:
        name = waiting.pop()
        change = changes[name]
        for slot in listing.ties.get(name, [listing.all[name]]):
            for axis, other, other_axis in _linked(slot, listing):
                size, pick = change.shape[axis], change.picks.get(axis)
                if size == slot.value.shape[axis] and pick is None:
                    continue
                first = listing.first_name(other)
                follower = changes.setdefault(first, Change(list(other.value.shape)))
                had = follower.picks.get(other_axis)
                if follower.shape[other_axis] == other.value.shape[other_axis] and had is None:
                    follower.shape[other_axis] = size
                    follower.picks.update({} if pick is None else {other_axis: pick})
                    waiting.append(first)
                elif (
                    follower.shape[other_axis] != size
                    or (had is None) != (pick is None)
                    or (had is not None and pick is not None and not had.equal(pick))
                ):
                    raise RetouchValueError(
                        f"nothing was resized: {slot.name} and {other.name} share an axis, and were "
                        "given different changes. Name one of them; the other follows."
                    )


def fresh_values(slot: Slot, shape: Shape, fan_in: int) -> tuple[Tensor, int | None]:
    """Initial values for a tensor of the new shape, and the axis of its output units if it has inputs."""
    old, module = slot.source().load(), slot.site.module if slot.site else None
    new = torch.zeros(shape, dtype=torch.promote_types(old.dtype, torch.float32), device=old.device)
    if not old.is_floating_point():
        return new.to(old.dtype), None
    if is_affine(module):
        new.uniform_(-1, 1).div_(math.sqrt(fan_in))  # as Linear and the convolutions do
        return new.to(old.dtype), output_axis(module) if len(shape) > 1 else None
    if slot.attribute in ("weight", "running_var") and (
        len(shape) == 1 or isinstance(module, NORMS)
    ):
        new.fill_(module.init if isinstance(module, nn.PReLU) else 1)
    elif len(shape) > 1 and slot.attribute != "bias" and old.numel() > 1:
        new.normal_(0, old.float().std().item())
    return new.to(old.dtype), None
