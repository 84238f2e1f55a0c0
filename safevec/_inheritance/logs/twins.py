"""Decides which of a worker's handlers run in the worker, and which leave the work to their twins in the trainer.

The worker's twin sees a record just as under the stock classes, so it runs wherever that is safe. The first of these
rules that fits decides.

    an environment has added it, or has changed more than its level, formatter and filters    the worker's runs
    its file has the process id in its name                                                   the worker's runs
    the main block has changed the trainer's, or a filter in the trainer comes before it      the trainer's runs
    it is a stand-in that no environment has changed                                          the trainer's runs
    it is Python's own ``FileHandler``, with the mode "w"                                     the trainer's runs
    it writes to the console or appends to a file, as several processes safely can            the worker's runs
    it is a ``MemoryHandler``, and its target is such a handler                               the worker's runs
    an import has added it, and it keeps its records where an environment may read them       the worker's runs
    anything else, such as a file that rotates                                                the trainer's runs

Even if the trainer's runs, the worker's filters the record, and may format it, since only the worker has the record's
objects and the environment's state.
"""

import enum
import os
import re
import sys
import weakref
from typing import Any

from safevec._inheritance.logs.appending import make_handler_append
from safevec._inheritance.logs.handler_kinds import may_keep_records
from safevec._inheritance.logs.handlers import (
    HandlerKey,
    Handlers,
    Known,
    Place,
    Settings,
    TrainersHandler,
    key_of,
    settings_of,
)
from safevec._inheritance.rerun import own_settings
from safevec._inheritance.rerun.confinement import is_rerunning

_SETTINGS = ("level", "formatter", "filters")  # These attributes of a handler do not decide where it writes.
_PYTHONS_MODULES = ("logging", "logging.handlers")


class Origin(enum.IntEnum):
    """Who has added a handler. If several have, the highest counts."""

    WORKER = 0  # A top level has, which the trainer has not run in this way.
    STAND_IN = 1  # safevec has, in place of a ``basicConfig`` that workers do not run.
    SCRIPT = 2
    IMPORT = 3  # A module has, which the trainer has imported too.
    ENVIRONMENT = 4


class Twins:
    """Knows where each of a worker's handlers came from, and what the environments have done to it."""

    def __init__(self, trainers: Handlers, known: Known) -> None:
        # An environment has removed these handlers of the trainer's, or has added its own in their place.
        self.removed: set[Place] = set()
        self._trainers = trainers
        self._known = known
        self._origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
        # These two have what a handler was like before an environment first changed it.
        self._first_settings: weakref.WeakKeyDictionary[Any, Settings] = weakref.WeakKeyDictionary()
        self._first_keys: weakref.WeakKeyDictionary[Any, HandlerKey] = weakref.WeakKeyDictionary()

    def note_added(self, logger: Any, handler: Any, origin: Origin | None = None) -> None:
        """Note who is adding a handler."""
        origin = self._who_is_adding_to(logger) if origin is None else origin
        self._origins[handler] = max(origin, self._origins.get(handler, origin))
        if origin is Origin.IMPORT:
            make_handler_append(handler)
        if origin is Origin.ENVIRONMENT:
            self.removed.update(self._left_by_a_trial(logger, handler))

    def _left_by_a_trial(self, logger: Any, handler: Any) -> list[Place]:
        """Return the trainer's handlers that are like this one of an environment's, but for the numbers in their names.

        An environment that the trainer has tried out, as with ``check_env``, leaves one such as ``episode-3.log``.
        """
        kind, target = key_of(handler)
        if not target:  # With no file's name to go by, the trainer's may well be the script's own.
            return []
        pattern = _without_numbers((kind, target))
        trainers_keys = self._trainers.get(logger.name, {})
        return [(logger.name, each) for each in trainers_keys if _without_numbers(each) == pattern]

    def _who_is_adding_to(self, logger: Any) -> Origin:
        importing = module_being_imported()
        if importing in self._known.modules and logger.name in self._known.loggers:
            return Origin.IMPORT
        if is_rerunning():
            return Origin.WORKER if own_settings.is_per_process_statement_running() else Origin.SCRIPT
        return Origin.ENVIRONMENT if importing is None else Origin.WORKER

    def note_removed(self, logger: Any, handler: Any) -> None:
        """Note that a handler is about to be removed. If an environment does so, its twin gets no more records."""
        if handler in logger.handlers and self._is_changed_by_an_environment(handler):
            self.removed.add(self.place_of(logger, handler))

    def note_change(self, handler: Any, attribute: str) -> None:
        """Note that one of a handler's attributes is about to change."""
        if not self._is_changed_by_an_environment(handler):
            return
        if attribute in _SETTINGS:
            self._first_settings.setdefault(handler, settings_of(handler))
        else:
            self._first_keys.setdefault(handler, key_of(handler))

    def _is_changed_by_an_environment(self, handler: Any) -> bool:
        is_from_a_top_level = self._origins.get(handler, Origin.ENVIRONMENT) is not Origin.ENVIRONMENT
        return is_from_a_top_level and not is_in_a_top_level()

    def limits_in_the_trainer(self, loggers: list[Any]) -> dict[str, tuple[HandlerKey, ...]]:
        """For each logger that an environment has given a handler, return those that the trainer had at the start.

        A later one may be an evaluation environment's, whose log must not get the records of the training.
        """
        return {
            logger.name: tuple(self._trainers.get(logger.name, ()))
            for logger in loggers
            if Origin.ENVIRONMENT in map(self._origins.get, logger.handlers)
        }

    def has_twin(self, handler: Any) -> bool:
        """Return whether any of the trainer's loggers has a handler that does this one's job."""
        return any(key_of(handler) in handlers for handlers in self._trainers.values())

    def place_of(self, logger: Any, handler: Any) -> Place:
        """Return where the trainer has this handler's twin, if it has one."""
        return logger.name, self._key_by_pid(logger, handler) or self._first_keys.get(handler) or key_of(handler)

    def _key_by_pid(self, logger: Any, handler: Any) -> HandlerKey | None:
        """Return the key of the trainer's twin, if each process has a file of its own with its id in the name."""
        kind, target = key_of(handler)
        twin = kind, target.replace(str(os.getpid()), str(self._known.pid))
        return twin if twin != (kind, target) and twin in self._trainers.get(logger.name, {}) else None

    def _twin_of(self, logger: Any, handler: Any) -> TrainersHandler | None:
        return self._trainers.get(logger.name, {}).get(key_of(handler))

    def runs_here(self, logger: Any, handler: Any, twins_may_run: bool) -> bool:
        """Apply the rules above. ``twins_may_run`` is False if the trainer has yet to filter or change the record."""
        origin = self._origins.get(handler)
        if origin is Origin.ENVIRONMENT or handler in self._first_keys or self._key_by_pid(logger, handler):
            return True
        if origin is Origin.STAND_IN and handler not in self._first_settings:
            return False
        twin = self._twin_of(logger, handler)
        if twin is None:
            # The twin of the script's handler may write to another file, if the name has a time in it.
            trainers_kinds = {kind for kind, _ in self._trainers.get(logger.name, {})}
            has_other_twin = origin is Origin.SCRIPT and type(handler).__qualname__ in trainers_kinds
            return origin is not Origin.IMPORT and not has_other_twin
        if origin is not Origin.IMPORT and may_keep_records(handler):
            return False  # The script has added it, and may read it in the trainer.
        return twins_may_run and twin.may_run_in_workers and self._is_like(twin, handler)

    def formats_here(self, logger: Any, handler: Any) -> bool:
        """Return whether a handler that does not run here must still give its twin the text to write.

        Another ``emit`` than Python's may change the record before it formats it.
        """
        twin = self._twin_of(logger, handler)
        writes_a_file = isinstance(handler, sys.modules["logging"].FileHandler)
        if twin is None or not writes_a_file or type(handler).emit.__module__ not in _PYTHONS_MODULES:
            return False
        may_differ = bool(handler.filters) or has_own_formatter(handler) or handler in self._first_settings
        return may_differ and self._is_like(twin, handler)

    def filters_here(self, logger: Any, handler: Any, level: int) -> bool:
        """Return whether the twin would give a record of this level first to the filters that this handler has."""
        twin = self._twin_of(logger, handler)
        methods = type(handler).handle, type(handler).filter
        if twin is None or any(method.__module__ not in _PYTHONS_MODULES for method in methods):
            return False
        filters = settings_of(handler).filters
        return bool(filters) and level >= twin.settings.level and twin.settings.filters[: len(filters)] == filters

    def _is_like(self, twin: TrainersHandler, handler: Any) -> bool:
        """Return False if the main block has changed the trainer's twin."""
        return twin.settings in (settings_of(handler), self._first_settings.get(handler))


def _without_numbers(key: HandlerKey) -> HandlerKey:
    kind, target = key
    return kind, re.sub(r"\d+", "", target)


def has_own_formatter(handler: Any) -> bool:
    """Return whether a handler's formatter is of another class than Python's, and so may change or read anything."""
    return handler.formatter is not None and type(handler.formatter) is not sys.modules["logging"].Formatter


def is_in_a_top_level() -> bool:
    """Return whether an import or the script's rerun has led to this call. Otherwise an environment has."""
    return is_rerunning() or module_being_imported() is not None


def module_being_imported() -> str | None:
    """Return the name of the innermost module whose import has led to this call."""
    frame = sys._getframe()
    while (caller := frame.f_back) is not None:
        if frame.f_code.co_name == "<module>" and caller.f_code.co_filename.startswith("<frozen importlib"):
            return frame.f_globals.get("__name__")
        frame = caller
    return None
