"""Finds the user's modules that the environments may import, even those that the trainer never has."""

import ast
import importlib.machinery
import importlib.util
import linecache
import re
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress

from safevec._inheritance.own_modules import is_own
from safevec._inheritance.script_analysis import analyse, called_name, executed
from safevec._inheritance.statements import without_main_block
from safevec._inheritance.users_modules import UsersModules, absolute, is_own_module, packages_around, parse

_EXECUTORS = ("execute", "executescript", "system", "run", "call", "check_call", "Popen")
_DESTRUCTIVE = re.compile(r"\s*(drop table|delete from|rm( |$))", re.IGNORECASE)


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
            tree = parse("".join(linecache.getlines(str(spec.origin))))
            waiting += imports_anywhere(without_main_block(tree.body) if tree else [], spec.parent)
    return found


def imports_anywhere(statements: Iterable[ast.stmt], package: str | None) -> list[str]:
    """Return the modules that these statements may import, now or when one of their functions is called."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    imports: list[ast.stmt] = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    return absolute(analyse(ast.Module(imports, [])).imports, package)


def warn_of_destructive_imports(needed: Iterable[str], modules: UsersModules) -> None:
    """Warn of a module that deletes through a database or a program, which no guard can hold back at a restart."""
    for name in sorted(filter(is_own_module, needed)):
        calls = [node for node in executed(modules.read(name).statements) if isinstance(node, ast.Call) and node.args]
        for call in calls:
            if called_name(call) not in _EXECUTORS:
                continue
            first_text = next((node for node in ast.walk(call.args[0]) if isinstance(node, ast.Constant)), None)
            if first_text is not None and _DESTRUCTIVE.match(str(first_text.value)):
                warnings.warn(
                    f"{name}, line {call.lineno}: this deletes data whenever the module is imported. The environments "
                    "import it, so a restarted worker will delete what the run has written by then. Move that line "
                    "into the script's `if __name__ == '__main__':` block.",
                    stacklevel=1,
                )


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
