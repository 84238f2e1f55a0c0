"""A scheduler's warning goes to every process of a job. A worker ignores it if the trainer handles it."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

JOB_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU") if hasattr(signal, name)
]


def handled_here() -> int:
    """A bit for each of them that does not end this process."""
    return sum(1 << number - 1 for number in JOB_SIGNALS if signal.getsignal(number) != signal.SIG_DFL)


def handled_by(pid: int) -> int:
    """The same for another process, where the system tells."""
    with suppress(OSError), open(f"/proc/{pid}/status") as status:
        caught, ignored = (int(line.split()[1], 16) for line in status if line.startswith(("SigCgt", "SigIgn")))
        return caught | ignored
    return 0


def survive(handled: Callable[[], int]) -> None:
    """Die of these signals as usual, unless ``handled()`` has their bit. Simulators would inherit SIG_IGN."""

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
