"""What the calling statement goes on to do, read from its bytecode.

Python tells an object nothing about the statement around a call, yet two kinds lose data:
`a[i], a[j] = a[j], a[i]` and `a[mask].zero_()`. Whatever is not recognised here counts as neither.
"""

import dis
import re
import sys
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_FILLERS = {"EXTENDED_ARG", "NOP", "KW_NAMES"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_ITEM_STORES = {"STORE_SUBSCR", "STORE_SLICE", "STORE_DATA"}
_ITEM_LOADS = {"BINARY_SUBSCR", "BINARY_SLICE", "[]"}
_DROPS = {"POP_TOP", "PRINT_EXPR", "INTRINSIC_PRINT"}
_OVERRIDES = "__torch_function__", "Guard.__setattr__"
_INITIALISER = re.compile(r"(\w*(normal|uniform)|constant|ones|zeros|eye|dirac|orthogonal|sparse)_")


class _Step(NamedTuple):
    offset: int
    kind: str
    name: object
    effect: int  # on the height of the stack


class Site(NamedTuple):
    """One place in a function or script."""

    last_store: int  # the offset of the statement's last `x[i] = ...`, if that is still to come
    loses_result: bool  # whether the result is written to in place, and then dropped


_known: dict[int, tuple[list[_Step], dict[int, Site]]] = {}  # by the id of the code


def caller() -> FrameType:
    """The frame that called the calling function, beyond any of torch's overrides."""
    frame = sys._getframe(1)  # noqa: SLF001
    while frame.f_back and (frame := frame.f_back).f_code.co_qualname.endswith(_OVERRIDES):
        pass
    return frame


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and all that called it."""
    while frame:
        yield frame
        frame = frame.f_back


def site_of(frame: FrameType) -> Site:
    """Where a frame stands now."""
    code, offset = frame.f_code, frame.f_lasti
    if id(code) not in _known:
        _known[id(code)] = list(_steps(dis.get_instructions(code))), {}
        weakref.finalize(code, _known.pop, id(code), None)
    steps, sites = _known[id(code)]
    if offset not in sites:
        at = bisect_right(steps, offset, key=lambda step: step.offset)
        last = _last_store(steps, at) if steps[at - 1].kind in _ITEM_STORES else 0
        sites[offset] = Site(last, _loses_result(steps, at))
    return sites[offset]


def _steps(instructions: Iterator[dis.Instruction]) -> Iterator[_Step]:
    """The instructions, without what differs between versions of Python."""
    begun = None
    for op in instructions:
        offset, kind, effect = op.offset, op.opname, dis.stack_effect(op.opcode, op.arg)
        if kind == "PRECALL":  # with the CALL after it, one call
            begun = offset, effect
            continue
        if kind in ("BINARY_OP", "CALL_INTRINSIC_1"):
            kind = op.argrepr
        elif (kind, op.argval) == ("STORE_ATTR", "data"):
            kind = "STORE_DATA"
        elif kind.startswith("CALL"):
            kind = "CALL"
            if begun:
                offset, effect, begun = begun[0], begun[1] + effect, None
        elif op.opcode in _JUMPS or kind.startswith(("RETURN", "RAISE", "RERAISE")):
            kind = "JUMP"
        if kind not in _FILLERS:
            yield _Step(offset, kind, op.argval, effect)


def _ahead(steps: list[_Step], at: int) -> Iterator[tuple[int, _Step, int]]:
    """The steps that are sure to follow, each with the stack's height after it."""
    height = 0
    for n in range(at, len(steps)):
        if steps[n].kind == "JUMP":
            return
        height += steps[n].effect
        yield n, steps[n], height


def _last_store(steps: list[_Step], at: int) -> int:
    """A store belongs to the same statement if it takes a value that is on the stack already."""
    last = lowest = 0
    for _, step, height in _ahead(steps, at):
        if step.kind in _ITEM_STORES:
            if height >= lowest:
                break
            last = step.offset
        lowest = min(lowest, height)
    return last


def _loses_result(steps: list[_Step], at: int) -> bool:
    """Follow the result, which lies at height 0, through `.method()` and `[index]`."""
    name, written, chained = "", False, at
    for n, step, height in _ahead(steps, at):
        if step.kind in _ATTRIBUTES and height == step.effect:
            name, written = str(step.name), False
        elif step.kind.startswith("STORE"):
            # Is it the container? `x[i] += 1` swaps, and takes less.
            return step.kind in _ITEM_STORES and height == -2 + (steps[n - 1].kind == "SWAP")
        elif height > 0:
            continue
        elif height == 0 and (step.kind == "CALL" or step.kind in _ITEM_LOADS):
            written = step.kind == "CALL" and _is_in_place(name)
        elif step.kind == "CALL":
            return steps[n + 1].kind in _DROPS and _follows_initialiser(steps, chained)
        else:
            return written and step.kind in _DROPS
        chained = n + 1
    return False


def _is_in_place(name: object) -> bool:
    return isinstance(name, str) and name.endswith("_") and not name.startswith("_")


def _follows_initialiser(steps: list[_Step], end: int) -> bool:
    """Whether the expression that ends here is the first argument of `init.something_(...)`."""
    height = 0
    while height < 1 and end:
        end -= 1
        height += steps[end].effect
    before = [step.name for step in steps[max(end - 3, 0) : end] if step.kind != "PUSH_NULL"]
    return (
        height == 1 and before[-2:-1] == ["init"] and bool(_INITIALISER.fullmatch(str(before[-1])))
    )
