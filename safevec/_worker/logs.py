"""An environment's log records go to the trainer's handlers, once each. This replaces two functions of ``logging``."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from safevec._transport.messages import Logged

Handlers = Mapping[str, frozenset[tuple[str, str]]]  # for each logger, what its handlers are and where they write
_PLAIN = (str, int, float, bool, type(None))


def describe(handler: Any) -> tuple[str, str]:
    stream = getattr(handler, "stream", None)
    on_console = any(stream is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
    target = getattr(handler, "baseFilename", None) or ("" if on_console else getattr(stream, "name", type(stream)))
    return type(handler).__qualname__, str(target)


def forward_logs(logging: Any, trainers: Handlers, send: Callable[[Logged], None]) -> None:
    pid, original = os.getpid(), logging.Logger.callHandlers

    def call_handlers(logger: Any, record: Any) -> None:
        if os.getpid() != pid:
            return original(logger, record)
        handled = trainer_handles = False
        current = logger
        while current is not None:
            theirs = trainers.get(current.name, frozenset())
            trainer_handles |= bool(theirs)
            # A handler that the trainer has too came from an import or the script, and runs there.
            for handler in [each for each in current.handlers if describe(each) not in theirs]:
                handled = True
                if record.levelno >= handler.level:
                    handler.handle(record)
            current = current.parent if current.propagate else None
        if not (handled or trainer_handles):  # here, where a crash report would show it
            original(logger, record)
        send(Logged(_fields(logging, record), handled or not trainer_handles))

    def configure(**settings: Any) -> None:
        """``logging.warning`` calls this with none, to add a handler where it finds none."""
        if settings or "root" not in trainers:
            basic_config(**settings)

    basic_config = logging.basicConfig
    logging.Logger.callHandlers, logging.basicConfig = call_handlers, configure


def _fields(logging: Any, record: Any) -> dict[str, Any]:
    """Plain data, so that nothing is imported or fails in the trainer."""
    try:
        message = record.getMessage()
    except Exception as error:  # logging never raises for a bad format
        message = f"{record.msg!r} % {record.args!r} ({error})"
    text = record.exc_text or (record.exc_info and logging.Formatter().formatException(record.exc_info)) or None
    fields = {**vars(record), "msg": message, "args": None, "exc_info": None, "exc_text": text}
    return {name: value if type(value) in _PLAIN else _plain(value) for name, value in fields.items()}


def _plain(value: Any, depth: int = 3) -> Any:
    if type(value) in _PLAIN or type(value).__module__ == "numpy":
        return value
    if type(value) is dict and depth:
        return {_plain(key, 0): _plain(part, depth - 1) for key, part in value.items()}
    if type(value) in (list, tuple) and depth:
        return type(value)(_plain(part, depth - 1) for part in value)
    return str(value)
