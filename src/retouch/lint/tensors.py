"""What an expression is, as far as the code around it shows."""

import ast
import re
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, cast

from retouch.lint.scopes import Scope, Step
from retouch.lint.syntax import (
    assignments,
    is_constant,
    keyword,
    name_of,
    receiver,
    text,
    unindexed,
)

P = ParamSpec("P")
T = TypeVar("T")

# Tensor methods with a twin that works in place, and the ones that exist only in place.
TWINNED = frozenset(
    [
        "abs",
        "add",
        "addcdiv",
        "addcmul",
        "addmm",
        "clamp",
        "clamp_max",
        "clamp_min",
        "clip",
        "copy",
        "div",
        "exp",
        "fill",
        "fill_diagonal",
        "index_add",
        "index_copy",
        "index_fill",
        "index_put",
        "lerp",
        "log",
        "masked_fill",
        "masked_scatter",
        "mul",
        "nan_to_num",
        "neg",
        "normal",
        "pow",
        "renorm",
        "round",
        "scatter",
        "scatter_add",
        "sign",
        "sqrt",
        "sub",
        "tril",
        "triu",
        "uniform",
        "zero",
    ]
)
IN_PLACE = frozenset(f"{name}_" for name in (*TWINNED, "bernoulli", "random", "exponential"))
CONVERSIONS = ("to", "type", "type_as", "half", "float", "double", "bfloat16", "cuda", "cpu")
_WEIGHT = re.compile(r"(in_proj_)?(weight|bias)(_(ih|hh)(_l\d+)?|_orig|_[gv])?")
_LAYERS = re.compile(r"mod|child|layer|block|net|head|conv|lin|fc|norm|bn|self")
_LAYER_CLASS = re.compile(r"Linear|Conv|Embedding|Norm|LSTM|GRU|RNN|Attention")
_VIEWS = ("view", "view_as", "narrow", "t", "transpose", "diagonal", "flatten")
_MOST_HOPS = 8


def once(function: Callable[Concatenate[Scope, P], T]) -> Callable[Concatenate[Scope, P], T]:
    """Work a fact about a scope out only once."""

    def cached(scope: Scope, /, *arguments: P.args, **_: P.kwargs) -> T:
        if (key := (function, arguments)) not in scope.memo:
            scope.memo[key] = function(scope, *arguments, **_)
        return cast(T, scope.memo[key])

    return cached


@once
def imports_torch(top: Scope) -> bool:
    """Whether a file imports torch, or something from it."""
    imports = (s.node for s in top.all_steps() if isinstance(s.node, ast.Import | ast.ImportFrom))
    return any(re.search(r"torch|transformers|lightning|fastai", text(node)) for node in imports)


@once
def calls_on(scope: Scope, method: str) -> dict[str, list[tuple[Step, ast.Call]]]:
    """A scope's calls of a method, by what they call it on."""
    found: dict[str, list[tuple[Step, ast.Call]]] = {}
    for step, call in scope.calls.get(method, ()):
        found.setdefault(text(receiver(call) or call), []).append((step, call))
    return found


def yields_parameters(name: str, target: ast.expr, source: ast.expr) -> bool:
    """Whether `for target in source` sets `name` to each of a model's parameters."""
    called, parts = name_of(source), target.elts if isinstance(target, ast.Tuple) else []
    if not isinstance(source, ast.Call):
        return False
    if called in ("list", "tuple", "reversed", "tqdm", "filter") and source.args:
        return yields_parameters(name, target, source.args[-1])
    if called == "enumerate" and len(parts) == 2 and source.args:
        return yields_parameters(name, parts[1], source.args[0])
    if called == "zip":
        return any(yields_parameters(name, *p) for p in zip(parts, source.args, strict=False))
    if called == "named_parameters" and len(parts) == 2:
        target, called = parts[1], "parameters"
    return called == "parameters" and isinstance(target, ast.Name) and target.id == name


def parameter_loop(name: str, step: Step, state_dicts: bool = False) -> ast.expr | None:
    """What a running loop takes a name from, if that is a model's parameters."""
    origin = step.scope.origin(name, step)
    if not (origin and isinstance(loop := origin[0].node, ast.For) and loop in step.loops):
        return None
    source = _resolved(loop.iter, origin[0])
    if state_dicts and (state := receiver(source, "items", "values")):
        target = loop.target.elts[-1] if isinstance(loop.target, ast.Tuple) else loop.target
        if text(target) == name and state_dict_owner(_resolved(state, origin[0])):
            return source
    return source if yields_parameters(name, loop.target, source) else None


def _resolved(node: ast.expr, step: Step) -> ast.expr:
    origin = step.scope.origin(node.id, step) if isinstance(node, ast.Name) else None
    return (origin and origin[1]) or node


def _may_be_layer(node: ast.expr, step: Step) -> bool:
    """A loss's `weight` is a buffer, and that of a graph's edge is a number."""
    origin = step.scope.origin(node.id, step) if isinstance(node, ast.Name) else None
    if origin and isinstance(loop := origin[0].node, ast.For):
        return bool(_LAYERS.search(f"{text(loop.target)} {text(loop.iter)}"))
    return not re.search("Loss|loss|criterion", name_of(node) + name_of(origin and origin[1]))


def _makes_leaf(value: ast.expr | None) -> bool:
    if not isinstance(value, ast.Call):
        return False
    flag = keyword(value, "requires_grad")
    if name_of(value) in ("Parameter", "requires_grad_"):
        flags = value.args[name_of(value) == "Parameter" :] + [flag] * bool(flag)
        return all(is_constant(given, True) for given in flags)
    return is_constant(flag, True) or name_of(value) == "get_parameter"


@once
def _attributes(owner: Scope) -> dict[str, bool]:
    """For what a class sets on `self`, whether it is always a trainable parameter."""
    found: dict[str, bool] = {}
    for step in owner.all_steps():
        for target, value in assignments(step.node):
            match target:
                case ast.Attribute(ast.Name("self"), name) if not is_constant(value, None):
                    found[name] = found.get(name, True) and _makes_leaf(value)
        match step.node:
            case ast.Expr(ast.Call(ast.Attribute(_, "register_buffer"), [ast.Constant(key), *_])):
                found[str(key)] = False
    return found


def is_parameter(node: ast.expr | None, step: Step, hops: int = _MOST_HOPS) -> bool:
    """Whether an expression is a trainable tensor, or a view of one that autograd tracks."""
    if node is None or not hops:
        return False
    match node := unindexed(node):
        case ast.Name(name) if origin := step.scope.origin(name, step):
            return bool(parameter_loop(name, step)) or is_parameter(origin[1], origin[0], hops - 1)
        case ast.Attribute(owner, name):
            own = text(owner) == "self" and step.scope.owner
            if own and name in _attributes(own):
                return _attributes(own)[name]
            if own and not any(map(_LAYER_CLASS.search, own.bases)):
                return False
            named = _WEIGHT.fullmatch(name) and imports_torch(step.scope.top)
            return bool(named) and _may_be_layer(owner, step)
    return _makes_leaf(node) or is_parameter(receiver(node, *_VIEWS), step, hops - 1)


def aliased(node: ast.expr | None) -> ast.expr | None:
    """`x` in `x.data` or `x.detach()`."""
    if isinstance(node, ast.Attribute) and node.attr == "data":
        return node.value
    return receiver(node, "detach")


def state_dict_owner(node: ast.expr | None) -> ast.expr | None:
    """`model` in `model.state_dict()`."""
    fresh = isinstance(node, ast.Call) and not (node.args or keyword(node, "destination"))
    return receiver(node, "state_dict") if fresh else None


def is_weight(node: ast.expr, step: Step) -> bool:
    """Whether an expression is a parameter, an alias of one or an entry of a state dict."""
    base = unindexed(node)
    if base is not node:
        origin = step.scope.origin(base.id, step) if isinstance(base, ast.Name) else None
        if state_dict_owner(origin[1] if origin else base):
            return True
    return is_parameter(aliased(base) or node, step)


def written(node: ast.stmt) -> list[ast.expr]:
    """The tensors, if that is what they are, whose elements a statement changes in place."""
    if isinstance(node, ast.AugAssign):
        return [node.target]
    found: list[ast.expr] = [t for t, _ in assignments(node) if isinstance(t, ast.Subscript)]
    if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        while (owner := receiver(call, *IN_PLACE)) and isinstance(owner, ast.Call):
            if name_of(owner) not in IN_PLACE:
                break
            call = owner
        found += filter(
            None, [owner, keyword(call, "out") if name_of(receiver(call)) == "torch" else None]
        )
    return found
