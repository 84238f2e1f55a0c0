"""Keeps what the script has changed through the imports that come after it was carried to a worker.

A factory may import a module only when it runs, as ``gymnasium.make`` does for an entry point. That module then
registers its ids and binds its gin parameters again. If the script has changed those since its own import, the script's
must win, as after a fork. Otherwise the worker's must win, as with ``SubprocVecEnv``, since they may be meant to differ
by worker. Nobody can see afterwards what the trainer's import had made, so the user's source has to tell the two apart.
"""

import re
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import partial

from safevec._inheritance.carried.gin_bindings import remember_bindings
from safevec._inheritance.carried.registry import remember_specs
from safevec._inheritance.logs.levels import LoggerStates, remember_logger_states
from safevec._system.imports import before_import, when_imported

# For each kind of setting, this has the words by which a file changes it, and what remembers it.
_KINDS = {
    "registry": (re.compile(r"\b(spec|register)\(|\bregistry\b"), remember_specs),
    "gin": (re.compile(r"\b(bind_parameter|parse_config\w*)\("), remember_bindings),
}
Changers = Mapping[str, Collection[str]]  # For each kind, this has the user's modules that may change it.


def find_changers(sources: Mapping[str, str]) -> Changers:
    """In the trainer, search the source of the script and of each of the user's modules."""
    return {kind: [name for name in sources if words.search(sources[name])] for kind, (words, _) in _KINDS.items()}


def keep_settings_through_imports(modules: Iterable[str], changers: Changers, trainers_loggers: LoggerStates) -> None:
    """In a worker, watch the import of each of these modules, which the trainer has imported too."""
    for module in modules:
        before_import(module, partial(_watch_import, module, changers, trainers_loggers))


def _watch_import(module: str, changers: Changers, trainers_loggers: LoggerStates) -> None:
    imported_earlier = set(sys.modules)
    put_back_loggers = remember_logger_states(trainers_loggers)
    put_back = {kind: remember() for kind, (_, remember) in _KINDS.items()}

    def after_import(_module: object) -> None:
        put_back_loggers()
        imported_now = sys.modules.keys() - imported_earlier
        for kind, files in changers.items():
            if not imported_now.issuperset(files):
                put_back[kind]()

    when_imported(module, after_import)
