"""Turns a worker's log record into plain data, which can always be sent to the trainer."""

from contextlib import suppress
from typing import Any

_PLAIN = (str, int, float, bool, type(None))
_DEEPEST = 8
_LARGEST_ARGUMENT = 1000  # numpy too shortens the text of an array with more numbers.


def plain_fields(logging: Any, record: Any) -> dict[str, Any]:
    """Return a record as plain data, so that nothing fails to be pickled, and the trainer imports nothing."""
    message, arguments = _message_and_arguments(record)
    text = record.exc_text
    if record.exc_info and not text:
        text = logging.Formatter().formatException(record.exc_info)
    fields = {**vars(record), "msg": message, "args": None, "exc_info": None, "exc_text": text}
    plain = {text_of(name): _plain(value) for name, value in fields.items()}
    return {**plain, "args": arguments}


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
        is_small = all(getattr(each, "size", 0) <= _LARGEST_ARGUMENT for each in arguments)
        if arguments and is_small and str(record.msg) % arguments == text:
            return str(record.msg), arguments
    return text, ()


def exception_of(record: Any) -> tuple[str, str, str] | None:
    """Return the module, the class and the text of a record's exception, if it has one."""
    error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
    return None if error is None else (type(error).__module__, type(error).__name__, text_of(error))


def _plain(value: Any, depth: int = _DEEPEST) -> Any:
    is_numbers = type(value).__module__ == "numpy" and getattr(getattr(value, "dtype", None), "kind", "O") in "biufc"
    if type(value) in _PLAIN or is_numbers:
        return value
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
