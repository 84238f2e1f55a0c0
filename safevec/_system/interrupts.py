"""Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until a short piece of bookkeeping is whole."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(signal.SIGINT, None)


def ending_on_interrupt() -> bool:
    """Whether a ``KeyboardInterrupt`` is being handled, or has just ended the script."""
    ended_script = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return isinstance(sys.exc_info()[1] or ended_script, KeyboardInterrupt)
