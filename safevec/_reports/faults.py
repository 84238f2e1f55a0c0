"""Tells a crash from a bug of the user's."""

import signal
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from safevec._backends.backend import Remains
from safevec._errors import SafeVecError
from safevec._reports.hints import hint_from_text
from safevec._transport.codec import decode
from safevec._transport.messages import Failure, Phase

# Matched by name, so that no simulator is ever imported here.
_SIMULATOR_IS_GONE = frozenset(
    {
        "UnityCommunicationException",
        "UnityCommunicatorStoppedException",
        "UnityEnvironmentException",
        "UnityTimeOutException",
        "UnityWorkerInUseException",
        "ViZDoomErrorException",
        "ViZDoomIsNotRunningException",
        "ViZDoomUnexpectedExitException",
        "FatalTraCIError",
    }
)
_CONNECTION_IS_GONE = frozenset(
    {"builtins.ConnectionError", "builtins.TimeoutError", "builtins.EOFError", "grpc.RpcError"}
)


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
    stack: str

    @classmethod
    def of_exception(cls, failure: Failure) -> "Fault":
        summary = f"{failure.type_names[0].rpartition('.')[2]}: {failure.text}"
        return cls.at(Cause.EXCEPTION, summary, failure.phase, failure.position, failure.traceback)

    @classmethod
    def of_death(cls, remains: Remains) -> "Fault":
        if remains.exit_code is None:
            cause, summary = Cause.LOST, remains.lost or "the process vanished"
        elif remains.exit_code < 0:
            cause, summary = Cause.SIGNAL, signal_name(-remains.exit_code)
        else:
            cause, summary = Cause.EXIT, f"exit code {remains.exit_code}"
        return cls.at(cause, summary, remains.progress.phase, remains.progress.position, remains.stack)

    @classmethod
    def at(cls, cause: Cause, summary: str, phase: Phase, position: int, stack: str) -> "Fault":
        return cls(cause, summary, phase, None if phase in (Phase.START, Phase.IDLE) else position, stack)


class WorkerTraceback(Exception):
    """The ``__cause__`` of an environment's exception: where it was raised, in the worker."""


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def is_crash(failure: Failure, restart_on: Any) -> bool:
    for name in failure.type_names:
        if name in _CONNECTION_IS_GONE or name.rpartition(".")[2] in _SIMULATOR_IS_GONE:
            return True
    if "pybullet.error" in failure.type_names and "Not connected" in failure.text:
        return True  # it raises the same type for ordinary misuse
    if isinstance(restart_on, type):
        return isinstance(_exception(failure), restart_on)
    if isinstance(restart_on, Collection):
        return bool(restart_on) and isinstance(_exception(failure), tuple(restart_on))
    return bool(restart_on(_exception(failure)))


def users_error(failure: Failure, where: str) -> BaseException:
    error = _exception(failure)
    error.__cause__ = WorkerTraceback(f"in {where}:\n{failure.traceback.rstrip()}")
    if hasattr(error, "add_note") and not isinstance(error, SafeVecError):
        error.add_note(f"(raised in {where}; its traceback is above)")
        if hint := hint_from_text(failure.text):
            error.add_note(f"hint: {hint}")
    return error


def _exception(failure: Failure) -> BaseException:
    try:
        (error,) = decode(failure.encoded or b"")
    except Exception:  # its class exists only in the worker
        return SafeVecError(f"{failure.type_names[0]}: {failure.text}")
    return error
