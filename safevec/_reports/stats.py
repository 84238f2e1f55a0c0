"""What each environment has done, at what cost, and what it is doing now."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from safevec._backends.interface import Progress
from safevec._public import Stored, public
from safevec._transport import tallies
from safevec._transport.messages import Phase
from safevec._transport.requests import Requests


@public
@dataclass(frozen=True, kw_only=True)
class EnvStats(Stored):
    """The figures of one environment, over all of its restarts."""

    steps: int
    episodes: int
    """The episodes that it finished itself, and that no crash cut short."""
    step_seconds: float
    """The mean time of a step, or 0 before the first."""
    reset_seconds: float
    """The mean time of a reset, or 0 before the first."""
    memory: int
    """The resident bytes of its worker and of all that the worker has started, or 0 while it has none."""
    operation: str = "idle"
    """What it is doing, in the words of ``CrashReport.operation``. It is "waiting" while a neighbour has the worker."""
    busy_seconds: float = 0.0
    """How long its worker has been at the current request or task, or 0 if the environment is idle."""


def stats_of(
    requests: Requests, groups: Sequence[range], memory: Sequence[int], progress: Sequence[Progress | None]
) -> list[EnvStats]:
    """Return every environment's figures. The three sequences go by worker."""
    rows = requests.tallies.tolist()
    stats = []
    for envs, used, doing in zip(groups, memory, progress, strict=True):
        for local_index, env in enumerate(envs):
            row = rows[env]
            operation = _operation(doing, local_index, requests.steps.is_in_flight(env))
            is_busy = doing is not None and doing.began_ns > 0 and operation != "idle"
            stats.append(
                EnvStats(
                    steps=int(rows[envs.start][tallies.COMMON_STEPS] + row[tallies.STEPS]),
                    episodes=int(row[tallies.EPISODES]),
                    step_seconds=row[tallies.STEP_SECONDS] / max(1, row[tallies.TIMED_STEPS]),
                    reset_seconds=row[tallies.RESET_SECONDS] / max(1, row[tallies.RESETS]),
                    memory=used,
                    operation=operation,
                    busy_seconds=max(0.0, (time.time_ns() - doing.began_ns) / 1e9) if doing and is_busy else 0.0,
                )
            )
    return stats


def _operation(progress: Progress | None, local_index: int, is_asked: bool) -> str:
    if progress is None or progress.phase is Phase.START:
        return "start"
    if progress.phase is not Phase.IDLE and progress.local_index == local_index:
        return progress.phase.name.lower()
    return "waiting" if is_asked else "idle"
