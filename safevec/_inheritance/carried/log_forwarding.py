"""Runs a worker's own log handlers, and sends each record on to the trainer's.

    a handler that an environment adds    runs in the worker, and an equal one in the trainer is passed over
    one that only the trainer has         runs in the trainer
    one that both have                    runs in one of them
    one that the trainer has removed      does not run, though an import adds it in the worker

An import or the script's rerun may add a handler in both processes, and those two are *twins*. The worker's twin runs
if several processes can safely write where it does, since it then sees the record just as under the stock classes.
It also runs if an import has added it and it keeps its records in memory, since an environment may read them there.
The trainer's runs otherwise, or if the record has yet to pass a filter or a formatter in the trainer.
If that one writes a file, the worker's twin still filters and formats, since only it has the record's objects.
If an environment changes or removes such a twin, that holds for this worker's records.
A logger's filter that both processes have runs only in the worker.
"""

import copy
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from safevec._inheritance.carried.log_records import exception_of, plain_fields, text_of
from safevec._inheritance.carried.logs import (
    HandlerKey,
    Handlers,
    Known,
    Logged,
    TrainersHandler,
    depth_of,
    give_to_last_resort,
    key_of,
    may_keep_records,
    name_of_filter,
    reached_by,
    settings_of,
)
from safevec._inheritance.rerun import own_settings
from safevec._inheritance.rerun.confinement import is_rerunning

# With one of these at the root, the user brings the records to the trainer.
_FORWARDING_HANDLERS = ("QueueHandler", "SocketHandler")


class _Done(NamedTuple):
    """What a worker's handlers have done with a record. See ``Logged`` for the fields."""

    handled: list[tuple[str, HandlerKey]]
    texts: dict[tuple[str, HandlerKey], str]


class Forwarder:
    """Replaces a few functions of the module ``logging``. ``post`` sends the trainer a record, and never blocks."""

    def __init__(self, logging: Any, trainers: Handlers, known: Known, post: Callable[[Logged], None]) -> None:
        self._logging = logging
        self._trainers = trainers
        self._known = known
        self._post = post
        self._pid = os.getpid()
        self._real_call_handlers = logging.Logger.callHandlers
        self._real_add_handler = logging.Logger.addHandler
        self._real_remove_handler = logging.Logger.removeHandler
        self._real_basic_config = logging.basicConfig
        self._added_by_environments: weakref.WeakSet[Any] = weakref.WeakSet()
        self._added_by_script: weakref.WeakSet[Any] = weakref.WeakSet()
        self._added_in_trainer_too: weakref.WeakSet[Any] = weakref.WeakSet()
        # An environment has changed each of these handlers, which had these settings until then.
        self._first_settings: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        # This was the root's level before a ``basicConfig`` in this process alone set one for a log of its own.
        self._trainers_root_level: int | None = None
        # An environment has removed these handlers of the trainer's, or has put its own in their place.
        self._replaced: set[tuple[str, HandlerKey]] = set()

    def install(self, is_configured: bool) -> None:
        """Begin. ``is_configured`` says that the script's top level has called ``basicConfig``, and is not run here."""
        logging = self._logging
        if is_configured:  # With a handler at the root, a later ``basicConfig`` does nothing, as in the trainer.
            logging.root.addHandler(logging.NullHandler())
        logging.Logger.addHandler = lambda logger, hdlr: self._add_handler(logger, hdlr)
        logging.Logger.callHandlers = lambda logger, record: self._call_handlers(logger, record)
        logging.Logger.removeHandler = lambda logger, hdlr: self._remove_handler(logger, hdlr)
        logging.basicConfig = self._basic_config
        for name in ("setLevel", "setFormatter", "addFilter", "removeFilter"):
            setattr(logging.Handler, name, self._noting_changes(getattr(logging.Handler, name)))

    def _noting_changes(self, method: Callable[..., None]) -> Callable[..., None]:
        """Return a handler's method that remembers the settings from before an environment's first change."""

        def change(handler: Any, *args: Any, **kwargs: Any) -> None:
            if _is_an_environments_doing() and handler not in self._first_settings:
                with suppress(AttributeError):  # A subclass may call this before ``Handler.__init__``.
                    self._first_settings[handler] = settings_of(handler)
            method(handler, *args, **kwargs)

        return change

    def _remove_handler(self, logger: Any, handler: Any) -> None:
        is_from_a_top_level = handler in logger.handlers and handler not in self._added_by_environments
        is_twin = is_from_a_top_level and key_of(handler) in self._trainers.get(logger.name, {})
        if is_twin and _is_an_environments_doing():
            self._replaced.add((logger.name, key_of(handler)))
        self._real_remove_handler(logger, handler)

    def _add_handler(self, logger: Any, handler: Any) -> None:
        importing = _module_being_imported()
        if importing in self._known.modules and logger.name in self._known.loggers:
            self._added_in_trainer_too.add(handler)
        elif is_rerunning():
            # A handler that the script adds for this process alone is no copy of one in the trainer.
            if not own_settings.is_per_process_statement_running():
                self._added_by_script.add(handler)
        elif importing is None:
            self._added_by_environments.add(handler)
        self._real_add_handler(logger, handler)

    def _basic_config(self, **settings: Any) -> None:
        """``logging.warning`` calls this with no settings, to add a handler where it finds none."""
        importing = _module_being_imported()
        is_only_here = not is_rerunning() and importing not in self._known.modules
        if is_only_here and importing is None and settings.get("force"):
            self._replaced.update(("root", key) for key in self._trainers.get("root", ()))
        if is_only_here and "level" in settings and "root" in self._trainers and not self._logging.root.handlers:
            self._trainers_root_level = self._logging.root.level
        if settings or "root" not in self._trainers:
            self._real_basic_config(**settings)

    def _call_handlers(self, logger: Any, record: Any) -> None:
        if os.getpid() != self._pid:  # This is a fork of the environment's.
            self._real_call_handlers(logger, record)
            return
        if is_rerunning():  # The trainer has logged this itself.
            return
        reached = list(reached_by(logger))
        filters = tuple(map(name_of_filter, logger.filters))
        has_passed_filters = all(each in filters for owner, each in self._known.filters if owner == logger.name)
        handled, texts = self._handle_here(reached, record, has_passed_filters)
        trainer_handles = any(each.name in self._trainers for each in reached)
        if not (handled or trainer_handles):  # It is shown here, so that a crash report has it too.
            give_to_last_resort(self._logging, record)
        if any(name == "root" and kind in _FORWARDING_HANDLERS for name, (kind, _) in handled):
            return
        has_roots_level = not any(each.level for each in reached if each.parent is not None)
        if has_roots_level and record.levelno < (self._trainers_root_level or 0):
            return
        top = reached[-1]
        if trainer_handles or top.parent is None:  # The trainer may have added a handler to the root since.
            logged = Logged(
                fields=plain_fields(self._logging, record),
                top_depth=depth_of(top),
                handled=(*handled, *self._replaced),
                was_shown=bool(handled) or not trainer_handles,
                exception=exception_of(record),
                filters=filters,
                texts=texts,
            )
            self._post(logged)

    def _handle_here(self, loggers: list[Any], record: Any, has_passed_filters: bool) -> _Done:
        """Give a record to the handlers that run in this process, or that format it here."""
        done = _Done([], {})
        twins_may_run = has_passed_filters
        for logger in loggers:
            for handler in logger.handlers:
                if self._runs_here(logger, handler, twins_may_run):
                    done.handled.append((logger.name, self._twin_named_by_pid(logger, handler) or key_of(handler)))
                    if record.levelno >= handler.level:
                        handler.handle(record)
                elif twins_may_run and self._formats_here(logger, handler):
                    with suppress(Exception):  # The trainer's twin then tries, and has what the main block has made.
                        self._filter_and_format(logger, handler, record, done)
                else:
                    # The trainer's twin comes first in the script's order. It must not see what later handlers do to
                    # the record, and they must see what it does.
                    record = copy.copy(record)
                    twins_may_run = twins_may_run and not self._may_change_records(handler)
        return done

    def _formats_here(self, logger: Any, handler: Any) -> bool:
        """Return whether this is the twin of one of Python's file handlers, and may write other lines than that."""
        twin = self._trainers.get(logger.name, {}).get(key_of(handler))
        is_pythons = type(handler).__module__ in ("logging", "logging.handlers")
        if twin is None or not (is_pythons and isinstance(handler, self._logging.FileHandler)):
            return False
        may_differ = self._may_change_records(handler) or handler in self._first_settings
        return may_differ and self._is_like(twin, handler)

    def _is_like(self, twin: TrainersHandler, handler: Any) -> bool:
        """Return False if the main block has changed the trainer's twin."""
        return twin.settings in (settings_of(handler), self._first_settings.get(handler))

    def _filter_and_format(self, logger: Any, handler: Any, record: Any, done: _Done) -> None:
        """Note in ``done`` what this handler would write, or else that it has dealt with the record."""
        place = logger.name, key_of(handler)
        passed = record.levelno >= handler.level and handler.filter(record)
        if not passed:
            done.handled.append(place)
            return
        if isinstance(passed, self._logging.LogRecord):  # From Python 3.12 on, a filter may return another record.
            record = passed
        done.texts[place] = text_of(handler.format(record))

    def _may_change_records(self, handler: Any) -> bool:
        has_own_formatter = handler.formatter is not None and type(handler.formatter) is not self._logging.Formatter
        return has_own_formatter or bool(handler.filters)

    def _twin_named_by_pid(self, logger: Any, handler: Any) -> HandlerKey | None:
        """Return the key of the trainer's twin, if each process has a file of its own with its id in the name."""
        kind, target = key_of(handler)
        twin = kind, target.replace(str(self._pid), str(self._known.pid))
        return twin if twin != (kind, target) and twin in self._trainers.get(logger.name, {}) else None

    def _runs_here(self, logger: Any, handler: Any, twins_may_run: bool) -> bool:
        theirs = self._trainers.get(logger.name, {})
        if handler in self._added_by_environments or self._twin_named_by_pid(logger, handler):
            return True
        if key_of(handler) in theirs:
            if handler not in self._added_in_trainer_too and may_keep_records(handler):
                return False  # The script has added it, and may read it in the trainer.
            twin = theirs[key_of(handler)]
            return twins_may_run and twin.may_run_in_workers and self._is_like(twin, handler)
        if handler in self._added_in_trainer_too:
            return False
        # The trainer's twin may write to another file, if the name has a time in it.
        has_twin = handler in self._added_by_script and type(handler).__qualname__ in {kind for kind, _ in theirs}
        return not has_twin


def _is_an_environments_doing() -> bool:
    """Return False inside a top level, which the trainer has run too."""
    return not is_rerunning() and _module_being_imported() is None


def _module_being_imported() -> str | None:
    """Return the name of the innermost module whose import has led to this call."""
    frame = sys._getframe()
    while (caller := frame.f_back) is not None:
        if frame.f_code.co_name == "<module>" and caller.f_code.co_filename.startswith("<frozen importlib"):
            return frame.f_globals.get("__name__")
        frame = caller
    return None
