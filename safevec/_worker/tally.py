"""Counts and times what a worker's environments do, for ``stats``."""

from collections.abc import Container, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from safevec._transport import tallies

_QUICK_STEP = 1e-4  # quicker steps are timed only now and then, since the clock would show in their speed
_STRIDE = 31


def are_quick(rows: np.ndarray) -> bool:
    """Whether the steps of these environments are, on average."""
    return all(row[tallies.STEP_SECONDS] < _QUICK_STEP * row[tallies.TIMED_STEPS] for row in rows.tolist())


class Tally:
    def __init__(self, table: np.ndarray, envs: range) -> None:
        self.rows: list[Any] = [table[env].data for env in envs]
        self.common = self.rows[0][tallies.COMMON_STEPS :]
        self.until_timed = self._weight = 1  # requests
        self._resetting = 0.0

    def timed(self, actions: Iterator[tuple[int, Any]], stand_ins: Container[int]) -> Iterator[tuple[int, Any]]:
        """Each step lasts until the driver asks for the next action. It stands for those that were not timed."""
        weight, slowest = self._weight, 0.0
        for position, action in actions:
            real, self._resetting, began = position not in stand_ins, 0.0, perf_counter()
            yield position, action
            if real:
                slowest = max(slowest, seconds := perf_counter() - began - self._resetting)
                self.add_steps(position, weight, weight * seconds)
        self.until_timed = self._weight = _STRIDE if 0 < slowest < _QUICK_STEP else 1

    def add_step_of(self, positions: Sequence[int]) -> None:
        for position in positions:
            self.rows[position][tallies.STEPS] += 1

    def add_steps(self, position: int, count: int, seconds: float) -> None:
        row = self.rows[position]
        row[tallies.TIMED_STEPS] += count
        row[tallies.STEP_SECONDS] += seconds

    def add_reset(self, position: int, seconds: float) -> None:
        row, self._resetting = self.rows[position], seconds
        row[tallies.RESETS] += 1
        row[tallies.RESET_SECONDS] += seconds

    def add(self, position: int, column: int, count: int, word: int) -> int:
        """Once for each request. Gives what was added."""
        row = self.rows[position]
        if row[tallies.COUNTED_AT] == word:
            return 0
        row[tallies.COUNTED_AT] = word
        row[column] += count
        return count
