"""Turns an exception into a message that is sure to reach the trainer, however odd its class is."""

import traceback
from typing import Any

from safevec._transport.codec import decode, encode
from safevec._transport.messages import Failure, Phase

_LONGEST_CHAIN = 16


def describe(error: BaseException, phase: Phase, local_index: int, request: int) -> Failure:
    """Return all that the trainer needs to judge the exception, and to raise it again."""
    text = _text_of(error)
    trace = "".join(traceback.format_exception(error))
    text = "<unprintable>" if text is None else text
    causes = tuple((_type_names(cause), _text_of(cause) or "") for cause in _causes(error))
    return Failure(phase, local_index, request, _type_names(error), text, causes, trace, _encode(error, text))


def _type_names(error: BaseException) -> tuple[str, ...]:
    return tuple(f"{cls.__module__}.{cls.__name__}" for cls in type(error).__mro__)


def _causes(error: BaseException) -> list[BaseException]:
    """Return the exceptions that this one was raised from.

    ``__context__`` does not count, since a bug in an ``except`` block is still a bug. urllib keeps its cause as
    ``reason``.
    """
    chain = [error]
    while len(chain) < _LONGEST_CHAIN:
        last = chain[-1]
        cause = vars(last).get("reason") if "urllib.error.URLError" in _type_names(last) else last.__cause__
        if not isinstance(cause, BaseException):
            break
        chain.append(cause)
    return chain[1:]


class _Rebuilt:
    """Pickles as an exception whose ``__init__`` is skipped, since many cannot be called with their ``args``."""

    def __init__(self, cls: type, args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self._parts = cls, args, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(cls: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(attributes)
    return error


def _encode(error: BaseException, text: str) -> bytes | None:
    """Return the most faithful form of the exception that survives a round trip, or None if none does."""
    cls = type(error)
    fallback = None
    attributes = {name: value for name, value in vars(error).items() if _round_trip(value)}
    for form in (error, _Rebuilt(cls, error.args, attributes), _Rebuilt(cls, (text,), attributes)):
        if trip := _round_trip(form):
            fallback, copy = trip
            if type(copy) is cls and _text_of(copy) == text:
                break
    return fallback


def _round_trip(value: Any) -> tuple[bytes, Any] | None:
    try:
        encoded = encode(value, replying=True)
        return encoded, decode(encoded)[0]
    except Exception:
        return None


def _text_of(error: BaseException) -> str | None:
    try:
        return str(error)
    except Exception:
        return None
