"""Steps and resets environments, and applies the autoreset mode. This is the only code that does so.

A worker's ``StepServer`` uses it on the shared table, and a replay uses it on a private one.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Protocol

from safevec._system.process.status import LOCAL_INDEX, REQUEST
from safevec._transport.messages import Autoreset
from safevec._transport.table import FROM_RESET, WRITTEN
from safevec._worker.drivers.base import Driver, StandIn
from safevec._worker.drivers.rows import Beginning, Outcome, OwnRows


class Episodes(Protocol):
    """What the stepper's owner does between two episodes."""

    def finish(self, local_index: int, slot: int, last_step: list[Outcome]) -> bool:
        """Take note that an episode has ended. Return False if this process must not begin another."""

    def autoreset(self, local_index: int) -> Beginning:
        """Reset an environment whose episode has ended."""

    def begin(self, local_index: int) -> None:
        """Take note that the first result of a new episode is in the table."""


class Stepper:
    """Has a driver step environments, and does what the autoreset mode says where an episode ends."""

    def __init__(self, driver: Driver, rows: OwnRows, status: Any, autoreset: Autoreset, episodes: Episodes) -> None:
        self.stand_ins: dict[int, StandIn] = {}  # The next step of these environments is no real one.
        self._driver = driver
        self._rows = rows
        self._status = status
        self._same_step = autoreset is Autoreset.SAME_STEP
        self._next_step = autoreset is Autoreset.NEXT_STEP
        self._episodes = episodes
        self._ended = rows.table.ended.data

    def step(self, actions: Iterator[tuple[int, Any]], slot: int) -> None:
        """Step each local index with its action. After an exception, call this again to go on with the others."""
        while (last_step := self._driver.step(actions, slot, self.stand_ins)) is not None:
            self._end_episode(self._status[LOCAL_INDEX], slot, last_step)

    def _end_episode(self, local_index: int, slot: int, last_step: list[Outcome]) -> None:
        may_reset = self._episodes.finish(local_index, slot, last_step)
        if self._same_step:
            self.save_last_step(local_index, last_step)  # This comes first: the reset may crash, or reuse the arrays.
            if may_reset:
                self.begin_episode(local_index, slot, self._episodes.autoreset(local_index), last_step)
            return
        # A later crash step takes its keys from this info.
        for row, outcome in zip(self._rows.by_env[local_index], last_step, strict=True):
            row.write_final_info(outcome.info)
        if self._next_step:
            self.reset_at_next_step(local_index)

    def save_last_step(self, local_index: int, last_step: list[Outcome]) -> None:
        """Keep an episode's last step in the final block, where a successor can find it too."""
        env = self._rows.envs[local_index]
        self._ended[env] = 0  # Until all of it is written, a successor must not trust it.
        for row, outcome in zip(self._rows.by_env[local_index], last_step, strict=True):
            row.write_final(outcome)
        self._ended[env] = self._status[REQUEST]

    def begin_episode(
        self, local_index: int, slot: int, beginning: Beginning, last_step: Sequence[Outcome] = ()
    ) -> None:
        """Write what a reset returned. ``last_step`` is that of the episode before, if it ended in this same step."""
        if None in beginning:  # A batch has left some of its rows as they were.
            self._rows.keep(slot, [local_index])
        rows = self._rows.by_env[local_index]
        for number, first in enumerate(beginning):
            if first is not None:
                observation, info = first
                reward = last_step[number].reward if last_step else 0.0
                flags = last_step[number].flags() if last_step else WRITTEN
                rows[number].write(slot, observation, reward, flags | FROM_RESET, info)
        self.stand_ins.pop(local_index, None)
        self._episodes.begin(local_index)

    def reset_at_next_step(self, local_index: int) -> None:
        """Have the environment's next step be a reset, which drops the action."""
        self.stand_ins[local_index] = partial(self._reset_in_place_of_step, local_index)

    def _reset_in_place_of_step(self, local_index: int, slot: int) -> None:
        self.begin_episode(local_index, slot, self._episodes.autoreset(local_index))

    def end_at_next_step(self, local_index: int, last_step: list[Outcome]) -> None:
        """Have the environment's next step give ``last_step``, after which the mode's ordinary rules apply."""
        self.stand_ins[local_index] = partial(self._write_in_place_of_step, local_index, last_step)

    def _write_in_place_of_step(self, local_index: int, last_step: list[Outcome], slot: int) -> list[Outcome]:
        for row, outcome in zip(self._rows.by_env[local_index], last_step, strict=True):
            row.write_step(slot, outcome)
        return last_step
