"""Warns of ``[lambda: make(i) for i in range(8)]``, where every function sees the last ``i``."""

import ast
import functools
import linecache
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from safevec._inheritance.functions import read_globals
from safevec._inheritance.source.syntax import executed, names_bound_by
from safevec._inheritance.source.users_modules import parse
from safevec._warnings import warn

_FUNCTIONS = (ast.Lambda, ast.FunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)


def warn_of_late_binding(factories: Sequence[Any]) -> None:
    """Warn if several factories share their code and a variable that the loop around them changes."""
    by_code: dict[types.CodeType, dict[int, types.FunctionType]] = {}
    for factory in factories:
        while isinstance(factory, functools.partial):
            factory = factory.func
        if isinstance(factory, types.FunctionType):
            by_code.setdefault(factory.__code__, {})[id(factory)] = factory
    for code, found in by_code.items():
        shared = _shared_variables(code, list(found.values())) if len(found) > 1 else set()
        for name in sorted(shared and shared & _loop_variables(code)):
            warn(
                f"{code.co_filename}, line {code.co_firstlineno}: these {len(found)} factories all see the last "
                f"value of the loop's variable `{name}`. Bind it in each (`lambda {name}={name}: ...`), or use "
                "safevec.env_context().index."
            )


def _shared_variables(code: types.CodeType, functions: list[types.FunctionType]) -> set[str]:
    """Return the variables that all these functions read from one and the same place."""
    cells = zip(*(function.__closure__ or () for function in functions), strict=True)
    enclosed = {name for name, own in zip(code.co_freevars, cells, strict=True) if len(set(map(id, own))) < len(own)}
    return enclosed | (functions[0].__globals__.keys() & read_globals(code))


def _loop_variables(code: types.CodeType) -> set[str]:
    """Return what changes on each turn of the innermost loop around a function. An outer loop's may be shared."""
    source = "".join(linecache.getlines(code.co_filename))
    if code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        source = sys.orig_argv[sys.orig_argv.index("-c") + 1]
    tree = parse(source)
    if tree is None:
        return set()
    return {name for names in _find(tree, code.co_firstlineno, set()) for name in names}


def _find(node: ast.AST, line: int, variables: set[str]) -> Iterator[set[str]]:
    """Yield the loop variables around each function that is defined on this line."""
    if isinstance(node, _FUNCTIONS):
        if line in (node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))):
            yield variables
        variables = set()
    elif isinstance(node, _COMPREHENSIONS):
        variables = set(names_bound_by(executed(generator.target for generator in node.generators)))
    elif isinstance(node, ast.For | ast.While):
        variables = set(names_bound_by(executed([node])))
    for child in ast.iter_child_nodes(node):
        yield from _find(child, line, variables)
