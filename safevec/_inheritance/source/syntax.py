"""Answers small questions about a syntax tree, and about the dotted paths that its names stand for."""

import ast
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import suppress

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def executed(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield, in order, the nodes that run now in this scope. A function's or a class's body is left out."""
    for node in nodes:
        yield node
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield from executed(node.decorator_list)
        elif not isinstance(node, _DEFINITIONS):
            yield from executed(ast.iter_child_nodes(node))


def calls_in(statements: Iterable[ast.stmt]) -> list[ast.Call]:
    """Return the calls that these statements make when they run, without those in a function's or a class's body."""
    return [node for node in executed(statements) if isinstance(node, ast.Call)]


def called_name(call: ast.Call) -> str | None:
    """Return the last name of what is called, such as ``getpid`` for ``os.getpid()``."""
    return call.func.id if isinstance(call.func, ast.Name) else getattr(call.func, "attr", None)


def is_guard(test: ast.expr) -> bool:
    """Return whether this condition holds only in the script's own process."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(is_guard, test.values))
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")


def without_main_block(nodes: list[ast.stmt]) -> list[ast.stmt]:
    """Return these statements, with what stands under a main guard's ``else`` in place of the guard."""
    kept = []
    for node in nodes:
        kept += node.orelse if isinstance(node, ast.If) and is_guard(node.test) else [node]
    return kept


def names_bound_by(nodes: Iterable[ast.AST]) -> list[str]:
    """Return the variables that these nodes assign, each as often as it is assigned."""
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def names_mentioned_in(code: ast.AST) -> set[str]:
    """Return the variables that this code reads or assigns anywhere, its local ones too."""
    return {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}


def first_line_of(node: ast.AST) -> int | None:
    """Return the line at which a function's code begins, or None for any other node."""
    if isinstance(node, ast.FunctionDef):
        return node.decorator_list[0].lineno if node.decorator_list else node.lineno
    return node.lineno if isinstance(node, ast.Lambda) else None


def module_named_by(node: ast.ImportFrom, package: str | None) -> str:
    """Return the full name of the module that this imports from. Outside a package, a relative one keeps its dots."""
    written = "." * node.level + (node.module or "")
    with suppress(ImportError):
        return importlib.util.resolve_name(written, package)
    return written


def imported_paths(node: ast.Import | ast.ImportFrom, package: str | None = None) -> dict[str, str]:
    """Return the dotted path that each name of this import stands for."""
    paths = {}
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            paths[alias.asname or alias.name] = f"{module_named_by(node, package)}.{alias.name}"
        elif alias.asname:
            paths[alias.asname] = alias.name
        else:  # ``import a.b`` binds only ``a``.
            paths[package_of(alias.name)] = package_of(alias.name)
    return paths


def lies_in(path: str, places: Iterable[str]) -> bool:
    """Return whether a dotted path is one of these, or lies inside one."""
    return any(f"{path}.".startswith(f"{place}.") for place in places)


def package_of(path: str) -> str:
    """Return the first part of a dotted path."""
    return path.partition(".")[0]
