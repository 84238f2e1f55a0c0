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
A logger's filter that both processes have runs only in the worker.
"""

import copy
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from safevec._inheritance.carried.logs import (
    HandlerKey,
    Handlers,
    Known,
    Logged,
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

_PLAIN = (str, int, float, bool, type(None))
_DEEPEST = 8
_LARGEST_ARGUMENT = 1000  # numpy too shortens the text of an array with more numbers.
# With one of these at the root, the user brings the records to the trainer.
_FORWARDING_HANDLERS = ("QueueHandler", "SocketHandler")


class _Done(NamedTuple):
    """What a worker's handlers have done with a record. See ``Logged`` for the fields."""

    handled: list[tuple[str, HandlerKey]]
    texts: dict[tuple[str, HandlerKey], str]


class Forwarder:
    """Replaces three functions of the module ``logging``. ``post`` sends the trainer a record, and never blocks."""

    def __init__(self, logging: Any, trainers: Handlers, known: Known, post: Callable[[Logged], None]) -> None:
        self._logging = logging
        self._trainers = trainers
        self._known = known
        self._post = post
        self._pid = os.getpid()
        self._real_call_handlers = logging.Logger.callHandlers
        self._real_add_handler = logging.Logger.addHandler
        self._real_basic_config = logging.basicConfig
        self._added_by_environments: weakref.WeakSet[Any] = weakref.WeakSet()
        self._added_by_script: weakref.WeakSet[Any] = weakref.WeakSet()
        self._added_in_trainer_too: weakref.WeakSet[Any] = weakref.WeakSet()
        # This was the root's level before a ``basicConfig`` in this process alone set one for a log of its own.
        self._trainers_root_level: int | None = None
        # An environment has put handlers of its own in place of these of the trainer's.
        self._replaced: list[tuple[str, HandlerKey]] = []

    def install(self, is_configured: bool) -> None:
        """Begin. ``is_configured`` says that the script's top level has called ``basicConfig``, and is not run here."""
        logging = self._logging
        if is_configured:  # With a handler at the root, a later ``basicConfig`` does nothing, as in the trainer.
            logging.root.addHandler(logging.NullHandler())
        logging.Logger.addHandler = lambda logger, hdlr: self._add_handler(logger, hdlr)
        logging.Logger.callHandlers = lambda logger, record: self._call_handlers(logger, record)
        logging.basicConfig = self._basic_config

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
            self._replaced = [("root", key) for key in self._trainers.get("root", ())]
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
                fields=_fields(self._logging, record),
                top_depth=depth_of(top),
                handled=(*handled, *self._replaced),
                was_shown=bool(handled) or not trainer_handles,
                exception=_exception_of(record),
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
        """Return whether this is the twin of one of Python's file handlers, and runs code of the user's."""
        twin = self._trainers.get(logger.name, {}).get(key_of(handler))
        is_pythons = type(handler).__module__ in ("logging", "logging.handlers")
        if twin is None or not (is_pythons and isinstance(handler, self._logging.FileHandler)):
            return False
        return self._may_change_records(handler) and twin.settings == settings_of(handler)

    def _filter_and_format(self, logger: Any, handler: Any, record: Any, done: _Done) -> None:
        """Note in ``done`` what this handler would write, or else that it has dealt with the record."""
        place = logger.name, key_of(handler)
        passed = record.levelno >= handler.level and handler.filter(record)
        if not passed:
            done.handled.append(place)
            return
        if isinstance(passed, self._logging.LogRecord):  # From Python 3.12 on, a filter may return another record.
            record = passed
        done.texts[place] = _text_of(handler.format(record))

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
            return twins_may_run and twin.may_run_in_workers and twin.settings == settings_of(handler)
        if handler in self._added_in_trainer_too:
            return False
        # The trainer's twin may write to another file, if the name has a time in it.
        has_twin = handler in self._added_by_script and type(handler).__qualname__ in {kind for kind, _ in theirs}
        return not has_twin


def _module_being_imported() -> str | None:
    """Return the name of the innermost module whose import has led to this call."""
    frame = sys._getframe()
    while (caller := frame.f_back) is not None:
        if frame.f_code.co_name == "<module>" and caller.f_code.co_filename.startswith("<frozen importlib"):
            return frame.f_globals.get("__name__")
        frame = caller
    return None


def _fields(logging: Any, record: Any) -> dict[str, Any]:
    """Return a record as plain data, so that nothing fails to be pickled, and the trainer imports nothing."""
    message, arguments = _message_and_arguments(record)
    text = record.exc_text
    if record.exc_info and not text:
        text = logging.Formatter().formatException(record.exc_info)
    fields = {**vars(record), "msg": message, "args": None, "exc_info": None, "exc_text": text}
    plain = {_text_of(name): _plain(value) for name, value in fields.items()}
    return {**plain, "args": arguments}


def _message_and_arguments(record: Any) -> tuple[Any, Any]:
    """Return ``msg`` and ``args``, which a filter may read. If plain ones would give another text, return the text."""
    if type(record.msg) in (dict, list) and not record.args:  # A formatter may write it as JSON.
        return record.msg, ()
    try:
        text = record.getMessage()
    except Exception as error:  # ``logging`` never raises an error for a bad format.
        return f"{_text_of(record.msg)} % {_text_of(record.args)} ({_text_of(error)})", ()
    with suppress(Exception):
        arguments = _plain(record.args)
        is_small = all(getattr(each, "size", 0) <= _LARGEST_ARGUMENT for each in arguments)
        if arguments and is_small and str(record.msg) % arguments == text:
            return str(record.msg), arguments
    return text, ()


def _exception_of(record: Any) -> tuple[str, str, str] | None:
    error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
    return None if error is None else (type(error).__module__, type(error).__name__, _text_of(error))


def _plain(value: Any, depth: int = _DEEPEST) -> Any:
    is_numbers = type(value).__module__ == "numpy" and getattr(getattr(value, "dtype", None), "kind", "O") in "biufc"
    if type(value) in _PLAIN or is_numbers:
        return value
    if isinstance(value, dict) and depth:
        return {_plain(key, 0): _plain(part, depth - 1) for key, part in list(value.items())}
    if type(value) in (list, tuple) and depth:
        return type(value)(_plain(part, depth - 1) for part in value)
    return _text_of(value)


def _text_of(value: Any) -> str:
    try:
        return str.__str__(str(value))  # ``str`` may return a subclass, which could not be pickled.
    except Exception:
        return f"<unprintable {type(value).__name__}>"
