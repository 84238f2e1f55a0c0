"""What a pool returns: whole episodes, and the failures of tasks."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

from safevec._errors import SafeVecError
from safevec._public import Stored, public


@public
@dataclass(frozen=True, eq=False)
class Episode(Stored):
    """One episode of T steps.

    For Dict and Tuple spaces, ``observations`` and ``actions`` are dicts and tuples of arrays.
    """

    observations: Any
    """There are T + 1 observations, of which the reset's comes first."""
    actions: Any
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    """Whether the environment or ``horizon`` cut the episode short."""
    seed: int
    """The seed that was used. After a crash it is a derived one, unless the seed was listed."""
    restarts: int
    """How many attempts at this episode crashed."""
    final_info: dict[str, Any] | None = None
    """The info of the last step. It is None in an episode that an earlier release stored."""
    infos: list[dict[str, Any]] | None = None
    """The info of each step, with ``collect(..., infos=True)``."""

    def __len__(self) -> int:
        return len(self.rewards)

    def returns(self, gamma: float) -> np.ndarray:
        """Return the discounted return from each step on."""
        returns = []
        total = 0.0
        for reward in reversed(self.rewards.tolist()):
            total = reward + gamma * total
            returns.append(total)
        return np.array(returns[::-1], dtype=np.float64)


@public
@dataclass(frozen=True, eq=False)
class TaskFailure(Stored):
    """Stands in the place of a task's result, with ``errors="return"``.

    ``str(failure)`` gives its cause in one line.
    """

    index: int
    """The number of the task."""
    error: BaseException
    """The task's own exception, or a ``CrashLoopError`` if it crashed or hung too often."""
    reports: tuple[Any, ...]
    """The ``CrashReport`` of each of its crashes."""

    def __str__(self) -> str:
        from safevec._reports.report import CrashLoopError, harmless  # A worker needs ``Episode``, but not these.

        if isinstance(self.error, CrashLoopError):
            times = "once" if len(self.reports) == 1 else f"{len(self.reports)} times"
            return harmless(f"task {self.index} crashed {times}: {self.error.report.cause}")
        return harmless(f"task {self.index} raised {type(self.error).__name__}: {self.error}")

    def __repr__(self) -> str:
        return f"<TaskFailure: {self}>"

    def __getstate__(self) -> dict[str, Any]:
        """Keep an error that no pickle could bring back, or whose class is private, as its text."""
        error = self.error
        try:
            pickle.loads(pickle.dumps(error))
            is_storable = not type(error).__module__.startswith("safevec._")
        except Exception:
            is_storable = False
        return {
            **super().__getstate__(),
            "error": error if is_storable else SafeVecError(f"{type(error).__name__}: {error}"),
        }
