"""Puts crashes and costs into an SB3 learner's log."""

import time
import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from safevec._adapters.base import WorkerOwner
from safevec._errors import BadTypeError
from safevec._public import public
from safevec._reports.report import name_envs
from safevec._supervisor.metrics import Metrics
from safevec._supervisor.supervisor import Supervisor
from safevec._transport import tallies

_LONGEST_SHOWN_KEY = 41  # SB3 cuts longer keys short on the terminal, and raises an error if two are then alike.
_SECONDS_BEFORE_ADVICE = 5.0


@public
class CrashCallback(BaseCallback):
    """Records crashes, the slowest and the largest environment, and the learner's waiting, under ``safevec/``.

    It also says, once, if most of the run's time goes into waiting for whichever environment is slowest at each step.

    :param env: the environments to report on, if not those that the model trains on.
    """

    _env: Any = None  # A pickle of an earlier release lacks this attribute.

    def __init__(self, verbose: int = 0, *, env: Any = None) -> None:
        super().__init__(verbose)
        self._env = env

    def _init_callback(self) -> None:
        venv = (self.training_env if self._env is None else self._env).unwrapped
        if not isinstance(venv, WorkerOwner):
            raise BadTypeError(
                f"CrashCallback needs a model that trains on a SafeSubprocVecEnv, not a {type(venv).__name__}."
            )
        self._metrics = Metrics(venv._supervisor)
        is_lockstep = self._env is None and not getattr(self.model, "collects_at_own_pace", False)
        self._stragglers = _Stragglers(venv._supervisor) if is_lockstep else None

    def _on_step(self) -> bool:
        for key, value in self._metrics.read().items():  # Each dump clears the logger, so all are recorded every time.
            self.logger.record(key, value, ("stdout", "log") if len(key) > _LONGEST_SHOWN_KEY else None)
        if self._stragglers is not None and (share := self._stragglers.share_of_time()) > 0.5:
            advice = self._stragglers.advice()
            self._stragglers = None
            warnings.warn(
                f"{share:.0%} of this run's time has gone into waiting for the slowest environment of each step. "
                + advice,
                stacklevel=1,
            )
        return True


class _Stragglers:
    """Adds up, step by step, how much longer the slowest worker took than the average one."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._first_envs = [envs.start for envs in supervisor.groups]
        self._began = time.monotonic()
        self._busy = self._busy_seconds()
        self._busy_at_start = self._busy
        self._lost = 0.0

    def _busy_seconds(self) -> np.ndarray:
        totals = self._supervisor.tallies()
        return np.add.reduceat(totals[:, tallies.STEP_SECONDS] + totals[:, tallies.RESET_SECONDS], self._first_envs)

    def share_of_time(self) -> float:
        """Add the latest step, and return the share of the run that was lost so, or 0 while the run is young."""
        busy = self._busy_seconds()
        taken = busy - self._busy
        self._busy = busy
        self._lost += taken.max() - taken.mean()
        elapsed = time.monotonic() - self._began
        return self._lost / elapsed if elapsed > _SECONDS_BEFORE_ADVICE else 0.0

    def advice(self) -> str:
        """Name the fix. It cannot help a worker that is slow throughout, which must still make all its steps."""
        advice = (
            "With an on-policy algorithm, safevec.with_async_rollouts(PPO) lets each environment go at its own pace."
        )
        taken = self._busy - self._busy_at_start
        if taken.max() - taken.mean() > self._lost / 2:
            slowest = name_envs(self._supervisor.groups[taken.argmax()])
            advice += (
                f" That will gain little here, though, since the same worker is slow throughout: that of {slowest}."
            )
        return advice
