"""What to do after a crash. Everything here is pure: no clock, no process, no randomness."""

from dataclasses import dataclass

import numpy as np

from safevec._reports.faults import Cause
from safevec._system.ports import LAST_PORT
from safevec._transport.messages import Phase

CRASHES_AT_ONE_STEP = 3  # After so many, an episode is not resumed again.
_LONGEST_PAUSE = 30.0
_PORTS_IN_ROTATION = 10_000  # This keeps the default range clear of the system's ephemeral ports.


@dataclass(frozen=True)
class Crash:
    """The facts that decide whether and when a worker is restarted."""

    cause: Cause
    phase: Phase
    in_a_row: int  # This one is included.
    ever_built: bool
    served: bool  # If so, the process that crashed had answered a request.


def pause_before_restart(crash: Crash, max_consecutive_restarts: int) -> float | None:
    """Return how many seconds to wait before the next process starts, or None to give up."""
    if crash.in_a_row > max_consecutive_restarts:
        return None
    if crash.in_a_row == 1 or not _looks_like_an_outage(crash):
        return 0.0
    # 1, 3, 9 and 27 s, so that the default five restarts span 40 s.
    return min(3.0 ** min(crash.in_a_row - 2, 4), _LONGEST_PAUSE)


def _looks_like_an_outage(crash: Crash) -> bool:
    """Return whether waiting may help. It lets a licence server or a port come back, but mends no bug."""
    if crash.phase in (Phase.START, Phase.BUILD):
        return crash.cause is not Cause.TIMEOUT and (crash.ever_built or crash.cause is Cause.EXCEPTION)
    connecting = crash.phase in (Phase.RESET, Phase.AUTORESET, Phase.REPLAY) and not crash.served
    return connecting and crash.cause is Cause.EXCEPTION


def derive_seed(base: int, index: int, life: int) -> int:
    """Return a seed that follows from its arguments alone, and that fits a simulator's signed 32-bit integer."""
    return int(np.random.SeedSequence([abs(base), index, life]).generate_state(1)[0]) >> 1


def next_port_search(after: int, base: int, first_spare: int, count: int) -> int:
    """Return where a rebuilt environment starts to look for ports, given the highest that was handed out.

    It gets ports that nobody has had, since the old simulator may still hold its own.
    """
    start = max(after + count, first_spare)
    limit = min(first_spare + _PORTS_IN_ROTATION, LAST_PORT - count + 1)
    return start if start <= limit else base
