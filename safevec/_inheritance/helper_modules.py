"""Finds what the script's own modules do for the environments unasked, so that a worker does not go without it.

A worker that does not run the script again imports only what the factories need. Importing all of the user's modules
would load the learner, and its data, in every worker.
"""

import ast
import importlib.util
import linecache
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from safevec._inheritance.own_modules import is_own
from safevec._inheritance.script_analysis import LEARNERS_AND_TOOLS, analyse, is_guard, package_of

_IMPORTS_AND_FUNCTIONS = ast.Import | ast.ImportFrom | ast.FunctionDef


def parse(source: str) -> ast.Module | None:
    """Return the tree of some source code, or None if it is no valid Python."""
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given the source's warnings already.
        compile(source, "", "exec", dont_inherit=True)
        return ast.parse(source)
    return None


def loaded(modules: list[str], package: str | None) -> list[str]:
    """Return those that the trainer did import. The others lie on a branch that was not taken."""
    names = []
    for module in modules:
        with suppress(ImportError):
            names.append(importlib.util.resolve_name(module, package))
    return [name for name in names if sys.modules.get(name) is not None]


def modules_with_settings(statements: list[ast.stmt], package: str | None) -> list[str]:
    """Return the user's modules that these statements import, directly or not, and that make a setting meanwhile."""
    found = []
    seen = set()
    waiting = loaded(analyse(_without_main_block(statements)).imports, package)
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        if (tree := parse(_own_source(name))) is None:
            continue
        findings = analyse(_without_main_block(tree.body))
        if any(effect.is_setting for effect in findings.effects):
            found.append(name)
        waiting += loaded([*findings.imports, *_packages_around(name)], getattr(sys.modules[name], "__package__", None))
    return found


def only_sets_up_logging(path: str) -> bool:
    """Return whether this is a function of the user's, such as ``setup_logging``, whose work reaches the workers."""
    module, _, name = path.rpartition(".")
    tree = parse(_own_source(module))
    definitions = [node for node in tree.body if isinstance(node, _IMPORTS_AND_FUNCTIONS)] if tree else []
    function = next((node for node in definitions if getattr(node, "name", None) == name), None)
    if function is None or any(isinstance(node, ast.Global) for node in ast.walk(function)):
        return False
    uses_logging = any(isinstance(node, ast.Name) and node.id == "logging" for node in ast.walk(function))
    effects = analyse(ast.Module([*definitions, *ast.parse(f"{name}()").body], [])).effects
    return uses_logging and not any(effect.is_setting for effect in effects)


def registers_a_class(script: dict[str, Any]) -> bool:
    """Return whether one of the user's modules looks for subclasses, and the script has defined one."""
    classes = [value for value in script.values() if issubclass(type(value), type) and value.__module__ == "__main__"]
    homes = {base.__module__ for each in classes for base in each.__mro__} - {"__main__"}
    return any(word in _own_source(home) for home in homes for word in ("__subclasses__", "__init_subclass__"))


def _own_source(module: str) -> str:
    """Return the source of one of the user's modules, and nothing for any other."""
    path = getattr(sys.modules.get(module), "__file__", None)
    is_users = isinstance(path, str) and is_own(path) and package_of(module) not in LEARNERS_AND_TOOLS
    return "".join(linecache.getlines(str(path))) if is_users else ""


def _without_main_block(statements: list[ast.stmt]) -> ast.Module:
    return ast.Module([node for node in statements if not (isinstance(node, ast.If) and is_guard(node.test))], [])


def _packages_around(module: str) -> Iterator[str]:
    while module := module.rpartition(".")[0]:
        yield module
