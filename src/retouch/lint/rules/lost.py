"""Writes that never reach the model: RT001, RT002, RT007 and RT010."""

import ast
import re
from collections.abc import Iterator

from retouch.lint.scopes import Scope, Step, Use
from retouch.lint.syntax import assignments, chain, end, keyword, name_of, receiver, start, text
from retouch.lint.tensors import (
    CONVERSIONS,
    TWINNED,
    is_loop_parameter,
    is_weight,
    once,
    state_dict_owner,
)
from retouch.lint.verdict import Verdict, without_grad

_OPTIMIZER = re.compile(r"\w*(Adam|SGD|RMSprop|Rprop|Ada(grad|delta|factor)|LBFGS|Lion|Muon)\w*")
_TRAINABLE = re.compile(
    r"Parameter|(Lazy)?(Linear|Conv\w*d)|Bilinear|Embedding(Bag)?|\w*Norm(\dd)?|(LSTM|GRU|RNN)(Cell)?"
    r"|MultiheadAttention|Transformer\w*|PReLU"
)


def state_dict_key(step: Step) -> Verdict | None:
    """RT001."""
    message = "this changes a dict that state_dict() just made, not the model"
    if isinstance(step.node, ast.Expr) and isinstance(call := step.node.value, ast.Call):
        if (model := _throwaway(receiver(call, "update"), step)) and call.args:
            merged = f"{{**{text(model)}.state_dict(), **{text(call.args[0])}}}"
            return Verdict(message, f"{text(model)}.load_state_dict({merged})")
    for target, value in assignments(step.node):
        if isinstance(target, ast.Subscript) and (model := _throwaway(target.value, step)):
            new = text(value) if value else "..."
            return Verdict(
                message,
                f"{text(target)}.copy_({new})",
                f"rt.weights({text(model)})[{text(target.slice)}] = {new}",
            )
    return None


def _throwaway(state: ast.expr | None, step: Step) -> ast.expr | None:
    """The model, if `state` is its state dict and nothing reads that after this statement."""
    if not isinstance(state, ast.Name):
        return state_dict_owner(state)
    scope, name = step.scope, state.id
    origin = scope.origin(name, step)
    model = origin and origin[0].scope is scope and state_dict_owner(origin[1])
    if not (origin and model) or scope.shares(name):
        return None
    if (key := (_throwaway, name, origin[0])) not in scope.memo:
        reads = [u for u in scope.uses_after(name, origin[0]) if not _is_idle(u, name)]
        escapes = not all(map(_only_looks, reads)) or _read_by_functions(name, scope)
        scope.memo[key] = None if escapes else max((start(u.node) for u in reads), default=(0, 0))
    last_read = scope.memo[key]
    return model if isinstance(last_read, tuple) and last_read < start(step.node) else None


def _read_by_functions(name: str, scope: Scope) -> bool:
    return any(name in inner.uses and name not in inner.bindings for inner in scope.inner)


def _is_idle(use: Use, name: str) -> bool:
    """Printing a dict, or working out its next entry, carries nothing to the model."""
    stores = [t.value for t, _ in assignments(use.statement) if isinstance(t, ast.Subscript)]
    updated = receiver(getattr(use.statement, "value", None), "update")
    return use.printed or name in map(text, filter(None, [*stores, updated]))


def _only_looks(use: Use) -> bool:
    if isinstance(use.parent, ast.Attribute | ast.Call):
        return name_of(use.parent) in ("items", "keys", "values", "get", "len", "list", "sorted")
    return isinstance(use.parent, ast.Subscript | ast.Compare | ast.For | ast.comprehension)


def loop_variable(step: Step) -> Verdict | None:
    """RT002."""
    for target, value in assignments(step.node) if step.loops else ():
        if isinstance(target, ast.Name) and value and is_loop_parameter(target.id, step):
            if is_lost(name := target.id, step):
                fix = without_grad(f"{name}.copy_({text(value)})", step)
                if text(receiver(value, *CONVERSIONS) or value) == name != text(value):
                    fix = f"model.{text(value).removeprefix(name + '.')}"
                return Verdict(
                    f"this rebinds the name {name}, and leaves the parameter as it was", fix
                )
    return None


def is_lost(name: str, step: Step) -> bool:
    """Whether a name's new value is only printed, or worked on further under the same name."""
    for use in step.scope.uses_after(name, step):
        origin = step.scope.origin(name, Step(use.statement, step.scope, ()))
        if origin and isinstance(origin[0].node, ast.For) and origin[0].node not in step.loops:
            continue  # another loop's variable
        if not use.printed:
            again = name in (text(target) for target, _ in assignments(use.statement))
            return again and is_lost(name, Step(use.statement, step.scope, step.blocks))
    return not step.scope.shares(name)


def dropped_result(step: Step) -> Verdict | None:
    """RT007."""
    node = step.node
    if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
        return None
    method, tensor, arguments = name_of(call), receiver(call), call.args
    if name_of(tensor) == "torch" and arguments:
        tensor, *arguments = arguments
    if not tensor or (method not in TWINNED and method not in CONVERSIONS) or keyword(call, "out"):
        return None
    if not is_weight(tensor, step) or any("aises" in name_of(c) for c in step.contexts):
        return None
    given = ", ".join(map(text, [*arguments, *call.keywords]))
    if method in CONVERSIONS:
        return Verdict(
            f".{method}() returns a new tensor, which is dropped", f"model.{method}({given})"
        )
    absent = method in ("copy", "fill", "zero", "normal", "uniform", "fill_diagonal")
    return Verdict(
        f"tensors have no .{method}(); the in-place method ends in an underscore"
        if absent
        else f".{method}() returns a new tensor, which is dropped",
        without_grad(f"{text(tensor).removesuffix('.data')}.{method}_({given})", step),
    )


def after_optimizer(step: Step) -> Verdict | None:
    """RT010."""
    scope = step.scope
    for target, value in assignments(step.node):
        if not (
            isinstance(value, ast.Call) and not isinstance(target, ast.Name) and _trains(value)
        ):
            continue
        for model in map(text, chain(target)):
            built = [b for b in _optimizers(scope).get(model, ()) if not b[0].excludes(step)]
            if not built or start(built[-1][0].node) > start(step.node):
                continue
            made, name = built[-1]
            if scope.origin(model, made) != scope.origin(model, step) or _is_mended(name, step):
                continue
            return Verdict(
                f"{name} was built before this, so it will not train the new {text(target)}",
                f"{text(step.node)}; {text(made.node)}",
                f"to keep its state, rt.resize({model}, {{name: shape}}, {name})",
            )
    return None


def _trains(call: ast.Call) -> bool:
    if name_of(call) == "Sequential" or name_of(call) in CONVERSIONS:
        return any(_trains(n) for n in (*call.args, receiver(call)) if isinstance(n, ast.Call))
    flag = keyword(call, "requires_grad")
    return bool(_TRAINABLE.fullmatch(name_of(call))) and (not flag or text(flag) != "False")


def _is_mended(name: str, step: Step) -> bool:
    """Whether the optimizer is rebuilt or told of the new tensors below, or is done with."""
    scope, root = step.scope, name.partition(".")[0]
    if any(start(s.node) > end(step.node) for s, _ in scope.bindings.get(name, ())):
        return True
    later = [text(use.statement) for use in scope.uses_after(root, step)]
    if any(re.search(r"add_param_group|param_groups.*['\"]params", line) for line in later):
        return True
    return not (later or step.loops or root != name)


@once
def _optimizers(scope: Scope) -> dict[str, list[tuple[Step, str]]]:
    """For each model, the statements that build an optimizer over it, and their targets."""
    found: dict[str, list[tuple[Step, str]]] = {}
    for name, bound in scope.bindings.items():
        for step, value in bound:
            for model in _optimized(value):
                found.setdefault(model, []).append((step, name))
    return {model: sorted(built, key=lambda b: start(b[0].node)) for model, built in found.items()}


def _optimized(value: ast.expr | None) -> Iterator[str]:
    if isinstance(value, ast.Call) and _OPTIMIZER.fullmatch(name_of(value)):
        owners = (receiver(node, "parameters", "named_parameters") for node in ast.walk(value))
        yield from map(text, filter(None, owners))
