"""Small questions about syntax trees."""

import ast
import re
from collections.abc import Iterator

Place = tuple[int, int]  # line and column


def text(node: ast.AST) -> str:
    """A node's source, spelled out only once."""
    if "text" not in vars(node):
        vars(node)["text"] = ast.unparse(node)
    return str(vars(node)["text"])


def name_of(node: ast.AST | None) -> str:
    """The last word of a name, an attribute or a call: `Linear` for `nn.Linear(1, 1)`."""
    node = node.func if isinstance(node, ast.Call) else node
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def receiver(node: ast.AST | None, *methods: str) -> ast.expr | None:
    """`x` in `x.method(...)`, for one of these methods, or for any if none is given."""
    match node:
        case ast.Call(ast.Attribute(owner, method)) if not methods or method in methods:
            return owner
    return None


def chain(node: ast.expr) -> Iterator[ast.expr]:
    """`a.b[0]`, then `a.b`, then `a`."""
    yield node
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
        yield node


def unindexed(node: ast.expr) -> ast.expr:
    """`a.b` for `a.b[0][1]`."""
    return next(link for link in chain(node) if not isinstance(link, ast.Subscript))


def changed_copy(node: ast.stmt) -> ast.Subscript | None:
    """In `x[[1, 2]].zero_()` or `x[x > 0].zero_()`, the temporary that the index makes."""
    call = node.value if isinstance(node, ast.Expr) else None
    picked = receiver(call)
    if not (isinstance(picked, ast.Subscript) and re.fullmatch(r"[a-z]\w*[^_]_", name_of(call))):
        return None
    keys = picked.slice.elts if isinstance(picked.slice, ast.Tuple) else [picked.slice]
    return picked if any(isinstance(key, ast.List | ast.Compare) for key in keys) else None


def keyword(call: ast.Call, name: str) -> ast.expr | None:
    """The value of a keyword argument."""
    return next((given.value for given in call.keywords if given.arg == name), None)


def is_constant(node: ast.AST | None, value: object) -> bool:
    """Whether a node is the literal `True`, `False` or `None` that is given."""
    return isinstance(node, ast.Constant) and node.value is value


def assignments(node: ast.stmt) -> list[tuple[ast.expr, ast.expr | None]]:
    """Each target of a plain assignment, with its value where that is written out."""
    match node:
        case ast.Assign(targets, value):
            return [pair for target in targets for pair in _unpacked(target, value)]
        case ast.AnnAssign(target, _, ast.expr() as given):
            return [(target, given)]
    return []


def _unpacked(target: ast.expr, value: ast.expr | None) -> list[tuple[ast.expr, ast.expr | None]]:
    if not isinstance(target, ast.Tuple | ast.List):
        return [(target, value)]
    values = value.elts if isinstance(value, ast.Tuple | ast.List) else []
    paired = len(values) == len(target.elts)
    return [
        pair
        for n, part in enumerate(target.elts)
        for pair in _unpacked(part, values[n] if paired else None)
    ]


def start(node: ast.expr | ast.stmt) -> Place:
    """Where a node begins."""
    return node.lineno, node.col_offset


def end(node: ast.expr | ast.stmt) -> Place:
    """Where a node ends."""
    return node.end_lineno or 0, node.end_col_offset or 0


def is_displayed(node: ast.stmt) -> bool:
    """Whether a statement ends a notebook's cell, which shows its value."""
    return "displayed" in vars(node)
