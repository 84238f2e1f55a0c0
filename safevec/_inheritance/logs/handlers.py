"""Describes the trainer's handlers, so that a worker can tell which of its own are their twins."""

import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from safevec._inheritance.logs.handler_kinds import (
    can_be_shared,
    files_of,
    is_a_buffer,
    is_console,
    is_standard_stream,
    may_keep_records,
    opens_a_plain_file,
    opens_its_file_for_each_record,
)

HandlerKey = tuple[str, str]  # This is a handler's class, and where it writes.
Place = tuple[str, HandlerKey]  # This is the name of a logger, and the key of one of its handlers.

# A handler's own attributes may change later, as when it opens its file. Its key must not, so these are kept.
_own_targets: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Settings(NamedTuple):
    """What the script's main block may have changed of a handler. Classes and functions go by their names."""

    level: int
    formatter: str
    format: str | None
    filters: tuple[str, ...]
    of_target: "Settings | None"  # A ``MemoryHandler`` leaves the writing to its target.


class StandIn(NamedTuple):
    """How a worker makes a handler like one of ``basicConfig``'s."""

    path: str | None  # This is None for the console.
    encoding: str | None
    is_stdout: bool
    date_format: str | None
    style: str

    def make(self, settings: Settings) -> Any:
        """Return the handler. It opens its file only if it ever writes."""
        logging = sys.modules["logging"]
        if self.path is None:
            handler = logging.StreamHandler(sys.stdout if self.is_stdout else sys.stderr)
        else:
            handler = logging.FileHandler(self.path, encoding=self.encoding, delay=True)
        handler.setLevel(settings.level)
        handler.setFormatter(logging.Formatter(settings.format, self.date_format, self.style, validate=False))
        return handler


class TrainersHandler(NamedTuple):
    """What a worker must know of a handler, if it has a twin of that."""

    settings: Settings
    may_run_in_workers: bool
    stand_in: StandIn | None


Handlers = Mapping[str, Mapping[HandlerKey, TrainersHandler]]  # These go by the logger's name.


class Known(NamedTuple):
    """The names of what the trainer has. If it lacks a handler that such a module adds, it has removed that one."""

    modules: frozenset[str] = frozenset()
    loggers: frozenset[str] = frozenset()
    pid: int = 0
    filters: frozenset[tuple[str, str]] = frozenset()  # Each is the name of a logger, and that of a filter on it.
    open_logs: frozenset[str] = frozenset()  # These are the paths of the files that its ``FileHandler``s have open.


def key_of(handler: Any) -> HandlerKey:
    """Return what is the same for two handlers that do one job in two processes."""
    return type(handler).__qualname__, _target_of(handler)


def _target_of(handler: Any) -> str:
    """Return where a handler writes, or "" for the console and for a place that is not known."""
    if getattr(handler, "baseFilename", None):
        return str(handler.baseFilename)
    if is_a_buffer(handler):
        return "" if handler.target is None else _target_of(handler.target)
    stream = getattr(handler, "stream", None)
    if stream is not None:
        return "" if is_standard_stream(stream) else str(getattr(stream, "name", type(stream)))
    if handler not in _own_targets:
        _own_targets[handler] = _own_target_of(handler)
    return _own_targets[handler]


def _own_target_of(handler: Any) -> str:
    """Tell apart the handlers of a class that writes files in a way of its own, by the names that they hold."""
    if opens_its_file_for_each_record(handler):
        names = [part for part in vars(handler).values() if isinstance(part, str | os.PathLike)]
    else:
        names = [getattr(file, "name", "") for file in files_of(handler) if not is_standard_stream(file)]
    return " ".join(map(str, names))


def settings_of(handler: Any) -> Settings:
    """Describe a handler, so that a twin that lacks what the script's main block has set is told apart."""
    formatter = handler.formatter
    text = getattr(formatter, "_fmt", None)
    filters = tuple(map(name_of_filter, handler.filters))
    has_a_target = is_a_buffer(handler) and handler.target is not None
    return Settings(
        level=handler.level,
        formatter=type(formatter).__qualname__,
        format=None if text is None else str(text),
        filters=filters,
        of_target=settings_of(handler.target) if has_a_target else None,
    )


def name_of_filter(log_filter: Any) -> str:
    """Return the name of a filter's function, or else of its class."""
    return getattr(log_filter, "__qualname__", type(log_filter).__qualname__)


def reached_by(logger: Any) -> Iterator[Any]:
    """Yield a logger, and each one that its records propagate to."""
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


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


def all_handlers() -> list[Any]:
    """Return every handler that exists, also one that is on no logger since a ``QueueListener`` feeds it."""
    logging = sys.modules.get("logging")
    if logging is None:
        return []
    handlers = [reference() for reference in list(logging._handlerList)]  # No public name lists them all.
    return [handler for handler in handlers if handler is not None]


def trainers_handlers(same_machine: bool) -> Handlers:
    """Return what handlers the trainer's loggers have."""

    def describe(handler: Any) -> TrainersHandler:
        # Python's own class writes the same lines from the trainer. A log that is made anew is safer with one writer.
        keeps_one_writer = type(handler) is sys.modules["logging"].FileHandler and handler.mode != "a"
        is_shared = same_machine and can_be_shared(handler) and not keeps_one_writer
        may_run_in_workers = is_shared or may_keep_records(handler)
        return TrainersHandler(settings_of(handler), may_run_in_workers, _stand_in_for(handler))

    return {
        logger.name: {key_of(handler): describe(handler) for handler in logger.handlers}
        for logger in all_loggers()
        if logger.handlers
    }


def known_to_trainer() -> Known:
    """Return the names of the trainer's modules, loggers and logs."""
    loggers = all_loggers()
    filters = frozenset((logger.name, name_of_filter(each)) for logger in loggers for each in logger.filters)
    file_handlers = filter(opens_a_plain_file, all_handlers())
    open_logs = frozenset(each.baseFilename for each in file_handlers if getattr(each, "stream", None) is not None)
    return Known(frozenset(sys.modules), frozenset(logger.name for logger in loggers), os.getpid(), filters, open_logs)


def _stand_in_for(handler: Any) -> StandIn | None:
    """Return None for a handler that ``basicConfig`` would not have made."""
    logging = sys.modules["logging"]
    formatter = handler.formatter
    is_file = type(handler) is logging.FileHandler
    if type(formatter) is not logging.Formatter or not (is_file or is_console(handler)):
        return None
    styles = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
    return StandIn(
        path=handler.baseFilename if is_file else None,
        encoding=handler.encoding if is_file else None,
        is_stdout=handler.stream is sys.__stdout__,
        date_format=formatter.datefmt,
        style=styles.get(type(formatter._style), "%"),
    )
