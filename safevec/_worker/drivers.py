"""A driver turns one kind of environment into rows. Nothing else in a worker knows the kind."""

from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium

from safevec._transport.table import WRITTEN
from safevec._worker.returns import NUMBERS, checked_reset, checked_step, explain_old_step
from safevec._worker.rows import Info, Outcome, Row

Beginning = list[tuple[Any, Info]]  # each row's first observation, and its info


class Driver(Protocol):
    rows: Sequence[Row]

    def step(self, action: Any, slot: int) -> list[Outcome] | None:
        """Write each row's outcome to ``slot``. If the episode has ended, give them too."""

    def reset(self, **arguments: Any) -> Beginning: ...


class GymnasiumDriver:
    def __init__(self, env: gymnasium.Env, index: int, rows: Sequence[Row]) -> None:
        self.rows = rows
        self._env, self._index, self._step, self._write = env, index, env.step, rows[0].write

    def step(self, action: Any, slot: int) -> list[Outcome] | None:
        try:
            result = self._step(action)
        except ValueError as error:
            explain_old_step(error, self._index)
            raise
        if type(result) is tuple and len(result) == 5:
            observation, reward, terminated, truncated, info = result
            if terminated is False and truncated is False and type(reward) in NUMBERS and type(info) is dict:
                return self._write(slot, observation, reward, WRITTEN, info)  # type: ignore
        outcome = Outcome(*checked_step(result, self._index))
        self.rows[0].write_step(slot, outcome)
        return [outcome] if outcome.terminated or outcome.truncated else None

    def reset(self, **arguments: Any) -> Beginning:
        return [checked_reset(self._env.reset(**arguments), self._index)]
