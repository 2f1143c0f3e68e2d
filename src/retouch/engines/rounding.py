"""Estimates how much of an edit rounding will lose."""

import torch

from retouch.engines.expression import Expression, part
from retouch.formula.dtypes import typed
from retouch.stores.values import Value, boxes

SAMPLE, PLACES = 4096, 3  # elements in a row, at this many places along the first axis


def lost_to_rounding(target: Value, value: Value) -> tuple[float, float] | None:
    """Of the elements that a formula changes in float64: how many stay as they are, and of how many."""
    if not isinstance(value, Expression) or not target.dtype.is_floating_point or not target.numel:
        return None
    dtypes = tuple(operand.dtype for operand in value.operands)
    program = typed(value.program.steps, dtypes, value.device.type != "mps")
    exact, target = (
        Expression(program, value.operands, value.shape, value.device).ready(),
        target.ready(),
    )
    first = next(boxes(target.shape, SAMPLE))
    rows = first[0].stop if first else 1
    last = target.shape[0] - rows if first else 0
    lost = meant = seen = 0
    for start in {last * n // (PLACES - 1) for n in range(PLACES)}:
        box = (slice(start, start + rows, 1), *first[1:]) if first else ()
        old, new = target.piece(box), part(exact, box)
        moves = new != old.to(new.dtype)
        lost += int(
            torch.count_nonzero(moves & (new.to(old.dtype).to(new.dtype) == old.to(new.dtype)))
        )
        meant += int(torch.count_nonzero(moves))
        seen += old.numel()
    return lost * target.numel / seen, meant * target.numel / seen
