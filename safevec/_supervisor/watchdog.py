"""Notices a worker that has stopped making progress."""

import math
import time
from dataclasses import dataclass

from safevec._backends.interface import Link, Progress
from safevec._options import Options
from safevec._reports.faults import Cause, Fault
from safevec._reports.report import harmless, name_envs, users_frames
from safevec._reports.reporter import logger
from safevec._supervisor.states import State
from safevec._supervisor.worker import Worker
from safevec._transport.messages import Phase

WARN_AFTER = 60.0


class Clock:
    """Counts the seconds that the trainer has spent watching.

    A learner that is busy, or a job that was suspended, adds next to none. So no time-out fires on a healthy worker.
    """

    def __init__(self, longest_gap: float) -> None:
        self.now = 0.0
        self._longest_gap = longest_gap
        self._real = time.monotonic()

    def tick(self) -> None:
        """Add the time since the last tick, but no more than ``longest_gap``."""
        before = self._real
        self._real = time.monotonic()
        self.now += min(self._real - before, self._longest_gap)


@dataclass
class _Sighting:
    """What a worker was doing when the watchdog first saw it doing that."""

    link: Link
    progress: Progress
    since: float
    looks_since_warning_time: int = 0


class Watchdog:
    """Applies ``step_timeout`` and ``start_timeout`` to each thing that a worker does, and warns of a long wait."""

    def __init__(self, options: Options, prefix: str) -> None:
        self._prefix = prefix
        self._step_limit = options.step_timeout or math.inf
        self._start_limit = options.start_timeout or math.inf
        self.interval = min(0.25, self._step_limit / 8, self._start_limit / 8)
        self._sightings: dict[int, _Sighting] = {}

    def inspect(self, worker: Worker, has_work: bool, now: float) -> Fault | None:
        """Look at a worker, and return a fault if it has been at the same thing for too long."""
        seen = self._sightings.pop(worker.index, None)
        link = worker.link
        if link is None or not has_work:
            return None
        progress = link.progress()
        if seen is None or (seen.link, seen.progress) != (link, progress):
            seen = _Sighting(link, progress, now)
        self._sightings[worker.index] = seen
        starting = worker.state is not State.READY or progress.phase is Phase.BUILD
        limit = self._start_limit if starting else self._step_limit
        if progress.phase is Phase.REPLAY:
            limit = min(limit, self._step_limit)
        if now - seen.since >= limit:
            return Fault.at(Cause.TIMEOUT, f"time-out after {limit:g} s", progress)
        if now - seen.since >= WARN_AFTER:
            seen.looks_since_warning_time += 1
            if seen.looks_since_warning_time == 1:
                link.request_stack()  # It is read at the next look, since a stopped worker would never answer.
            elif seen.looks_since_warning_time == 2:
                _warn(self._prefix, worker.envs, seen, now, limit)
        return None


def _warn(prefix: str, envs: range, seen: _Sighting, now: float, limit: float) -> None:
    logger().warning(
        "safevec: %s%s has been in one %s for %.0f s, and %s:\n%s",
        prefix,
        name_envs(envs[seen.progress.local_index : seen.progress.local_index + 1] or envs),
        seen.progress.phase.name.lower(),
        now - seen.since,
        "no time-out is set" if limit == math.inf else f"is restarted at {limit:g} s",
        harmless(users_frames(seen.link.take_stack())),
    )
