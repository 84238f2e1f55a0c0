"""Finds what the script's own modules do for the environments unasked, so that a worker does not go without it.

A worker that does not run the script again imports only what the factories need. Importing all of the user's modules
would load the learner, and its data, in every worker, and would repeat at each restart whatever they do to files.
"""

import ast
import functools
import importlib.util
import linecache
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from safevec._inheritance.harmless import does_nothing_outside
from safevec._inheritance.own_modules import is_own
from safevec._inheritance.script_analysis import LEARNERS_AND_TOOLS, Effect, analyse, is_guard, package_of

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


def modules_with_settings(statements: list[ast.stmt], package: str | None) -> tuple[list[str], dict[str, str]]:
    """Find the user's modules that these statements import, directly or not, and that make a setting meanwhile.

    Return those that a worker can safely import, and for each of the others the lines that make its settings.
    """
    read = functools.cache(_read)
    safe = []
    unsafe = {}
    for name in _own_imports(loaded(analyse(_without_main_block(statements)).imports, package), read):
        if not (settings := read(name).settings):
            continue
        if all(read(each).does_nothing_outside for each in _own_imports([name], read)):
            safe.append(name)
        else:
            unsafe[name] = "\n  ".join(f"{name}, line {each.line}: `{each.text}`" for each in settings)
    return safe, unsafe


class _TopLevel(NamedTuple):
    """What the top level of one of the user's modules does."""

    imports: list[str]
    settings: list[Effect]
    does_nothing_outside: bool


def _read(name: str) -> _TopLevel:
    tree = _without_main_block((parse(_own_source(name)) or ast.Module([], [])).body)
    findings = analyse(tree)
    package = getattr(sys.modules[name], "__package__", None)
    settings = [effect for effect in findings.effects if effect.is_setting and not only_sets_up_logging(effect.path)]
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and _is_looked_for(vars(sys.modules[name]).get(node.name), name):
            settings.append(Effect(node.lineno, f"class {node.name}", certain=True, guarded=False, path=name))
    return _TopLevel(
        imports=loaded([*findings.imports, *_packages_around(name)], package),
        settings=settings,
        does_nothing_outside=does_nothing_outside(tree.body, _is_users),
    )


def _own_imports(names: list[str], read: Callable[[str], _TopLevel]) -> list[str]:
    """Return the user's modules among these, and all of the user's that they import."""
    found = []
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name not in found and _is_own_module(name):
            found.append(name)
            waiting += read(name).imports
    return found


def _is_users(path: str) -> bool:
    return path.startswith(".") or any(map(_is_own_module, _packages_around(path)))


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
    return any(_is_looked_for(value, "__main__") for value in script.values())


def _is_looked_for(value: Any, module: str) -> bool:
    """Return whether this is a class of that module, with a base in another of the user's that looks for subclasses."""
    if not issubclass(type(value), type) or value.__module__ != module:
        return False
    homes = {base.__module__ for base in value.__mro__} - {module}
    return any(word in _own_source(home) for home in homes for word in ("__subclasses__", "__init_subclass__"))


def _own_source(module: str) -> str:
    """Return the source of one of the user's modules, and nothing for any other."""
    return "".join(linecache.getlines(str(sys.modules[module].__file__))) if _is_own_module(module) else ""


def _is_own_module(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None)
    return isinstance(path, str) and is_own(path) and package_of(module) not in LEARNERS_AND_TOOLS


def _without_main_block(statements: list[ast.stmt]) -> ast.Module:
    return ast.Module([node for node in statements if not (isinstance(node, ast.If) and is_guard(node.test))], [])


def _packages_around(module: str) -> Iterator[str]:
    while module := module.rpartition(".")[0]:
        yield module
