"""Crashes and costs in an SB3 learner's log."""

import time
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from safevec._adapters.base import WorkerOwner
from safevec._errors import BadTypeError
from safevec._public import public

_LONGEST_SHOWN_KEY = 41  # SB3 cuts longer ones short on the terminal, and raises if two are then alike
_LEAST_PAUSE, _PAUSE_PER_COST = 1.0, 100  # between two readings of the workers' memory


@public
class CrashCallback(BaseCallback):
    """Records crashes, the slowest and the largest environment, and the learner's waiting, under ``safevec/``.

    :param env: whose they are, if not the training environments'.
    """

    _env: Any = None  # which a pickle of an earlier release lacks

    def __init__(self, verbose: int = 0, *, env: Any = None) -> None:
        super().__init__(verbose)
        self._env = env

    def _init_callback(self) -> None:
        venv = (self.training_env if self._env is None else self._env).unwrapped
        if not isinstance(venv, WorkerOwner):
            raise BadTypeError(
                f"CrashCallback needs a model that trains on a SafeSubprocVecEnv, not a {type(venv).__name__}."
            )
        self._supervisor = venv._supervisor
        name = self._supervisor.reporter.name
        self._prefix = "safevec/" if name is None else f"safevec/{name}/"
        self._values: dict[str, float] = {}
        self._counted, self._next_reading = -1, 0.0
        self._began, self._waited = time.monotonic(), self._supervisor.waited

    def _on_step(self) -> bool:
        crashes = self._supervisor.reporter.crashes
        if len(crashes) != self._counted or (crashes and crashes[-1].recovery_seconds is None):
            self._counted = len(crashes)
            self._values |= {
                "crashes": len(crashes),
                "restarts": sum(env.restarts for env in self._supervisor.history.envs),
                "recovery_seconds": sum((crash.recovery_seconds or 0.0 for crash in crashes), 0.0),
            }
        now = time.monotonic()
        if now >= self._next_reading and not self._supervisor.closed:
            self._read_stats()
            self._next_reading = now + max(_LEAST_PAUSE, _PAUSE_PER_COST * (time.monotonic() - now))
        self._values["wait_share"] = (self._supervisor.waited - self._waited) / max(now - self._began, 1e-9)
        for key, value in self._values.items():  # each dump clears the logger
            key = self._prefix + key
            self.logger.record(key, value, ("stdout", "log") if len(key) > _LONGEST_SHOWN_KEY else None)
        return True

    def _read_stats(self) -> None:
        stats = self._supervisor.stats()
        slowest = max(range(len(stats)), key=lambda env: stats[env].step_seconds)
        largest = max(range(len(stats)), key=lambda env: stats[env].memory)
        self._values |= {
            "slowest_env": slowest,
            "slowest_step_seconds": stats[slowest].step_seconds,
            "largest_env": largest,
            "largest_memory": stats[largest].memory,
        }
