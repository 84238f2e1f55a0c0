"""Applies SB3's vector wrappers, which know only whole batches, while each environment goes at its own pace."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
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

    def update_statistics(self) -> list[VecNormalize]:
        """Add the steps so far to the statistics, unless that is done already. Return the wrappers that changed."""
        updated = [each for each in self._statistics if each.has_steps]
        self._statistics = []
        for each in updated:
            each.apply()
        return [each.wrapper for each in updated]

    def end(self, last_observations: Any) -> Any:
        """Update the statistics. Return the last observations as the next rollout should see them."""
        updated = self.update_statistics()
        if not updated:
            return last_observations
        normalizer = updated[0]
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

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.has_steps = False
        self._of_returns = _NextMoments(lambda: wrapper.ret_rms)
        self._returns = wrapper.returns.copy()
        self._of_observations: dict[str | None, _NextMoments] = {}  # These go by the key, or None for a plain array.
        if wrapper.norm_obs and isinstance(wrapper.obs_rms, dict):
            for key in wrapper.obs_rms:
                self._of_observations[key] = _NextMoments(lambda key=key: wrapper.obs_rms[key])  # type: ignore[misc]
        elif wrapper.norm_obs:
            self._of_observations[None] = _NextMoments(lambda: wrapper.obs_rms)

    def add_step(self, dones: np.ndarray) -> None:
        """Add the step that the wrapper has just seen."""
        self.has_steps = True
        seen = self.wrapper.old_obs
        for key, moments in self._of_observations.items():
            moments.add(seen if key is None else seen[key])
        self._returns = self._returns * self.wrapper.gamma + self.wrapper.old_reward
        self._of_returns.add(self._returns)
        self._returns[dones] = 0

    def apply(self) -> None:
        """Give the wrapper the new statistics."""
        for moments in (*self._of_observations.values(), self._of_returns):
            moments.apply()
        self.wrapper.returns = self._returns


class _NextMoments:
    """Updates a copy of one of a wrapper's ``RunningMeanStd``, which ``find_frozen`` returns."""

    def __init__(self, find_frozen: Callable[[], RunningMeanStd]) -> None:
        self._find_frozen = find_frozen
        self._start_anew()

    def _start_anew(self) -> None:
        self._frozen = self._find_frozen()
        self._frozen_values = _values_of(self._frozen)
        self._next = self._frozen.copy()

    def _follow_callbacks(self) -> None:
        """If a callback has replaced or changed the wrapper's statistics, go on from what it has set."""
        if self._find_frozen() is not self._frozen or _values_of(self._frozen) != self._frozen_values:
            self._start_anew()

    def add(self, values: np.ndarray) -> None:
        """Add one batch."""
        self._follow_callbacks()
        self._next.update(values)

    def apply(self) -> None:
        """Change the wrapper's statistics in place, since an evaluation environment may share them."""
        self._follow_callbacks()
        vars(self._frozen).update(vars(self._next))


def _values_of(moments: RunningMeanStd) -> tuple[float, bytes, bytes]:
    return moments.count, np.asarray(moments.mean).tobytes(), np.asarray(moments.var).tobytes()
