"""A brief spin before a blocking wait. A sleep and its wake-up cost more than a small step does."""

import os
from collections.abc import Sequence
from time import perf_counter

_BUDGET = float(os.environ.get("BUDGET", 500e-6))
_MOST_SKIPPED = 1024


class Spinner:
    """Yields its core on every turn, and spins only while that pays.

    A spin that outlasts its budget means a busy learner, a slow environment, or a yield that gave the
    core to another job. Each such miss doubles the number of waits that then block at once.
    """

    def __init__(self) -> None:
        self._to_skip = 0
        self._penalty = 0

    def until_changed(self, words: Sequence[int], index: int, old: int) -> bool:
        if self._to_skip:
            self._to_skip -= 1
            return False
        deadline = perf_counter() + _BUDGET
        while words[index] == old:
            os.sched_yield()
            if perf_counter() > deadline:
                self._to_skip = self._penalty
                self._penalty = min(2 * self._penalty + 1, _MOST_SKIPPED)
                return False
        self._penalty -= self._penalty + 7 >> 3
        return True
