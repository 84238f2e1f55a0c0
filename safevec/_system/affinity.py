"""Spreads the workers evenly over the cores.

Linux counts the waiting trainer as one of them, and so often gives one core more workers than another.
Pinning them for good would also pin the threads and simulators that they start, so a worker is tied to its
core only while it waits.
"""

import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from safevec._system.host import portable

_T = TypeVar("_T")


class Home(NamedTuple):
    core: int
    shared: bool  # then it is only for a spinning worker with quick steps, or two slow ones could be held on one core


def homes(workers: int) -> list[Home] | None:
    cores = [] if portable() else sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or workers % len(cores):
        return None
    return [Home(core, workers > len(cores)) for core in cores] * (workers // len(cores))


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
