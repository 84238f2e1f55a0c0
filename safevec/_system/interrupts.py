"""Holds back Python's signal handlers while a piece of bookkeeping runs.

A handler may raise between almost any two lines, and a library on the way may swallow what it raised. A signal mask
does not help: another thread takes the signal, and the handler still runs in the main one. So each handler is swapped
for one that only takes note. That is done through ``_signal``, since the public wrappers cost 20 times as much.
"""

import _signal  # type: ignore[import-not-found]
import itertools
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
_NUMBERS = range(1, _signal.NSIG)

_handlers: dict[int, Any] = {}  # the user's own, while they are swapped out
_arrived: list[tuple[int, Any]] = []
_holder: object = None
_sleeping = False


class _Woken(BaseException):
    pass


def _take_note(number: int, frame: Any) -> None:
    global _sleeping
    if _holder is None:  # a second signal cut the swap back short. The next hold completes it.
        _handlers[number](number, frame)
        return
    _arrived.append((number, _handlers[number]))
    if _sleeping:
        _sleeping = False
        raise _Woken


class signals_held:
    """A context in which no handler runs. Those that were due run at its end, and may raise there."""

    def __enter__(self) -> None:
        global _holder
        if _holder is not None or threading.current_thread() is not threading.main_thread():
            return
        try:
            _holder = self
            handled = itertools.compress(_NUMBERS, map(callable, map(_signal.getsignal, _NUMBERS)))
            numbers = [number for number in handled if _signal.getsignal(number) is not _take_note]
            # One call into C, so that no handler is swapped out and not yet saved.
            _handlers.update(zip(numbers, map(_signal.signal, numbers, itertools.repeat(_take_note)), strict=True))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        global _holder
        if _holder is not self:
            return
        try:
            numbers = [number for number in _handlers if _signal.getsignal(number) is _take_note]
            list(map(_signal.signal, numbers, map(_handlers.get, numbers)))
        finally:
            _holder = None
            if _arrived:
                _run_handlers()


def _run_handlers() -> None:
    number, handler = _arrived.pop(0)
    try:
        handler(number, sys._getframe())
    finally:
        if _arrived:
            _run_handlers()


def until_signal(sleep: Callable[[], _T]) -> _T | None:
    """While signals are held: ``sleep()``, cut short by one. It must be harmless to lose its result."""
    global _sleeping
    if _holder is None or threading.current_thread() is not threading.main_thread():
        return sleep()
    try:
        try:
            _sleeping = True
            return None if _arrived else sleep()
        finally:
            _sleeping = False
    except _Woken:
        return None


def ending_on_interrupt() -> bool:
    """Whether a ``KeyboardInterrupt`` is being handled, or has just ended the script."""
    ended_script = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return isinstance(sys.exc_info()[1] or ended_script, KeyboardInterrupt)
