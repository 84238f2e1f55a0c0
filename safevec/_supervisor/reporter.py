"""Tells the user about each crash, once."""

import logging
import os
from dataclasses import dataclass, replace

from safevec._reports import crash_log
from safevec._reports.report import CrashReport
from safevec._supervisor.seat import Seat

logger = logging.getLogger("safevec")
_LONGEST_HOLD = 5.0


@dataclass
class _Open:
    number: int
    since: float
    published: bool = False


class Reporter:
    """A report is held briefly, so that it can name the new ports. A slow restart does not delay it."""

    def __init__(self, path: str | os.PathLike | None) -> None:
        self.crashes: list[CrashReport] = []
        self._path = None if path is None else os.path.abspath(os.path.expanduser(path))
        self._open: dict[Seat, _Open] = {}
        self._log_failed = False

    def open(self, seat: Seat, report: CrashReport, now: float) -> None:
        self.close(seat)
        self._open[seat] = _Open(len(self.crashes), now)
        self.crashes.append(report)

    def recovered(self, seat: Seat, now: float) -> None:
        if entry := self._open.get(seat):
            self.amend(seat, recovery_seconds=now - entry.since)

    def amend(self, seat: Seat, **changes: object) -> None:
        if entry := self._open.get(seat):
            self.crashes[entry.number] = replace(self.crashes[entry.number], **changes)  # type: ignore[arg-type]

    def close(self, seat: Seat) -> None:
        if seat in self._open:
            self._publish(seat)
            del self._open[seat]

    def publish_overdue(self, now: float) -> None:
        for seat, entry in list(self._open.items()):
            if not seat.work and not seat.boot:
                self.close(seat)
            elif now - entry.since > _LONGEST_HOLD:
                self._publish(seat)

    def _publish(self, seat: Seat) -> None:
        entry = self._open[seat]
        if seat.link is not None and self.crashes[entry.number].new_seeds:
            self.amend(seat, new_ports=tuple(port or None for port in seat.link.ports()[: len(seat.envs)]))
        if entry.published:
            return
        entry.published = True
        report = self.crashes[entry.number]
        logger.warning("safevec: %s", report)
        if self._path is None:
            return
        try:
            crash_log.append(self._path, report)
        except (OSError, ValueError) as error:
            if not self._log_failed:
                logger.warning("safevec: cannot write crash_log %r (%s). Training goes on.", self._path, error)
            self._log_failed = True
