"""A brief spin before a blocking wait. Waking a sleeping core costs more than a small step does."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
_yield = getattr(os, "sched_yield", lambda: time.sleep(0))
_BUDGET = 200e-6
_MOST_SKIPPED = 256


class Spinner:
    """Spins only while that pays.

    A spin that outlasts its budget means a busy learner, a slow environment, or a yield that gave the
    core to another job. Each such miss doubles the number of waits that then block at once.
    """

    def __init__(self, enabled: bool = False) -> None:
        self.enabled = enabled
        self._to_skip = 0
        self._penalty = 0

    def spin(self, poll: Callable[[int], _T]) -> _T | None:
        """What ``poll(0)`` found, or something false if the caller should block."""
        if not self.enabled:
            return None
        if self._to_skip:
            self._to_skip -= 1
            return None
        deadline = time.perf_counter() + _BUDGET
        while not (found := poll(0)):
            _yield()
            if time.perf_counter() > deadline:
                self._to_skip = self._penalty
                self._penalty = min(2 * self._penalty + 1, _MOST_SKIPPED)
                return None
        if self._penalty:
            self._penalty -= 1
        return found
