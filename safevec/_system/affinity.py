"""Gives each worker a core of its own, when there are as many of both.

Linux counts the waiting trainer as one of them, and so often gives one core more workers than another.
Pinning them for good would also pin the threads and simulators that they start, so a worker is tied to its
core only while it waits. A larger crowd is left to the kernel, or two slow environments could be tied to one core.
"""

import os
from collections.abc import Callable
from typing import TypeVar

from safevec._system.host import portable

_T = TypeVar("_T")


def home_cores(workers: int) -> list[int] | None:
    cores = [] if portable() else sorted(os.sched_getaffinity(0))
    return cores if len(cores) == workers > 1 else None


def on_core(core: int, action: Callable[[], _T]) -> _T:
    try:
        allowed = os.sched_getaffinity(0)
        if core not in allowed:  # the user has placed this worker
            raise OSError
        os.sched_setaffinity(0, (core,))
    except OSError:
        allowed = set()
    try:
        return action()
    finally:
        if allowed:
            os.sched_setaffinity(0, allowed)
