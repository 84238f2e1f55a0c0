"""Warns if the script changes what one of its cached functions has returned, as in ``get_config()["gravity"] = 1.6``.

A copy of such a function starts with an empty cache. It must, since the result may be a generator or a connection of
which each worker needs its own.
"""

import ast
from collections.abc import Iterator
from types import FunctionType

from safevec._inheritance.source.changes import changed_by
from safevec._inheritance.source.syntax import called_name
from safevec._warnings import warn

_CACHES = ("cache", "lru_cache")


def warn_of_changed_results(path: str, tree: ast.Module, copied: list[FunctionType]) -> None:
    """Read the code of the script that stays in the trainer. Workers get the functions in ``copied``."""
    copied_names = {function.__name__ for function in copied}
    definitions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    cached = {node.name for node in definitions if node.name in copied_names and _is_cached(node)}
    if not cached:
        return
    nodes = list(_outside_of(tree, copied_names))
    aliases = {}  # After ``config = get_config()``, this has the function's name for the variable's.
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(variable)], ast.Call(ast.Name(function))):
                aliases[variable] = function
    for holder in (each for node in nodes for each in changed_by(node)):
        name = called_name(holder) if isinstance(holder, ast.Call) else aliases.get(ast.unparse(holder))
        if name in cached:
            cached.remove(name)
            warn(
                f"{path}, line {holder.lineno}: this changes what the cached function `{name}` has returned. Each "
                "worker calls that function anew, and does not see the change. Give the factory the value itself."
            )


def _is_cached(function: ast.FunctionDef) -> bool:
    decorators = [each.func if isinstance(each, ast.Call) else each for each in function.decorator_list]
    return any(ast.unparse(each).rpartition(".")[2] in _CACHES for each in decorators)


def _outside_of(node: ast.AST, functions: set[str]) -> Iterator[ast.AST]:
    """Yield a node and all below it, apart from the functions with these names."""
    if not (isinstance(node, ast.FunctionDef) and node.name in functions):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _outside_of(child, functions)
