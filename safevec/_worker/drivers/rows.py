"""A worker's own rows of the shared table, as drivers write them."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safevec._transport.records import EMPTY, RecordWriter
from safevec._transport.table import FROM_RESET, TERMINATED, TRUNCATED, WRITTEN, Table
from safevec._worker.drivers.returns import Conformer
from safevec._worker.parent import Outbox

Info = dict[str, Any]
# This has each row's first observation and info, or None for a row of a batch that was not reset.
Beginning = Sequence[tuple[Any, Info] | None]
_FINAL = 2  # The final block follows the two slots.


class Outcome(NamedTuple):
    """What a step gave one row."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Info

    def flags(self) -> int:
        """Return the flags as the table holds them."""
        return WRITTEN | (TERMINATED if self.terminated else 0) | (TRUNCATED if self.truncated else 0)


class Row:
    """One row, in both slots and in the final block."""

    def __init__(self, table: Table, row: int, writer: RecordWriter, conformer: Conformer) -> None:
        self._table = table
        self._row = row
        self._writer = writer
        self._conformer = conformer
        self._env = table.owners.item(row)
        self._layout = table.plan.observations
        self._result_rows = (row, table.rows + row, 2 * table.rows + row)
        # A store through a memoryview takes a fraction of the time of one through numpy.
        self._rewards: Any = table.rewards.data
        self._flags = table.flags.data
        self._has_left = table.has_left.data
        self._schema_ids = writer.schema_ids
        self._info_name = f"environment {self._env}: info"
        self._observation_name = f"environment {self._env}: observation"
        # An observation of just this shape and dtype needs no further look. If the space is not one array, none has.
        column = table.observations[0] if self._layout.plain else np.empty(3 * table.rows)
        self._shape = column.shape[1:] if self._layout.plain else None
        self._dtype = column.dtype
        self._scalar_types = (int, np.int64) if self._shape == () and self._dtype == np.int64 else ()
        self._targets = [column[result_row, ...] for result_row in self._result_rows]

    # Writing a slot

    def write(self, slot: int, observation: Any, reward: float, flags: int, info: Info) -> None:
        """Write a whole result."""
        result_row = self._result_rows[slot]
        self.write_observation(slot, observation)
        self._rewards[result_row] = reward
        self._flags[result_row] = flags
        self._schema_ids[result_row] = EMPTY
        self._has_left[result_row] = False
        if info or type(info) is not dict:
            self.write_info(slot, info)

    def write_step(self, slot: int, outcome: Outcome) -> None:
        """Write a step's result."""
        self.write(slot, outcome.observation, outcome.reward, outcome.flags(), outcome.info)

    def write_agent_has_left(self, slot: int) -> None:
        """Note, after the step is written, that this row's agent no longer acts."""
        self._has_left[self._result_rows[slot]] = True

    def write_info(self, slot: int, info: Info) -> None:
        """Write only the info."""
        self._writer.write(self._result_rows[slot], info, self._info_name)

    def write_observation(self, slot: int, observation: Any) -> None:
        """Write only the observation, cast to what its space says."""
        if type(observation) is np.ndarray:
            fits = observation.shape == self._shape and observation.dtype == self._dtype
        else:
            fits = type(observation) in self._scalar_types
        if fits:
            self._targets[slot][...] = observation
        else:
            self._write_leaves(self._result_rows[slot], observation)

    def observation_target(self, slot: int) -> Any:
        """Return something that takes an observation by ``target[:] = observation``, or raises if it does not fit."""
        if self._shape and len(self._shape) == 1:
            return self._targets[slot].data  # A memoryview is the quickest, and refuses other lengths and dtypes.
        if self._layout.is_dict_of_arrays:
            columns: Any = self._table.observations
            return _DictTarget(self._layout.join([column[self._result_rows[slot]] for column in columns]))
        return _ObservationTarget(self, slot)

    def _write_leaves(self, result_row: int, observation: Any) -> None:
        parts = self._conformer.leaves(observation, self._env)
        for leaf, column in enumerate(self._table.observations):
            if column is not None:
                column[result_row] = parts[leaf]
                parts[leaf] = None
        if not self._layout.fixed:
            self._writer.write(self._table.leaves_at + result_row, dict(enumerate(parts)), self._observation_name)

    # Writing the final block. It has no second copy, so each record is emptied first, in case of a death in mid-write.

    def write_final_info(self, info: Info) -> None:
        """Keep the info of an episode's last step."""
        mailbox = self._table.final_infos_at + self._row
        self._schema_ids[mailbox] = EMPTY
        if info or type(info) is not dict:
            self._writer.write(mailbox, info, self._info_name)

    def write_final(self, outcome: Outcome) -> None:
        """Keep an episode's last step. As in the stock classes, its observation is not cast."""
        self.write_final_info(outcome.info)
        self._rewards[self._result_rows[_FINAL]] = outcome.reward
        self._flags[self._result_rows[_FINAL]] = outcome.flags()
        mailbox = self._table.final_observations_at + self._row
        self._schema_ids[mailbox] = EMPTY
        observation = outcome.observation
        is_array = type(observation) is np.ndarray and observation.ndim > 0
        if is_array and observation.dtype == self._dtype and observation.shape == self._shape:
            self._targets[_FINAL][...] = observation
        else:
            self._writer.write(mailbox, {"final_obs": observation}, self._observation_name)

    # Reading

    def was_written(self, slot: int) -> bool:
        """Return whether this slot has ever had a result."""
        return bool(self._flags[self._result_rows[slot]])

    def is_from_step(self, slot: int) -> bool:
        """Return whether the slot's observation and info are a step's, and not a reset's."""
        return self._flags[self._result_rows[slot]] & (WRITTEN | FROM_RESET) == WRITTEN

    def is_done(self, slot: int) -> bool:
        """Return whether the slot's step ended an episode."""
        return bool(self._flags[self._result_rows[slot]] & (TERMINATED | TRUNCATED))

    def agent_has_left(self, slot: int) -> bool:
        """Return whether this row's agent left the game in the slot's step, while others play on."""
        return bool(self._has_left[self._result_rows[slot]])

    def info(self, slot: int) -> Info:
        """Return a copy of the slot's info."""
        return self._table.info(self._result_rows[slot])

    def final_info(self) -> Info:
        """Return a copy of the info of the latest episode's last step."""
        return self._table.info(self._table.final_infos_at + self._row)

    def read(self, slot: int) -> Outcome:
        """Return a copy of the slot's result."""
        result_row = self._result_rows[slot]
        return self._outcome(result_row, self._table.observation(result_row), self.info(slot))

    def read_last_step(self, slot: int) -> Outcome:
        """Return the slot's step, even if a reset has followed it in the same slot."""
        return self.read_final() if self.is_done(slot) and not self.is_from_step(slot) else self.read(slot)

    def read_final(self) -> Outcome:
        """Return a copy of what ``write_final`` kept."""
        return self._outcome(self._result_rows[_FINAL], self._table.final_observation(self._row), self.final_info())

    def _outcome(self, result_row: int, observation: Any, info: Info) -> Outcome:
        flags = self._flags[result_row]
        return Outcome(observation, self._rewards[result_row], bool(flags & TERMINATED), bool(flags & TRUNCATED), info)


class _ObservationTarget:
    """Takes an observation of any shape in the way that a memoryview takes a vector."""

    def __init__(self, row: Row, slot: int) -> None:
        self._write = row.write_observation
        self._slot = slot

    def __setitem__(self, _: slice, observation: Any) -> None:
        self._write(self._slot, observation)


class _DictTarget:
    """Takes a dict of arrays that have just the shapes and dtypes of ``arrays``, and raises an error for any other."""

    def __init__(self, arrays: dict[Any, np.ndarray]) -> None:
        self._vectors = [(key, array.data) for key, array in arrays.items() if array.ndim == 1]
        self._others = [(key, array) for key, array in arrays.items() if array.ndim > 1]

    def __setitem__(self, everything: slice, observation: Any) -> None:
        for key, memory in self._vectors:
            memory[everything] = observation[key]
        for key, array in self._others:
            part = observation[key]
            if type(part) is not np.ndarray or part.dtype != array.dtype or part.shape != array.shape:
                raise ValueError("this part needs a cast")
            array[...] = part


class OwnRows:
    """The rows of some environments that follow each other. ``by_env`` and ``spans`` go by local index."""

    def __init__(self, table: Table, envs: range, outbox: Outbox) -> None:
        self.table = table
        self.envs = envs
        self.writer = RecordWriter(table.records, outbox.encoder.encode)
        conformer = Conformer(table.plan.observations, outbox)
        edges = table.first_rows[envs.start : envs.stop + 1].tolist()
        self.spans = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        self.by_env = [
            [Row(table, row, self.writer, conformer) for row in range(span.start, span.stop)] for span in self.spans
        ]
        self._env_array = np.array(envs)
        self._blocks = [slice(first + edges[0], first + edges[-1]) for first in (0, table.rows)]
        self._flags = [table.flags[block].data for block in self._blocks]
        self._schema_ids = [table.records.schema_ids[block].data for block in self._blocks]
        self._no_flags = np.full(edges[-1] - edges[0], WRITTEN, np.uint32).data
        self._no_infos = np.full(edges[-1] - edges[0], EMPTY, np.int64).data

    def rewards(self, slot: int) -> Any:
        """Return a view of these rows' rewards."""
        return self.table.rewards[self._blocks[slot]].data

    def result_rows(self, slot: int, local_indices: Sequence[int]) -> np.ndarray:
        """Return where these environments' results lie in the table's arrays."""
        return self.table.rows_of(self._env_array.take(local_indices)) + slot * self.table.rows

    def clear(self, slot: int, local_indices: Sequence[int]) -> None:
        """Leave no flag and no info, which is what most steps give. A range stands for all environments."""
        if type(local_indices) is range:
            self._flags[slot][:] = self._no_flags
            self._schema_ids[slot][:] = self._no_infos
        else:
            result_rows = self.result_rows(slot, local_indices)
            self.table.flags[result_rows] = WRITTEN
            self.table.records.schema_ids[result_rows] = EMPTY

    def keep(self, slot: int, local_indices: Sequence[int]) -> None:
        """Copy these environments' results from the other slot into this one."""
        results = self.table.copy_out(self.result_rows(1 - slot, local_indices))
        self.table.copy_in(self.result_rows(slot, local_indices), results)
