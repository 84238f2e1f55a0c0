"""Warns if the script's code changes an object that it has taken from a module, as by ``from config import CFG``.

The script's functions travel with a copy of each variable that they mention, while the worker imports the module
afresh. So there are two objects in the worker, and the module does not see what is done to the copy.
"""

import ast
import enum
import linecache
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from safevec._inheritance.functions import enclosed_values
from safevec._inheritance.lost.lost_effects import CHANGING_METHODS
from safevec._inheritance.own_modules import own_modules
from safevec._inheritance.source.syntax import module_named_by
from safevec._inheritance.source.users_modules import is_own_module, own_source, parse
from safevec._system.imports import module_of
from safevec._warnings import warn

# These are the same object in a worker too, or cannot be changed.
_NEVER_SPLIT = (type, types.ModuleType, types.FunctionType, enum.Enum, int, float, str, tuple, type(None))
_CHANGES = (*CHANGING_METHODS, "seed", "set", "load")  # A method that changes its object begins with one of these.
_SAME_AFTER_A_PICKLE = ("logging", "absl", "multiprocess")  # These are the modules of loggers, flags and proxies.


def warn_of_split_objects(functions: list[types.FunctionType]) -> None:
    """Read these functions of the script, which go to the workers by value."""
    for path in sorted({each.__code__.co_filename for each in functions if os.path.isfile(each.__code__.co_filename)}):
        in_file = [each for each in functions if each.__code__.co_filename == path]
        tree = parse("".join(linecache.getlines(path)))
        if tree is None:
            continue
        variables: dict[str, Any] = {}
        for function in in_file:
            variables.update(function.__globals__)
            variables.update(enclosed_values(function))
        origins = dict(_imported_objects(tree, variables))
        lines = {each.__code__.co_firstlineno for each in in_file}
        definitions = [node for node in ast.walk(tree) if _first_line(node) in lines]
        used = {name for node in definitions for name in _changed_or_identified(node)}
        for name in sorted(used & origins.keys()):
            home, name_there = origins[name]
            if _is_used_outside_the_script(home, name_there):
                warn(
                    f"the environments' code in {path} changes `{name}`, or compares it with `is`. In a worker that is "
                    f"a copy, and `{home}` keeps an object of its own. Import the module, and write "
                    f"`{home}.{name_there}`."
                )


def _imported_objects(tree: ast.Module, variables: dict[str, Any]) -> Iterator[tuple[str, tuple[str, str]]]:
    """Yield each variable that still is the object which it was imported as, with its module and its name there."""
    for node in (each for each in ast.walk(tree) if isinstance(each, ast.ImportFrom)):
        home = module_named_by(node, variables.get("__package__"))
        theirs = getattr(sys.modules.get(home), "__dict__", {})
        aliases = map(ast.alias, list(theirs)) if node.names[0].name == "*" else node.names
        for alias in aliases:
            name = alias.asname or alias.name
            is_theirs = alias.name in theirs and name in variables and variables[name] is theirs[alias.name]
            if is_theirs and _may_be_split(type(variables[name])):
                yield name, (home, alias.name)


def _is_used_outside_the_script(home: str, name: str) -> bool:
    """Return whether the object is a library's, or the user's modules mention it beside the line that makes it."""
    if not is_own_module(home):
        return True
    sources = "\n".join(map(own_source, own_modules()))
    return len(re.findall(rf"\b{name}\b", sources)) > 1


def _may_be_split(kind: type) -> bool:
    return not (issubclass(kind, _NEVER_SPLIT) or module_of(kind).startswith(_SAME_AFTER_A_PICKLE))


def _first_line(node: ast.AST) -> int | None:
    """Return the line at which a function's code begins, or None for any other node."""
    if isinstance(node, ast.FunctionDef):
        return node.decorator_list[0].lineno if node.decorator_list else node.lineno
    return node.lineno if isinstance(node, ast.Lambda) else None


def _changed_or_identified(function: ast.AST) -> Iterator[str]:
    """Yield the global variables that this function assigns into, calls a changing method of, or tests with ``is``."""
    nodes = list(ast.walk(function))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        holders: list[ast.expr] = []
        match node:
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                holders = [_outermost_holder(node)]
            case ast.Call(ast.Name("setattr"), [holder, *_]):
                holders = [_outermost_holder(holder)]
            case ast.Expr(ast.Call(ast.Attribute(holder, method))) if method.startswith(_CHANGES):
                holders = [_outermost_holder(holder)]
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]) if not isinstance(right, ast.Constant):
                holders = [left, right]
        yield from (each.id for each in holders if isinstance(each, ast.Name) and each.id not in local)


def _outermost_holder(node: ast.expr) -> ast.expr:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node
