"""The drivers for PettingZoo's ``ParallelEnv``: each agent as a row, or all of them by name in one row."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from safevec._errors import BadTypeError, BadValueError
from safevec._system.process.status import LOCAL_INDEX
from safevec._transport.casting import as_scalar
from safevec._transport.layout import Layout, leaf_space
from safevec._transport.messages import ABSENT, ALIVE, Description
from safevec._transport.table import REWARDS
from safevec._worker.drivers.base import Driver, DriverSetup, StandIn, checked_space
from safevec._worker.drivers.returns import as_flag, checked_info, checked_reset, five_values, placeholder_reward
from safevec._worker.drivers.rows import Beginning, Outcome
from safevec._worker.layers import find

_PARTS = ("observations", "rewards", "terminations", "truncations", "infos")


def describe(env: Any, index: int) -> Description:
    """Return what the trainer must know of this environment."""
    agents = list(getattr(env, "possible_agents", ()))
    if not agents:
        raise BadValueError(f"environment {index} has no possible_agents. List every agent that can appear.")

    def spaces_by_agent(method: str) -> dict[Any, spaces.Space]:
        return {agent: checked_space(getattr(env, method)(agent), f"{method}({agent!r})", index) for agent in agents}

    return Description(
        spaces_by_agent("observation_space"),
        spaces_by_agent("action_space"),
        dict(getattr(env, "metadata", {})),
        find(env, "render_mode"),
        kind="a PettingZoo ParallelEnv",
        rows=len(agents),
        grouped=True,
        by_agent=True,
    )


def make_driver(setup: DriverSetup) -> Driver:
    """Return the driver that fits the table which the adapter has planned."""
    return AgentsAsRows(setup) if setup.plan.table.grouped else AgentsByName(setup)


class _Agent(NamedTuple):
    """What is worked out once for each possible agent, so that no step has to."""

    name: Any
    while_absent: Outcome
    reward_label: str  # The labels are for error messages.
    terminated_label: str
    truncated_label: str

    @classmethod
    def of(cls, env: Any, index: int, name: Any) -> "_Agent":
        """Prepare one agent of this environment."""
        absent = Outcome(_zeros(env.observation_space(name)), 0.0, False, False, {ABSENT: True})
        who = f"environment {index}, agent {name!r}"
        return cls(name, absent, f"{who}: the reward", f"{who}: terminated", f"{who}: truncated")


class _Game:
    """One environment. It gives an outcome for each possible agent, whether that agent is there or not."""

    def __init__(self, env: Any, index: int) -> None:
        self.names = list(env.possible_agents)
        self.alive: list[bool] = []  # This says which agents act in the next step.
        self._env = env
        self._index = index
        self._possible = frozenset(self.names)
        self._agents = [_Agent.of(env, index, name) for name in self.names]

    def reset(self, **arguments: Any) -> list[Outcome]:
        """Reset the environment."""
        observations, infos = checked_reset(self._env.reset(**arguments), self._index)
        return self._outcomes((), (observations, {}, {}, {}, infos))

    def step(self, actions: Mapping[Any, Any]) -> list[Outcome]:
        """Step the environment. PettingZoo wants actions for the agents in ``env.agents``, and for no others."""
        given = {name: actions[name] for name in self._env.agents}
        return self._outcomes(set(given), five_values(self._env.step(given), self._index))

    def _outcomes(self, acted: Container[Any], result: Sequence[Any]) -> list[Outcome]:
        index = self._index
        present = set(self._env.agents)
        for part, value in zip(_PARTS, result, strict=True):
            if not isinstance(value, (dict, Mapping)):  # dict comes first, since the test for a Mapping is slow.
                raise BadTypeError(f"environment {index}: its {part} are {value!r:.80}. Return a dict by agent.")
        if strangers := present - self._possible:
            raise BadValueError(f"environment {index}: agent {strangers.pop()!r} is not in possible_agents. Add it.")
        observations, rewards, terminations, truncations, infos = result
        outcomes = []
        self.alive = []
        for name, while_absent, reward_label, terminated_label, truncated_label in self._agents:
            reward = float(as_scalar(rewards.get(name, 0.0), reward_label))
            outcome = while_absent
            if name in acted or name in present or reward:
                outcome = Outcome(
                    observations.get(name, while_absent.observation),
                    reward,
                    as_flag(terminations.get(name), terminated_label),
                    as_flag(truncations.get(name), truncated_label),
                    checked_info(infos.get(name), index),
                )
            is_alive = name in present and not (outcome.terminated or outcome.truncated)
            if is_alive and name not in observations:
                raise BadValueError(
                    f"environment {index}, agent {name!r} is in env.agents, but got no observation. Return one for it."
                )
            outcomes.append(outcome)
            self.alive.append(is_alive)
        return outcomes


def _zeros(space: spaces.Space) -> Any:
    """Return the observation that stands for an absent agent."""
    layout = Layout(space)
    blanks = {spaces.Text: "", spaces.Sequence: ()}
    return layout.join(
        [
            blanks.get(type(leaf_space(space, leaf))) if leaf.shape is None else np.zeros(leaf.shape, leaf.dtype)
            for leaf in layout.leaves
        ]
    )


class _AgentDriver:
    """A ``Driver`` whose episode ends when no agent is left. A subclass says how agents map to rows."""

    ends_own_episodes = False

    def __init__(self, setup: DriverSetup) -> None:
        self._games = [_Game(env, index) for index, env in enumerate(setup.envs, setup.first_index)]
        self._rows = setup.rows.by_env
        self._status = setup.status
        self._action_layout = setup.plan.table.actions

    def _by_name(self, game: _Game, actions: Any) -> Mapping[Any, Any]:
        """Turn the actions of an environment's rows into a dict by agent."""
        raise NotImplementedError

    def _as_rows(self, game: _Game, outcomes: list[Outcome], stepped: bool) -> list[Outcome]:
        """Turn the agents' outcomes into those of the environment's rows."""
        raise NotImplementedError

    def step(
        self, actions: Iterator[tuple[int, Any]], slot: int, stand_ins: Mapping[int, StandIn]
    ) -> list[Outcome] | None:
        """See ``Driver.step``."""
        for local_index, action in actions:
            self._status[LOCAL_INDEX] = local_index
            if local_index in stand_ins:
                if last_step := stand_ins[local_index](slot):
                    return last_step
                continue
            game = self._games[local_index]
            outcomes = self._as_rows(game, game.step(self._by_name(game, action)), stepped=True)
            for row, outcome in zip(self._rows[local_index], outcomes, strict=True):
                row.write_step(slot, outcome)
            if not any(game.alive):
                return outcomes
            if len(outcomes) > 1 and not all(game.alive):  # A crash in the next step must leave those agents absent.
                for row, is_alive in zip(self._rows[local_index], game.alive, strict=True):
                    if not is_alive:
                        row.write_agent_has_left(slot)
        return None

    def reset(self, local_index: int, **arguments: Any) -> Beginning:
        """See ``Driver.reset``."""
        game = self._games[local_index]
        outcomes = self._as_rows(game, game.reset(**arguments), stepped=False)
        return [(outcome.observation, outcome.info) for outcome in outcomes]


class AgentsAsRows(_AgentDriver):
    """Gives each agent a row. The rows of one environment end their episode together."""

    def _by_name(self, game: _Game, actions: Any) -> Mapping[Any, Any]:
        columns = self._action_layout.split(actions, "actions")
        return {name: self._action_layout.row(columns, row) for row, name in enumerate(game.names)}

    def _as_rows(self, game: _Game, outcomes: list[Outcome], stepped: bool) -> list[Outcome]:
        if any(game.alive):
            return [Outcome(each.observation, each.reward, False, False, each.info) for each in outcomes]
        # The row of an agent that had left before is terminated, so that the learner bootstraps nothing from it.
        return [each._replace(terminated=each.terminated or not each.truncated) for each in outcomes]


class AgentsByName(_AgentDriver):
    """Puts all agents in one row, whose observation and info are dicts by agent.

    The agents' rewards and flags cross in the info, as one array with the lines reward, terminated and truncated.
    """

    def _by_name(self, game: _Game, actions: Any) -> Mapping[Any, Any]:
        return actions

    def _as_rows(self, game: _Game, outcomes: list[Outcome], stepped: bool) -> list[Outcome]:
        observations, rewards, terminations, truncations, infos = zip(*outcomes, strict=True)
        observation = {**dict(zip(game.names, observations, strict=True)), ALIVE: np.array(game.alive)}
        info = dict(zip(game.names, infos, strict=True))
        if stepped:
            info[REWARDS] = np.array([rewards, terminations, truncations], np.float64)
        return [Outcome(observation, placeholder_reward(rewards), not any(game.alive), False, info)]
