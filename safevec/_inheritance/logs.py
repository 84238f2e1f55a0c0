"""Sends an environment's log records to the trainer's handlers, so that each handler gets each record once.

A handler that an environment adds runs in the worker, and an equal one in the trainer is passed over. A handler that an
import or the script adds in both processes runs only in the trainer. A logger's filter that both processes have runs
only in the worker. Three functions of ``logging`` are replaced for this.
"""

import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from safevec._inheritance.rerun import is_rerunning

HandlerKey = tuple[str, str]  # This is a handler's class, and where it writes.
Handlers = Mapping[str, frozenset[HandlerKey]]  # These go by the logger's name.
_PLAIN = (str, int, float, bool, type(None))


class Logged(NamedTuple):
    """A worker's message with one record."""

    fields: dict[str, Any]
    top_depth: int  # The record propagates up to the logger with so many parts in its name. The root has none.
    # These handlers have had it in the worker, each with its logger's name.
    handled: tuple[tuple[str, HandlerKey], ...]
    was_shown: bool
    filters: tuple[str, ...]  # It has passed these filters of its logger in the worker.


def _key_of(handler: Any) -> HandlerKey:
    stream = getattr(handler, "stream", None)
    on_console = any(stream is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
    target = getattr(handler, "baseFilename", None) or ("" if on_console else getattr(stream, "name", type(stream)))
    return type(handler).__qualname__, str(target)


def _name_of_filter(log_filter: Any) -> str:
    """A filter is a function, or an object with a ``filter`` method."""
    return getattr(log_filter, "__qualname__", type(log_filter).__qualname__)


def _reached_by(logger: Any) -> Iterator[Any]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _depth_of(logger: Any) -> int:
    return 0 if logger.parent is None else logger.name.count(".") + 1


def all_loggers(logging: Any) -> list[Any]:
    """Return every logger that exists."""
    made = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in made if isinstance(logger, logging.Logger))]


# In the trainer


def trainers_handlers() -> dict[str, frozenset[HandlerKey]]:
    """Return what handlers the trainer's loggers have."""
    loggers = all_loggers(sys.modules["logging"]) if "logging" in sys.modules else []
    return {logger.name: frozenset(map(_key_of, logger.handlers)) for logger in loggers if logger.handlers}


def handle_in_trainer(logged: Logged) -> None:
    """Give a record to the trainer's handlers. It has passed its logger's level in the worker."""
    import logging

    record = logging.makeLogRecord(logged.fields)
    logger = logging.getLogger(record.name)
    filterer = logging.Filterer()
    filterer.filters = [each for each in logger.filters if _name_of_filter(each) not in logged.filters]
    if logger.disabled or not filterer.filter(record):
        return
    reached = [each for each in _reached_by(logger) if _depth_of(each) >= logged.top_depth]
    handlers = [(each.name, handler) for each in reached for handler in each.handlers]
    for name, handler in handlers:
        if record.levelno >= handler.level and (name, _key_of(handler)) not in logged.handled:
            handler.handle(record)
    if not handlers and not logged.was_shown and logging.lastResort and record.levelno >= logging.lastResort.level:
        logging.lastResort.handle(record)


# In a worker


def forward_logs(logging: Any, trainers: Handlers, is_configured: bool, post: Callable[[Logged], None]) -> None:
    """Replace the functions of ``logging``. ``post`` sends a message, and never blocks.

    ``is_configured`` says that the script's top level has called ``basicConfig``, and does not run again here.
    """
    if is_configured:  # With a handler at the root, a later ``basicConfig`` does nothing, as in the trainer.
        logging.root.addHandler(logging.NullHandler())
    pid = os.getpid()
    call_handlers = logging.Logger.callHandlers
    add_handler = logging.Logger.addHandler
    basic_config = logging.basicConfig
    added_by_environments: weakref.WeakSet[Any] = weakref.WeakSet()
    added_by_script: weakref.WeakSet[Any] = weakref.WeakSet()

    def note_handler(logger: Any, handler: Any) -> None:
        if is_rerunning():
            added_by_script.add(handler)
        elif not _is_importing(sys._getframe()):
            added_by_environments.add(handler)
        add_handler(logger, handler)

    def runs_here(logger: Any, handler: Any) -> bool:
        theirs = trainers.get(logger.name, ())
        if handler in added_by_script:  # The trainer's twin may write to another file, if the name has a time in it.
            return type(handler).__qualname__ not in {kind for kind, _ in theirs}
        return handler in added_by_environments or _key_of(handler) not in theirs

    def handle_and_forward(logger: Any, record: Any) -> None:
        if os.getpid() != pid:  # This is a fork of the environment's.
            call_handlers(logger, record)
            return
        if is_rerunning():  # The trainer has logged this itself.
            return
        reached = list(_reached_by(logger))
        handled = []
        for each in reached:
            for handler in each.handlers:
                if runs_here(each, handler):
                    handled.append((each.name, _key_of(handler)))
                    if record.levelno >= handler.level:
                        handler.handle(record)
        trainer_handles = any(each.name in trainers for each in reached)
        if not (handled or trainer_handles):  # It is shown here, so that a crash report has it too.
            call_handlers(logger, record)
        top = reached[-1]
        if trainer_handles or top.parent is None:  # The trainer may have added a handler to the root since.
            was_shown = bool(handled) or not trainer_handles
            filters = tuple(map(_name_of_filter, logger.filters))
            post(Logged(_fields(logging, record), _depth_of(top), tuple(handled), was_shown, filters))

    def configure(**settings: Any) -> None:
        """``logging.warning`` calls this with no settings, to add a handler where it finds none."""
        if settings or "root" not in trainers:
            basic_config(**settings)

    logging.Logger.addHandler = note_handler
    logging.Logger.callHandlers = handle_and_forward
    logging.basicConfig = configure


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


def _fields(logging: Any, record: Any) -> dict[str, Any]:
    """Return a record as plain data, so that nothing fails to be pickled, and the trainer imports nothing."""
    try:
        is_structured = type(record.msg) in (dict, list) and not record.args  # A formatter may write it as JSON.
        message = record.msg if is_structured else record.getMessage()
    except Exception as error:  # ``logging`` never raises an error for a bad format.
        message = f"{_text_of(record.msg)} % {_text_of(record.args)} ({_text_of(error)})"
    text = record.exc_text
    if record.exc_info and not text:
        text = logging.Formatter().formatException(record.exc_info)
    fields = {**vars(record), "msg": message, "args": None, "exc_info": None, "exc_text": text}
    return {_text_of(name): _plain(value) for name, value in fields.items()}


def _plain(value: Any, depth: int = 3) -> Any:
    is_numbers = type(value).__module__ == "numpy" and getattr(getattr(value, "dtype", None), "kind", "O") in "biufc"
    if type(value) in _PLAIN or is_numbers:
        return value
    if type(value) is dict and depth:
        return {_plain(key, 0): _plain(part, depth - 1) for key, part in list(value.items())}
    if type(value) in (list, tuple) and depth:
        return type(value)(_plain(part, depth - 1) for part in value)
    return _text_of(value)


def _text_of(value: Any) -> str:
    try:
        return str.__str__(str(value))  # ``str`` may return a subclass, which could not be pickled.
    except Exception:
        return f"<unprintable {type(value).__name__}>"
