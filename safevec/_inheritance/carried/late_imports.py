"""Keeps what was carried to a worker through the imports that come after it.

A factory may import a module only when it runs, as ``gymnasium.make`` does for an entry point. That module then makes
its settings again, though the script may have changed them since its own import. In a forked worker, it would not run.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

from safevec._inheritance.carried.gin_bindings import keeping_bindings
from safevec._inheritance.carried.registry import keeping_specs
from safevec._inheritance.carried.settings import keeping_numpy_errors
from safevec._inheritance.logs.levels import LoggerStates, keeping_logger_states
from safevec._system.imports import before_import, when_imported


def keep_settings_through_imports(modules: Iterable[str], trainers_loggers: LoggerStates) -> None:
    """Undo what each of these modules, which the trainer has imported too, does to the carried settings."""

    def before(module: str) -> None:
        keepers = ExitStack()
        keepers.enter_context(keeping_specs())
        keepers.enter_context(keeping_bindings())
        keepers.enter_context(keeping_numpy_errors())
        keepers.enter_context(keeping_logger_states(trainers_loggers))
        when_imported(module, lambda _: keepers.close())

    for module in modules:
        before_import(module, partial(before, module))
