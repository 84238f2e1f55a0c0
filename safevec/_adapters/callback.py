"""Crashes in an SB3 learner's log."""

from stable_baselines3.common.callbacks import BaseCallback

from safevec._adapters.sb3 import SafeSubprocVecEnv
from safevec._errors import BadTypeError
from safevec._public import public


@public
class CrashCallback(BaseCallback):
    """Records ``safevec/crashes``, ``safevec/restarts`` and ``safevec/recovery_seconds``, as running totals."""

    def _init_callback(self) -> None:
        venv = self.training_env.unwrapped
        if not isinstance(venv, SafeSubprocVecEnv):
            raise BadTypeError(
                f"CrashCallback needs a model that trains on a SafeSubprocVecEnv, not a {type(venv).__name__}."
            )
        self._venv = venv
        self._totals: dict[str, float] = {}
        self._counted = -1

    def _on_step(self) -> bool:
        crashes = self._venv._supervisor.reporter.crashes
        if len(crashes) != self._counted or (crashes and crashes[-1].recovery_seconds is None):
            self._counted = len(crashes)
            self._totals = {
                "safevec/crashes": len(crashes),
                "safevec/restarts": sum(env.restarts for env in self._venv._supervisor.history.envs),
                "safevec/recovery_seconds": sum((crash.recovery_seconds or 0.0 for crash in crashes), 0.0),
            }
        for key, value in self._totals.items():  # each dump clears the logger
            self.logger.record(key, value)
        return True
