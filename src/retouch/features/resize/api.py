"""`rt.resize`: values, gradients and optimizer state all move the same way."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from retouch.base.errors import Problems, RetouchTypeError
from retouch.base.seeding import seeded
from retouch.engines.noise import derive
from retouch.features.adapters.base import Adapter, AdaptError, Spot, Transpose, output_axis
from retouch.features.adapters.overlap import Overlap, Placement
from retouch.features.loading.rules import Rules
from retouch.features.resize.changes import Change, add_followers, change_for, fresh_values
from retouch.features.resize.layers import CANNOT, Reshaping, is_affine
from retouch.plan.write import fits
from retouch.stores.memory import Memory, dense, empty
from retouch.stores.slot import Slot
from retouch.stores.slots.plain import Plain
from retouch.stores.store import Listing
from retouch.views.formula import checked_seed
from retouch.views.weights import select, view_of

Move = Callable[[Tensor, float], Tensor]  # carries a gradient or a state tensor over, with a fill


def resize(
    model: nn.Module,
    shapes: Mapping[Any, Any],
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    adapt: Any = None,
    seed: int | None = None,
) -> dict[str, tuple[int, ...]]:
    """Grow or shrink live tensors, all or none, and return the new shape of each that changed.

    `shapes` maps selectors to a shape (None keeps an axis), to row indices, or to
    `{axis: indices}`. Biases, ties, statistics, gradients, attributes and optimizer state follow.
    New output units are freshly initialised and new input columns are zero, so widening keeps the
    outputs; new embedding rows are the mean row. `adapt` is as in `rt.load`.

    >>> import torch, retouch as rt
    >>> net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    >>> rt.resize(net, {"0.weight": (8, 3), "2.weight": (2, 8)})
    {'0.weight': (8, 3), '2.weight': (2, 8), '0.bias': (8,)}
    """
    optimizers = (
        []
        if optimizer is None
        else list(optimizer)
        if isinstance(optimizer, Iterable)
        else [optimizer]
    )
    if not isinstance(shapes, Mapping) or not all(hasattr(o, "param_groups") for o in optimizers):
        raise RetouchTypeError('write rt.resize(model, {"fc.weight": (64, 10)}, optimizer=opt).')
    view, problems = view_of(model), Problems()
    listing = view.store.listing()
    changes = {
        listing.first_name(slot): change_for(slot.name, slot.value.shape, wanted)
        for selector, wanted in shapes.items()
        for slot in select(view, selector).slots(listing)
    }
    add_followers(changes, listing)
    rules = {
        listing.first_name(slot): chain
        for selector, chain in Rules.of(None, adapt, None, None, None, False).adapt
        for slot in select(view, selector).slots(listing)
    }
    slots = {
        n: listing.all[n]
        for n, c in changes.items()
        if c.picks or tuple(c.shape) != tuple(listing.all[n].value.shape)
    }
    new = {name: _like(slot, tuple(changes[name].shape)) for name, slot in slots.items()}
    reshaping = Reshaping(view.store, new, problems, optimizers)
    for name, slot in slots.items():
        if not isinstance(slot, Plain) and not problems:
            problems.add(CANNOT, name, slot.refusal() or "")
    problems.check("resized")
    gradients, updates = {}, list[tuple[dict[str, Any], dict[str, Any]]]()
    for name, slot in slots.items():
        fixed = (
            seeded(derive(checked_seed(seed), name), slot.value.device)
            if seed is not None
            else nullcontext()
        )
        try:
            with torch.inference_mode(False), torch.no_grad(), fixed:
                move = _fill(
                    new[name], Spot(slot, Memory(new[name]), listing, rules), changes, problems
                )
                reshaping.settings += _padding(slot, changes[name], listing)
                for held in {
                    id(t): t for s in listing.ties.get(name, [slot]) if (t := s.peek()) is not None
                }.values():
                    if held.grad is not None:
                        gradients[name] = (
                            torch.empty_like(new[name]).copy_(move(dense(held.grad), 0))
                            if move
                            else torch.zeros_like(new[name])
                        )
                        gradients[name] = (
                            gradients[name].to_sparse(1) if held.grad.is_sparse else gradients[name]
                        )
                    updates += [
                        (o.state[held], _state(o, held, new[name], move))
                        for o in optimizers
                        if _has_state(o, held)
                    ]
        except AdaptError as error:
            problems.add(CANNOT, name, str(error))
    problems.check("resized")
    reshaping.commit(gradients)
    for state, values in updates:
        state.update(values)
    return {name: tuple(tensor.shape) for name, tensor in new.items()}


def _like(slot: Slot, shape: tuple[int, ...]) -> Tensor:
    """New memory in the old tensor's order of axes, such as channels_last."""
    strides = slot.memory.strides if slot.memory and len(shape) == len(slot.value.shape) else None
    if strides:
        order = sorted(range(len(shape)), key=lambda axis: (strides[axis], -axis))
        strides = tuple(
            math.prod(shape[a] for a in order[: order.index(axis)]) for axis in range(len(shape))
        )
    return empty((shape, slot.value.dtype, slot.value.device, strides))


def _fill(
    new: Tensor, spot: Spot, changes: Mapping[str, Change], problems: Problems
) -> Move | None:
    """Compute the new values; return how other tensors of that shape move, or None if they reset."""
    slot, change = spot.slot, changes[spot.slot.name]
    weight = spot.sibling("bias", "weight") or spot
    name = spot.listing.first_name(weight.slot)
    shape = changes[name].shape if name in changes else list(weight.target.shape)
    fan_in = (
        math.prod(shape) // shape[output_axis(spot.module) % len(shape)]
        if is_affine(spot.module)
        else 1
    )
    values, outputs = fresh_values(slot, new.shape, fan_in)
    new.copy_(values)
    inherited = [a for a in spot.rules.get(name, ()) if isinstance(a, Overlap)]
    chain: list[Adapter] = list(spot.rules.get(slot.name) or inherited or [Overlap()])
    value: Any = Memory(change.picked(slot.source().load()))
    moves: list[Move] | None = [lambda tensor, fill: change.picked(tensor)]
    for adapter in chain:
        if isinstance(adapter, Overlap):
            adapter = Overlap(
                adapter.fill, adapter.blocks, crop=True
            )  # the smaller shape was asked for
            placement = _placement(adapter, value.shape, spot)
            if outputs is not None and adapter.fill == "auto":
                _zero_new_inputs(new, placement, outputs)
            moves = moves and [*moves, lambda tensor, fill, p=placement: p.carry(tensor, fill)]  # type: ignore[misc]
        elif isinstance(adapter, Transpose):
            moves = moves and [
                *moves,
                lambda tensor, fill: tensor.T if tensor.ndim == 2 else tensor,
            ]
        else:
            moves = None
        value = adapter.adapt(value, replace(spot, source_module=spot.module)).ready()
    if tuple(value.shape) != tuple(new.shape):
        raise AdaptError(f"the adapters give {tuple(value.shape)}, not {tuple(new.shape)}")
    if fits(slot.name, value, spot.target, problems):
        new.copy_(value.load())

    def move(tensor: Tensor, fill: float) -> Tensor:
        for step in moves or ():
            tensor = step(tensor, fill)
        return tensor

    return move if moves else None


def _placement(adapter: Overlap, old: tuple[int, ...], spot: Spot) -> Placement:
    groups = getattr(spot.module, "groups", 1)
    depthwise = (
        groups == getattr(spot.module, "out_channels", 0) == getattr(spot.module, "in_channels", 0)
    )
    if groups > 1 and not depthwise and adapter.blocks is None and old:
        adapter.blocks = {0: groups}  # each group keeps its own channels
    return adapter.placement(old, spot)


def _zero_new_inputs(new: Tensor, placement: Placement, outputs: int) -> None:
    """Old units must not hear new inputs; new units keep their fresh weights."""
    unfolded = new.contiguous().view(placement.new)
    sizes = zip(placement.axes, placement.old, strict=True)
    unfolded[tuple(slice(n if axis == outputs else None) for axis, n in sizes)] = 0
    new.copy_(unfolded.view(new.shape))


def _padding(slot: Slot, change: Change, listing: Listing) -> list[tuple[Any, str, Any]]:
    """An embedding's padding row keeps its role wherever it moves."""
    settings = []
    for tied in listing.tied(slot):
        module = tied.site.module if tied.site else None
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.padding_idx is not None:
            rows = change.picks[0].tolist() if 0 in change.picks else range(change.shape[0])
            if module.padding_idx not in rows:
                raise AdaptError("its padding row would be dropped; keep it, or unset padding_idx")
            settings.append((module, "padding_idx", rows.index(module.padding_idx)))
    return settings


def _has_state(optimizer: Optimizer, held: Tensor) -> bool:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise AdaptError(
            "LBFGS keeps one flat history for all tensors; make a new one after resizing"
        )
    return held in optimizer.state


def _state(optimizer: Optimizer, held: Tensor, new: Tensor, move: Move | None) -> dict[str, Any]:
    """The optimizer's state for the new shape. Where it cannot be carried over, it starts afresh."""
    group = next(g for g in optimizer.param_groups if any(p is held for p in g["params"]))
    fills = {"sum": group.get("initial_accumulator_value", 0), "step_size": group.get("lr", 0)}
    state = {}
    for key, value in optimizer.state[held].items():
        if key == "step" and move is None:
            state[key] = value * 0
        elif isinstance(value, Tensor) and value.ndim and key != "step":
            sizes = zip(value.shape, held.shape, strict=False)
            if value.ndim != held.ndim or any(n not in (1, m) for n, m in sizes):
                raise AdaptError(
                    f"{type(optimizer).__name__} keeps {key!r} in a shape that retouch cannot map"
                )
            factored = {"row_var": (-1,), "col_var": (-2,)}.get(key, ())
            shape = [
                1 if (n != m or axis - held.ndim in factored) else size
                for axis, (n, m, size) in enumerate(
                    zip(value.shape, held.shape, new.shape, strict=True)
                )
            ]
            fill = float(fills.get(key, 0))
            out = (
                torch.empty_like(new, dtype=value.dtype)
                if shape == list(new.shape)
                else value.new_empty(shape)
            )
            if move is None:
                state[key] = out.fill_(fill)
            else:
                # Factored state is moved at full size, and its axes of one are folded again.
                moved = move(value.expand(held.shape), fill)
                state[key] = out.copy_(moved[tuple(slice(n) for n in shape)])
    return state
