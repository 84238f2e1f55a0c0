"""Reads the user's modules that the script imports, to find what they do for the environments unasked.

A *helper* is such a module that no environment imports. Its top level counts as a part of the script's: a worker runs
it again if it may make a setting, and holds back what it does outside the process. ``helper_rerun.py`` is that half.
Running all helpers would load the learner, and its data, in every worker.
"""

import ast
import importlib.util
import linecache
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

from safevec._inheritance.own_modules import is_own
from safevec._inheritance.per_process import PerProcess, find_per_process
from safevec._inheritance.script_analysis import LEARNERS_AND_TOOLS, Effect, Findings, analyse, package_of
from safevec._inheritance.statements import TopLevel, compile_top_level, without_main_block

_IMPORTS_AND_DEFINITIONS = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef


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


class _Module(NamedTuple):
    """What was read from one of the user's modules."""

    statements: list[ast.stmt]
    findings: Findings
    imports: list[str]


class UsersModules:
    """Answers questions about the user's modules, and reads each of them once."""

    def __init__(self) -> None:
        self._modules: dict[str, _Module] = {}
        self._per_process: dict[str, PerProcess] = {}
        self._setters: dict[str, bool] = {}

    def imported_with(self, names: Iterable[str]) -> list[str]:
        """Return the user's modules among these, and all of the user's that they import, directly or not."""
        found: dict[str, None] = {}
        waiting = [each for name in names for each in (name, *_packages_around(name))]
        while waiting:
            name = waiting.pop()
            if name not in found and _is_own_module(name):
                found[name] = None
                waiting += self._read(name).imports
        return list(found)

    def may_make_a_setting(self, name: str) -> bool:
        """Return whether importing this module may change anything but the module itself."""
        module = self._read(name)
        variables = vars(sys.modules[name])
        classes = [variables.get(node.name) for node in module.statements if isinstance(node, ast.ClassDef)]
        return (
            any(self._is_setting(each, name) for each in module.findings.effects)
            or any(_is_looked_for(each, name) for each in classes)
            or self.per_process(name).does_more_than_import()
        )

    def libraries_for_effect(self, name: str) -> list[str]:
        """Return the installed modules that this one imports only for what the import does."""
        module = self._read(name)
        # With `as`, an unused import is only left over. With `from`, the module passes the name on.
        aliases = [alias for node in module.statements if isinstance(node, ast.Import) for alias in node.names]
        unused = {alias.name for alias in aliases if alias.asname is None} & set(module.findings.effect_imports)
        libraries = [each for each in unused if package_of(each) not in LEARNERS_AND_TOOLS and not _is_own_module(each)]
        return loaded(libraries, None)

    def per_process(self, name: str) -> PerProcess:
        """Return what differs by process in this module."""
        if name not in self._per_process:
            self._per_process[name] = PerProcess()  # This is the answer for a module that imports this one in turn.
            module = self._read(name)
            self._per_process[name] = find_per_process(module.statements, self.per_process_among(module.imports))
        return self._per_process[name]

    def per_process_among(self, names: list[str]) -> dict[str, PerProcess]:
        """Return what differs by process in each of the user's modules among these."""
        return {name: self.per_process(name) for name in names if _is_own_module(name)}

    def top_level(self, name: str) -> TopLevel:
        """Return this module's statements, ready to run in a worker."""
        variables = vars(sys.modules[name])
        statements = self._read(name).statements
        return compile_top_level(statements, variables["__file__"], variables, self.per_process(name).statements)

    def only_sets_up_logging(self, path: str) -> bool:
        """Return whether this is a function of the user's, such as ``setup_logging``, whose work reaches workers."""
        function = self._definition(path)
        nodes = list(ast.walk(function)) if function else []
        uses_logging = any(isinstance(node, ast.Name) and node.id == "logging" for node in nodes)
        has_global = any(isinstance(node, ast.Global) for node in nodes)
        return uses_logging and not has_global and not self._call_makes_a_setting(path)

    def _read(self, name: str) -> _Module:
        if name not in self._modules:
            tree = parse(_own_source(name))
            statements = without_main_block(tree.body) if tree else []
            findings = analyse(ast.Module(statements, []))
            imports = [*findings.imports, *_packages_around(name)]
            package = getattr(sys.modules[name], "__package__", None)
            self._modules[name] = _Module(statements, findings, loaded(imports, package))
        return self._modules[name]

    def _is_setting(self, effect: Effect, module: str) -> bool:
        path = _where_it_is_defined(effect.path, module)
        if effect.is_setting:
            return not self.only_sets_up_logging(path)
        is_users_decorator = effect.is_decorator and any(map(_is_own_module, _packages_around(path)))
        return is_users_decorator or self._call_makes_a_setting(path)

    def _call_makes_a_setting(self, path: str) -> bool:
        """Return whether this is a function or a class of the user's whose code may make a setting."""
        if path not in self._setters and self._definition(path) is not None:
            self._setters[path] = False  # This is the answer if it calls itself.
            module, _, name = path.rpartition(".")
            definitions = [node for node in self._read(module).statements if isinstance(node, _IMPORTS_AND_DEFINITIONS)]
            effects = analyse(ast.Module([*definitions, *ast.parse(f"{name}()").body], [])).effects
            self._setters[path] = any(self._is_setting(each, module) for each in effects if not each.is_decorator)
        return self._setters.get(path, False)

    def _definition(self, path: str) -> ast.stmt | None:
        module, _, name = path.rpartition(".")
        statements = self._read(module).statements if _is_own_module(module) else []
        return next((node for node in statements if getattr(node, "name", None) == name), None)


def _where_it_is_defined(path: str, user: str) -> str:
    """Return the absolute path of what the module ``user`` calls by this path, which a package may only pass on."""
    with suppress(ImportError):
        path = importlib.util.resolve_name(path, sys.modules[user].__package__)
    module, _, name = path.rpartition(".")
    value: Any = vars(sys.modules[module]).get(name) if _is_own_module(module) else None
    return f"{value.__module__}.{value.__name__}" if issubclass(type(value), FunctionType | type) else path


def is_being_imported(name: str) -> bool:
    """Return whether this module's top level is still running. It is then the one that makes the environments."""
    return getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False)


def registers_a_class(script: dict[str, Any]) -> bool:
    """Return whether one of the user's modules looks for subclasses, and the script has defined one."""
    return any(_is_looked_for(value, "__main__") for value in script.values())


def _is_looked_for(value: Any, module: str) -> bool:
    """Return whether this is a class of that module, with a base in another of the user's that looks for subclasses."""
    if not issubclass(type(value), type) or value.__module__ != module:
        return False
    homes = {base.__module__ for base in value.__mro__} - {module}
    has_users_metaclass = type(value).__module__ != module and _is_own_module(type(value).__module__)
    looks = any(word in _own_source(home) for home in homes for word in ("__subclasses__", "__init_subclass__"))
    return has_users_metaclass or looks


def _own_source(module: str) -> str:
    """Return the source of one of the user's modules, and nothing for any other."""
    return "".join(linecache.getlines(str(sys.modules[module].__file__))) if _is_own_module(module) else ""


def _is_own_module(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None)
    is_source = isinstance(path, str) and path.endswith(".py") and is_own(path)
    return is_source and package_of(module) not in (*LEARNERS_AND_TOOLS, "__main__")


def _packages_around(module: str) -> Iterator[str]:
    while module := module.rpartition(".")[0]:
        yield module
