"""Owned copies of weights."""

from typing import Any

import torch

from retouch.base.errors import RetouchTypeError
from retouch.engines import dispatch
from retouch.formula.nodes import Program, Ref
from retouch.plan.results import Results
from retouch.plan.view import View
from retouch.stores.memory import Memory, empty, layout_of
from retouch.stores.owned import Copied, SnapshotStore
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
    results = Results(program_of(source), checked_dtype(dtype), saving=False)
    copies: dict[object, Memory] = {}
    values: list[Value] = []

    def copied(slot: Slot, value: Value) -> Slot:
        key = results.listing.first_name(slot), id(value)
        if key not in copies:
            # Laid out like the original, so that copies in both directions run in memory order.
            like = slot.value if slot.value.shape == value.shape else value
            shape, kind, place, strides = layout_of(like, value.dtype)
            copies[key] = Memory(empty((shape, kind, torch.device(device or place), strides)))
            values.append(value)
        return Copied(slot, copies[key])

    def with_raws(slot: Slot, value: Value) -> Slot:
        made = copied(slot, value)
        if slot.raws and results.program.is_copy and not results.first.view.index:
            if all(results.copy_of(raw).dtype == raw.value.dtype for raw in slot.leaves()):
                made.form = slot.form
                made.raws = {
                    key: with_raws(raw, results.copy_of(raw)) for key, raw in slot.raws.items()
                }
        return made

    slots = [with_raws(slot, value) for slot, value in results.all("copied")]
    dispatch.run(list(copies.values()), values)
    return Weights(
        View(SnapshotStore(slots, results.binder.on_gradients, results.first.view.store))
    )
