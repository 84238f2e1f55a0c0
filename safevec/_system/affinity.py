"""Spreads the workers evenly over the cores.

Linux counts the waiting trainer as one of them, and so often gives one core more workers than another. Pinning them for
good would also pin the threads and simulators that they start, so a worker is tied to its core only while it waits.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from safevec._system.host import portable


class Home(NamedTuple):
    """The core that a worker belongs on."""

    core: int
    # If others have this core too, only a spinning worker with quick steps goes home. Two slow ones could be held on
    # it.
    shared: bool


def homes(workers: int) -> list[Home] | None:
    """Return each worker's home, or None if they cannot be spread evenly."""
    cores = [] if portable() else sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or workers % len(cores):
        return None
    return [Home(core, workers > len(cores)) for core in cores] * (workers // len(cores))


@contextmanager
def tied_to_core(core: int) -> Iterator[None]:
    """Keep this thread on one core meanwhile, unless the user has kept it off that core."""
    allowed = None
    with suppress(OSError):
        before = os.sched_getaffinity(0)
        if core in before:
            os.sched_setaffinity(0, (core,))
            allowed = before
    try:
        yield
    finally:
        if allowed is not None:
            os.sched_setaffinity(0, allowed)


def move_to_core(core: int) -> None:
    """Move this thread to a core, and leave it free to move on."""
    with tied_to_core(core):
        pass
