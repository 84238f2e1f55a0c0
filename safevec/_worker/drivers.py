"""A driver turns one kind of environment into rows. Nothing else in a worker knows the kind."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, Protocol

import gymnasium

from safevec._system.status import POSITION
from safevec._transport.messages import Kind, StepPlan
from safevec._worker.kinds import kind_of
from safevec._worker.nans import Nans
from safevec._worker.returns import NUMBERS, checked_reset, checked_step, explain_old_step
from safevec._worker.rows import Beginning, Outcome, OwnRows, Row

StandIn = Callable[[int], list[Outcome] | None]  # takes the place of an environment's step, given the slot
_ALL = slice(None)


class Driver(Protocol):
    """For all of a worker's environments."""

    def step(
        self, actions: Iterator[tuple[int, Any]], slot: int, stand_ins: Mapping[int, StandIn]
    ) -> list[Outcome] | None:
        """Step each position with its action, and write its rows, whose flags and infos have been cleared.

        This stops where an episode ends, and gives its last step. The status page says whose it is.
        """

    def reset(self, position: int, **arguments: Any) -> Beginning: ...


def make_driver(
    envs: Sequence[Any],
    first: int,
    rows: OwnRows,
    status: Any,
    plan: StepPlan,
    parent: Any,
    nans: Nans,
    count_episodes: Callable[[int, int], None] = lambda position, count: None,
    under_way: Container[int] = (),
) -> Driver:
    """``under_way`` are the positions that a replay has already reset."""
    kind = kind_of(envs[0])
    if kind is Kind.SINGLE:
        return GymnasiumDriver(envs, first, rows, status, plan.vector_rewards)
    if kind is Kind.AGENTS:
        from safevec._worker.agent_drivers import AgentsAsRows, AgentsByName

        return (AgentsAsRows if plan.table.grouped else AgentsByName)(envs, first, rows, status)
    from safevec._worker.batch_driver import BatchDriver

    return BatchDriver(envs, first, rows, status, plan, parent, nans, count_episodes, under_way)


class GymnasiumDriver:
    """One row for each environment."""

    def __init__(
        self, envs: Sequence[gymnasium.Env], first: int, rows: OwnRows, status: Any, vector_rewards: bool
    ) -> None:
        self._envs, self._first, self._status, self._vector_rewards = envs, first, status, vector_rewards
        self._rows: list[Row] = [row for (row,) in rows.by_env]
        self._slots = [(rows.rewards(slot), [row.vector(slot) for row in self._rows]) for slot in (0, 1)]

    def step(
        self, actions: Iterator[tuple[int, Any]], slot: int, stand_ins: Mapping[int, StandIn]
    ) -> list[Outcome] | None:
        status, envs, (rewards, vectors) = self._status, self._envs, self._slots[slot]
        for position, action in actions:
            status[POSITION] = position
            if position in stand_ins:
                if last_step := stand_ins[position](slot):
                    return last_step
                continue
            try:
                result = envs[position].step(action)
            except ValueError as error:
                explain_old_step(error, self._first + position)
                raise
            try:
                observation, reward, terminated, truncated, info = result
                plain = terminated is False and truncated is False and type(info) is dict and type(reward) in NUMBERS
            except (TypeError, ValueError):
                plain = False
            if not plain:
                result = checked_step(result, self._first + position, self._vector_rewards)
                observation, reward, terminated, truncated, info = result
                if terminated or truncated:
                    outcome = Outcome(observation, reward, terminated, truncated, info)
                    self._rows[position].write_step(slot, outcome)
                    return [outcome]
            rewards[position] = reward
            try:
                vectors[position][_ALL] = observation
            except Exception:  # it needs a cast, or is wrong
                self._rows[position].write_observation(slot, observation)
            if info:
                self._rows[position].write_info(slot, info)
        return None

    def reset(self, position: int, **arguments: Any) -> Beginning:
        return [checked_reset(self._envs[position].reset(**arguments), self._first + position)]
