"""Finds the places in installed modules that any code of the user's may assign, as ``AcrobotEnv.LINK_MASS_2 = 3`` does.

The source cannot tell whether a method, a callback or a command has run. So workers compare the values at these places
with the trainer's, and a line that never ran gets no warning. The constants of Gymnasium's own environments are patched
so often, and in so many ways, that they are always compared.
"""

import ast
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium

from safevec._inheritance.source.script_analysis import FOR_DISPLAY, concerns_workers
from safevec._inheritance.source.syntax import imported_paths, lies_in, package_of
from safevec._inheritance.source.users_modules import lies_in_own_module, split_at_module
from safevec._inheritance.values import attributes, stored_at

_ANY = "*"  # This stands for a name that is computed.
# Workers import these whatever the environment is, and carry the settings that matter.
_ALWAYS_IMPORTED = frozenset({"numpy", *sys.stdlib_module_names})


def patched_places(files: Iterable[list[ast.stmt]]) -> dict[str, list[str]]:
    """For each installed module that the trainer has, return the dotted names in it that these files may assign."""
    places = _gymnasiums_constants()
    for path in sorted({path for statements in files for path in _assigned_paths(statements)}):
        place = split_at_module(path)
        if place is None or lies_in_own_module(path) or package_of(path) in _ALWAYS_IMPORTED:
            continue
        if concerns_workers(path) and not lies_in(path, FOR_DISPLAY):
            module, dotted = place
            places.setdefault(module, []).extend(_names_meant(module, dotted))
    return places


def _gymnasiums_constants() -> dict[str, list[str]]:
    """Return the names in capitals in each module of Gymnasium's that has an environment, and in its class."""
    places = {}
    for name, module in list(sys.modules.items()):
        variables = attributes(module) if name.startswith("gymnasium.envs.") else {}
        classes = [each for each in variables.values() if _is_an_env_class(each) and each.__module__ == name]
        in_classes = [f"{cls.__name__}.{key}" for cls in classes for key in attributes(cls) if key.isupper()]
        if classes:
            places[name] = [*filter(str.isupper, variables), *in_classes]
    return places


def _is_an_env_class(value: Any) -> bool:
    return type(value) is type and issubclass(value, gymnasium.Env)


def _names_meant(module: str, dotted: str) -> list[str]:
    """Return this name, or for ``setattr`` the names of all numbers and strings that it may have meant."""
    if not dotted.endswith(_ANY):
        return [dotted]
    prefix = dotted.removesuffix(_ANY)
    holder = stored_at(sys.modules[module], prefix.rstrip(".")) if prefix else sys.modules[module]
    return [prefix + name for name, value in attributes(holder).items() if type(value) in (bool, int, float, str)]


def _assigned_paths(statements: list[ast.stmt]) -> Iterator[str]:
    origins = {}  # This has the dotted path of each name that is imported anywhere in the file.
    targets: list[ast.expr] = []
    for node in ast.walk(ast.Module(statements, [])):
        match node:
            case ast.Import() | ast.ImportFrom(level=0):
                origins.update(imported_paths(node))
            case ast.Attribute(ctx=ast.Store()):
                targets.append(node)
            case ast.Call(ast.Name("setattr"), [holder, *_]) | ast.Call(ast.Attribute(_, "object"), [holder, *_]):
                targets.append(ast.Attribute(holder, _ANY))  # The second is ``mock.patch.object``.
            case ast.Call(ast.Name("patch") | ast.Attribute(_, "patch"), [ast.Constant(str(path)), *_]):
                yield path
            case ast.Subscript(holder, ctx=ast.Store()) | ast.Call(ast.Attribute(holder, "update")):
                targets.append(holder)
    for target in targets:
        names: list[str] = []
        while isinstance(target, ast.Attribute | ast.Subscript):
            # Of `lib.TABLE["moon"].gravity`, the whole table is compared.
            names = [target.attr, *names] if isinstance(target, ast.Attribute) else []
            target = target.value
        if isinstance(target, ast.Name) and target.id in origins:
            yield ".".join([origins[target.id], *names])
