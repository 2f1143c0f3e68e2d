"""The one table of element-wise operations that both engines read."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

# arithmetic: in the widest argument type, at least int64.  real: the same, at least float32.
# compare: gives bool.  logic: on bools or integers.  select: a bool, then two values.
Kind = Literal["arithmetic", "real", "compare", "logic", "select"]


class Operation(NamedTuple):
    """`eager` takes tensors. `emit` takes an LLVM builder and vectors; None if it cannot fuse."""

    kind: Kind
    eager: Callable[..., Tensor]
    emit: Callable[..., Any] | None


def _compare(eager: Callable[..., Tensor], symbol: str) -> Operation:
    # NaN is unequal to everything, and fails every other comparison.
    how = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    return Operation("compare", eager, lambda b, x, y: getattr(b, how)(symbol, x, y))


def _emit_sign(b: Any, x: Any) -> Any:
    above, below = (b.uitofp(b.fcmp_ordered(s, x, x.type(None)), x.type) for s in "><")
    return b.fsub(above, below)


def _sqrt(x: Tensor) -> Tensor:
    # The CPU's vector library can be off by one unit; through float64 the result is the exact one.
    return x.double().sqrt().float() if x.is_cpu and x.dtype == torch.float32 else x.sqrt()


OPERATIONS: dict[str, Operation] = {
    "add": Operation("arithmetic", torch.add, lambda b, x, y: b.fadd(x, y)),
    "sub": Operation("arithmetic", torch.sub, lambda b, x, y: b.fsub(x, y)),
    "mul": Operation("arithmetic", torch.mul, lambda b, x, y: b.fmul(x, y)),
    "div": Operation("real", torch.div, lambda b, x, y: b.fdiv(x, y)),
    "pow": Operation("real", torch.pow, None),
    "sqrt": Operation("real", _sqrt, lambda b, x: b.intrinsic("sqrt", x)),
    "erfinv": Operation("real", torch.erfinv, None),
    "neg": Operation("arithmetic", torch.neg, lambda b, x: b.fneg(x)),
    "abs": Operation("arithmetic", torch.abs, lambda b, x: b.intrinsic("fabs", x)),
    "sign": Operation("arithmetic", torch.sgn, _emit_sign),
    "eq": _compare(torch.eq, "=="),
    "ne": _compare(torch.ne, "!="),
    "lt": _compare(torch.lt, "<"),
    "le": _compare(torch.le, "<="),
    "gt": _compare(torch.gt, ">"),
    "ge": _compare(torch.ge, ">="),
    "and": Operation("logic", torch.bitwise_and, lambda b, x, y: b.and_(x, y)),
    "or": Operation("logic", torch.bitwise_or, lambda b, x, y: b.or_(x, y)),
    "not": Operation("logic", torch.bitwise_not, lambda b, x: b.not_(x)),
    "where": Operation("select", torch.where, lambda b, c, x, y: b.select(c, x, y)),
}
