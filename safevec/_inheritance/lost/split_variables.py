"""Warns of a variable that the trainer has once and a worker several times, if the environments' code changes it.

A copied function brings a copy of each variable that it mentions, and what is done to one copy is not seen in another.

    the factories' code      has copies of the trainer's variables
    a registered class       has copies of its own, since it is unpickled only if it is used
    a rerun's code           has the variables that the top level has made in that worker
    an imported module       keeps its own object, if the script has taken one by ``from config import CFG``
"""

import ast
import enum
import re
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from safevec._inheritance.functions import enclosed_values
from safevec._inheritance.own_modules import own_modules
from safevec._inheritance.source.changes import changed_in_place, globals_in, rebound_in
from safevec._inheritance.source.syntax import first_line_of, module_named_by
from safevec._inheritance.source.users_modules import is_own_module, own_source
from safevec._inheritance.values import CACHE_NAME
from safevec._system.imports import module_of
from safevec._transport.code_pickler import is_generator
from safevec._warnings import warn

# These are the same object in a worker too, or cannot be changed.
_NEVER_SPLIT = (type, ModuleType, FunctionType, enum.Enum, int, float, str, tuple, type(None))
_SAME_AFTER_A_PICKLE = ("logging", "absl", "multiprocess")  # These are the modules of loggers, flags and proxies.


class CopiedFile:
    """One file of the script, with those of the ``copied`` functions that lie in it. A notebook's cell is one too."""

    def __init__(self, path: str, tree: ast.Module, copied: list[FunctionType]) -> None:
        self.path = path
        self.tree = tree
        self._functions = [each for each in copied if each.__code__.co_filename == path]
        self._globals = {name: value for each in self._functions for name, value in each.__globals__.items()}

    def source_of(self, functions: list[FunctionType]) -> list[ast.AST]:
        """Return the source of those of these functions that lie in this file."""
        lines = {each.__code__.co_firstlineno for each in functions if each.__code__.co_filename == self.path}
        return [node for node in ast.walk(self.tree) if first_line_of(node) in lines]

    def warn_of_split_variables(self, parts: list[list[ast.AST]]) -> None:
        """Warn of a variable that several of these parts of the code mention, if one of them changes it."""
        parts = list(_without_repeats(parts))
        mentioned = [{name for function in part for name in globals_in(function)} for part in parts]
        for name in sorted(self._changed_by([function for part in parts for function in part])):
            if sum(name in names for names in mentioned) > 1 and not CACHE_NAME.search(name):
                warn(
                    f"the environments' code in {self.path} changes `{name}`, which a worker has twice. The "
                    "factories' code has one, and code that the script has registered or patched in has another. Move "
                    f"it into a module, and write `module.{name}`."
                )

    def warn_of_split_objects(self) -> None:
        """Warn of a module's object that the copied functions change."""
        variables = dict(self._globals)
        for function in self._functions:
            variables.update(enclosed_values(function))
        origins = dict(_imported_objects(self.tree, variables))
        changed = {name for function in self.source_of(self._functions) for name in changed_in_place(function)}
        for name in sorted(changed & origins.keys()):
            home, name_there = origins[name]
            if _is_used_outside_the_script(home, name_there):
                warn(
                    f"the environments' code in {self.path} changes `{name}`, or compares it with `is`. In a worker "
                    f"that is a copy, and `{home}` keeps an object of its own. Import the module, and write "
                    f"`{home}.{name_there}`."
                )

    def _changed_by(self, functions: list[ast.AST]) -> set[str]:
        """Return the global variables that these functions may change. Any use of a random generator changes it."""
        in_place = {name for each in functions for name in changed_in_place(each)}
        changed = {name for name in in_place if _may_be_split(self._globals.get(name))}
        changed |= {name for each in functions for name in rebound_in(each)}
        return changed | {name for name, value in self._globals.items() if is_generator(value)}


def _without_repeats(parts: list[list[ast.AST]]) -> Iterator[list[ast.AST]]:
    """Yield the functions of each part that no earlier part has. A class's methods are those that arrive first."""
    seen: set[int | None] = {None}
    for part in parts:
        functions = [node for code in part for node in ast.walk(code) if first_line_of(node) not in seen]
        seen.update(map(first_line_of, functions))
        yield functions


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
