"""Keeps what a per-process statement sets in a worker. ``source/per_process.py`` finds those statements.

After the script's rerun, a worker takes the trainer's variables and log levels, since the main block may have changed
them. What such a statement sets is exempt from that.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from safevec._inheritance.logs.handlers import all_loggers
from safevec._system.imports import prefer_the_search_path

_own_log_settings: list[Callable[[], object]] = []
_is_running = False
_has_run = False


def is_per_process_statement_running() -> bool:
    """Return whether a per-process statement is running just now."""
    return _is_running


def has_run_a_per_process_statement() -> bool:
    """Return whether this worker may be meant to have other settings than the trainer."""
    return _has_run


@contextmanager
def keeping_its_settings(environ: dict[str, str]) -> Iterator[None]:
    """Keep the environment variables and log levels that one per-process statement sets.

    ``environ`` has the variables that are put back after each ordinary statement. It is updated here, or else the next
    one would undo this one's changes.
    """
    global _is_running, _has_run
    _has_run = True
    earlier = _log_settings()
    search_path = list(sys.path)
    was_running = _is_running  # The statement that imports this one's module may be per-process too.
    _is_running = True
    try:
        yield
    finally:
        _is_running = was_running
    if sys.path != search_path:  # It may be there to give workers another module of the same name.
        prefer_the_search_path()
    for name in list(environ):
        if name in os.environ:
            environ[name] = os.environ[name]
        else:
            del environ[name]
    for setter, level in _log_settings().items():
        if level != earlier.get(setter, 0):  # A new logger starts at NOTSET, which is 0.
            _own_log_settings.append(partial(setter, level))


def restore_log_levels() -> None:
    """Set again the levels that per-process statements have set."""
    for setting in _own_log_settings:
        setting()


def _log_settings() -> dict[Callable[[int], object], int]:
    """Return each log level, by the function that sets it."""
    logging = sys.modules.get("logging")
    if logging is None:
        return {}
    levels = {logger.setLevel: logger.level for logger in all_loggers()}
    return {**levels, logging.disable: logging.root.manager.disable}
