"""Holds back Python's signal handlers while a piece of bookkeeping runs.

A handler may raise between almost any two lines, and a library on the way may swallow what it raised. A signal mask
does not help: another thread takes the signal, and the handler still runs in the main one. So each handler is swapped
for one that only takes note. That is done through ``_signal``, since the public wrappers cost 20 times as much.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import itertools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")
_NUMBERS = range(1, _signal.NSIG)

_handlers: dict[int, Any] = {}  # These are the user's own, while they are swapped out.
_actions: dict[int, Any] = {}  # This is what the system does on each signal. A native library may have set its own.
_arrived: list[tuple[int, Any]] = []
_holder: object = None
_sleeping = False


_Action = ctypes.c_long * 32  # This has room for any system's ``struct sigaction``, which is only saved and put back.
_sigaction: Any = (lambda *_: 0) if sys.platform == "win32" else ctypes.CDLL(None).sigaction


def _swap(numbers: list[int], handlers: Iterable[Any]) -> Iterator[Any]:
    """Replace Python's handlers, put the system's actions back as they were, and yield the earlier handlers.

    It is made of iterators over C functions, so that all of it runs in one call into C, where no handler can run.
    """
    restoring = map(_sigaction, numbers, map(_actions.get, numbers), itertools.repeat(None))
    return map(operator.itemgetter(0), zip(map(_signal.signal, numbers, handlers), restoring, strict=False))


def _swap_back() -> None:
    numbers = [number for number in _handlers if _signal.getsignal(number) is _take_note]
    list(_swap(numbers, map(_handlers.get, numbers)))


def _after_fork() -> None:
    """End any hold in a child. Another thread may fork in the middle of one, which would then never end there."""
    global _holder, _sleeping
    _holder = None
    _sleeping = False
    _arrived.clear()
    _swap_back()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Woken(BaseException):
    """Ends a sleep in ``until_signal``."""

    pass


def _take_note(number: int, frame: Any) -> None:
    global _sleeping
    if _holder is None:  # A second signal has cut the swap back short. The next hold completes it.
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
            for number in numbers:
                _sigaction(number, None, _actions.get(number) or _actions.setdefault(number, _Action()))
            # This is one call into C, so that no handler is swapped out and not yet saved.
            _handlers.update(zip(numbers, _swap(numbers, itertools.repeat(_take_note)), strict=True))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        global _holder
        if _holder is not self:
            return
        try:
            _swap_back()
        finally:
            _holder = None
            if _arrived:
                _run_handlers()


def _run_handlers() -> None:
    """Run the handler of each signal that arrived, even if an earlier one raises."""
    number, handler = _arrived.pop(0)
    try:
        handler(number, sys._getframe())
    finally:
        if _arrived:
            _run_handlers()


def until_signal(sleep: Callable[[], _T]) -> _T | None:
    """While signals are held, call ``sleep``, and return None if a signal cuts it short."""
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
    """Return whether a ``KeyboardInterrupt`` is being handled, or has just ended the script."""
    ended_script = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return isinstance(sys.exc_info()[1] or ended_script, KeyboardInterrupt)
