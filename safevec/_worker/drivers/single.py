"""The driver for plain Gymnasium environments, each of which is one row."""

from collections.abc import Iterator, Mapping
from typing import Any

from safevec._system.process.status import LOCAL_INDEX
from safevec._transport.messages import Description
from safevec._worker.drivers.base import DriverSetup, StandIn, checked_space
from safevec._worker.drivers.returns import NUMBERS, checked_reset, checked_step, explain_old_step
from safevec._worker.drivers.rows import Beginning, Outcome
from safevec._worker.layers import find


def describe(env: Any, index: int) -> Description:
    """Return what the trainer must know of this environment."""
    return Description(
        checked_space(getattr(env, "observation_space", None), "observation_space", index),
        checked_space(getattr(env, "action_space", None), "action_space", index),
        dict(getattr(env, "metadata", {})),
        find(env, "render_mode"),
        kind="a Gymnasium environment",
    )


class GymnasiumDriver:
    """A ``Driver`` whose loop is the hottest code in a worker, and so does the usual case with no further call."""

    ends_own_episodes = False

    def __init__(self, setup: DriverSetup) -> None:
        self._envs = setup.envs
        self._first_index = setup.first_index
        self._status = setup.status
        self._vector_rewards = setup.plan.vector_rewards
        self._rows = [row for (row,) in setup.rows.by_env]
        self._rewards = [setup.rows.rewards(slot) for slot in (0, 1)]
        self._observations = [[row.observation_target(slot) for row in self._rows] for slot in (0, 1)]

    def step(
        self, actions: Iterator[tuple[int, Any]], slot: int, stand_ins: Mapping[int, StandIn]
    ) -> list[Outcome] | None:
        """See ``Driver.step``."""
        status = self._status
        envs = self._envs
        rewards = self._rewards[slot]
        observations = self._observations[slot]
        for local_index, action in actions:
            status[LOCAL_INDEX] = local_index
            if local_index in stand_ins:
                if last_step := stand_ins[local_index](slot):
                    return last_step
                continue
            try:
                result = envs[local_index].step(action)
            except ValueError as error:
                explain_old_step(error, self._first_index + local_index)
                raise
            try:
                observation, reward, terminated, truncated, info = result
                is_usual = terminated is False and truncated is False and type(info) is dict and type(reward) in NUMBERS
            except (TypeError, ValueError):
                is_usual = False
            if not is_usual:
                result = checked_step(result, self._first_index + local_index, self._vector_rewards)
                observation, reward, terminated, truncated, info = result
                if terminated or truncated or type(info) is not dict:
                    outcome = Outcome(observation, reward, terminated, truncated, info)
                    self._rows[local_index].write_step(slot, outcome)
                    if terminated or truncated:
                        return [outcome]
                    continue
            rewards[local_index] = reward
            try:
                observations[local_index][:] = observation
            except Exception:  # The observation needs a cast, or is wrong.
                self._rows[local_index].write_observation(slot, observation)
            if info:
                self._rows[local_index].write_info(slot, info)
        return None

    def reset(self, local_index: int, **arguments: Any) -> Beginning:
        """See ``Driver.reset``."""
        return [checked_reset(self._envs[local_index].reset(**arguments), self._first_index + local_index)]


make_driver = GymnasiumDriver
