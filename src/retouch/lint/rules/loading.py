"""Loads that fail without a word: RT008 and RT009."""

import ast

from retouch.lint.scopes import Function, Scope, Step
from retouch.lint.syntax import (
    is_constant,
    is_displayed,
    keyword,
    name_of,
    receiver,
    text,
)
from retouch.lint.tensors import once
from retouch.lint.verdict import Verdict

_HOOK = "_load_from_state_dict"


def skips_parent(step: Step) -> Verdict | None:
    """RT008."""
    node = step.node
    if not (isinstance(node, Function) and node.name == _HOOK and step.scope.bases):
        return None
    inside = [*ast.walk(node)]
    if isinstance(node.body[-1], ast.Raise):
        return None
    if any(isinstance(n, ast.Attribute) and n.attr == _HOOK for n in inside):
        return None
    given = node.args
    names = [argument.arg for argument in given.args[1:]]
    if any(name_of(receiver(n, "append", "extend")) in names[4:] for n in inside):
        return None  # it reports missing keys itself, so it replaces the parent on purpose
    names += [f"{star}{a.arg}" for star, a in (("*", given.vararg), ("**", given.kwarg)) if a]
    return Verdict(
        "without the parent's method, this module's other tensors are not loaded or checked",
        f"super().{_HOOK}({', '.join(names)})",
    )


def ignored_keys(step: Step) -> Verdict | None:
    """RT009."""
    match step.node:
        case ast.Expr(ast.Call() as call) | ast.Assign([ast.Name("_")], ast.Call() as call):
            model = receiver(call, "load_state_dict")
        case _:
            return None
    if not model or not is_constant(keyword(call, "strict") or [*call.args, None, None][1], False):
        return None
    if is_displayed(step.node) or _compares_keys(step.scope):
        return None
    source = call.args[0] if call.args else keyword(call, "state_dict")
    return Verdict(
        "strict=False skips keys that do not match, and the result that lists them is dropped",
        f"missing, unexpected = {text(call)}; assert not unexpected, (missing, unexpected)",
        f"rt.load({text(model)}, {text(source) if source else '...'}, keep=[...], unused=[...])",
    )


@once
def _compares_keys(scope: Scope) -> bool:
    return any("unexpected" in name for name in scope.bindings)
