"""Tells the user about each crash, once, and gives each warning once."""

import logging
import os
import time
import warnings
from dataclasses import dataclass, replace
from typing import Any

from safevec._reports import crash_log
from safevec._reports.report import CrashReport, harmless
from safevec._transport.messages import Logged

logger = logging.getLogger("safevec")
_LONGEST_HOLD = 5.0


@dataclass
class _Open:
    number: int
    since: float
    published: bool = False


class Reporter:
    """A report is held briefly, so that it can name the new ports. A slow restart does not delay it.

    ``worker`` is only a key here: each has one open report at most.
    """

    def __init__(self, path: str | os.PathLike | None, name: str | None = None) -> None:
        self.name, self.prefix = name, "" if name is None else f"{harmless(name)}: "
        self.crashes: list[CrashReport] = []
        self.open_reports: dict[int, _Open] = {}
        self._path = None if path is None else os.fspath(path)
        self._log_failed = False
        self._topics: set[str] = set()
        self._warnings: list[str] = []

    def open(self, worker: int, report: CrashReport) -> None:
        self.close(worker)
        self.open_reports[worker] = _Open(len(self.crashes), time.monotonic())
        self.crashes.append(replace(report, name=self.name))

    def amend(self, worker: int, **changes: Any) -> None:
        if entry := self.open_reports.get(worker):
            self.amend_earlier(entry.number, **changes)

    def amend_earlier(self, number: int, **changes: Any) -> None:
        self.crashes[number] = replace(self.crashes[number], **changes)

    def note_ports(self, worker: int, ports: tuple[int | None, ...]) -> None:
        if (entry := self.open_reports.get(worker)) and self.crashes[entry.number].new_seeds:
            self.amend(worker, new_ports=ports)

    def recovered(self, worker: int) -> None:
        if entry := self.open_reports.get(worker):
            self.amend(worker, recovery_seconds=time.monotonic() - entry.since)

    def close(self, worker: int) -> None:
        if entry := self.open_reports.pop(worker, None):
            self._publish(entry)

    def publish_overdue(self) -> None:
        for entry in self.open_reports.values():
            if time.monotonic() - entry.since > _LONGEST_HOLD:
                self._publish(entry)

    def _publish(self, entry: _Open) -> None:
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

    @staticmethod
    def log(logged: Logged) -> None:
        """An environment's record, which has passed its logger's level in the worker."""
        own = logging.getLogger(logged.fields["name"])
        if own.hasHandlers() or not logged.shown:
            own.handle(logging.makeLogRecord(logged.fields))

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self._warnings.append(self.prefix + text)

    def give_warnings(self) -> None:
        """Apart from ``warn_once``, since a filter may turn one into an exception."""
        while self._warnings:
            warnings.warn(self._warnings.pop(0), stacklevel=1)
