"""Tells a crash from a bug of the user's."""

import itertools
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from safevec._backends.interface import Death, Progress
from safevec._backends.ray_cluster import SHIP_MODULES
from safevec._errors import SafeVecError
from safevec._reports.exit_codes import is_fault, name_of_exit
from safevec._reports.fatal_errors import is_fatal
from safevec._reports.hints import hint_from_text
from safevec._reports.report import name_envs
from safevec._system.interrupts import signals_held
from safevec._transport.codec import decode
from safevec._transport.messages import Failure, Phase


class Cause(Enum):
    SIGNAL = auto()
    EXIT = auto()
    TIMEOUT = auto()
    EXCEPTION = auto()
    LOST = auto()


@dataclass(frozen=True)
class Fault:
    cause: Cause
    summary: str
    phase: Phase
    position: int | None  # None if no environment was running
    request: int
    stack: str | None = None  # None: the one that the worker recorded as it died

    @classmethod
    def of_exception(cls, failure: Failure) -> "Fault":
        summary = f"{failure.type_names[0].rpartition('.')[2]}: {failure.text}"
        return cls.at(Cause.EXCEPTION, summary, failure, failure.traceback)

    @classmethod
    def of_death(cls, death: Death) -> "Fault":
        if death.exit_code is None:
            return cls.at(Cause.LOST, death.lost or "the process vanished", death.progress)
        cause = Cause.SIGNAL if is_fault(death.exit_code, death.stack) else Cause.EXIT
        return cls.at(cause, name_of_exit(death.exit_code, death.stack), death.progress)

    @classmethod
    def at(cls, cause: Cause, summary: str, place: Progress | Failure, stack: str | None = None) -> "Fault":
        position = None if place.phase in (Phase.START, Phase.IDLE) else place.position
        return cls(cause, summary, place.phase, position, place.request, stack)


@dataclass(frozen=True)
class Bug:
    """An exception of the user's. It is made only to be raised, since it then refers to all of the caller's frames."""

    failure: Failure
    envs: range  # all of the worker's
    node: str | None
    prefix: str = ""  # with the environments' name
    recording: str | None = None

    def error(self) -> BaseException:
        failure, error = self.failure, _exception(self.failure)
        running = failure.phase not in (Phase.START, Phase.IDLE)
        where = name_envs(self.envs[failure.position : failure.position + 1] if running else self.envs)
        where += f" of {self.prefix.removesuffix(': ')}" if self.prefix else ""
        error.__cause__ = WorkerTraceback(f"in {where}:\n{failure.traceback.rstrip()}")
        if hasattr(error, "add_note") and not isinstance(error, SafeVecError):
            error.add_note(f"(raised in {where}; its traceback is above)")
            if hint := hint_from_text(failure.text):
                error.add_note(f"hint: {hint}")
        if self.recording is not None:  # as ``add_note`` would, which Python 3.10 lacks
            note = f"to make it happen again: safevec reproduce {shlex.quote(self.recording)}"
            vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
        if isinstance(error, ModuleNotFoundError) and self.node is not None:
            missing, error = error, SafeVecError(f"on node {self.node}: {error}. {SHIP_MODULES}")
            error.__cause__ = missing
        return error


class WorkerTraceback(Exception):
    """The ``__cause__`` of an environment's exception: where it was raised, in the worker."""


def is_crash(failure: Failure, restart_on: Any) -> bool:
    if any(itertools.starmap(is_fatal, [(failure.type_names, failure.text), *failure.causes])):
        return True
    if isinstance(restart_on, type):
        return isinstance(_exception(failure), restart_on)
    if isinstance(restart_on, Collection):
        return bool(restart_on) and isinstance(_exception(failure), tuple(restart_on))
    return bool(restart_on(_exception(failure)))


def _exception(failure: Failure) -> BaseException:
    with signals_held():
        try:
            return decode(failure.encoded or b"")[0]
        except Exception:  # its class exists only in the worker
            return SafeVecError(f"{failure.type_names[0]}: {failure.text}")
