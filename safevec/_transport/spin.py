"""A brief spin before a blocking wait. A sleep and its wake-up cost more than a small step does."""

import math
import os
import time
from collections.abc import Callable
from functools import partial
from time import perf_counter

from safevec._system.host import cgroup_quota, usable_cores

_yield = getattr(os, "sched_yield", None) or partial(time.sleep, 0)  # On Windows, that is a yield.
_BUDGET = 2e-3  # This is less than the turn that Linux gives a busy job, so that such a job shows as a miss.
_MOST_SKIPPED = 1024
_MOST_WORKERS_PER_CORE = 4
# The clock is a fair part of a small step's cost. While all goes well, most waits begin without it.
_UNTIMED_WAITS = 7
_UNTIMED_TURNS = range(4)


def may_spin(workers: int) -> bool:
    """Return False for a crowd of workers, whose turns add up, and where spinning would use up a cgroup's CPU quota."""
    cores = usable_cores()
    rationed = cgroup_quota() <= cores
    return workers <= (cores - 1 if rationed else cores * _MOST_WORKERS_PER_CORE)


def never_spin(done: Callable[[], bool]) -> bool:
    """Stand in for ``Spinner.until`` where spinning does not pay."""
    return False


class Spinner:
    """Yields its core on every turn, and spins only while that pays.

    A spin that outlasts its budget means a busy learner, a slow environment, or a yield that gave the
    core to another job. Each such miss doubles the number of waits that then block at once.
    """

    def __init__(self) -> None:
        self._to_skip = 0  # So many more waits block at once.
        self._penalty = 0  # So many will after the next miss.
        self._untimed = 0  # So many more waits begin without the clock.

    def until(self, done: Callable[[], bool]) -> bool:
        """Spin until ``done()``. Return False if the caller should block instead."""
        if self._untimed:
            self._untimed -= 1
            for _ in _UNTIMED_TURNS:
                if done():
                    return True
                _yield()
        elif self._to_skip:
            self._to_skip -= 1
            return False
        deadline = perf_counter() + _BUDGET
        while not done():
            _yield()
            if perf_counter() > deadline:
                self._to_skip = self._penalty
                self._untimed = 0
                self._penalty = min(2 * self._penalty + 1, _MOST_SKIPPED)
                return False
        if self._penalty:
            self._penalty -= math.ceil(self._penalty / 8)
        elif not self._untimed:
            self._untimed = _UNTIMED_WAITS
        return True
