"""What every public class that owns workers has."""

from collections.abc import Sequence
from typing import Any, TypeVar

from gymnasium.error import ResetNeeded

from safevec._errors import MisuseError
from safevec._reports.report import CrashReport
from safevec._reports.stats import EnvStats
from safevec._supervisor.engine import Engine
from safevec._supervisor.metrics import Metrics

_Self = TypeVar("_Self", bound="WorkerOwner")
_T = TypeVar("_T")


class ResetNeededError(MisuseError, ResetNeeded):
    """A step came before the first reset."""


class WorkerOwner:
    """Gives the user the crashes and the figures of an engine, and closes it at the end of a ``with`` block."""

    def __init__(self, engine: Engine) -> None:
        self._owned = engine
        self._supervisor = engine.supervisor
        self._metrics = Metrics(engine.supervisor)

    def _for_each_row(self, values: Sequence[_T]) -> list[_T]:
        """Turn a value for each environment into one for each of the user's indices."""
        return list(values)

    @property
    def crashes(self) -> list[CrashReport]:
        """A report of each crash so far, oldest first."""
        return self._owned.crashes()

    @property
    def restarts(self) -> list[int]:
        """How often each environment has been rebuilt after a crash."""
        return self._for_each_row(self._owned.restarts())

    @property
    def pids(self) -> list[int | None]:
        """The process id of each environment, or None while it has no process."""
        return self._for_each_row(self._owned.pids())

    def stats(self) -> list[EnvStats]:
        """Return each environment's steps, episodes, mean times and memory, and what it is doing now."""
        return self._for_each_row(self._supervisor.stats())

    def metrics(self) -> dict[str, float]:
        """Return the figures that ``CrashCallback`` logs, as a flat dict for TensorBoard or Weights & Biases."""
        return self._metrics.read(afresh=True)

    def close(self) -> None:
        """Close every environment, and end the workers and all that they have started."""
        self._owned.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
