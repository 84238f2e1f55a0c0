"""Gymnasium's ``VectorEnv``."""

import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from typing_extensions import Unpack

from safevec._adapters.gymnasium_batches import choose_spaces
from safevec._adapters.gymnasium_infos import take_rewards
from safevec._adapters.option_help import GymnasiumOptions, with_options
from safevec._adapters.vector_base import StepResult, VectorBase
from safevec._errors import BadValueError
from safevec._public import public
from safevec._transport.messages import CRASH_MARKER, Description
from safevec._transport.table import REWARDS
from safevec._vector.batch import Batch
from safevec._vector.rows import Rows


@public
@with_options
class SafeVectorEnv(VectorBase, VectorEnv):  # type: ignore[misc, override]
    """In place of ``AsyncVectorEnv``: the same results, sooner, and a crash costs only one episode.

    A factory may also return a PettingZoo ``ParallelEnv`` or a batch, which then has several rows.
    ``shared_memory``, ``context`` and ``daemon`` are accepted for compatibility and change nothing.
    ``batch_size`` sets the size of first-ready batches (``async_reset``, ``recv``, ``send``). With
    ``device``, results come as torch tensors.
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
        self.shared_memory, self.copy, self.context, self.daemon = shared_memory, copy, context, daemon
        self.worker, self.observation_mode = worker, observation_mode
        self._reward_shape: tuple[int, ...] = ()  # as the environments have last returned it
        self._open(env_fns, autoreset_mode, max_concurrency, batch_size, device, {**options, "copy": copy})

    def _describe(self, descriptions: list[Description]) -> tuple[Rows, gymnasium.Space, gymnasium.Space]:
        rows = Rows(descriptions, self._autoreset)
        self.observation_space, self.single_observation_space = choose_spaces(self.observation_mode, rows)
        self.single_action_space = rows.descriptions[0].action_space
        self.action_space = batch_space(self.single_action_space, rows.count)
        return rows, self.single_observation_space, self.single_action_space

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    def _first_observations(self, observations: Any) -> Any:
        return observations if self._tensors is None else self._tensors.observations(observations)

    def _result(self, observations: Any, batch: Batch, infos: dict[str, Any]) -> StepResult:
        has_vectors = self._reward_shape or (infos and (REWARDS in infos or REWARDS in infos.get("final_info", ())))
        rewards = self._reward_vectors(batch, infos) if has_vectors else batch.rewards.copy()
        result = observations, rewards, batch.terminated.copy(), batch.truncated.copy(), infos
        return result if self._tensors is None else self._tensors.step(*result)

    def _reward_vectors(self, batch: Batch, infos: dict[str, Any]) -> np.ndarray:
        """A reset's reward and a crash's are one number, which stands for every part."""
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
