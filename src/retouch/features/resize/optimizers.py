"""An optimizer's state for a tensor's new shape."""

from typing import Any

from torch import Tensor, optim

from retouch.features.adapters.base import AdaptError
from retouch.features.resize.migration import Migration

FOLDED = {"row_var": -1, "col_var": -2}  # the axis that Adafactor averages each state over


def new_state(optimizer: optim.Optimizer, held: Tensor, migration: Migration) -> dict[str, Any]:
    """The entries that change. State that cannot be carried over starts afresh."""
    if isinstance(optimizer, optim.LBFGS):
        raise AdaptError("LBFGS keeps one flat history for all tensors; make a new one afterwards")
    group = next((g for g in optimizer.param_groups if any(p is held for p in g["params"])), {})
    # Where Adagrad and Rprop start from; the others start from zero.
    fills = {"sum": group.get("initial_accumulator_value", 0), "step_size": group.get("lr", 0)}
    state = {}
    for key, value in optimizer.state.get(held, {}).items():
        if key == "step":
            state[key] = value if migration.carries else value * 0
        elif isinstance(value, Tensor) and value.ndim:
            shape = _folded_shape(key, value, held, migration.new, type(optimizer).__name__)
            state[key] = migration.carry(value.expand(held.shape), float(fills.get(key, 0)), shape)
    return state


def state_shape(key: str, tensor: Tensor) -> tuple[int, ...]:
    """The shape of a tensor's state under this key: its own, or with one axis folded."""
    shape = list(tensor.shape)
    if key in FOLDED and len(shape) > 1:
        shape[FOLDED[key]] = 1
    return tuple(shape)


def _folded_shape(key: str, value: Tensor, old: Tensor, new: Tensor, who: str) -> Any:
    """The new shape of factored state, or None for state with one entry per element."""
    if key in FOLDED and value.ndim == old.ndim:
        return state_shape(key, new)
    if value.shape != old.shape:
        raise AdaptError(f"{who} keeps {key!r} in a shape that retouch cannot map")
    return None
