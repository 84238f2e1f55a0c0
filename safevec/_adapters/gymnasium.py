"""``SafeVectorEnv``, which follows the conventions of Gymnasium's ``VectorEnv``."""

import functools
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from typing_extensions import Unpack

from safevec._adapters.gymnasium_batches import choose_spaces
from safevec._adapters.gymnasium_infos import take_rewards
from safevec._adapters.gymnasium_rollouts import KeptStep, Rollout, RolloutBuilder
from safevec._adapters.vector_base import StepResult, VectorBase
from safevec._errors import BadTypeError, BadValueError, MisuseError
from safevec._options import GymnasiumOptions, whole_number, with_options
from safevec._public import public
from safevec._transport.layout import Layout
from safevec._transport.messages import CRASH_MARKER, Autoreset, Description
from safevec._transport.table import REWARDS
from safevec._vector.batch import Batch
from safevec._vector.engine import Shape
from safevec._vector.own_pace import Index
from safevec._vector.rows import Rows


@public
@with_options
class SafeVectorEnv(VectorBase, VectorEnv):  # type: ignore[misc, override]
    """Replaces ``AsyncVectorEnv``. It gives the same results sooner, and a crash costs only one episode.

    A factory may also return a PettingZoo ``ParallelEnv`` or a batched simulator, which then counts as several
    environments. ``shared_memory``, ``context`` and ``daemon`` are accepted for compatibility, and change nothing.
    ``batch_size`` is how many environments ``recv`` returns. With ``device``, results come as torch tensors there.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[gymnasium.Space, gymnasium.Space] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        batch_size: int | None = None,
        device: Any = None,
        **options: Unpack[GymnasiumOptions],
    ) -> None:
        if worker is not None:
            raise BadValueError(
                "a custom `worker` cannot be used: safevec's own worker is what detects and survives crashes. "
                "Move its logic into a gymnasium.Wrapper in the factory."
            )
        if context is not None:
            multiprocessing.get_context(context)
        self.shared_memory = shared_memory
        self.copy = copy
        self.context = context
        self.daemon = daemon
        self.worker = worker
        self.observation_mode = observation_mode
        self._reward_shape: tuple[int, ...] = ()  # The environments' latest rewards had this shape.
        choose_shape = functools.partial(_choose_shape, observation_mode)
        all_options = {**options, "copy": copy}
        super().__init__(env_fns, choose_shape, autoreset_mode, max_concurrency, batch_size, device, all_options)
        self.observation_space, self.single_observation_space = choose_spaces(observation_mode, self._rows)
        self.single_action_space = self._engine.action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def rollout(self, policy: Callable[[Any, Index], Any], steps: int) -> Rollout:
        """Make ``steps`` steps of every environment, without any of them waiting for another.

        ``policy(observations, index)`` is called with whichever environments are ready, and returns their actions.
        ``index`` is a pair of arrays, ``(steps, env_ids)``, so that ``log_probs[index] = ...`` fills your own buffers.
        """
        self._require_steppable("rollout")
        steps = whole_number(1).check("steps", steps)
        if not callable(policy):
            raise BadTypeError(f"policy must be a function of (observations, index), not {policy!r:.80}.")
        if self.autoreset_mode is AutoresetMode.DISABLED:
            raise MisuseError("rollout cannot go on after an episode with autoreset disabled. Choose another mode.")
        layouts = Layout(self.single_observation_space), self._action_layout
        builder = RolloutBuilder(
            policy, steps, self.num_envs, layouts, self._same_step, self._action_columns, self._on_device
        )
        own_pace = self._engine.own_pace
        builder.begin(own_pace.current_observations())
        for _ in own_pace.run(steps, builder.act, builder.keep):
            pass
        kept_steps, infos = zip(*builder.steps(), strict=True)
        rewards = _stack(list(map(self._rewards, kept_steps, infos)))
        terminated = np.array([step.terminated for step in kept_steps])
        truncated = np.array([step.truncated for step in kept_steps])
        arrays: tuple[Any, Any, Any, Any, Any] = self._on_device(
            (builder.observations(), builder.actions(), rewards, terminated, truncated)
        )
        return Rollout(*arrays, list(infos))

    def state_dict(self) -> dict[str, Any]:
        """Return all that it takes to go on in mid-episode, in another process."""
        return {**super().state_dict(), "reward_shape": list(self._reward_shape)}

    def load_state_dict(self, state: Mapping[str, Any]) -> Any:
        """Go on from ``state_dict()``, and return the current observations. Load only states that you trust."""
        observations = super().load_state_dict(state)
        self._reward_shape = tuple(state.get("reward_shape", self._reward_shape))
        return observations

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each environment's generator."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each environment's generator."""
        return self.get_attr("np_random")

    def _on_device(self, arrays: Any) -> Any:
        return arrays if self._tensors is None else self._tensors.observations(arrays)

    def _first_observations(self, observations: Any) -> Any:
        return self._on_device(observations)

    def _result(self, observations: Any, batch: Batch, infos: dict[str, Any]) -> StepResult:
        result = observations, self._rewards(batch, infos), batch.terminated.copy(), batch.truncated.copy(), infos
        return result if self._tensors is None else self._tensors.step(*result)

    def _rewards(self, batch: Batch | KeptStep, infos: dict[str, Any]) -> np.ndarray:
        has_vectors = self._reward_shape or (infos and (REWARDS in infos or REWARDS in infos.get("final_info", ())))
        return self._reward_vectors(batch, infos) if has_vectors else batch.rewards.copy()

    def _reward_vectors(self, batch: Batch | KeptStep, infos: dict[str, Any]) -> np.ndarray:
        """Return rewards that are vectors. A reset's or a crash's one number stands for every part."""
        rewards, given = take_rewards(infos, batch.count, self._reward_shape)
        self._reward_shape = rewards.shape[1:]
        (lacking,) = (~(given | batch.from_reset | batch.truncated | infos.get(CRASH_MARKER, False))).nonzero()
        if len(lacking):
            raise BadValueError(
                f"environment {self._rows.owners[batch.rows[lacking[0]]]} returned one number as its reward, but "
                f"other rewards have the shape {self._reward_shape}. Always return the same shape."
            )
        rewards.T[..., ~given] = batch.rewards[~given]
        return rewards


def _stack(rewards: list[np.ndarray]) -> np.ndarray:
    """Stack each step's rewards. Until the first vector was seen, a reset's or a crash's had one number for a row."""
    shape = rewards[-1].shape
    return np.stack([each if each.shape == shape else np.broadcast_to(each, shape[::-1]).T for each in rewards])


def _choose_shape(observation_mode: Any, autoreset: Autoreset, descriptions: list[Description]) -> Shape:
    rows = Rows(descriptions, autoreset)
    _, observation_space = choose_spaces(observation_mode, rows)
    return Shape(rows, observation_space, rows.descriptions[0].action_space)
