"""Turns a worker's log record into plain data, which can always be sent to the trainer."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from safevec._inheritance.logs.handlers import HandlerKey, Place

_PLAIN = (str, int, float, bool, type(None))
_FORMATTED = ("decimal.Decimal", "datetime.date", "datetime.datetime", "datetime.timedelta")  # A format may need one.
_DEEPEST = 8


class Prepared(NamedTuple):
    """What a worker's handler has done with a record, for its twin in the trainer to finish."""

    filters: tuple[str, ...] = ()  # The record has passed these first filters of the handler's.
    fields: Mapping[str, Any] = {}  # They have set these.
    text: str | None = None  # If there is one, the twin has only to write this.


class Logged(NamedTuple):
    """A worker's message with one record."""

    fields: dict[str, Any]
    top_depth: int  # The record propagates up to the logger with so many parts in its name. The root has none.
    handled: tuple[Place, ...]  # The twins of these handlers have dealt with it in the worker.
    was_shown: bool
    exception: tuple[str, str, str] | None  # This is the module, the class and the text of the one in ``exc_info``.
    filters: tuple[str, ...]  # It has passed these filters of its logger in the worker.
    prepared: Mapping[Place, Prepared]
    only_to: Mapping[str, tuple[HandlerKey, ...]]  # On a logger of one of these names, only these handlers get it.


def plain_fields(logging: Any, record: Any) -> dict[str, Any]:
    """Return a record as plain data, so that nothing fails to be pickled, and the trainer imports nothing."""
    message, arguments = _message_and_arguments(record)
    text = record.exc_text
    if record.exc_info and not text:
        text = logging.Formatter().formatException(record.exc_info)
    fields = {**vars(record), "msg": message, "args": None, "exc_info": None, "exc_text": text}
    plain = {text_of(name): _plain(value) for name, value in fields.items()}
    return {**plain, "msg": _showing_the_same(plain["msg"], message), "args": arguments}


class _ShownAsBefore:
    """A container's plain copy that prints as the original does, in which an object shows its ``repr``."""

    text = ""

    def __str__(self) -> str:
        return self.text


class _Dict(_ShownAsBefore, dict[Any, Any]):
    pass


class _List(_ShownAsBefore, list[Any]):
    pass


def _showing_the_same(plain: Any, message: Any) -> Any:
    """Return a message's plain copy in a form that gives the same text as the message does."""
    if type(plain) not in (dict, list) or (text_of(plain) == text_of(message) and not _holds_an_array(plain)):
        return plain
    shown = _Dict(plain) if type(plain) is dict else _List(plain)
    shown.text = text_of(message)
    return shown


def changed_fields(logging: Any, record: Any, before: Mapping[str, Any]) -> dict[str, Any]:
    """Return those plain fields of a record that have been set since it had the fields in ``before``."""
    changed = {name for name, value in vars(record).items() if name not in before or value is not before[name]}
    if not changed.isdisjoint(("msg", "args")):  # The plain form of each depends on the other.
        changed.update(("msg", "args"))
    return {name: value for name, value in plain_fields(logging, record).items() if name in changed}


def _message_and_arguments(record: Any) -> tuple[Any, Any]:
    """Return ``msg`` and ``args``, which a filter may read. If plain ones would give another text, return the text."""
    if type(record.msg) in (dict, list) and not record.args:  # A formatter may write it as JSON.
        return record.msg, ()
    try:
        text = record.getMessage()
    except Exception as error:  # ``logging`` never raises an error for a bad format.
        return f"{text_of(record.msg)} % {text_of(record.args)} ({text_of(error)})", ()
    with suppress(Exception):
        arguments = _plain(record.args)
        if arguments and not _holds_an_array(arguments) and str(record.msg) % arguments == text:
            return str(record.msg), arguments
    return text, ()


def _holds_an_array(plain: Any) -> bool:
    """Return whether there is an array in here. Its text depends on print options, which may differ in the trainer."""
    if type(plain) in (dict, list, tuple):
        return any(map(_holds_an_array, plain.values() if type(plain) is dict else plain))
    return type(plain).__name__ == "ndarray"


def exception_of(record: Any) -> tuple[str, str, str] | None:
    """Return the module, the class and the text of a record's exception, if it has one."""
    error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
    return None if error is None else (type(error).__module__, type(error).__name__, text_of(error))


def _plain(value: Any, depth: int = _DEEPEST) -> Any:
    is_numbers = type(value).__module__ == "numpy" and getattr(getattr(value, "dtype", None), "kind", "O") in "biufc"
    if type(value) in _PLAIN or is_numbers:
        return value
    if f"{type(value).__module__}.{type(value).__name__}" in _FORMATTED and getattr(value, "tzinfo", None) is None:
        return value
    if isinstance(value, int) and text_of(value) == text_of(int(value)):  # This may be an ``IntEnum``.
        return int(value)
    if isinstance(value, dict) and depth:
        return {_plain(key, 0): _plain(part, depth - 1) for key, part in list(value.items())}
    if type(value) in (list, tuple) and depth:
        return type(value)(_plain(part, depth - 1) for part in value)
    return text_of(value)


def text_of(value: Any) -> str:
    """Return a value as a plain string, even if it fails to print."""
    try:
        return str.__str__(str(value))  # ``str`` may return a subclass, which could not be pickled.
    except Exception:
        return f"<unprintable {type(value).__name__}>"
