"""The dtype that each step of a program runs in."""

from functools import lru_cache, reduce
from typing import NamedTuple

import torch

from retouch.base.errors import RetouchTypeError
from retouch.base.tables import dtype_name
from retouch.formula.nodes import Steps
from retouch.formula.ops import OPERATIONS

BOOL, INTEGER, FLOAT, COMPLEX = range(4)


def kind(dtype: torch.dtype) -> int:
    """BOOL, INTEGER, FLOAT or COMPLEX."""
    if dtype.is_floating_point:
        return FLOAT
    return COMPLEX if dtype.is_complex else BOOL if dtype == torch.bool else INTEGER


def widest(*dtypes: torch.dtype) -> torch.dtype:
    """A dtype that holds all of these. Torch cannot promote the 8-bit floats."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    usual = (torch.float32 if d.itemsize == 1 and d.is_floating_point else d for d in dtypes)
    return reduce(torch.promote_types, usual)


class Typed(NamedTuple):
    """Steps, with the dtype that each one's arguments are converted to, and the result's."""

    steps: Steps
    dtypes: tuple[torch.dtype, ...]
    result: torch.dtype


@lru_cache(maxsize=1024)
def typed(steps: Steps, operands: tuple[torch.dtype, ...], double: bool) -> Typed:
    """Type a program: floats run in float32, or float64 if `double`, and integers in int64."""
    if steps and torch.float4_e2m1fn_x2 in operands:
        raise RetouchTypeError("packed 4-bit floats can be copied, but take no arithmetic.")
    floats = (torch.float64, torch.complex128) if double else (torch.float32, torch.complex64)
    by_kind = (torch.bool, torch.int64, *floats)
    kinds, dtypes = [kind(dtype) for dtype in operands], []
    for name, args in steps:
        rule = OPERATIONS[name].kind
        given = [kinds[i] for i in args]
        if rule == "select" and given.pop(0) != BOOL:
            raise RetouchTypeError("the condition of rt.where must be boolean, as in mask != 0.")
        widest = max(*given, {"arithmetic": INTEGER, "real": FLOAT}.get(rule, BOOL))
        if rule == "logic" and widest > INTEGER:
            raise RetouchTypeError(
                f"& | ~ need booleans, not {dtype_name(by_kind[widest])}. "
                "Put comparisons in brackets: (w > 0) & (w < 1)."
            )
        if widest == COMPLEX and name in ("lt", "le", "gt", "ge"):
            raise RetouchTypeError("complex numbers have no order; compare abs(w).")
        dtypes.append(by_kind[widest])
        kinds.append(BOOL if rule == "compare" else min(widest, FLOAT) if name == "abs" else widest)
    return Typed(steps, tuple(dtypes), by_kind[kinds[-1]])
