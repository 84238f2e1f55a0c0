"""Signals that are meant for the trainer, but reach every process of a job.

A worker ignores a scheduler's warning if the trainer handles it, and it ignores Ctrl-C in any case.
"""

import _thread
import ctypes
import functools
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

JOB_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU") if hasattr(signal, name)
]


def handled_here() -> int:
    """Return a bit for each of the job's signals that would not end this process."""
    return sum(1 << number - 1 for number in JOB_SIGNALS if signal.getsignal(number) != signal.SIG_DFL)


def handled_by(pid: int) -> int:
    """Return the same for another process, or 0 where the system does not tell, as gVisor does not."""
    handled = 0
    with suppress(OSError), open(f"/proc/{pid}/status") as status:
        for line in status:
            if line.startswith(("SigCgt", "SigIgn")):
                handled |= int(line.split()[1], 16)
    return handled


def ignore_outside_interrupts() -> None:
    """Ignore a SIGINT from outside, but let an environment's own watchdog interrupt the main thread, as CARLA's does.

    ``_thread.interrupt_main`` goes straight to Python's handler, so that stays as usual, and only the system's handler
    is replaced by a function that does nothing. ``SIG_IGN`` would not do, since simulators inherit it.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.platform == "win32":  # There the worker's process group keeps Ctrl-C away.
        return
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGINT, libc.getpid)
    signal.siginterrupt(signal.SIGINT, True)
    pid = os.getpid()
    os.kill = _interrupting(os.kill, lambda target: target == pid == os.getpid())
    signal.pthread_kill = _interrupting(signal.pthread_kill, lambda thread: pid == os.getpid())
    signal.raise_signal = _interrupting(signal.raise_signal, lambda: pid == os.getpid())


def _interrupting(send: Callable[..., None], is_this_process: Callable[..., bool]) -> Callable[..., None]:
    """Wrap a function that sends a signal, so that a SIGINT to this process still reaches Python's handler."""

    @functools.wraps(send)
    def send_or_interrupt(*arguments: int) -> None:
        *target, number = arguments
        # An environment that has set a handler of its own has the system's handler back too.
        is_ignored = number == signal.SIGINT and signal.getsignal(number) is signal.default_int_handler
        if is_ignored and is_this_process(*target):
            _thread.interrupt_main()
        send(*arguments)

    return send_or_interrupt


def survive(handled: Callable[[], int]) -> None:
    """Die of the job's signals as usual, unless ``handled()`` has their bit. A fork gets the default back."""

    def on_signal(number: int, frame: Any) -> None:
        if not handled() >> number - 1 & 1:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def restore() -> None:
        for number in JOB_SIGNALS:
            if signal.getsignal(number) is on_signal:
                signal.signal(number, signal.SIG_DFL)

    for number in JOB_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, on_signal)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=restore)
