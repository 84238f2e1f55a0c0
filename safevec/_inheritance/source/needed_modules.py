"""Finds the user's modules that the environments may import, even those that the trainer never has."""

import ast
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterable
from contextlib import suppress

from safevec._inheritance.own_modules import is_own
from safevec._inheritance.source.script_analysis import analyse
from safevec._inheritance.source.syntax import without_main_block
from safevec._inheritance.source.users_modules import UsersModules, is_own_module, packages_around, parse_file


def needed_modules(names: Iterable[str], modules: UsersModules) -> set[str]:
    """Return these modules, and all that the user's among them import anywhere, directly or not."""
    found = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name in found:
            continue
        found.add(name)
        waiting += packages_around(name)
        if is_own_module(name):
            waiting += imports_anywhere(modules.read(name).statements, sys.modules[name].__package__)
        elif name not in sys.modules and (spec := _users_spec(name)) is not None:
            tree = parse_file(str(spec.origin))
            waiting += imports_anywhere(without_main_block(tree.body) if tree else [], spec.parent)
    return found


def imports_anywhere(statements: Iterable[ast.stmt], package: str | None) -> list[str]:
    """Return the modules that these statements may import, now or when one of their functions is called."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    imports: list[ast.stmt] = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    return [name for name in analyse(ast.Module(imports, []), package).imports if not name.startswith(".")]


def _users_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    """Find a source file of the user's. ``importlib.util.find_spec`` would import the packages around it."""
    spec = None
    with suppress(ImportError, ValueError, KeyError):
        for each in (*packages_around(name), name):
            if spec is None:
                spec = importlib.util.find_spec(each)
            else:
                spec = importlib.machinery.PathFinder.find_spec(each, spec.submodule_search_locations or [])
            if spec is None or not is_own(spec.origin or ""):
                return None
        return spec if spec is not None and str(spec.origin).endswith(".py") else None
    return None
