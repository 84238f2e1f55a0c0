"""Notices a worker that has stopped making progress."""

import math
from dataclasses import dataclass

from safevec._backends.backend import Progress
from safevec._options import Options
from safevec._reports.faults import Cause, Fault
from safevec._reports.report import harmless, name_envs, users_frames
from safevec._supervisor.reporter import logger
from safevec._supervisor.seat import Seat
from safevec._transport.messages import Phase

WARN_AFTER = 60.0


@dataclass
class _Sighting:
    number: int
    progress: Progress
    since: float
    warned: bool = False


class Watchdog:
    """Time counts from when the parent first *saw* a call running, so a busy learner is never a hang."""

    def __init__(self, options: Options) -> None:
        self._step_limit = options.step_timeout or math.inf
        self._start_limit = options.start_timeout or math.inf
        self.interval = min(0.25, self._step_limit / 8, self._start_limit / 8)
        self._sightings: dict[Seat, _Sighting] = {}

    def inspect(self, seat: Seat, now: float) -> Fault | None:
        if seat.link is None or seat.flight is None:
            return None
        progress, seen = seat.link.progress(), self._sightings.get(seat)
        if seen is None or (seen.number, seen.progress) != (seat.number, progress):
            self._sightings[seat] = _Sighting(seat.number, progress, now)
            return None
        starting = seat.flight.listener is None or progress.phase is Phase.BUILD
        limit = self._start_limit if starting else self._step_limit
        if now - seen.since >= limit:
            cause = f"time-out after {limit:g} s"
            return Fault.at(Cause.TIMEOUT, cause, progress.phase, progress.position, seat.link.stack())
        if now - seen.since >= WARN_AFTER and not seen.warned:
            seen.warned = True
            logger.warning(
                "safevec: %s has been in one %s for %.0f s, and %s:\n%s",
                name_envs(seat.envs[progress.position : progress.position + 1] or seat.envs),
                progress.phase.name.lower(),
                now - seen.since,
                "no time-out is set" if limit == math.inf else f"is restarted at {limit:g} s",
                harmless(users_frames(seat.link.stack())),
            )
        return None
