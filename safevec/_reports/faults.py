"""Tells a *crash*, after which a worker is replaced, from a *bug*, which is raised in the trainer as usual."""

import itertools
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import Any

from safevec._backends.interface import Death, Progress
from safevec._backends.ray.cluster import SHIP_MODULES
from safevec._errors import SafeVecError
from safevec._reports.exit_codes import is_fault, name_of_exit
from safevec._reports.fatal_errors import is_fatal
from safevec._reports.hints import hint_for, hint_from_text
from safevec._reports.report import CrashReport, name_envs
from safevec._system.interrupts import signals_held
from safevec._transport.codec import decode
from safevec._transport.messages import Failure, Phase

_LONGEST_CAUSE = 2000
_LONGEST_STACK = 32_000


class Cause(Enum):
    """How a worker came to its end."""

    SIGNAL = auto()
    EXIT = auto()
    TIMEOUT = auto()
    EXCEPTION = auto()
    LOST = auto()


@dataclass(frozen=True)
class Fault:
    """What went wrong in a worker, and what it was doing then."""

    cause: Cause
    summary: str
    phase: Phase
    local_index: int | None  # This is None if no environment was running.
    request: int
    stack: str | None = None  # This is None if the worker recorded its stack as it died.

    @classmethod
    def of_exception(cls, failure: Failure) -> "Fault":
        """Return the fault of an exception."""
        summary = f"{failure.type_names[0].rpartition('.')[2]}: {failure.text}"
        return cls.at(Cause.EXCEPTION, summary, failure, failure.traceback)

    @classmethod
    def of_death(cls, death: Death) -> "Fault":
        """Return the fault of a process that ended when it should not have."""
        if death.exit_code is None:
            return cls.at(Cause.LOST, death.lost or "the process vanished", death.progress)
        cause = Cause.SIGNAL if is_fault(death.exit_code, death.stack) else Cause.EXIT
        return cls.at(cause, name_of_exit(death.exit_code, death.stack), death.progress)

    @classmethod
    def at(cls, cause: Cause, summary: str, place: Progress | Failure, stack: str | None = None) -> "Fault":
        """Return a fault that came while the worker was doing what ``place`` says."""
        local_index = None if place.phase in (Phase.START, Phase.IDLE) else place.local_index
        return cls(cause, summary, place.phase, local_index, place.request, stack)

    def suspects(self, envs: range) -> range:
        """Return the one of the worker's environments that was running, or all if none was."""
        return envs if self.local_index is None else envs[self.local_index : self.local_index + 1]

    def running_env(self, envs: range) -> int | None:
        """Return the environment that the report blames, if there is just one suspect."""
        suspects = self.suspects(envs)
        return suspects[0] if len(suspects) == 1 else None

    def report(self, envs: range, death: Death, **more: Any) -> CrashReport:
        """Return the report of this fault. ``more`` has the fields that others know."""
        operation = f"call of {death.call}" if self.phase is Phase.CALL and death.call else self.phase.name.lower()
        return CrashReport(
            envs=tuple(envs),
            env=self.running_env(envs),
            operation=operation,
            cause=self.summary[:_LONGEST_CAUSE],
            stack=(death.stack if self.stack is None else self.stack)[-_LONGEST_STACK:],
            stderr=death.stderr,
            stdout=death.stdout,
            time=datetime.now().astimezone(),
            pid=death.progress.pid,
            hint=hint_for(self.summary, operation, death.stderr),
            **more,
        )


@dataclass(frozen=True)
class Bug:
    """An exception of the user's.

    The exception itself is made only to be raised, since it then keeps the caller's frames.
    """

    failure: Failure
    envs: range  # These are all of the worker's.
    node: str | None
    prefix: str = ""  # This has the environments' name.
    recording: str | None = None

    def error(self) -> BaseException:
        """Return the exception, with the worker's traceback as its cause."""
        failure = self.failure
        error = _exception(self.failure)
        running = failure.phase not in (Phase.START, Phase.IDLE)
        where = name_envs(self.envs[failure.local_index : failure.local_index + 1] if running else self.envs)
        where += f" of {self.prefix.removesuffix(': ')}" if self.prefix else ""
        error.__cause__ = WorkerTraceback(f"in {where}:\n{failure.traceback.rstrip()}")
        if hasattr(error, "add_note") and not isinstance(error, SafeVecError):
            error.add_note(f"(raised in {where}; its traceback is above)")
            if hint := hint_from_text(failure.text):
                error.add_note(f"hint: {hint}")
        if self.recording is not None:  # This does what ``add_note`` would, which Python 3.10 lacks.
            note = f"to make it happen again: safevec reproduce {shlex.quote(self.recording)}"
            vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
        if failure.phase is Phase.BUILD and failure.local_index > 0 and not isinstance(error, SafeVecError):
            hint = (
                f"hint: the factory of {name_envs(self.envs[:1])} worked in the same process. If this simulator allows "
                "only one instance in a process, leave out n_workers."
            )
            vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), hint]
        if isinstance(error, ModuleNotFoundError) and self.node is not None:
            missing = error
            error = SafeVecError(f"on node {self.node}: {error}. {SHIP_MODULES}")
            error.__cause__ = missing
        return error


class WorkerTraceback(Exception):
    """The ``__cause__`` of an environment's exception: where it was raised, in the worker."""


def is_crash(failure: Failure, restart_on: Any, raise_on: Any = ()) -> bool:
    """Return whether a worker is to be replaced after this exception. The user's ``raise_on`` has the last word."""
    if _matches(failure, raise_on):
        return False
    if any(itertools.starmap(is_fatal, [(failure.type_names, failure.text), *failure.causes])):
        return True
    return _matches(failure, restart_on)


def _matches(failure: Failure, wanted: Any) -> bool:
    """Apply a type, some types or a function. With none, the exception stays encoded, and nothing is imported."""
    if isinstance(wanted, type):
        return isinstance(_exception(failure), wanted)
    if isinstance(wanted, Collection):
        return bool(wanted) and isinstance(_exception(failure), tuple(wanted))
    return bool(wanted(_exception(failure)))


def _exception(failure: Failure) -> BaseException:
    with signals_held():
        try:
            return decode(failure.encoded or b"")[0]
        except Exception:  # Its class exists only in the worker.
            return SafeVecError(f"{failure.type_names[0]}: {failure.text}")
