"""What the trainer and a worker must agree on about logging, and the trainer's half of it.

A worker sends its log records to the trainer's handlers, so that each handler gets each record once.
``log_forwarding.py`` is the worker's half, and says which handlers run where.
"""

import builtins
import io
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from safevec._inheritance.own_modules import is_own

HandlerKey = tuple[str, str]  # This is a handler's class, and where it writes.


class TrainersHandler(NamedTuple):
    """What a worker must know of a handler, if it has a twin of that."""

    settings: str
    may_run_in_workers: bool


Handlers = Mapping[str, Mapping[HandlerKey, TrainersHandler]]  # These go by the logger's name.


class Logged(NamedTuple):
    """A worker's message with one record."""

    fields: dict[str, Any]
    top_depth: int  # The record propagates up to the logger with so many parts in its name. The root has none.
    # These handlers have had it in the worker, each with its logger's name.
    handled: tuple[tuple[str, HandlerKey], ...]
    was_shown: bool
    exception: tuple[str, str, str] | None  # This is the module, the class and the text of the one in ``exc_info``.
    filters: tuple[str, ...]  # It has passed these filters of its logger in the worker.
    # The twins of these handlers have filtered and formatted it in the worker. Each has the text that is to be written.
    texts: Mapping[tuple[str, HandlerKey], str]


class Known(NamedTuple):
    """The names of what the trainer has. If it lacks a handler that such a module adds, it has removed that one."""

    modules: frozenset[str] = frozenset()
    loggers: frozenset[str] = frozenset()
    pid: int = 0
    filters: frozenset[tuple[str, str]] = frozenset()  # Each is the name of a logger, and that of a filter on it.


def key_of(handler: Any) -> HandlerKey:
    """Return what is the same for two handlers that do one job in two processes."""
    stream = getattr(handler, "stream", None)
    on_console = any(stream is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
    target = getattr(handler, "baseFilename", None) or ("" if on_console else getattr(stream, "name", type(stream)))
    return type(handler).__qualname__, str(target)


def settings_of(handler: Any) -> str:
    """Describe a handler, so that a twin that lacks what the script's main block has set is told apart."""
    formatter = handler.formatter
    filters = list(map(name_of_filter, handler.filters))
    return repr((handler.level, type(formatter).__qualname__, getattr(formatter, "_fmt", None), filters))


def name_of_filter(log_filter: Any) -> str:
    """Return the name of a filter's function, or else of its class."""
    return getattr(log_filter, "__qualname__", type(log_filter).__qualname__)


def reached_by(logger: Any) -> Iterator[Any]:
    """Yield a logger, and each one that its records propagate to."""
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _with_ancestors(logger: Any) -> Iterator[Any]:
    """Yield a logger and all above it, whether it propagates or not."""
    while logger is not None:
        yield logger
        logger = logger.parent


def depth_of(logger: Any) -> int:
    """Return how many parts a logger's name has. The root has none."""
    return 0 if logger.parent is None else logger.name.count(".") + 1


def all_loggers() -> list[Any]:
    """Return every logger that exists. There is none until something has imported ``logging``."""
    logging = sys.modules.get("logging")
    if logging is None:
        return []
    made = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in made if isinstance(logger, logging.Logger))]


def trainers_handlers(same_machine: bool) -> Handlers:
    """Return what handlers the trainer's loggers have."""

    def describe(handler: Any) -> TrainersHandler:
        may_run_in_workers = (same_machine and _can_be_shared(handler)) or may_keep_records(handler)
        return TrainersHandler(settings_of(handler), may_run_in_workers)

    return {
        logger.name: {key_of(handler): describe(handler) for handler in logger.handlers}
        for logger in all_loggers()
        if logger.handlers
    }


def known_to_trainer() -> Known:
    """Return the names of the trainer's modules and loggers."""
    loggers = all_loggers()
    filters = frozenset((logger.name, name_of_filter(each)) for logger in loggers for each in logger.filters)
    return Known(frozenset(sys.modules), frozenset(logger.name for logger in loggers), os.getpid(), filters)


def _can_be_shared(handler: Any) -> bool:
    """Return whether it writes to the real console, or appends to a file. Windows' appends can overwrite each other."""
    logging = sys.modules["logging"]
    if type(handler) is logging.FileHandler:
        return handler.mode == "a" and sys.platform != "win32"
    return type(handler) is logging.StreamHandler and handler.stream in (sys.__stdout__, sys.__stderr__)


def may_keep_records(handler: Any) -> bool:
    """Return whether a handler may keep its records in memory, where an environment can read them.

    One of the user's classes may, unless it shows that it passes them on. It then holds a file, has its own ``flush``
    or ``close``, or is built on a handler that sends or writes.
    """
    logging = sys.modules["logging"]
    if isinstance(handler, logging.StreamHandler):
        return isinstance(handler.stream, io.StringIO)
    bases = [base for base in type(handler).__mro__ if base not in logging.Handler.__mro__]
    only_buffers = all(base.__name__ == "BufferingHandler" or _is_users_plain_class(base) for base in bases)
    files = [part for part in getattr(handler, "__dict__", {}).values() if isinstance(part, io.IOBase)]
    return only_buffers and all(isinstance(file, io.StringIO) for file in files)


def _is_users_plain_class(cls: type) -> bool:
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return path is not None and is_own(path) and vars(cls).keys().isdisjoint(("flush", "close"))


def handle_in_trainer(logged: Logged) -> None:
    """Give a record to the trainer's handlers. The worker has applied its logger's level and ``propagate``."""
    import logging

    record = logging.makeLogRecord(logged.fields)
    if logged.exception is not None:
        record.exc_info = _stand_in_for_exception(*logged.exception, record.exc_text or "")
    try:
        _filter_and_handle(logging, record, logged)
    except Exception:  # A filter may fail on a value that has become text, which must not end the run.
        logging.Handler().handleError(record)


def _filter_and_handle(logging: Any, record: Any, logged: Logged) -> None:
    logger = logging.getLogger(record.name)
    filterer = logging.Filterer()
    filterer.filters = [each for each in logger.filters if name_of_filter(each) not in logged.filters]
    if logger.disabled or not filterer.filter(record):
        return
    reached = [each for each in _with_ancestors(logger) if depth_of(each) >= logged.top_depth]
    handlers = [(each.name, handler) for each in reached for handler in each.handlers]
    for name, handler in handlers:
        place = name, key_of(handler)
        if place in logged.texts:
            _write(handler, record, logged.texts[place])
        elif record.levelno >= handler.level and place not in logged.handled:
            handler.handle(record)
    if not handlers and not logged.was_shown:
        give_to_last_resort(logging, record)


def _write(handler: Any, record: Any, text: str) -> None:
    """Have a handler write this text for a record, and rotate its file as usual."""
    with handler.lock:
        handler.format = lambda record: text
        try:
            handler.emit(record)
        finally:
            del handler.format


def give_to_last_resort(logging: Any, record: Any) -> None:
    """Do what ``logging`` does with a record for which it has no handler."""
    if logging.lastResort and record.levelno >= logging.lastResort.level:
        logging.lastResort.handle(record)


def _stand_in_for_exception(module: str, name: str, text: str, traceback: str) -> Any:
    """Return an ``exc_info`` that prints as the worker's does. The trainer need not import the exception's class."""
    base = getattr(builtins, name, None) if module == "builtins" else None
    base = base if isinstance(base, type) and not name.endswith("Group") else Exception
    kind: Any = type(name, (base,), {"__module__": module, "__str__": lambda self: text})
    error = kind.__new__(kind, text)
    error.__cause__ = Exception(f"in a worker:\n{traceback}")
    return kind, error, None
