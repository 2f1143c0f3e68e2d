"""Backups and loads that fail without a word: RT006, RT008 and RT009."""

import ast
import re

from retouch.lint.scopes import Function, Step, Use
from retouch.lint.syntax import assignments, is_constant, keyword, name_of, receiver, start, text
from retouch.lint.tensors import aliased, is_parameter, state_dict_owner, yields_parameters
from retouch.lint.verdict import Verdict

_BACKUP = re.compile(r"(?<![a-z])(best|backup|snapshot)", re.IGNORECASE)
_EARLIER = re.compile(r"(?<![a-z])(old|orig|prev|init|saved|before)", re.IGNORECASE)
_HOOK = "_load_from_state_dict"


def uncopied_backup(step: Step) -> Verdict | None:
    """RT006."""
    for target, value in assignments(step.node):
        if isinstance(value, ast.Call | ast.Attribute | ast.ListComp | ast.DictComp):
            if verdict := _of_state(target, value, step) or _of_tensors(target, value, step):
                return verdict
    return None


def _shallow(value: ast.expr) -> ast.expr:
    """The dict behind a copy that shares its tensors."""
    match value:
        case ast.Call(_, [inner]) if name_of(value) in ("dict", "OrderedDict", "copy"):
            return inner
        case ast.DictComp(_, item, [ast.comprehension(ast.Tuple([_, ast.Name(name)]), source)]):
            if text(aliased(item) or item) == name:
                return receiver(source, "items") or value
    return receiver(value, "copy") or value


def _of_state(target: ast.expr, value: ast.expr, step: Step) -> Verdict | None:
    model = state_dict_owner(_shallow(value))
    # A scheduler's or scaler's state holds numbers, which do not change under it.
    if not model or re.search(r"sched|scaler|sampler|loader|super\(", text(model), re.IGNORECASE):
        return None
    name, scope = text(target), step.scope
    uses = [*scope.uses_after(name, step)] if isinstance(target, ast.Name) else []
    reloaded = any(
        text(receiver(call) or call) == text(model)
        and call.args
        and text(call.args[0]) == name
        and start(load.node) > start(step.node)
        and not load.excludes(step)
        and scope.origin(text(model), load) == scope.origin(text(model), step)
        for load, call in scope.calls.get("load_state_dict", ())
    )
    block = step.blocks[-1][0] if step.blocks else None
    saved_at_once = uses and all(u.statement in getattr(block, "body", scope.body) for u in uses)
    kept = _BACKUP.search(name) and not saved_at_once
    if not (kept or (reloaded and all(map(_restores, uses)))):
        return None
    return Verdict(
        f"{name} shares its tensors with {text(model)}, so it follows every later change",
        f"{name} = copy.deepcopy({text(model)}.state_dict())",
        f"{name} = rt.snapshot({text(model)})" * (not re.search("opt", text(model))),
    )


def _restores(use: Use) -> bool:
    """Whether a read is sure to leave the dict as it is."""
    whole = isinstance(use.parent, ast.Call) and name_of(use.parent) in ("load_state_dict", "save")
    return whole or use.printed


def _of_tensors(target: ast.expr, value: ast.expr, step: Step) -> Verdict | None:
    item = value.elt if isinstance(value, ast.ListComp) else value
    item = value.value if isinstance(value, ast.DictComp) else item
    if not (tensor := aliased(item)):
        return None
    name, scope = text(target), step.scope
    if any(key.endswith(".data") for key in scope.bindings):
        return None  # the old memory is kept whole when `.data` is pointed elsewhere
    if isinstance(value, ast.ListComp | ast.DictComp):
        loop = value.generators[-1]
        named = _BACKUP.search(name) or _EARLIER.search(name)
        kept = bool(named) and yields_parameters(text(tensor), loop.target, loop.iter)
    elif not is_parameter(tensor, step):
        return None
    else:
        kept = bool(_BACKUP.search(name)) or _meets_again(name, text(tensor), step)
    if not kept:
        return None
    return Verdict(
        f"{name} shares its memory with the parameter, so it follows every later change",
        f"{name} = {text(value).replace(text(item), f'{text(tensor)}.detach().clone()', 1)}",
    )


def _meets_again(name: str, tensor: str, step: Step) -> bool:
    """Whether an alias is later copied back into its tensor, or compared with it."""
    for use in step.scope.uses_after(name, step):
        match parent := use.parent:
            case ast.Call(_, arguments) if name_of(parent) in ("copy_", "equal", "allclose"):
                others = [receiver(parent), *arguments]
            case ast.BinOp(left, ast.Sub(), right) | ast.Compare(
                left, [ast.Eq() | ast.NotEq()], [right]
            ):
                others = [left, right]
            case _:
                continue
        if tensor in (text(aliased(other) or other) for other in others if other):
            return step.scope.origin(tensor, step) == step.scope.origin(
                tensor, Step(use.statement, step.scope, ())
            )
    return False


def skips_parent(step: Step) -> Verdict | None:
    """RT008."""
    node, owner = step.node, step.scope.definition
    if not (isinstance(node, Function) and node.name == _HOOK and owner):
        return None
    inside = [*ast.walk(node)]
    if not getattr(owner.node, "bases", None) or isinstance(node.body[-1], ast.Raise):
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
    if any("unexpected" in name for name in step.scope.bindings):
        return None  # the function compares the keys itself
    source = call.args[0] if call.args else keyword(call, "state_dict")
    return Verdict(
        "strict=False skips keys that do not match, and the result that lists them is dropped",
        f"missing, unexpected = {text(call)}; assert not unexpected, (missing, unexpected)",
        f"rt.load({text(model)}, {text(source) if source else '...'}, keep=[...], unused=[...])",
    )
