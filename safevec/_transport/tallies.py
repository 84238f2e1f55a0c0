"""Running totals for each environment, which workers keep in shared memory and ``stats()`` reads.

The totals outlive a worker, so they cover all of an environment's restarts.
"""

from collections.abc import Container, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

# These are the columns of ``Requests.tallies``, which has a row for each environment.
COMMON_STEPS = 0  # All environments of a worker took these together. The count is kept in the row of the first.
STEPS = 1  # These are to be added to the common ones.
EPISODES = 2
COUNTED_AT = 3  # This is the latest request to end an episode or to be no real step. A successor may serve it again.
TIMED_STEPS = 4
STEP_SECONDS = 5
RESETS = 6
RESET_SECONDS = 7
COLUMNS = 8

# Reading the clock would slow quicker steps than this, so only one request in every ``_STRIDE`` is timed then.
_QUICK_STEP = 1e-4
_STRIDE = 31


def are_quick(rows: np.ndarray) -> bool:
    """Return whether the steps of all these environments are quick, on average."""
    return all(row[STEP_SECONDS] < _QUICK_STEP * row[TIMED_STEPS] for row in rows.tolist())


class Tally:
    """Adds to the totals of one worker's environments."""

    def __init__(self, table: np.ndarray, envs: range) -> None:
        self._rows: list[Any] = [table[env].data for env in envs]
        self._requests_until_timed = 1
        self._requests_per_timing = 1
        self._seconds_resetting = 0.0

    def timing_is_due(self) -> bool:
        """Count one request for steps, and return whether it is to be timed."""
        self._requests_until_timed -= 1
        return self._requests_until_timed <= 0

    def timed(self, actions: Iterator[tuple[int, Any]], stand_ins: Container[int]) -> Iterator[tuple[int, Any]]:
        """Pass the actions on. A step lasts until the driver asks for the next action."""
        weight = self._requests_per_timing  # A timed step also stands for those that were not timed.
        slowest = 0.0
        for local_index, action in actions:
            is_real_step = local_index not in stand_ins
            self._seconds_resetting = 0.0
            began = perf_counter()
            yield local_index, action
            if is_real_step:
                seconds = perf_counter() - began - self._seconds_resetting
                slowest = max(slowest, seconds)
                self.add_step_time(local_index, weight * seconds, weight)
        self._requests_per_timing = _STRIDE if 0 < slowest < _QUICK_STEP else 1
        self._requests_until_timed = self._requests_per_timing

    def add_step(self, local_indices: Sequence[int]) -> None:
        """Count one step of each of these environments. A range stands for all of the worker's."""
        if type(local_indices) is range:
            self._rows[0][COMMON_STEPS] += 1
        else:
            for local_index in local_indices:
                self._rows[local_index][STEPS] += 1

    def add_step_time(self, local_index: int, seconds: float, steps: int = 1) -> None:
        """Add the time that so many steps took."""
        row = self._rows[local_index]
        row[TIMED_STEPS] += steps
        row[STEP_SECONDS] += seconds

    def add_reset(self, local_index: int, seconds: float) -> None:
        """Count one reset and its time, which is then left out of the step that it was part of."""
        self._seconds_resetting = seconds
        row = self._rows[local_index]
        row[RESETS] += 1
        row[RESET_SECONDS] += seconds

    def add_task(self) -> None:
        """Count one finished task of a pool as an episode."""
        self._rows[0][EPISODES] += 1

    def add_once(self, local_index: int, column: int, count: int, request: int) -> int:
        """Add to a column, unless a predecessor has done so for this request. Return what was added."""
        row = self._rows[local_index]
        if row[COUNTED_AT] == request:
            return 0
        row[COUNTED_AT] = request
        row[column] += count
        return count
