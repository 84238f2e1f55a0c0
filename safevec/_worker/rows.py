"""A worker's own rows of the shared table."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from safevec._transport.codec import UnreadableError, decode
from safevec._transport.records import EMPTY, RecordWriter
from safevec._transport.table import PICKLED_ACTION, Origin, Table
from safevec._worker.returns import Conformer

_STEP, _RESET = int(Origin.STEP), int(Origin.RESET)
Info = dict[str, Any]


class Outcome(NamedTuple):
    """What a step gave one row."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Info


class Row:
    """One row, in both slots."""

    def __init__(self, table: Table, row: int, writer: RecordWriter, conformer: Conformer) -> None:
        self._table, self._row, self._writer, self._conformer = table, row, writer, conformer
        self._env, self._layout = table.owners.item(row), table.plan.observations
        self._places = (row, table.rows + row)
        # A store through a memoryview takes a fraction of the time of one through numpy.
        self._rewards: Any = table.rewards.data
        self._terminated: Any = table.terminated.data
        self._truncated: Any = table.truncated.data
        self._origins, self._digests = table.origins.data, writer.digests
        self._info_name = f"environment {self._env}: info"
        # An observation that is just what its space says needs no further look. Discrete ones are mostly plain ints.
        column = self._column = table.observations[0] if self._layout.plain else np.empty(0)
        self._shape, self._dtype = column.shape[1:] if self._layout.plain else None, column.dtype
        self._scalars = (int, np.int64) if self._shape == () and self._dtype == np.int64 else ()

    def write(
        self, slot: int, observation: Any, reward: float, terminated: bool, truncated: bool, info: Info, origin: int
    ) -> None:
        place, kind = self._places[slot], type(observation)
        if (kind is np.ndarray and observation.shape == self._shape and observation.dtype == self._dtype) or (
            kind in self._scalars
        ):
            self._column[place] = observation
        else:
            self._write_leaves(place, observation)
        self._rewards[place] = reward
        self._terminated[place] = terminated
        self._truncated[place] = truncated
        self._origins[place] = origin
        if info:
            self._writer.write(place, info, self._info_name)
        else:
            self._digests[place] = EMPTY

    def _write_leaves(self, place: int, observation: Any) -> None:
        parts = self._conformer.leaves(observation, self._env)
        for leaf, column in enumerate(self._table.observations):
            if column is not None:
                column[place], parts[leaf] = parts[leaf], None
        if not self._layout.fixed:
            self._writer.write(self._table.leaves_at + place, dict(enumerate(parts)), self._observation_name())

    def write_final_info(self, info: Info) -> None:
        self._write_final(self._table.final_infos_at + self._row, info, self._info_name)

    def write_final_observation(self, observation: Any) -> None:
        """As the environment returned it, whatever its space says."""
        box = self._table.final_observations_at + self._row
        self._write_final(box, {"final_obs": observation}, self._observation_name())

    def _write_final(self, box: int, record: Info, name: str) -> None:
        self._digests[box] = EMPTY  # it has no second slot, so a death in mid-write must leave it empty
        if record:
            self._writer.write(box, record, name)

    def _observation_name(self) -> str:
        return f"environment {self._env}: observation"

    def origin(self, slot: int) -> Origin:
        return Origin(self._origins[self._places[slot]])

    def is_done(self, slot: int) -> bool:
        return self._terminated[self._places[slot]] or self._truncated[self._places[slot]]

    def info(self, slot: int) -> Info:
        return self._read_info(self._places[slot])

    def final_info(self) -> Info:
        return self._read_info(self._table.final_infos_at + self._row)

    def read(self, slot: int) -> Outcome:
        place = self._places[slot]
        pickled = {} if self._layout.fixed else self._read(self._table.leaves_at + place)
        columns = enumerate(self._table.observations)
        parts = [pickled[leaf] if column is None else column[place].copy() for leaf, column in columns]
        return self._outcome(place, self._layout.join(parts), self.info(slot))

    def read_final(self, slot: int) -> Outcome:
        """The last step of the episode that ended in the request for ``slot``."""
        observation = self._read(self._table.final_observations_at + self._row)["final_obs"]
        return self._outcome(self._places[slot], observation, self.final_info())

    def _outcome(self, place: int, observation: Any, info: Info) -> Outcome:
        return Outcome(observation, self._rewards[place], self._terminated[place], self._truncated[place], info)

    def _read(self, box: int) -> dict[Any, Any]:
        return self._table.records.read(np.array([box]))[0]

    def _read_info(self, box: int) -> Info:
        with suppress(UnreadableError):  # it names a class that only an earlier life knew
            return self._read(box)
        return {}


class ActionReader:
    def __init__(self, table: Table, envs: range) -> None:
        self._table, self._envs, self._layout = table, envs, table.plan.actions
        self._types = table.action_types[envs.start : envs.stop].item
        self._rows = slice(table.first_rows.item(envs.start), table.first_rows.item(envs.stop))
        self._views: dict[bytes, list[Any]] = {}

    def read(self, positions: Sequence[int]) -> Any:
        """The action of each of these environments, with the type that was sent, in memory that it may keep."""
        types = self._types(positions[0])
        views = self._views.get(types) or self._views_of(types)
        whole = len(positions) == len(self._envs)
        columns: Any = [view if view is None else view.copy() if whole else view[list(positions)] for view in views]
        if PICKLED_ACTION in types:
            boxes = (self._table.requests_at + self._envs[position] for position in positions)
            pickled = [decode(self._table.mailboxes.read(box))[0] for box in boxes]
            columns = [[own[leaf] for own in pickled] if each is None else each for leaf, each in enumerate(columns)]
        if not self._layout.nested:
            return columns[0]
        return [self._layout.join([column[row] for column in columns]) for row in range(len(positions))]

    def _views_of(self, types: bytes) -> list[Any]:
        views: list[Any] = [
            None if code == PICKLED_ACTION[0] else self._table.action_view(leaf, np.dtype(chr(code)))
            for leaf, code in enumerate(types)
        ]
        views = self._views[types] = [view if view is None else view[self._rows] for view in views]
        return views
