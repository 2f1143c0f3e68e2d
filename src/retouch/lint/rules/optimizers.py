"""Parameters that an optimizer never hears of: RT010."""

import ast
import re
from collections.abc import Iterator

from retouch.lint.reads import Use
from retouch.lint.scopes import Scope, Step, last_beside
from retouch.lint.syntax import assignments, chain, end, keyword, name_of, receiver, start, text
from retouch.lint.tensors import CONVERSIONS, once
from retouch.lint.verdict import Verdict

_OPTIMIZER = re.compile(r"\w*(Adam|SGD|RMSprop|Rprop|Ada(grad|delta|factor)|LBFGS|Lion|Muon)\w*")
_TRAINABLE = re.compile(
    r"Parameter|(Lazy)?(Linear|Conv\w*d)|Bilinear|Embedding(Bag)?|\w*Norm(\dd)?|(LSTM|GRU|RNN)(Cell)?"
    r"|MultiheadAttention|Transformer\w*|PReLU"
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
            built = _optimizers(scope).get(model, [])
            made, name = last_beside(built, len(built), step) or (step, "")
            if start(made.node) >= start(step.node) or _is_mended(name, step):
                continue
            if _creation(model, made) is not _creation(model, step):
                continue
            return Verdict(
                f"{name} was built before this, so it will not train the new {text(target)}",
                _reordered(step, made),
                f"to keep its state, rt.resize({model}, {{name: shape}}, {name})",
            )
    return None


def _reordered(step: Step, made: Step) -> str:
    """The statement, then the optimizer's, with any list of parameters made again between."""
    lists = [origin.node for origin, _ in _parameter_lists(made)]
    return "; ".join(map(text, [step.node, *lists, made.node]))


def _creation(model: str, step: Step) -> Step | None:
    """Where a model was made; `model = model.to(device)` keeps the same one."""
    origin = step.scope.origin(model, step)
    return _creations(origin[0].scope, model)[origin[0]] if origin else None


@once
def _creations(scope: Scope, model: str) -> dict[Step, Step | None]:
    found: dict[Step, Step | None] = {}
    for step, value in scope.bindings[model]:
        found[step] = step
        if (moved := receiver(value, *CONVERSIONS, "train", "eval")) and text(moved) == model:
            origin = scope.origin(model, step)
            found[step] = found[origin[0]] if origin else None
    return found


def _trains(call: ast.Call) -> bool:
    if name_of(call) == "Sequential" or name_of(call) in CONVERSIONS:
        return any(_trains(n) for n in (*call.args, receiver(call)) if isinstance(n, ast.Call))
    flag = keyword(call, "requires_grad")
    return bool(_TRAINABLE.fullmatch(name_of(call))) and (not flag or text(flag) != "False")


def _is_mended(name: str, step: Step) -> bool:
    """Whether the optimizer is rebuilt or told of the new tensors below, or is done with."""
    scope, root = step.scope, name.partition(".")[0]
    if start(scope.bindings[name][-1][0].node) > end(step.node):
        return True
    later = scope.uses_after(root, step)
    return bool(later.where(_adds_parameters)) or not (later or step.loops or root != name)


def _adds_parameters(use: Use) -> bool:
    return bool(re.search(r"add_param_group|param_groups.*['\"]params", text(use.statement)))


@once
def _optimizers(scope: Scope) -> dict[str, list[tuple[Step, str]]]:
    """For each model, the statements that build an optimizer over it, and their targets."""
    found: dict[str, list[tuple[Step, str]]] = {}
    for name, bound in scope.bindings.items():
        for step, value in bound:
            for model in _optimized(step, value):
                found.setdefault(model, []).append((step, name))
    return {model: sorted(built, key=lambda b: start(b[0].node)) for model, built in found.items()}


def _optimized(step: Step, value: ast.expr | None) -> Iterator[str]:
    if isinstance(value, ast.Call) and _OPTIMIZER.fullmatch(name_of(value)):
        for source in value, *(listed for _, listed in _parameter_lists(step)):
            yield from _models_in(source)


def _parameter_lists(step: Step) -> Iterator[tuple[Step, ast.expr]]:
    """Where the names that a statement reads were filled from a model's parameters."""
    names = [node for node in ast.walk(step.node) if isinstance(node, ast.Name)]
    for name in dict.fromkeys(node.id for node in names if isinstance(node.ctx, ast.Load)):
        made, value = step.scope.origin(name, step) or (step, None)
        if value and not _OPTIMIZER.fullmatch(name_of(value)) and _models_in(value):
            yield made, value


def _models_in(value: ast.expr) -> list[str]:
    owners = (receiver(node, "parameters", "named_parameters") for node in ast.walk(value))
    return [text(owner) for owner in owners if owner]
