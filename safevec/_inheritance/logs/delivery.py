"""The trainer's half: gives a worker's record to those of the trainer's handlers that have not had it."""

import builtins
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from safevec._inheritance.logs.appending import flush_appended_files
from safevec._inheritance.logs.handler_kinds import opens_a_plain_file
from safevec._inheritance.logs.handlers import depth_of, key_of, name_of_filter, settings_of
from safevec._inheritance.logs.records import Logged, Prepared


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
        key = key_of(handler)
        if name in logged.only_to and key not in logged.only_to[name]:
            continue
        place = name, key
        prepared = logged.prepared.get(place, Prepared())
        if prepared.text is not None:
            _follow_the_name(handler)
            _write(handler, record, prepared.text)
        elif record.levelno >= handler.level and place not in logged.handled:
            _follow_the_name(handler)
            _handle(logging, handler, record, prepared)
            flush_appended_files(handler)
    if not handlers and not logged.was_shown:
        give_to_last_resort(logging, record)


def _with_ancestors(logger: Any) -> Iterator[Any]:
    """Yield a logger and all above it, whether it propagates or not."""
    while logger is not None:
        yield logger
        logger = logger.parent


def _follow_the_name(handler: Any) -> None:
    """Open a handler's file again if another file has its name now, since the old one may be gone for good.

    That happens if a module deletes or renames the last run's log when it is imported, and a worker does so again.
    """
    if not opens_a_plain_file(handler) or getattr(handler.stream, "name", None) != handler.baseFilename:
        return
    with suppress(OSError, ValueError):
        if not os.path.samestat(os.fstat(handler.stream.fileno()), os.stat(handler.baseFilename)):
            file = open(handler.baseFilename, "a", encoding=handler.encoding, errors=handler.errors)  # noqa: SIM115
            handler.setStream(file).close()


def _handle(logging: Any, handler: Any, record: Any, prepared: Prepared) -> None:
    """Give a handler a record, without those of its filters that have run in the worker."""
    passed = len(prepared.filters)
    if not passed or settings_of(handler).filters[:passed] != prepared.filters:
        handler.handle(record)
        return
    vars(record).update(prepared.fields)
    remaining = logging.Filterer()
    remaining.filters = handler.filters[passed:]
    if result := remaining.filter(record):
        with handler.lock:
            handler.emit(result if isinstance(result, logging.LogRecord) else record)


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
