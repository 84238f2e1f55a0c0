"""A worker's own rows of the shared table."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safevec._transport.records import EMPTY, RecordWriter
from safevec._transport.table import FROM_RESET, TERMINATED, TRUNCATED, WRITTEN, Table
from safevec._worker.returns import Conformer

Info = dict[str, Any]
Beginning = Sequence[tuple[Any, Info] | None]  # each row's first observation and its info, or None if it goes on


class Outcome(NamedTuple):
    """What a step gave one row."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Info

    def flags(self) -> int:
        return WRITTEN | (TERMINATED if self.terminated else 0) | (TRUNCATED if self.truncated else 0)


class Row:
    """One row, in both slots."""

    def __init__(self, table: Table, row: int, writer: RecordWriter, conformer: Conformer) -> None:
        self._table, self._row, self._writer, self._conformer = table, row, writer, conformer
        self._env, self._layout = table.owners.item(row), table.plan.observations
        self._places = (row, table.rows + row, 2 * table.rows + row)
        # A store through a memoryview takes a fraction of the time of one through numpy.
        self._rewards: Any = table.rewards.data
        self._flags, self._digests = table.flags.data, writer.digests
        self._info_name = f"environment {self._env}: info"
        self._observation_name = f"environment {self._env}: observation"
        # An observation that is just what its space says needs no further look. Discrete ones are mostly plain ints.
        column = table.observations[0] if self._layout.plain else np.empty(3 * table.rows)
        self._shape, self._dtype = column.shape[1:] if self._layout.plain else None, column.dtype
        self._scalars = (int, np.int64) if self._shape == () and self._dtype == np.int64 else ()
        self._targets = [column[place, ...] for place in self._places]

    def write(self, slot: int, observation: Any, reward: float, flags: int, info: Info) -> None:
        place = self._places[slot]
        self.write_observation(slot, observation)
        self._rewards[place], self._flags[place], self._digests[place] = reward, flags, EMPTY
        if info:
            self.write_info(slot, info)

    def write_step(self, slot: int, outcome: Outcome) -> None:
        self.write(slot, outcome.observation, outcome.reward, outcome.flags(), outcome.info)

    def write_info(self, slot: int, info: Info) -> None:
        self._writer.write(self._places[slot], info, self._info_name)

    def write_observation(self, slot: int, observation: Any) -> None:
        if (
            observation.shape == self._shape and observation.dtype == self._dtype
            if type(observation) is np.ndarray
            else type(observation) in self._scalars
        ):
            self._targets[slot][...] = observation
        else:
            self._write_leaves(self._places[slot], observation)

    def vector(self, slot: int) -> Any:
        """It takes an observation by ``[:] =``. A memoryview is the quickest, and refuses other lengths and dtypes."""
        return self._targets[slot].data if self._shape and len(self._shape) == 1 else _Assignable(self, slot)

    def _write_leaves(self, place: int, observation: Any) -> None:
        parts = self._conformer.leaves(observation, self._env)
        for leaf, column in enumerate(self._table.observations):
            if column is not None:
                column[place], parts[leaf] = parts[leaf], None
        if not self._layout.fixed:
            self._writer.write(self._table.leaves_at + place, dict(enumerate(parts)), self._observation_name)

    # These have no second slot, so a death in mid-write must leave them empty.

    def write_final_info(self, info: Info) -> None:
        box = self._table.final_infos_at + self._row
        self._digests[box] = EMPTY
        if info:
            self._writer.write(box, info, self._info_name)

    def write_final(self, outcome: Outcome) -> None:
        """The observation stays as the environment returned it, whatever its space says."""
        self.write_final_info(outcome.info)
        box, observation = self._table.final_observations_at + self._row, outcome.observation
        self._rewards[self._places[2]], self._flags[self._places[2]] = outcome.reward, outcome.flags()
        self._digests[box] = EMPTY
        if (
            type(observation) is np.ndarray
            and observation.dtype == self._dtype
            and observation.shape == self._shape != ()
        ):
            self._targets[2][...] = observation
        else:
            self._writer.write(box, {"final_obs": observation}, self._observation_name)

    def was_written(self, slot: int) -> bool:
        return bool(self._flags[self._places[slot]])

    def is_from_step(self, slot: int) -> bool:
        return self._flags[self._places[slot]] & (WRITTEN | FROM_RESET) == WRITTEN

    def is_done(self, slot: int) -> bool:
        return bool(self._flags[self._places[slot]] & (TERMINATED | TRUNCATED))

    def info(self, slot: int) -> Info:
        return self._table.info(self._places[slot])

    def final_info(self) -> Info:
        return self._table.info(self._table.final_infos_at + self._row)

    def read(self, slot: int) -> Outcome:
        place = self._places[slot]
        return self._outcome(place, self._table.observation(place), self.info(slot))

    def read_last_step(self, slot: int) -> Outcome:
        """Even if a reset has followed in the same step."""
        return self.read_final() if self.is_done(slot) and not self.is_from_step(slot) else self.read(slot)

    def read_final(self) -> Outcome:
        return self._outcome(self._places[2], self._table.final_observation(self._row), self.final_info())

    def _outcome(self, place: int, observation: Any, info: Info) -> Outcome:
        flags = self._flags[place]
        return Outcome(observation, self._rewards[place], bool(flags & TERMINATED), bool(flags & TRUNCATED), info)


def begin_episode(rows: list[Row], slot: int, beginning: Beginning, last_step: Sequence[Outcome] = ()) -> None:
    """``last_step`` is that of the episode before, if it ended in this same step."""
    for place, first in enumerate(beginning):
        if first is not None:
            reward, flags = (last_step[place].reward, last_step[place].flags()) if last_step else (0.0, WRITTEN)
            rows[place].write(slot, first[0], reward, flags | FROM_RESET, first[1])


class _Assignable:
    def __init__(self, row: Row, slot: int) -> None:
        self._write, self._slot = row.write_observation, slot

    def __setitem__(self, _: slice, observation: Any) -> None:
        self._write(self._slot, observation)


class OwnRows:
    def __init__(self, table: Table, envs: range, writer: RecordWriter, conformer: Conformer) -> None:
        edges = table.first_rows[envs.start : envs.stop + 1].tolist()
        self.by_env = [[Row(table, row, writer, conformer) for row in range(*own)] for own in itertools.pairwise(edges)]
        self.spans = [slice(*own) for own in itertools.pairwise(edges)]
        self.table, self.writer = table, writer
        self._envs = np.array(envs)
        self._blocks = [slice(first + edges[0], first + edges[-1]) for first in (0, table.rows)]
        self._cleared = [(table.flags[block].data, table.records.digests[block].data) for block in self._blocks]
        count = edges[-1] - edges[0]
        self._blank = np.full(count, WRITTEN, np.uint32).data, np.full(count, EMPTY, np.int64).data

    def rewards(self, slot: int) -> Any:
        return self.table.rewards[self._blocks[slot]].data

    def clear(self, slot: int, positions: Sequence[int]) -> None:
        """No flag and no info, which is what most steps leave."""
        if type(positions) is range:
            flags, digests = self._cleared[slot]
            flags[:], digests[:] = self._blank
        else:
            places = self.places(slot, positions)
            self.table.flags[places], self.table.records.digests[places] = WRITTEN, EMPTY

    def places(self, slot: int, positions: Sequence[int]) -> np.ndarray:
        return self.table.rows_of(self._envs.take(positions)) + slot * self.table.rows
