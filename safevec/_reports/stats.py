"""What each environment has done, and at what cost."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from safevec._public import Stored, public
from safevec._transport import tallies


@public
@dataclass(frozen=True, kw_only=True)
class EnvStats(Stored):
    """One environment, over all of its lives."""

    steps: int
    episodes: int
    """Those that it finished itself, and that no crash cut short."""
    step_seconds: float
    """The mean, or 0 before the first."""
    reset_seconds: float
    memory: int
    """The resident bytes of its worker and all that this has started, or 0 while it has none."""


def stats_of(table: np.ndarray, groups: Sequence[range], memory: Sequence[int]) -> list[EnvStats]:
    rows = table.tolist()
    return [
        EnvStats(
            steps=int(rows[envs.start][tallies.COMMON_STEPS] + row[tallies.STEPS]),
            episodes=int(row[tallies.EPISODES]),
            step_seconds=row[tallies.STEP_SECONDS] / max(1, row[tallies.TIMED_STEPS]),
            reset_seconds=row[tallies.RESET_SECONDS] / max(1, row[tallies.RESETS]),
            memory=used,
        )
        for envs, used in zip(groups, memory, strict=True)
        for row in rows[envs.start : envs.stop]
    ]
