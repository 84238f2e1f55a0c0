"""Ends one worker by degrees: ask, terminate, kill. Nothing here blocks."""

import math
from enum import Enum, auto
from typing import Any

from safevec._backends.backend import Link, Remains
from safevec._reports.faults import Fault

BUSY_GRACE = 5.0
_EXIT_GRACE = 2.0
_TERMINATE_GRACE = 1.0
_KILL_PATIENCE = 10.0


class Stage(Enum):
    BUSY = auto()  # with an abandoned call
    CLOSING = auto()
    EXITING = auto()
    TERMINATED = auto()
    KILLED = auto()


class Ending:
    """``fault`` is why, if it is a crash. ``records`` is what the worker's last reply held."""

    def __init__(self, link: Link, fault: Fault | None = None, records: list[Any] | None = None) -> None:
        self.fault, self.records = fault, records
        self.stage, self.deadline = Stage.CLOSING, math.inf
        self.close_fault: Fault | None = None
        self._link, self.close_seconds = link, math.inf

    def ask(self, now: float, seconds: float | None, busy: bool = False) -> "Ending":
        self.close_seconds = math.inf if seconds is None else seconds
        self._link.ask_to_close()
        if busy:
            self.stage, self.deadline = Stage.BUSY, now + min(BUSY_GRACE, self.close_seconds)
        else:
            self.deadline = now + self.close_seconds
        return self

    def kill(self, now: float) -> "Ending":
        self._link.kill()
        self.stage, self.deadline = Stage.KILLED, now + _KILL_PATIENCE
        return self

    def hurry(self, now: float, seconds: float | None) -> None:
        if seconds is not None:
            self.deadline = min(self.deadline, now + seconds)

    def fault_in_close(self, remains: Remains) -> Fault | None:
        """A crash that came after the request to close, and not from us."""
        died_unasked = self.stage in (Stage.BUSY, Stage.CLOSING)
        return Fault.of_death(remains) if died_unasked else self.close_fault

    def heard(self, now: float, closed: bool) -> None:
        if closed and self.stage in (Stage.BUSY, Stage.CLOSING):
            self.stage, self.deadline = Stage.EXITING, now + _EXIT_GRACE
        elif self.stage is Stage.BUSY:
            self.stage, self.deadline = Stage.CLOSING, now + self.close_seconds

    def escalate(self, now: float) -> None:
        if self.stage is Stage.TERMINATED:
            self.kill(now)
        else:
            self._link.terminate()
            self.stage, self.deadline = Stage.TERMINATED, now + _TERMINATE_GRACE
