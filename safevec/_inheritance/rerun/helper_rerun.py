"""Imports a helper module in a worker as ``top_level.py`` runs the script, with all that reaches outside held back.

``helper_modules.py`` says what a helper is, and chooses them in the trainer.
"""

import marshal
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType

from safevec._inheritance.rerun.confinement import RerunContext
from safevec._inheritance.rerun.top_level import run_statements
from safevec._inheritance.source.statements import Statement, TopLevel
from safevec._system.imports import execute_with

_cut_short: dict[str, list[Statement]] = {}


def begin(helpers: Mapping[str, TopLevel], context: RerunContext) -> None:
    """From now on, importing one of these modules runs its top level again."""

    def run(name: str, module: ModuleType) -> None:
        if statements := run_statements(helpers[name], vars(module), context):
            _cut_short[name] = statements

    execute_with({name: partial(run, name) for name in helpers})


def end() -> None:
    """Leave later imports alone, since they are an environment's.

    An environment or a pool's task may import a helper after all, in a way that the trainer could not foresee. It must
    get the whole module. So one that was cut short is hidden, and its next import runs the missing statements.
    """
    finishers: dict[str, Callable[[ModuleType], None]] = {}
    for name, statements in _cut_short.items():
        hidden = _hide(name)
        finishers[name] = partial(_finish, name, hidden, statements)
    execute_with(finishers)
    _cut_short.clear()


def _hide(name: str) -> ModuleType:
    module = sys.modules.pop(name)
    package, _, attribute = name.rpartition(".")
    if getattr(sys.modules.get(package), attribute, None) is module:
        delattr(sys.modules[package], attribute)
    return module


def _finish(name: str, hidden: ModuleType, statements: list[Statement], _new_module: ModuleType) -> None:
    sys.modules[name] = hidden  # An import returns what it finds here in the end.
    for statement in statements:
        exec(marshal.loads(statement.code), vars(hidden))
