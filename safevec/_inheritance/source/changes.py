"""Reads which global variables a function's source uses, and which of them it changes."""

import ast
from collections.abc import Iterator

from safevec._inheritance.source.syntax import names_bound_by, names_mentioned_in

CHANGING_METHODS = ("update", "setdefault", "append", "extend", "insert", "add", "pop", "remove", "discard", "clear")
_CHANGES = (*CHANGING_METHODS, "seed", "set", "load")  # A method that changes its object begins with one of these.


def rebound_in(function: ast.AST) -> set[str]:
    """Return the global variables that this function assigns."""
    nodes = list(ast.walk(function))
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return declared.intersection(names_bound_by(nodes))


def globals_in(function: ast.AST) -> set[str]:
    """Return the variables that this function mentions, without its own."""
    nodes = list(ast.walk(function))
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    return names_mentioned_in(function).difference(parameters, names_bound_by(nodes)) | rebound_in(function)


def changed_in_place(function: ast.AST) -> set[str]:
    """Return the global variables that this function assigns into, calls a changing method of, or tests with ``is``."""
    holders = [holder for node in ast.walk(function) for holder in changed_by(node)]
    return {each.id for each in holders if isinstance(each, ast.Name)} & globals_in(function)


def changed_by(node: ast.AST) -> Iterator[ast.expr]:
    """Yield the variable or the call whose value this node changes in place, or tests with ``is``."""
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield _outermost_holder(node)
        case ast.Call(ast.Name("setattr"), [holder, *_]):
            yield _outermost_holder(holder)
        case ast.Call(ast.Name("next"), [ast.Name() as holder, *_]):
            yield holder
        case ast.Call(ast.Attribute(holder, "pop" | "popleft")):
            yield _outermost_holder(holder)
        case ast.Expr(ast.Call(ast.Attribute(holder, method))) if method.startswith(_CHANGES):
            yield _outermost_holder(holder)
        case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]) if not isinstance(right, ast.Constant):
            yield from (left, right)


def _outermost_holder(node: ast.expr) -> ast.expr:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node
