"""Applies SB3's vector wrappers, which know only whole batches, while each environment goes at its own pace."""

import copy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize, VecTransposeImage

from safevec._adapters import sb3_wrappers
from safevec._adapters.sb3 import SafeSubprocVecEnv
from safevec._errors import BadTypeError

_KNOWN = (VecNormalize, VecFrameStack, VecMonitor, VecTransposeImage)


def rows_of(observations: Any, rows: np.ndarray) -> Any:
    """Return some rows of a batch, which is an array or a dict of arrays."""
    if isinstance(observations, dict):
        return {key: part[rows] for key, part in observations.items()}
    return observations[rows]


class PacedWrappers:
    """The wrappers of one vector environment, for one rollout."""

    def __init__(self, env: Any) -> None:
        self.venv = env.unwrapped
        self._env = env
        self._wrappers: list[Any] = sb3_wrappers.wrappers_of(env)
        if not isinstance(self.venv, SafeSubprocVecEnv):
            raise BadTypeError(
                f"with_async_rollouts needs a SafeSubprocVecEnv, not a {type(self.venv).__name__}. "
                "Make the environments with safevec.make_vec_env or safevec.SafeSubprocVecEnv."
            )
        for wrapper in self._wrappers:
            if type(wrapper) not in _KNOWN:
                raise BadTypeError(
                    f"with_async_rollouts cannot be used with {type(wrapper).__name__}, which expects all environments "
                    f"to step together. It works with {', '.join(kind.__name__ for kind in _KNOWN)}. "
                    "Move the wrapper's work into a gymnasium.Wrapper in the factory."
                )
        self._early_stacks: dict[int, Any] = {}  # These run ahead of the wrappers' own, and go by the wrapper's id.
        self._statistics: list[_NextStatistics] = []

    def begin(self) -> None:
        """Take note of the wrappers' state at the start of the rollout."""
        stacks = [wrapper for wrapper in self._wrappers if isinstance(wrapper, VecFrameStack)]
        self._early_stacks = {id(wrapper): copy.deepcopy(wrapper.stacked_obs) for wrapper in stacks}
        normalizers = [wrapper for wrapper in self._wrappers if isinstance(wrapper, VecNormalize)]
        self._statistics = [_NextStatistics(wrapper) for wrapper in normalizers]

    def observations_of(self, rows: np.ndarray, observations: Any, dones: np.ndarray) -> Any:
        """Return what the wrappers will make of these rows' next observations, and change no wrapper."""
        for wrapper in self._wrappers:
            if isinstance(wrapper, VecFrameStack):
                observations = _stacked(self._early_stacks[id(wrapper)], rows, observations, dones)
            else:
                observations = sb3_wrappers.shown_by(wrapper, observations)
        return observations

    def pass_in_order(self, results: Any) -> Any:
        """Pass one step of all environments through the real wrappers, with ``VecNormalize``'s statistics frozen."""
        if not self._wrappers:
            return results
        innermost = self._wrappers[0]
        learning = [each for each in self._statistics if each.wrapper.training]  # A callback may have changed that.
        try:
            innermost.venv = _Stepped(results)
            for each in learning:
                each.wrapper.training = False
            results = self._env.step_wait()
        finally:
            innermost.venv = self.venv
            for each in learning:
                each.wrapper.training = True
        for each in learning:
            each.add_step(dones=results[2])
        return results

    def end(self, last_observations: Any) -> Any:
        """Update the statistics. Return the last observations as the next rollout should see them."""
        updated = [each for each in self._statistics if each.has_steps]
        for each in updated:
            each.apply()
        if not updated:
            return last_observations
        normalizer = updated[0].wrapper
        outer = self._wrappers[self._wrappers.index(normalizer) :]
        if any(isinstance(wrapper, VecFrameStack) for wrapper in outer):  # Its frames stay as they were normalised.
            return last_observations
        observations = normalizer.old_obs
        for wrapper in outer:
            observations = sb3_wrappers.shown_by(wrapper, observations)
        return observations


def _stacked(stack: Any, rows: np.ndarray, observations: Any, dones: np.ndarray) -> Any:
    """Add a frame to some rows of one of SB3's ``StackedObservations``, and return those rows."""
    if isinstance(observations, dict):
        parts = stack.sub_stacked_observations
        return {key: _stacked(parts[key], rows, part, dones) for key, part in observations.items()}
    axis = stack.stack_dimension
    older = np.split(stack.stacked_obs[rows], [observations.shape[axis]], axis)[1]
    older[dones] = 0
    frames = np.concatenate([older, observations], axis, dtype=older.dtype, casting="unsafe")
    stack.stacked_obs[rows] = frames
    return frames


class _Stepped:
    """Stands in for the environments under the innermost wrapper, and gives a step that they made earlier."""

    def __init__(self, results: Any) -> None:
        self._results = results

    def step_wait(self) -> Any:
        """Return the step."""
        return self._results


class _NextStatistics:
    """Gathers, step by step, the statistics that a ``VecNormalize`` will have after the rollout."""

    def __init__(self, wrapper: VecNormalize) -> None:
        self.wrapper = wrapper
        self.has_steps = False
        self._observations: Any = copy.deepcopy(wrapper.obs_rms) if wrapper.norm_obs else None
        self._return_statistics = wrapper.ret_rms.copy()
        self._returns = wrapper.returns.copy()

    def add_step(self, dones: np.ndarray) -> None:
        """Add the step that the wrapper has just seen."""
        self.has_steps = True
        seen: Any = self.wrapper.old_obs
        if isinstance(self._observations, dict):
            for key, statistics in self._observations.items():
                statistics.update(seen[key])
        elif self._observations is not None:
            self._observations.update(seen)
        self._returns = self._returns * self.wrapper.gamma + self.wrapper.old_reward
        self._return_statistics.update(self._returns)
        self._returns[dones] = 0

    def apply(self) -> None:
        """Give the wrapper the new statistics, in place, since an evaluation environment may share them."""
        wrapper: Any = self.wrapper
        if isinstance(self._observations, dict):
            for key, statistics in self._observations.items():
                vars(wrapper.obs_rms[key]).update(vars(statistics))
        elif self._observations is not None:
            vars(wrapper.obs_rms).update(vars(self._observations))
        vars(wrapper.ret_rms).update(vars(self._return_statistics))
        wrapper.returns = self._returns
