"""Inert stand-ins for the classes that a pickle names, so that `weights_only=True` can read it."""

import pickletools
from collections import OrderedDict
from typing import IO, Any

import numpy as np

from retouch.base import private


class StandIn:
    """Keeps what the pickle gives it, and does nothing."""

    named = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any) -> "StandIn":  # noqa: D102
        made = super().__new__(cls)
        made.args = args
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state


def stand_in(name: str, uses: set[str]) -> type:
    """A class for `name`. Torch fills only real dicts and lists, so those it must return."""
    body: dict[str, Any] = {"named": name}
    if uses & {"SETITEM", "SETITEMS"}:
        body["__new__"] = lambda cls, *args: OrderedDict()
    elif uses & {"APPEND", "APPENDS"}:
        body["__new__"] = lambda cls, *args: []
    return type("StandIn", (StandIn,), body)


def globals_used(stream: IO[bytes]) -> dict[str, set[str]]:
    """Each global of one pickle, with the opcodes that act on its instances. Runs nothing."""
    uses: dict[str, set[str]] = {}
    stack: list[str | None] = []  # the global that each object comes from
    marks: list[int] = []
    memo: dict[Any, str | None] = {}
    for op, arg, _ in pickletools.genops(stream):
        if op.name == "GLOBAL":
            stack.append(name := private.global_name(*str(arg).split(" ", 1)))
            uses.setdefault(name, set())
        elif op.name == "MARK":
            marks.append(len(stack))
        elif op.name.endswith("PUT"):
            memo[arg] = stack[-1]
        elif op.name.endswith("GET"):
            stack.append(memo.get(arg))
        else:
            before = op.stack_before
            if pickletools.markobject in before:
                del stack[marks.pop() :]
                before = before[: before.index(pickletools.markobject)]
            taken = [stack.pop() for _ in before]
            keeps = op.name.startswith(("REDUCE", "NEWOBJ", "BUILD", "SETITEM", "APPEND"))
            origin = taken[-1] if keeps else None
            if origin:
                uses[origin].add(op.name)
            stack += [origin] * len(op.stack_after)
    return uses


def as_array(item: StandIn) -> "np.ndarray[Any, Any] | None":
    """The numbers behind a pickled NumPy array, or None for anything else."""
    if not (item.named.startswith("numpy.") and item.named.endswith("._reconstruct")):
        return None
    try:
        _, shape, kind, fortran, data = item.state
        dtype = np.dtype(str(kind.args[0])).newbyteorder(kind.state[1])
        array = np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
    except (TypeError, ValueError, AttributeError, IndexError):
        return None
    return array if dtype.kind in "biufc" else None


def holds_stand_in(item: Any, depth: int = 0) -> bool:
    """Whether some object in a container was replaced."""
    if depth > 32 or not isinstance(item, dict | list | tuple):
        return depth > 32 or isinstance(item, StandIn)
    parts = item.values() if isinstance(item, dict) else item
    return any(holds_stand_in(part, depth + 1) for part in parts)
