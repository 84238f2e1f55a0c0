"""The shared table: actions, and two *slots* of results for each row.

An environment owns a run of rows. Its answers alternate between the slots, so the last good one is never torn, whenever
its worker dies. A result's *place* is ``slot * rows + row``. Only workers write results, and only the trainer actions.

A third run of rows, with the *final* records, holds the last step of an episode, which a same-step reset overwrites.
"""

import math
import mmap
import sys
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from safevec._system.shared_file import SharedFile
from safevec._transport.codec import UnreadableError
from safevec._transport.layout import Layout
from safevec._transport.mailboxes import Mailboxes
from safevec._transport.memory import map_arrays, release, round_up
from safevec._transport.records import HEAD_BYTES, Records
from safevec._transport.requests import OPERATION, Operation

# numpy looks into an enum's class through Python code, and swallows what a signal handler raises in there.
_STEP, _RESET = int(Operation.STEP), int(Operation.RESET)

REWARDS = "safevec.rewards"  # a reward that is not one number crosses in the info, whose record describes itself
LOANS = 4
PICKLED_ACTION = 0  # in place of a dtype's character
_ACTION_ITEM = 8  # bytes kept for each number of an action, which arrives in whatever dtype it was sent
_LARGE_BATCH = 256 * 1024


# A result's flags are the four bytes of one number, so that one store sets them all.
TERMINATED, TRUNCATED, FROM_RESET, WRITTEN = (
    int.from_bytes(bytes(at) + b"\1" + bytes(3 - at), sys.byteorder) for at in range(4)
)
"""``FROM_RESET``: the observation and the info are a reset's. After a same-step reset, the rest is still the step's."""


def flag_columns(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Views of the first three."""
    each = flags.view(np.bool_)
    return each[::4], each[1::4], each[2::4]


class TablePlan(NamedTuple):
    rows: tuple[int, ...]  # how many each environment owns
    observations: Layout
    actions: Layout
    grouped: bool  # whether an environment takes the actions of its rows together, even if it has only one
    lends: bool  # whether large observations are handed out as loans
    digests: bool = False  # whether each result has one, for a replay to be checked against


class Results(NamedTuple):
    """A copy of some results, to be put in other places or on another machine."""

    columns: list[np.ndarray]
    records: tuple[np.ndarray, list[bytearray]]


class Table:
    def __init__(self, file: SharedFile, plan: TablePlan) -> None:
        self.plan, self.rows, envs = plan, sum(plan.rows), len(plan.rows)
        self.first_rows = np.cumsum([0, *plan.rows])
        self.owners = np.repeat(np.arange(envs), plan.rows)
        places = 2 * self.rows
        # The mailboxes, in runs: infos and pickled leaves by place, final ones by row, and each leaf's pickled actions
        # by environment. A reset's arguments lie where the first leaf's action would.
        self.leaves_at, self.final_infos_at, self.final_observations_at = places, 2 * places, 2 * places + self.rows
        self.requests_at, action_leaves = 3 * places, max(1, len(plan.actions.leaves))
        self._starts_at = self.requests_at + action_leaves * envs  # of episodes, two for each environment
        boxes = self._starts_at + 2 * envs
        shapes = {number: leaf.shape for number, leaf in enumerate(plan.observations.leaves) if leaf.shape is not None}
        dtypes = [np.dtype(leaf.dtype.str) for leaf in plan.observations.leaves]
        wanted: dict[Any, Any] = {
            **{
                ("observations", number): ((places + self.rows, *shape), dtypes[number])
                for number, shape in shapes.items()
            },
            **{
                ("actions", number): ((self.rows, math.prod(leaf.shape) * _ACTION_ITEM), np.uint8)
                for number, leaf in enumerate(plan.actions.leaves)
                if leaf.shape is not None
            },
            "action_types": ((action_leaves, envs), np.uint8),
            "rewards": ((places + self.rows,), np.float64),
            "flags": ((places + self.rows,), np.uint32),
            "result_digests": ((places,), np.uint32),
            "start_words": ((envs, 2), np.int64),
            **dict.fromkeys(("ended", "crashed", "arrivals"), ((envs,), np.int64)),
            **dict.fromkeys(("digests", "sizes"), ((boxes,), np.int64)),
            "heads": ((boxes, HEAD_BYTES), np.uint8),
        }
        arrays, end = map_arrays(file, wanted)
        self.observations: list[Any] = [arrays.get(("observations", number)) for number in range(len(dtypes))]
        self.rewards, self.flags = arrays["rewards"], arrays["flags"]
        self.actions: list[Any] = [arrays.get(("actions", number)) for number in range(len(plan.actions.leaves))]
        self.action_types = arrays["action_types"]  # by leaf and environment: a dtype's character
        self.ended = arrays["ended"]  # the request whose step ended an episode, once its final records are whole
        self.crashed = arrays["crashed"]  # the request whose answer shows a crash, until a reset
        self.arrivals = arrays["arrivals"]  # when a first-ready request was answered
        self.digests = arrays["result_digests"]
        self.start_words = arrays["start_words"]  # the request that began the episode in each box, once that is whole
        # For each large leaf, where in the file each loan of a whole batch lies.
        self.loans: dict[int, list[slice]] = {}
        for number in shapes:
            size = self.observations[number].nbytes // 3
            if plan.lends and size >= _LARGE_BATCH:
                stride = round_up(size, mmap.ALLOCATIONGRANULARITY)
                self.loans[number] = [slice(start, start + size) for start in range(end, end + LOANS * stride, stride)]
                end += LOANS * stride
        self.file, self.loans_end = file, end
        self.mailboxes = Mailboxes(file, arrays["sizes"], arrays["heads"], end)
        self.records = Records(arrays["digests"], self.mailboxes, np.tile(self.owners, 6))
        fixed = [column for column in self.observations if column is not None]
        self._columns = [*fixed, self.rewards, self.flags, *([self.digests] if plan.digests else [])]
        self._final_columns = [*(fixed if plan.observations.plain else []), self.rewards, self.flags]
        self._raw = [column.reshape(len(column), column[0].size).view(np.uint8) for column in fixed]
        self.least_bytes = sum(column.nbytes for column in self._columns)
        self._one_row_each = self.rows == envs

    def rows_of(self, envs: np.ndarray) -> np.ndarray:
        if self._one_row_each:
            return envs
        return np.concatenate([envs[:0], *map(np.arange, self.first_rows[envs], self.first_rows[envs + 1])])

    def places_of(self, envs: np.ndarray, slots: np.ndarray) -> np.ndarray:
        slots = slots if self._one_row_each else slots.repeat(self.first_rows[envs + 1] - self.first_rows[envs])
        return slots * self.rows + self.rows_of(envs)

    def action_view(self, leaf: int, dtype: np.dtype) -> np.ndarray | None:
        """One leaf of every row's action, if it can be stored as ``dtype``. A row's bytes are the same for any."""
        shape, raw = self.plan.actions.leaves[leaf].shape, self.actions[leaf]
        if shape is None or dtype.kind not in "biuf" or dtype.itemsize > _ACTION_ITEM or not dtype.isnative:
            return None
        return raw.view(dtype)[:, : math.prod(shape)].reshape(len(raw), *shape)

    def request_box(self, leaf: int, env: int) -> int:
        return self.requests_at + leaf * len(self.plan.rows) + env

    def request_messages(self, envs: np.ndarray, operations: np.ndarray) -> dict[int, bytearray]:
        """The pickled actions and the resets' arguments, by box."""
        pickled = (self.action_types[:, envs] == PICKLED_ACTION) & (operations & OPERATION == _STEP)
        pickled[0] |= operations & OPERATION == _RESET
        leaves, positions = pickled.nonzero()
        return {
            box: self.mailboxes.read(box) for box in map(self.request_box, leaves.tolist(), envs[positions].tolist())
        }

    @staticmethod
    def packed_action(raw: bytes, rows: int, code: int) -> tuple[str, bytes]:
        """From the bytes that one leaf's rows have here, to a dtype and the bytes of an array."""
        dtype, room = np.dtype(chr(code)), len(raw) // rows
        used = room // _ACTION_ITEM * dtype.itemsize
        return dtype.str, b"".join([raw[row * room : row * room + used] for row in range(rows)])

    def start_boxes(self, env: int) -> range:
        return range(self._starts_at + 2 * env, self._starts_at + 2 * env + 2)

    def read_start(self, env: int, word: int) -> bytes:
        return bytes(self.mailboxes.read(self.start_boxes(env)[self.start_words[env].tolist().index(word)]))

    def observation(self, place: int) -> Any:
        layout = self.plan.observations
        pickled = {} if layout.fixed else self.records.read(self.leaves_at + place, {})
        columns = enumerate(self.observations)
        return layout.join([pickled[leaf] if column is None else column[place].copy() for leaf, column in columns])

    def info(self, box: int) -> dict[str, Any]:
        with suppress(UnreadableError):  # it names a class that only another process knows
            return self.records.read(box, {})
        return {}

    def observation_digests(self, places: list[int]) -> bytes:
        return np.array(list(map(self._observation_digest, places)), np.uint32).tobytes()

    def result_digests(self, places: list[int]) -> bytes:
        return np.array(list(map(self.result_digest, places)), np.uint32).tobytes()

    def _observation_digest(self, place: int) -> int:
        digest = 0 if self.plan.observations.fixed else zlib.crc32(self.mailboxes.read(self.leaves_at + place))
        for raw in self._raw:
            digest = zlib.crc32(raw[place], digest)
        return digest

    def result_digest(self, place: int) -> int:
        """Of the observation, and of a reward that is not one number."""
        digest = self._observation_digest(place)
        if self.records.digests[place] and not self.rewards[place] and REWARDS in (info := self.info(place)):
            return zlib.crc32(info[REWARDS].tobytes(), digest)
        return digest

    def copy_finals_out(self, rows: np.ndarray) -> Results:
        columns = [column[rows + 2 * self.rows] for column in self._final_columns]
        return Results(columns, self.records.copy_out(self._final_boxes(rows)))

    def copy_finals_in(self, rows: np.ndarray, finals: Results) -> None:
        for column, values in zip(self._final_columns, finals.columns, strict=True):
            column[rows + 2 * self.rows] = values
        self.records.copy_in(self._final_boxes(rows), *finals.records)

    def _final_boxes(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([rows + self.final_infos_at, rows + self.final_observations_at])

    def final_observation(self, row: int) -> Any:
        """As the environment returned it. It is a record, unless that is just what the column holds."""
        record = self.records.read(self.final_observations_at + row, {})
        return record["final_obs"] if record else self.observations[0][2 * self.rows + row].copy()

    def copy_out(self, places: np.ndarray) -> Results:
        return Results([column[places] for column in self._columns], self.records.copy_out(self._boxes(places)))

    def copy_in(self, places: np.ndarray, results: Results) -> None:
        for column, values in zip(self._columns, results.columns, strict=True):
            column[places] = values
        self.records.copy_in(self._boxes(places), *results.records)

    def _boxes(self, places: np.ndarray) -> np.ndarray:
        return places if self.plan.observations.fixed else np.concatenate([places, places + self.leaves_at])

    def close(self) -> None:
        release(self.mailboxes, self.records, self)
