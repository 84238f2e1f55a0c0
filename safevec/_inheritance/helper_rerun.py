"""Imports a helper module in a worker as ``rerun.py`` runs the script, with all that reaches outside held back.

``helper_modules.py`` says what a helper is, and chooses them in the trainer.
"""

import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType

from safevec._inheritance.rerun import WarnOnce, run_statements
from safevec._inheritance.statements import TopLevel
from safevec._system.imports import execute_with

_cut_short: list[str] = []


def begin(helpers: Mapping[str, TopLevel], trainers_pid: int, warn_once: WarnOnce) -> None:
    """From now on, importing one of these modules runs its top level again."""

    def run(name: str, module: ModuleType) -> None:
        if not run_statements(helpers[name], vars(module), warn_once, trainers_pid):
            _cut_short.append(name)

    execute_with({name: partial(run, name) for name in helpers})


def end() -> None:
    """Leave later imports alone, since they are an environment's.

    A factory may import a helper after all. It must get the whole module, so one that was cut short is forgotten.
    """
    execute_with({})
    for name in list(sys.modules):
        if any(f"{name}.".startswith(f"{each}.") for each in _cut_short):
            _forget(name)
    _cut_short.clear()


def _forget(name: str) -> None:
    module = sys.modules.pop(name)
    package, _, attribute = name.rpartition(".")
    if getattr(sys.modules.get(package), attribute, None) is module:
        delattr(sys.modules[package], attribute)
