"""Owned copies of weights."""

from typing import Any

import torch

from retouch.base.errors import RetouchTypeError, RetouchValueError
from retouch.engines import dispatch
from retouch.formula.nodes import Program, Ref
from retouch.plan.collective import reading
from retouch.plan.results import Results
from retouch.plan.view import View
from retouch.stores.memory import Memory, empty, layout_of
from retouch.stores.owned import Copied, SnapshotStore
from retouch.stores.shards import in_place_of, local
from retouch.stores.slot import Slot
from retouch.stores.values import Value
from retouch.views.formula import Formula
from retouch.views.weights import Weights, view_of


def program_of(source: Any) -> Program:
    """A formula, or the copy of anything that `rt.weights` takes."""
    return Program(source.as_node() if isinstance(source, Formula) else Ref(view_of(source)))


def checked_dtype(dtype: object) -> torch.dtype | None:
    """A floating-point dtype, given as itself or by name."""
    short = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}
    found = getattr(torch, short.get(dtype, dtype), dtype) if isinstance(dtype, str) else dtype
    if found is None or (isinstance(found, torch.dtype) and found.is_floating_point):
        return found
    raise RetouchTypeError(
        f"{dtype!r} is not a floating-point dtype such as float32, bfloat16 or float16. "
        "Integer tensors always keep their own."
    )


def checked_device(device: torch.device | str | None) -> torch.device | None:
    """A device that exists and can hold values, with its index filled in."""
    try:
        found = None if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise RetouchValueError(f'cannot use the device {device!r} ({cause}). Try "cpu".') from None
    if found and found.type == "meta":
        raise RetouchValueError("the meta device would hold no values. Name a real one.")
    return found


def snapshot(
    source: Any, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> Weights:
    """A writable copy that owns its memory, of a formula or of anything `rt.weights` takes.

    `dtype` applies to floating-point tensors. Ties stay tied. The first arithmetic write to a
    16-bit snapshot widens it to float32, so that a moving average does not stall.

    >>> import torch, retouch as rt
    >>> layer = torch.nn.Linear(2, 2)
    >>> best = rt.snapshot(layer)
    >>> w = rt.weights(layer)
    >>> w += 1
    >>> w[...] = best
    >>> bool(rt.diff(best, layer))
    False
    """
    program = program_of(source)
    with reading(program):
        results = Results(program, checked_dtype(dtype), saving=False)
        copier = _Copier(results, checked_device(device))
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
    return Weights(View(store))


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
