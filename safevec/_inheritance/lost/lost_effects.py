"""Finds the lines that have changed an imported module in the trainer, and that no worker runs again."""

import ast
import logging
import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

import gymnasium

from safevec._inheritance.source.changes import CHANGING_METHODS
from safevec._inheritance.source.running_script import Script
from safevec._inheritance.source.script_analysis import FAMILIAR, FOR_DISPLAY, Effect, concerns_workers
from safevec._inheritance.source.setting_finder import SettingFinder, changes_a_singleton
from safevec._inheritance.source.syntax import executed, lies_in, package_of
from safevec._inheritance.source.users_modules import UsersModules, lies_in_own_module, own_source, split_at_module
from safevec._inheritance.values import stored_at


def find_lost_effects(
    script: Script, modules: UsersModules, finder: SettingFinder, needed: Collection[str], rerun: Collection[str]
) -> list[tuple[str, Effect]]:
    """Return those that are worth a warning, each with the name of its file.

    ``needed`` are the modules that environments import, and ``rerun`` those that workers run again. The script's name
    among the latter is ``__main__``.
    """
    not_rerun = [each for each in script.effects_so_far() if each.guarded or "__main__" not in rerun]
    lost = [(script.name, each) for each in not_rerun if _matters(each, needed) and not finder.only_seeds(each)]
    if "__main__" not in rerun:
        lost += [(script.name, each) for each in _classes_that_are_looked_for(script, needed)]
    behind = [pair for call in not_rerun if not call.certain for pair in finder.effects_behind(call)]
    lost += [(name, each) for name, each in behind if _matters(each, needed) and not _is_compared(each)]
    for name in modules.imported_with(script.all_imports()):
        if name not in needed and name not in rerun:  # The main block imports it, or it is still running.
            lost += [(name, each) for each in modules.read(name).findings.effects if _matters(each, needed)]
    return [(file, each) for file, each in dict.fromkeys(lost) if not finder.is_harmless_call(each)]


def _matters(effect: Effect, needed: Collection[str]) -> bool:
    if _sets_a_loggers_switch(effect) or _calls_a_familiar_library_through_a_module(effect):
        return False
    if lies_in(effect.path, FOR_DISPLAY):
        return (effect.certain or effect.is_likely) and package_of(effect.path) in needed
    is_likely = effect.is_likely or changes_a_singleton(effect) or _registers_a_function(effect)
    return effect.certain or _changes_a_librarys_container(effect) or (is_likely and package_of(effect.path) in needed)


def _registers_a_function(effect: Effect) -> bool:
    """Return whether this is a decorator such as ``@rewards.register``, from a module of the user's."""
    is_decorator = not (effect.is_call or effect.is_for_its_effect)
    return is_decorator and effect.path.rpartition(".")[2].startswith("register") and lies_in_own_module(effect.path)


def _classes_that_are_looked_for(script: Script, needed: Collection[str]) -> Iterator[Effect]:
    """Yield the script's classes that an environment's module would find among the subclasses of one of its own."""
    definitions = [node for node in executed(script.statements_so_far()) if isinstance(node, ast.ClassDef)]
    for node in definitions:
        cls = script.variables.get(node.name)
        if not isinstance(cls, type) or issubclass(cls, gymnasium.Env):
            continue
        homes = [base.__module__ for base in cls.__mro__ if base.__module__ in needed]
        if any("__subclasses__" in own_source(home) for home in homes):
            yield Effect(node.lineno, f"class {node.name}", certain=True, guarded=False, path=f"__main__.{node.name}")


def _is_compared(effect: Effect) -> bool:
    """Return whether workers would find this change by comparing the user's modules."""
    return lies_in_own_module(effect.path) and not changes_a_singleton(effect)


def _sets_a_loggers_switch(effect: Effect) -> bool:
    """Return whether this is like ``simulator.log.propagate = False``, which is carried to the workers."""
    holder, _, name = effect.path.rpartition(".")
    return name in ("propagate", "disabled", "setLevel") and issubclass(type(value_at(holder)), logging.Logger)


def _calls_a_familiar_library_through_a_module(effect: Effect) -> bool:
    """Return whether this is like ``np.seterr(...)`` after ``from common import *``, and so no setter of the user's."""
    holder = value_at(effect.path.rpartition(".")[0])
    is_familiar = type(holder) is ModuleType and package_of(holder.__name__) in FAMILIAR
    return effect.is_call and is_familiar and lies_in_own_module(effect.path)


def _changes_a_librarys_container(effect: Effect) -> bool:
    """Return whether this is like ``simlib.DEFAULTS.update(...)``. The user's own modules are compared instead."""
    holder, _, method = effect.path.rpartition(".")
    is_installed = not lies_in_own_module(holder)
    is_change = method in CHANGING_METHODS and type(value_at(holder)) in (dict, list, set)
    return is_change and is_installed and concerns_workers(effect.path)


def value_at(path: str) -> Any:
    """Return what the trainer has stored at this dotted path, or None."""
    place = split_at_module(path)
    if place is None:
        return None
    module, dotted = place
    return stored_at(sys.modules[module], dotted)
