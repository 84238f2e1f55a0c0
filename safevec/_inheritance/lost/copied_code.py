"""Warns where the script's code acts otherwise in a worker, because it gets there as a copy.

A copied function brings a copy of each variable that it mentions, and knows nothing else of the script. So a worker may
have one variable several times, and what is done to one of them is not seen in the others.

    the factories' code      has copies of the trainer's variables
    a registered class       has copies of its own, since it is unpickled only if it is used
    a rerun's code           has the variables that the top level has made in that worker
    an imported module       keeps its own object, if the script has taken one by ``from config import CFG``
"""

import ast
import enum
import linecache
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from safevec._inheritance.carried.registry import EncodedRegistry
from safevec._inheritance.functions import enclosed_values, names_used_by
from safevec._inheritance.lost.handed_over import FromTheRerun
from safevec._inheritance.own_modules import is_own, own_modules
from safevec._inheritance.source.changes import changed_in_place, globals_in, rebound_in
from safevec._inheritance.source.syntax import first_line_of, module_named_by
from safevec._inheritance.source.users_modules import is_own_module, own_source, parse
from safevec._inheritance.values import CACHE_NAME, is_unseeded_generator
from safevec._system.imports import module_of
from safevec._transport.code_pickler import is_generator, variables_copied_with
from safevec._warnings import warn

# These are the same object in a worker too, or cannot be changed.
_NEVER_SPLIT = (type, ModuleType, FunctionType, enum.Enum, int, float, str, tuple, type(None))
_SAME_AFTER_A_PICKLE = ("logging", "absl", "multiprocess")  # These are the modules of loggers, flags and proxies.


def warn_of_copied_code(factories: list[FunctionType], registry: EncodedRegistry, rerun: FromTheRerun | None) -> None:
    """Read the functions that go to the workers with the factories, and with Gymnasium's registry."""
    registered = registry.by_value if rerun is not None else [*registry.by_value, *registry.by_name]
    copied = list(dict.fromkeys([*factories, *registered]))
    _warn_of_searches(copied, has_rerun=rerun is not None)
    if rerun is not None:
        # A class that the factories mention is the trainer's, even if it is registered by its name.
        _warn_of_the_trainers_own([*registered, *set(registry.by_name).intersection(factories)], rerun.per_process)
    for path in sorted({each.__code__.co_filename for each in copied if each.__module__ == "__main__"}):
        tree = parse("".join(linecache.getlines(path)))
        if tree is None:
            continue
        in_file = [each for each in copied if each.__code__.co_filename == path]
        variables = {name: value for each in in_file for name, value in each.__globals__.items()}
        parts = [_definitions_of(factories, path, tree), _definitions_of(registered, path, tree)]
        if rerun is not None:
            parts.append([*_definitions_of(registry.by_name, path, tree), *rerun.handed_over])
        _warn_of_split_variables(path, parts, variables)
        for function in in_file:
            variables.update(enclosed_values(function))
        _warn_of_split_objects(path, tree, _definitions_of(copied, path, tree), variables)


def _definitions_of(functions: list[FunctionType], path: str, tree: ast.Module) -> list[ast.AST]:
    """Return the source of those of these functions that lie in this file."""
    lines = {each.__code__.co_firstlineno for each in functions if each.__code__.co_filename == path}
    return [node for node in ast.walk(tree) if first_line_of(node) in lines]


def _warn_of_searches(functions: list[FunctionType], has_rerun: bool) -> None:
    """Warn of code that finds the script's definitions without naming them. A copy brings only those that it names."""
    for code in [each.__code__ for each in functions if is_own(each.__code__.co_filename)]:
        names = names_used_by(code)
        place = f"{code.co_filename}, line {code.co_firstlineno}: `{code.co_name}`"
        if "globals" in names:
            warn(
                f"{place} uses globals(), which in a worker has only the names that the factories' code mentions. "
                "Look the value up in a dict of your own."
            )
        lists_the_script = {"modules", "__name__"} <= names and not names.isdisjoint(("getmembers", "vars", "dir"))
        if not has_rerun and (lists_the_script or ("__subclasses__" in names and _has_subclass_outside(functions))):
            warn(
                f"{place} searches for classes or functions, and a worker has only those of the script that the "
                "factories' code mentions. Move them into a module, or name them in a list."
            )


def _has_subclass_outside(functions: list[FunctionType]) -> bool:
    """Return whether the script has a subclass of one of the user's classes, which these functions do not mention."""
    mentioned = variables_copied_with(functions)
    others = [each for name, each in vars(sys.modules["__main__"]).items() if name not in mentioned]
    classes = [each for each in others if issubclass(type(each), type) and each.__module__ == "__main__"]
    homes = {base.__module__ for each in classes for base in each.__bases__}
    return "__main__" in homes or any(map(is_own_module, homes))


def _warn_of_the_trainers_own(registered: list[FunctionType], per_process: Collection[str]) -> None:
    """Warn of copied variables that each of ``SubprocVecEnv``'s workers would make anew, as it registers the class."""
    for name, value in sorted(variables_copied_with(registered).items()):
        if name in per_process or is_unseeded_generator(value):
            warn(
                f"a registered environment uses the script's `{name}`, of which every worker gets the trainer's copy. "
                "So they draw the same numbers from it, or use the same name. Make it in the environment's "
                "constructor, or move the class into a module."
            )


def _warn_of_split_variables(path: str, parts: list[list[ast.AST]], variables: dict[str, Any]) -> None:
    """Warn of a variable that several parts of the script's code have, if one of them changes it."""
    parts = list(_without_repeats(parts))
    functions = [function for part in parts for function in part]
    changed = {name for each in functions for name in changed_in_place(each) if _may_be_split(variables.get(name))}
    changed |= {name for each in functions for name in rebound_in(each)}
    changed |= {name for name, value in variables.items() if is_generator(value)}
    mentioned = [{name for function in part for name in globals_in(function)} for part in parts]
    for name in sorted(changed):
        if sum(name in names for names in mentioned) > 1 and not CACHE_NAME.search(name):
            warn(
                f"the environments' code in {path} changes `{name}`, which a worker has twice. The factories' code has "
                "one, and code that the script has registered or patched in has another. Move it into a module, and "
                f"write `module.{name}`."
            )


def _without_repeats(parts: list[list[ast.AST]]) -> Iterator[list[ast.AST]]:
    """Yield the functions of each part that no earlier part has. A class's methods are those that arrive first."""
    seen: set[int | None] = {None}
    for part in parts:
        functions = [node for code in part for node in ast.walk(code) if first_line_of(node) not in seen]
        seen.update(map(first_line_of, functions))
        yield functions


def _warn_of_split_objects(path: str, tree: ast.Module, copied: Iterable[ast.AST], variables: dict[str, Any]) -> None:
    """Warn of a module's object that these copied functions change."""
    origins = dict(_imported_objects(tree, variables))
    changed = {name for function in copied for name in changed_in_place(function)}
    for name in sorted(changed & origins.keys()):
        home, name_there = origins[name]
        if _is_used_outside_the_script(home, name_there):
            warn(
                f"the environments' code in {path} changes `{name}`, or compares it with `is`. In a worker that is "
                f"a copy, and `{home}` keeps an object of its own. Import the module, and write `{home}.{name_there}`."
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
            if is_theirs and _may_be_split(variables[name]):
                yield name, (home, alias.name)


def _is_used_outside_the_script(home: str, name: str) -> bool:
    """Return whether the object is a library's, or the user's modules mention it beside the line that makes it."""
    if not is_own_module(home):
        return True
    sources = "\n".join(map(own_source, own_modules()))
    return len(re.findall(rf"\b{name}\b", sources)) > 1


def _may_be_split(value: Any) -> bool:
    kind = type(value)
    return not (issubclass(kind, _NEVER_SPLIT) or module_of(kind).startswith(_SAME_AFTER_A_PICKLE))
