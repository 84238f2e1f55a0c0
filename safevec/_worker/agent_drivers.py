"""PettingZoo's ``ParallelEnv``: each agent as a row, or all of them by name in one row."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from safevec._errors import BadTypeError, BadValueError
from safevec._system.status import POSITION
from safevec._transport.casting import as_scalar
from safevec._transport.layout import Layout, leaf_space
from safevec._transport.messages import ABSENT, ALIVE
from safevec._transport.table import REWARDS
from safevec._worker.drivers import StandIn
from safevec._worker.returns import as_flag, checked_info, checked_reset, five_values, in_place_of
from safevec._worker.rows import Beginning, Outcome, OwnRows

_PARTS = ("observations", "rewards", "terminations", "truncations", "infos")
_NUMBERS = ("the reward", "terminated", "truncated")


class _Agents:
    """Gives an outcome for each possible agent, whether it is there or not."""

    def __init__(self, env: Any, index: int) -> None:
        self.names = list(env.possible_agents)
        self.alive: list[bool] = []  # who acts in the next step
        self._env, self._index, self._possible = env, index, frozenset(self.names)
        # Each agent's name, its outcome while it is absent, and what an error calls its numbers.
        self._each: list[tuple[Any, ...]] = [
            (
                name,
                Outcome(_zeros(env.observation_space(name)), 0.0, False, False, {ABSENT: True}),
                *(f"environment {index}, agent {name!r}: {number}" for number in _NUMBERS),
            )
            for name in self.names
        ]

    def reset(self, **arguments: Any) -> list[Outcome]:
        observations, infos = checked_reset(self._env.reset(**arguments), self._index)
        return self._outcomes((), (observations, {}, {}, {}, infos))

    def step(self, actions: Mapping[Any, Any]) -> list[Outcome]:
        given = {name: actions[name] for name in self._env.agents}
        return self._outcomes(set(given), five_values(self._env.step(given), self._index))

    def _outcomes(self, acted: Any, result: Sequence[Any]) -> list[Outcome]:
        index, there = self._index, set(self._env.agents)
        for part, value in zip(_PARTS, result, strict=True):
            if not isinstance(value, (dict, Mapping)):  # the second test is slow
                raise BadTypeError(f"environment {index}: its {part} are {value!r:.80}. Return a dict by agent.")
        if strangers := there - self._possible:
            raise BadValueError(f"environment {index}: agent {strangers.pop()!r} is not in possible_agents. Add it.")
        observations, rewards, terminations, truncations, infos = result
        outcomes, self.alive = [], []
        for name, outcome, its_reward, its_termination, its_truncation in self._each:
            reward = float(as_scalar(rewards.get(name, 0.0), its_reward))
            if name in acted or name in there or reward:
                outcome = Outcome(
                    observations.get(name, outcome.observation),
                    reward,
                    as_flag(terminations.get(name), its_termination),
                    as_flag(truncations.get(name), its_truncation),
                    checked_info(infos.get(name), index),
                )
            outcomes.append(outcome)
            self.alive.append(name in there and not (outcome.terminated or outcome.truncated))
            if self.alive[-1] and name not in observations:
                raise BadValueError(
                    f"environment {index}, agent {name!r} is in env.agents, but got no observation. Return one for it."
                )
        return outcomes


def _zeros(space: spaces.Space) -> Any:
    layout = Layout(space)
    blank = {spaces.Text: "", spaces.Sequence: ()}
    return layout.join(
        [
            blank.get(type(leaf_space(space, leaf))) if leaf.shape is None else np.zeros(leaf.shape, leaf.dtype)
            for leaf in layout.leaves
        ]
    )


class _AgentDriver:
    def __init__(self, envs: Sequence[Any], first: int, rows: OwnRows, status: Any) -> None:
        self._agents = [_Agents(env, index) for index, env in enumerate(envs, first)]
        self._rows, self._status, self._action_layout = rows.by_env, status, rows.table.plan.actions

    def _by_name(self, agents: _Agents, actions: Any) -> Mapping[Any, Any]:
        raise NotImplementedError

    def _as_rows(self, agents: _Agents, outcomes: list[Outcome], stepped: bool) -> list[Outcome]:
        raise NotImplementedError

    def step(
        self, actions: Iterator[tuple[int, Any]], slot: int, stand_ins: Mapping[int, StandIn]
    ) -> list[Outcome] | None:
        for position, action in actions:
            self._status[POSITION] = position
            if position in stand_ins:
                if last_step := stand_ins[position](slot):
                    return last_step
                continue
            agents = self._agents[position]
            outcomes = self._as_rows(agents, agents.step(self._by_name(agents, action)), stepped=True)
            for row, outcome in zip(self._rows[position], outcomes, strict=True):
                row.write_step(slot, outcome)
            if not any(agents.alive):
                return outcomes
        return None

    def reset(self, position: int, **arguments: Any) -> Beginning:
        agents = self._agents[position]
        outcomes = self._as_rows(agents, agents.reset(**arguments), stepped=False)
        return [(outcome.observation, outcome.info) for outcome in outcomes]


class AgentsAsRows(_AgentDriver):
    """The rows end together. One whose agent had left before is terminated, so that nothing is bootstrapped."""

    def _by_name(self, agents: _Agents, actions: Any) -> Mapping[Any, Any]:
        columns = self._action_layout.split(actions, "actions")
        return {name: self._action_layout.row(columns, row) for row, name in enumerate(agents.names)}

    def _as_rows(self, agents: _Agents, outcomes: list[Outcome], stepped: bool) -> list[Outcome]:
        if any(agents.alive):
            return [Outcome(each.observation, each.reward, False, False, each.info) for each in outcomes]
        return [each._replace(terminated=each.terminated or not each.truncated) for each in outcomes]


class AgentsByName(_AgentDriver):
    """The row's observation and info are dicts by agent. Its reward is an array of each one's reward and flags."""

    def _by_name(self, agents: _Agents, actions: Any) -> Mapping[Any, Any]:
        return actions

    def _as_rows(self, agents: _Agents, outcomes: list[Outcome], stepped: bool) -> list[Outcome]:
        observations, *numbers, infos = zip(*outcomes, strict=True)
        observation = {**dict(zip(agents.names, observations, strict=True)), ALIVE: np.array(agents.alive)}
        info = dict(zip(agents.names, infos, strict=True))
        if stepped:
            info[REWARDS] = np.array(numbers, np.float64)
        return [Outcome(observation, in_place_of(numbers[0]), not any(agents.alive), False, info)]
