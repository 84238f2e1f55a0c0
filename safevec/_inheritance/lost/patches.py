"""Finds the places in installed modules that any code of the user's may assign, as ``AcrobotEnv.LINK_MASS_2 = 3`` does.

The source cannot tell whether a method, a callback or a command has run. So workers compare the values at these places
with the trainer's, and a line that never ran gets no warning. The constants of a library of environments are patched
so often, and in so many ways, that they are always compared.
"""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from safevec._inheritance.carried.registry import registered_modules
from safevec._inheritance.own_modules import own_modules
from safevec._inheritance.source.script_analysis import FOR_DISPLAY, concerns_workers
from safevec._inheritance.source.syntax import imported_paths, lies_in, names_bound_by, package_of, without_main_block
from safevec._inheritance.source.users_modules import lies_in_own_module, own_source, parse, split_at_module
from safevec._inheritance.values import attributes, stored_at
from safevec._system.imports import module_of

_ANY = "*"  # This stands for a name that is computed.
# Workers have these whatever the environment is, and get the settings that matter in another way.
_ALWAYS_IMPORTED = frozenset({"numpy", "__main__", *sys.stdlib_module_names})


def patched_places(scripts: list[ast.Module]) -> dict[str, list[str]]:
    """For each installed module that the trainer has, return the dotted names in it that the user's code may assign."""
    assigned = {path for script in scripts for path in _assigned_paths(script.body)}
    for name in own_modules():
        assigned |= _assigned_by_module(own_source(name))
    places = _constants_of_environment_libraries()
    for path in sorted(assigned):
        place = split_at_module(path)
        if place is not None and (_is_compared(path) or (_holds_a_mock(*place) and concerns_workers(path))):
            module, dotted = place
            places.setdefault(module, []).extend(_names_meant(module, dotted))
    return places


@cache  # In a large project, reading every module takes longer than starting the workers.
def _assigned_by_module(source: str) -> frozenset[str]:
    tree = parse(source)
    return frozenset(_assigned_paths(without_main_block(tree.body) if tree else []))


def _constants_of_environment_libraries() -> dict[str, list[str]]:
    """Return the names in capitals in the modules and classes of each installed package that has registered an id."""
    packages = {package_of(module) for module in registered_modules()} - {"gymnasium"}
    libraries = ["gymnasium.envs", *(each for each in packages if _is_compared(each))]
    places = {}
    for name, module in list(sys.modules.items()):
        if not lies_in(name, libraries):
            continue
        variables = attributes(module)
        constants = _constants_among(variables)
        for key, value in variables.items():
            if issubclass(type(value), type) and module_of(value) == name:
                constants += [f"{key}.{constant}" for constant in _constants_among(attributes(value))]
        if constants:
            places[name] = constants
    return places


def _constants_among(variables: dict[str, Any]) -> list[str]:
    """Return the public names in capitals. A private one is the library's own state."""
    return [name for name in variables if name.isupper() and not name.startswith("_")]


def _is_compared(path: str) -> bool:
    """Return whether this dotted path leads into an installed module whose values may matter to an environment."""
    is_installed = not lies_in_own_module(path) and package_of(path) not in _ALWAYS_IMPORTED
    return is_installed and concerns_workers(path) and not lies_in(path, FOR_DISPLAY)


def _holds_a_mock(module: str, dotted: str) -> bool:
    """Return whether the trainer has a mock at this place. That is compared even in numpy and in Python's modules."""
    is_installed = module != "__main__" and not lies_in_own_module(module)
    return is_installed and module_of(type(stored_at(sys.modules[module], dotted))) == "unittest.mock"


def _names_meant(module: str, dotted: str) -> list[str]:
    """Return this name, or for a computed one the names of all numbers and strings that it may have meant."""
    if not dotted.endswith(_ANY):
        return [dotted]
    prefix = dotted.removesuffix(_ANY)
    holder = stored_at(sys.modules[module], prefix.rstrip(".")) if prefix else sys.modules[module]
    return [prefix + name for name, value in attributes(holder).items() if type(value) in (bool, int, float, str)]


def _assigned_paths(statements: list[ast.stmt]) -> Iterator[str]:
    origins = {}  # This has the dotted path of each name that is imported anywhere in the file.
    targets: list[ast.expr] = []
    loop_variables = set()
    listed: list[ast.expr | None] = []  # A loop may go through these.
    for node in ast.walk(ast.Module(statements, [])):
        match node:
            case ast.Import() | ast.ImportFrom(level=0):
                origins.update(imported_paths(node))
            case ast.Attribute(ctx=ast.Store()):
                targets.append(node)
            case ast.Call(ast.Name("setattr"), [holder, name, *_]):
                targets.append(_attribute_named(holder, name))
            case ast.Call(ast.Attribute(_, "object"), [holder, name, *_]):  # This is ``mock.patch.object``.
                targets.append(_attribute_named(holder, name))
            case ast.Call(ast.Name("patch") | ast.Attribute(_, "patch"), [ast.Constant(str(path)), *_]):
                yield path
            case ast.Subscript(holder, ctx=ast.Store()) | ast.Call(ast.Attribute(holder, "update")):
                targets.append(holder)
            case ast.For(variables) | ast.comprehension(variables):
                loop_variables.update(names_bound_by(ast.walk(variables)))
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                listed += items
            case ast.Dict(keys, values):
                listed += [*keys, *values]
    for target in targets:
        variable, *names = _parts_of(target)
        holders = [[variable]]
        # The variable of a loop may stand for any import that the file lists, as in `for cls in (Car, Truck):`.
        if variable in loop_variables and names:
            holders = [_parts_of(item) for item in listed if item is not None]
        for first, *rest in holders:
            if first in origins:
                yield ".".join([origins[first], *rest, *names])


def _attribute_named(holder: ast.expr, name: ast.expr) -> ast.Attribute:
    return ast.Attribute(holder, str(name.value) if isinstance(name, ast.Constant) else _ANY)


def _parts_of(target: ast.expr) -> list[str]:
    """Return the parts of a dotted name. The first is "" if it does not begin with a variable."""
    names: list[str] = []
    while isinstance(target, ast.Attribute | ast.Subscript):
        # Of `lib.TABLE["moon"].gravity`, the whole table is compared.
        names = [target.attr, *names] if isinstance(target, ast.Attribute) else []
        target = target.value
    return [target.id if isinstance(target, ast.Name) else "", *names]
