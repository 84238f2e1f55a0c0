"""``with_async_rollouts``: SB3's on-policy algorithms, with each environment going at its own pace.

Every result is handled twice. As soon as it arrives, ``_Actor`` asks the policy for that environment's next action.
Once all environments have made a step, that step goes through the real wrappers and to the callbacks and the buffer, in
order and as a whole batch, just as in lockstep.
"""

import copy
import copyreg
import functools
from abc import ABCMeta
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor

from safevec._errors import BadTypeError, BadValueError, MisuseError
from safevec._public import public
from safevec._training.paced_wrappers import PacedWrappers, rows_of
from safevec._vector.own_pace import Columns

_Algorithm = TypeVar("_Algorithm", bound=type)
_KNOWN_COLLECTORS = ("OnPolicyAlgorithm.collect_rollouts", "MaskablePPO.collect_rollouts")


@public
def with_async_rollouts(algorithm: _Algorithm) -> _Algorithm:
    """Return a subclass of an on-policy SB3 algorithm whose environments never wait for each other within a rollout.

    It works for PPO, A2C, TRPO and MaskablePPO, on a ``SafeSubprocVecEnv``. Random actions are drawn in the order in
    which the environments get ready, so a seeded run does not repeat bit for bit.
    """
    if not isinstance(algorithm, type):
        raise BadTypeError(
            f"with_async_rollouts takes a class, as in with_async_rollouts(PPO)(...), not {algorithm!r:.80}."
        )
    if issubclass(algorithm, _OwnPaceCollector):
        return algorithm
    if not issubclass(algorithm, OnPolicyAlgorithm):
        raise BadValueError(
            f"{algorithm.__name__} is not an on-policy algorithm. It learns between any two steps, so it has no "
            "rollout in which the environments could go at their own pace. Use PPO, A2C, TRPO or MaskablePPO."
        )
    collect = algorithm.collect_rollouts
    if collect.__qualname__ not in _KNOWN_COLLECTORS or hasattr(collect, "__wrapped__"):  # A decorator copies the name.
        raise BadValueError(
            f"{algorithm.__name__} collects its rollouts in a way of its own, as a recurrent policy must, and that "
            "would be lost. Use PPO, A2C, TRPO or MaskablePPO. If your own collect_rollouts only adds to theirs, "
            "derive your class from with_async_rollouts(PPO)."
        )
    return _subclass_of(algorithm)


@functools.cache
def _subclass_of(algorithm: Any) -> Any:
    attributes = {"__doc__": algorithm.__doc__, "__module__": "safevec"}
    return _OwnPaceClass(algorithm.__name__, (_OwnPaceCollector, algorithm), attributes)


class _OwnPaceClass(ABCMeta):
    """The type of those subclasses. No module has them by name, so ``pickle`` must be told how to find them."""


def _reduce_class(subclass: Any) -> Any:
    if subclass.__bases__[0] is _OwnPaceCollector:
        return with_async_rollouts, (subclass.__bases__[1],)
    return subclass.__qualname__  # The user has derived it from one of ours, and it has a name of its own.


copyreg.pickle(_OwnPaceClass, _reduce_class)


class _OwnPaceCollector:
    """Replaces an algorithm's ``collect_rollouts``. It adds no attribute, so a saved model is a plain one."""

    collects_at_own_pace = True

    def collect_rollouts(
        self: Any, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int, use_masking: bool = True
    ) -> bool:
        """Fill the buffer. Return False if a callback has stopped training."""
        use_masking = use_masking and hasattr(rollout_buffer, "action_masks")
        wrappers = PacedWrappers(env)
        if use_masking and not env.has_attr("action_masks"):
            raise BadValueError("the environment does not support action masking. Give it an action_masks method.")
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        is_whole = False
        try:
            is_whole = _collect(self, env, callback, rollout_buffer, n_rollout_steps, use_masking, wrappers)
        finally:
            if not is_whole:  # Some environments are further on. With this, the next ``learn`` resets them all.
                self._last_obs = None
                wrappers.update_statistics()
        return is_whole


def _collect(
    self: Any,
    env: Any,
    callback: Any,
    rollout_buffer: Any,
    n_rollout_steps: int,
    use_masking: bool,
    wrappers: PacedWrappers,
) -> bool:
    """Callbacks read this function's variables by name, so those are SB3's, and the model is called ``self``."""
    wrappers.begin()
    self._last_obs = copy.deepcopy(self._last_obs)  # With ``copy=False``, a quick environment would overwrite it.
    actor = _Actor(self, wrappers, n_rollout_steps, use_masking)
    for n_steps, raw_results in enumerate(wrappers.venv._steps_at_own_pace(n_rollout_steps, actor.act)):
        actions, clipped_actions, values, log_probs, action_masks = actor.choices_at(n_steps)
        obs_tensor = obs_as_tensor(self._last_obs, self.device)
        new_obs, rewards, dones, infos = wrappers.pass_in_order(raw_results)
        self.num_timesteps += env.num_envs
        callback.update_locals(locals())
        if not _call_back(callback, new_obs):
            return False
        self._update_info_buffer(infos, dones)
        _bootstrap_time_limits(self, rewards, dones, infos)
        masks = {"action_masks": action_masks} if use_masking else {}
        rollout_buffer.add(self._last_obs, actions, rewards, self._last_episode_starts, values, log_probs, **masks)
        self._last_obs = new_obs
        self._last_episode_starts = dones
    n_steps = n_rollout_steps
    with torch.no_grad():
        values = self.policy.predict_values(obs_as_tensor(new_obs, self.device))
    rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
    self._last_obs = wrappers.end(new_obs)
    callback.update_locals(locals())
    callback.on_rollout_end()
    return True


def _call_back(callback: Any, observations: Any) -> bool:
    """Call the callbacks, and return whether training goes on."""
    parts = list(observations.values()) if isinstance(observations, dict) else [observations]
    before = [part.tobytes() for part in parts]
    goes_on = callback.on_step()
    if [part.tobytes() for part in parts] != before:
        raise MisuseError(
            "a callback has changed new_obs, but with_async_rollouts has shown those observations to the policy "
            "already, so the buffer would not fit its actions. Change them in a gymnasium.ObservationWrapper."
        )
    return goes_on


def _bootstrap_time_limits(model: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
    """Where an episode was cut short, add the discounted value of its last observation to the reward."""
    for row in dones.nonzero()[0]:
        if infos[row].get("TimeLimit.truncated"):
            last_observation, _ = model.policy.obs_to_tensor(infos[row]["terminal_observation"])
            with torch.no_grad():
                rewards[row] += model.gamma * model.policy.predict_values(last_observation).item()


class _Actor:
    """Asks the policy for the actions of whichever environments are ready, and remembers its answers."""

    def __init__(self, model: Any, wrappers: PacedWrappers, steps: int, use_masking: bool) -> None:
        self._model = model
        self._wrappers = wrappers
        self._use_masking = use_masking
        self._first_observations = model._last_obs
        self._choices = Columns(steps, model.n_envs)
        self._noise = _Noise(model) if model.use_sde else None

    def act(self, results: Any, steps: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the actions of some rows. ``results`` has their observations and dones, or is None at the start."""
        model = self._model
        if results is None:
            observations = rows_of(self._first_observations, rows)
        else:
            observations = self._wrappers.observations_of(rows, *results)
        masks = {}
        if self._use_masking:
            masks["action_masks"] = np.stack(self._wrappers.venv.env_method("action_masks", indices=rows.tolist()))
        if self._noise is not None:
            self._noise.choose(steps, rows)
        with torch.no_grad():
            outputs = model.policy(obs_as_tensor(observations, model.device), **masks)
        actions, values, log_probs = (each.cpu().numpy() for each in outputs)
        clipped = _within_bounds(model, actions)
        self._choices.put((steps, rows), [actions, clipped, values, log_probs, *masks.values()])
        return clipped

    def choices_at(self, step: int) -> tuple[Any, ...]:
        """Return all rows' actions, the same within their bounds, values, log-probabilities and masks."""
        actions, clipped, values, log_probs, *masks = (column[step] for column in self._choices.arrays)
        device = self._model.device
        tensors = torch.as_tensor(values, device=device), torch.as_tensor(log_probs, device=device)
        return actions, clipped, *tensors, masks[0] if masks else None


def _within_bounds(model: Any, actions: np.ndarray) -> np.ndarray:
    space = model.action_space
    if not isinstance(space, spaces.Box):
        return actions
    return model.policy.unscale_action(actions) if model.policy.squash_output else actions.clip(space.low, space.high)


class _Noise:
    """With ``use_sde`` each environment has its own matrix of noise, which the policy finds by its place in a batch."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._distribution = model.policy.action_dist
        self._matrices = self._distribution.exploration_matrices.detach().clone()

    def choose(self, steps: np.ndarray, rows: np.ndarray) -> None:
        """Give the policy the matrices of these rows. Those that are due get new ones first."""
        interval = self._model.sde_sample_freq
        if interval > 0 and len(due := rows[steps % interval == 0]):
            self._model.policy.reset_noise(len(due))
            self._matrices[due] = self._distribution.exploration_matrices.detach()
        self._distribution.exploration_matrices = self._matrices[rows]
        self._distribution.exploration_mat = self._matrices[rows[0]]  # SB3 uses this one for a batch of one.
