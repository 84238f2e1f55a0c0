"""PettingZoo's ``ParallelEnv``s as one vector, with the agents by name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, create_empty_array
from typing_extensions import Unpack

from safevec._adapters.gymnasium_infos import take_rewards
from safevec._adapters.option_help import AllOptions, with_options
from safevec._adapters.vector_base import StepResult, VectorBase
from safevec._errors import BadTypeError, BadValueError
from safevec._public import public
from safevec._transport.messages import ALIVE, Description, Kind
from safevec._vector.batch import Batch
from safevec._vector.rows import Rows, equal_spaces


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
        self._open(env_fns, autoreset_mode, None, batch_size, device, options)

    def _describe(self, descriptions: list[Description]) -> tuple[Rows, spaces.Space, spaces.Space]:
        for env, each in enumerate(descriptions):
            _require_like(env, each, descriptions[0])
        self._observation_spaces, self._action_spaces = descriptions[0][:2]
        self.possible_agents: list[Any] = list(self._action_spaces)
        self.agents, self.num_agents = self.possible_agents[:], len(self.possible_agents)
        self._alive = np.zeros((len(descriptions), self.num_agents), bool)  # by environment, as last returned
        self._shown: Any = ...  # the environments of the latest result
        # All agents together are one row. Lists keep a Dict from sorting its keys.
        alive = spaces.Box(0, 1, (self.num_agents,), np.bool_)  # type: ignore[arg-type]
        observation = spaces.Dict([*self._observation_spaces.items(), (ALIVE, alive)])
        action = spaces.Dict(list(self._action_spaces.items()))
        self._batched = [
            {agent: batch_space(space, len(descriptions)) for agent, space in each.items()}
            for each in descriptions[0][:2]
        ]
        return (
            Rows([Description(observation, action, {}, None)] * len(descriptions), self._autoreset),
            observation,
            action,
        )

    def single_observation_space(self, agent: Any) -> spaces.Space:
        return self._observation_spaces[agent]

    def single_action_space(self, agent: Any) -> spaces.Space:
        return self._action_spaces[agent]

    def observation_space(self, agent: Any) -> spaces.Space:
        return self._batched[0][agent]

    def action_space(self, agent: Any) -> spaces.Space:
        return self._batched[1][agent]

    @property
    def alive(self) -> dict[Any, np.ndarray]:
        """For each agent, in which environments of the latest result it acts in the next step."""
        return self._by_agent(self._alive[self._shown].T.copy())

    def state(self) -> Any:
        """Each environment's global state, as one batch."""
        state = _stacked(self.call("state"))
        return state if self._tensors is None else self._tensors.observations(state)

    def _by_agent(self, rows: Any) -> dict[Any, Any]:
        return {agent: rows[number] for number, agent in enumerate(self.possible_agents)}

    def _action_columns(self, actions: Any, envs: Any = ...) -> Any:
        """An agent that acts nowhere may be left out."""
        if not isinstance(actions, Mapping):
            raise BadTypeError(f"actions must be a dict from agent to batch, not {actions!r:.80}.")
        if actions.keys() != self._action_spaces.keys():
            if strangers := [agent for agent in actions if agent not in self._action_spaces]:
                raise BadValueError(f"actions has {strangers[0]!r}, but the agents are {self.possible_agents!r:.200}.")
            actions, alive = dict(actions), self._alive if envs is ... else self._alive.take(envs, 0, mode="clip")
            for agent, acts in self._by_agent(alive.T).items():
                if agent not in actions and acts.any():
                    raise BadValueError(f"actions lacks agent {agent!r}, which is alive. Pass a batch for it.")
                actions.setdefault(agent, create_empty_array(self._action_spaces[agent], len(acts)))
        return super()._action_columns(actions)

    def _first_observations(self, observations: Any) -> Any:
        self._alive[:], self._shown = observations.pop(ALIVE), ...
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
        self._alive[batch.rows], self._shown = alive, batch.rows
        result = observations, rewards, terminated.astype(bool), truncated.astype(bool), infos
        result = result if self._tensors is None else self._tensors.step(*result)
        return result[0], self._by_agent(result[1]), self._by_agent(result[2]), self._by_agent(result[3]), infos


def _stacked(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Mapping):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    return np.stack(values)


def _require_like(env: int, description: Description, first: Description) -> None:
    if description.kind is not Kind.AGENTS:
        raise BadTypeError(
            f"environment {env} is {description.kind.value}, but SafeParallelVecEnv needs {Kind.AGENTS.value}. "
            "Use SafeVectorEnv."
        )
    for name in ("observation_space", "action_space"):
        own, expected = getattr(description, name), getattr(first, name)
        if list(own) != list(expected) or not all(map(equal_spaces, own.values(), expected.values())):
            raise BadValueError(
                f"environment {env} has the {name}s {own!r:.300}, but environment 0 has {expected!r:.300}. "
                "To be batched, they need the same agents with the same spaces."
            )
