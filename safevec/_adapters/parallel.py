"""``SafeParallelVecEnv``: PettingZoo's ``ParallelEnv``s as one vector, with the agents by name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, create_empty_array
from typing_extensions import Unpack

from safevec._adapters.gymnasium_infos import take_rewards
from safevec._adapters.vector_base import StepResult, VectorBase
from safevec._errors import BadTypeError, BadValueError
from safevec._options import AllOptions, with_options
from safevec._public import public
from safevec._transport.messages import ALIVE, Autoreset, Description
from safevec._vector.batch import Batch
from safevec._vector.engine import Shape
from safevec._vector.rows import Rows, equal_spaces
from safevec._vector.steps import ALL


@public
@with_options
class SafeParallelVecEnv(VectorBase):
    """Takes and gives dicts from agent to batch. Agents may have different spaces, and may come and go.

    :param env_fns: functions that each build one PettingZoo ``ParallelEnv``. They run in the workers.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        *,
        batch_size: int | None = None,
        device: Any = None,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(env_fns, _choose_shape, autoreset_mode, None, batch_size, device, options)
        first = self._engine.descriptions[0]
        self._observation_spaces = first.observation_space
        self._action_spaces = first.action_space
        self._batched_observation_spaces = _batched(first.observation_space, self.num_envs)
        self._batched_action_spaces = _batched(first.action_space, self.num_envs)
        self.possible_agents: list[Any] = list(self._action_spaces)
        self.agents = list(self.possible_agents)
        self.num_agents = len(self.possible_agents)
        self._alive = np.zeros((self.num_envs, self.num_agents), bool)  # This is as the user was last told.
        self._latest_envs: Any = ALL  # The latest result was of these environments.

    def single_observation_space(self, agent: Any) -> spaces.Space:
        """Return the space of one agent's observation in one environment."""
        return self._observation_spaces[agent]

    def single_action_space(self, agent: Any) -> spaces.Space:
        """Return the space of one agent's action in one environment."""
        return self._action_spaces[agent]

    def observation_space(self, agent: Any) -> spaces.Space:
        """Return the space of one agent's observations in all environments."""
        return self._batched_observation_spaces[agent]

    def action_space(self, agent: Any) -> spaces.Space:
        """Return the space of one agent's actions in all environments."""
        return self._batched_action_spaces[agent]

    @property
    def alive(self) -> dict[Any, np.ndarray]:
        """For each agent, the mask of the latest result's environments in which it acts in the next step."""
        return self._by_agent(self._alive[self._latest_envs].T.copy())

    def state(self) -> Any:
        """Return each environment's global state, as one batch."""
        state = _stacked(self.call("state"))
        return state if self._tensors is None else self._tensors.observations(state)

    def _by_agent(self, rows: Any) -> dict[Any, Any]:
        return {agent: rows[number] for number, agent in enumerate(self.possible_agents)}

    def _action_columns(self, actions: Any, envs: Any = ALL) -> Any:
        """An agent that acts in none of these environments may be left out."""
        if not isinstance(actions, Mapping):
            raise BadTypeError(f"actions must be a dict from agent to batch, not {actions!r:.80}.")
        if actions.keys() != self._action_spaces.keys():
            if strangers := [agent for agent in actions if agent not in self._action_spaces]:
                raise BadValueError(f"actions has {strangers[0]!r}, but the agents are {self.possible_agents!r:.200}.")
            actions = dict(actions)
            alive = self._alive if envs is ALL else self._alive.take(envs, 0, mode="clip")  # Bad ids are refused later.
            for agent, acts in self._by_agent(alive.T).items():
                if agent not in actions and acts.any():
                    raise BadValueError(f"actions lacks agent {agent!r}, which is alive. Pass a batch for it.")
                actions.setdefault(agent, create_empty_array(self._action_spaces[agent], len(acts)))
        return super()._action_columns(actions, envs)

    def _first_observations(self, observations: Any) -> Any:
        self._alive[:] = observations.pop(ALIVE)
        self._latest_envs = ALL
        return observations if self._tensors is None else self._tensors.observations(observations)

    def _result(self, observations: Any, batch: Batch, infos: dict[str, Any]) -> StepResult:
        numbers, given = take_rewards(infos, batch.count, (3, self.num_agents))
        rewards, terminated, truncated = np.ascontiguousarray(numbers.transpose(1, 2, 0))
        alive = observations.pop(ALIVE).copy()
        for position in (batch.terminated | batch.truncated).nonzero()[0].tolist():
            # Whoever is still alive when the episode ends was cut short by a crash or a recycle.
            cut = infos["final_obs"][position].pop(ALIVE) if self._same_step else alive[position].copy()
            truncated[cut, position] = True
            if not given[position]:
                rewards[cut, position] = batch.rewards[position]
            if not self._same_step:
                alive[position] = False
        self._alive[batch.rows] = alive
        self._latest_envs = batch.rows
        result = observations, rewards, terminated.astype(bool), truncated.astype(bool), infos
        result = result if self._tensors is None else self._tensors.step(*result)
        observations, rewards, terminated, truncated, infos = result
        return observations, self._by_agent(rewards), self._by_agent(terminated), self._by_agent(truncated), infos


def _choose_shape(autoreset: Autoreset, descriptions: list[Description]) -> Shape:
    """Make all agents of an environment one row, with ``Dict`` spaces."""
    first = descriptions[0]
    for env, each in enumerate(descriptions):
        _require_like(env, each, first)
    alive = spaces.Box(0, 1, (len(first.action_space),), np.bool_)  # type: ignore[arg-type]
    # Given a list, a ``Dict`` does not sort its keys.
    observation_space = spaces.Dict([*first.observation_space.items(), (ALIVE, alive)])
    action_space = spaces.Dict(list(first.action_space.items()))
    rows = Rows([Description(observation_space, action_space, {}, None, first.kind)] * len(descriptions), autoreset)
    return Shape(rows, observation_space, action_space)


def _batched(by_agent: dict[Any, spaces.Space], count: int) -> dict[Any, spaces.Space]:
    return {agent: batch_space(space, count) for agent, space in by_agent.items()}


def _stacked(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Mapping):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    return np.stack(values)


def _require_like(env: int, description: Description, first: Description) -> None:
    if not description.by_agent:
        raise BadTypeError(
            f"environment {env} is {description.kind}, but SafeParallelVecEnv needs a PettingZoo ParallelEnv. "
            "Use SafeVectorEnv."
        )
    for name in ("observation_space", "action_space"):
        own = getattr(description, name)
        expected = getattr(first, name)
        if list(own) != list(expected) or not all(map(equal_spaces, own.values(), expected.values())):
            raise BadValueError(
                f"environment {env} has the {name}s {own!r:.300}, but environment 0 has {expected!r:.300}. "
                "To be batched, they need the same agents with the same spaces."
            )
