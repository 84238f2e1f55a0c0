"""Tells the user about each crash, and gives each warning once.

A report is *open* from the crash until the successor is about to give its first answer. Meanwhile it is amended, with
the new seed and port and with whether the episode was resumed. Its line in the crash log is written at once, and kept
up to date. It is printed when it is finished, or sooner if the restart is slow.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from safevec._reports import crash_log
from safevec._reports.report import CrashReport, harmless
from safevec._warnings import warn

_LONGEST_SILENCE = 5.0


def logger() -> logging.Logger:
    """Return safevec's logger. It is made late, since ``dictConfig`` disables every logger that exists by then."""
    return logging.getLogger("safevec")


@dataclass
class _Open:
    """One open report, and which of its versions the user has been given."""

    number: int
    since: float
    printed: CrashReport | None = None
    logged: CrashReport | None = None
    line: crash_log.Line | None = None


class Reporter:
    """Keeps the reports. A worker has several open ones if its successors crash before they answer."""

    def __init__(self, log_path: str | None, name: str | None = None) -> None:
        self.name = name
        self.prefix = "" if name is None else f"{harmless(name)}: "
        self.crashes: list[CrashReport] = []
        self._open: dict[int, list[_Open]] = {}
        self._log_path = log_path
        self._log_has_failed = False
        self._topics: set[str] = set()
        self._warnings: list[str] = []

    # Crashes

    def open(self, worker: int, report: CrashReport) -> None:
        """Add the report of a new crash."""
        self._open.setdefault(worker, []).append(_Open(len(self.crashes), time.monotonic()))
        self.crashes.append(replace(report, name=self.name))

    def workers_with_open_reports(self) -> list[int]:
        """Return the workers that are recovering from a crash."""
        return list(self._open)

    def latest(self, worker: int) -> CrashReport | None:
        """Return the worker's latest report, if that is open."""
        return self.crashes[self._open[worker][-1].number] if worker in self._open else None

    def amend(self, worker: int, **changes: Any) -> None:
        """Change the worker's latest report, if that is open."""
        if worker in self._open:
            number = self._open[worker][-1].number
            self.crashes[number] = replace(self.crashes[number], **changes)

    def amend_each(self, worker: int, changes_of: Callable[[CrashReport], dict[str, Any]]) -> None:
        """Change all open reports of a worker."""
        for entry in self._open.get(worker, ()):
            report = self.crashes[entry.number]
            self.crashes[entry.number] = replace(report, **changes_of(report))

    def note_ports(self, worker: int, ports: tuple[int | None, ...]) -> None:
        """Add the ports that the successor has leased so far."""
        report = self.latest(worker)
        if report is not None and report.new_seeds and report.new_ports != ports:
            self.amend(worker, new_ports=ports)

    def note_recovery(self, worker: int) -> None:
        """Add how long it took until the successor was ready."""
        if worker in self._open:
            self.amend(worker, recovery_seconds=time.monotonic() - self._open[worker][-1].since)

    def finish(self, worker: int) -> None:
        """Give the user the last word on each open report of this worker."""
        for entry in self._open.pop(worker, ()):
            self._print(entry)
            self._log(entry, is_final=True)

    def print_overdue(self) -> None:
        """Print the reports whose restart is slow, so that the user knows what the run is waiting for."""
        for entries in self._open.values():
            for entry in entries:
                if entry.printed is None and time.monotonic() - entry.since > _LONGEST_SILENCE:
                    self._print(entry)

    def update_log(self) -> None:
        """Bring the lines of all open reports up to date, since the trainer may die at any moment."""
        for entries in self._open.values():
            for entry in entries:
                self._log(entry, is_final=False)

    def _print(self, entry: _Open) -> None:
        report = self.crashes[entry.number]
        if logger().disabled:
            self.warn_once(
                "disabled logger",
                'an environment has crashed, but its report is not logged, since the logger "safevec" is disabled. '
                "Pass disable_existing_loggers as False to dictConfig or fileConfig, or read `crashes`.",
            )
        if entry.printed is None:
            logger().warning("safevec: %s", report)
        elif (outcome := report._outcome()) != entry.printed._outcome():
            logger().warning(
                "safevec: %s", harmless(f"the crash of {report._who()} at {report.time:%H:%M:%S} was {outcome}")
            )
        entry.printed = report

    def _log(self, entry: _Open, is_final: bool) -> None:
        report = self.crashes[entry.number]
        if self._log_path is None or report is entry.logged:
            return
        try:
            if is_final or crash_log.can_be_amended(self._log_path):
                entry.logged = report
                entry.line = crash_log.write(self._log_path, report, entry.line)
        except (OSError, ValueError) as error:
            if not self._log_has_failed:
                logger().warning("safevec: cannot write crash_log %r (%s). Training goes on.", self._log_path, error)
            self._log_has_failed = True

    # Warnings

    def warn_once(self, topic: str, text: str) -> None:
        """Queue a warning, unless one on this topic has been queued before."""
        if topic not in self._topics:
            self._topics.add(topic)
            self._warnings.append(self.prefix + text)

    def warn(self, text: str) -> None:
        """Give a warning now."""
        self._warnings.append(self.prefix + text)
        self.give_warnings()

    def give_warnings(self) -> None:
        """Give the queued warnings.

        A filter may turn one into an exception, so this is done only where that is safe.
        """
        while self._warnings:
            warn(self._warnings.pop(0))
