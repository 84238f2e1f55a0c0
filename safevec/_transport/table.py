"""The table in shared memory, which holds every row's action and results.

A *row* is what the user sees as one environment of the batch. A Gymnasium environment owns one row, and a multi-agent
or batched one owns several in a run. Only the trainer writes actions, and only workers write results.

Each array of results has three blocks, with a *result row* for every row in each:

    slot 0, slot 1   An environment's answers alternate between these, so its last good one is whole when a worker dies.
    final            This keeps the last step of an episode, where a reset in the same step overwrites the slot.

Whatever has no fixed shape lies in mailboxes: infos, text observations, the arguments of a reset.
"""

import math
import mmap
import sys
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from safevec._system.memory.shared_file import SharedFile
from safevec._transport.codec import UnreadableError
from safevec._transport.layout import Layout
from safevec._transport.mailboxes import SEGMENTS, Mailboxes
from safevec._transport.memory import map_arrays, release, round_up
from safevec._transport.records import HEAD_BYTES, Records
from safevec._transport.requests import RESET, STEP, operation_of

REWARDS = "safevec.rewards"  # A reward that is not one number crosses under this key of the info.
LOANS = 4
PICKLED_ACTION = 0  # This stands in ``action_types`` in place of a dtype's character.
AS_PYTHON = 128  # This is added to the character if the actions were Python's own numbers, or lists of them.
_ACTION_ITEM = 8  # So many bytes are kept for each number of an action, which arrives in whatever dtype it was sent.
_LARGE_BATCH = 256 * 1024  # A batch of observations of this size is lent, and not copied.


def _flag(byte: int) -> int:
    """Return the 32-bit number in which only this byte is set."""
    return int.from_bytes(bytes(byte) + b"\1" + bytes(3 - byte), sys.byteorder)


# A result's flags are the four bytes of one number. A worker sets all with one store, and the trainer sees bool arrays.
TERMINATED = _flag(0)
TRUNCATED = _flag(1)
FROM_RESET = _flag(2)  # The observation and the info are a reset's. After a same-step reset, the rest is the step's.
WRITTEN = _flag(3)


def flag_columns(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return bool views of TERMINATED, TRUNCATED and FROM_RESET."""
    each = flags.view(np.bool_)
    return each[::4], each[1::4], each[2::4]


class TablePlan(NamedTuple):
    """What fixes the table's shape. Every process that has the same plan maps the same arrays."""

    rows: tuple[int, ...]  # This says how many rows each environment owns.
    observations: Layout
    actions: Layout
    grouped: bool  # If so, an environment takes the actions of its rows as a batch, even if it has only one.
    lends: bool  # If so, large observations are handed out as loans.
    checksums: bool = False  # If so, each result has a checksum, against which a replay is checked.


class Results(NamedTuple):
    """A copy of some results, to be put in other result rows or on another machine."""

    columns: list[np.ndarray]
    records: tuple[np.ndarray, list[bytearray]]


class Table:
    """Views of the shared arrays, and the arithmetic that finds a row or a mailbox in them."""

    def __init__(self, file: SharedFile, plan: TablePlan) -> None:
        self.file = file
        self.plan = plan
        self.rows = sum(plan.rows)
        self.first_rows = np.cumsum([0, *plan.rows])
        self.owners = np.repeat(np.arange(len(plan.rows)), plan.rows)  # This has the environment of each row.
        self._one_row_each = self.rows == len(plan.rows)

        # The mailboxes come in runs. Infos are first, so an info's mailbox has the number of its result row.
        self.leaves_at = 2 * self.rows  # The parts of observations that are pickled are kept by result row.
        self.final_infos_at = 4 * self.rows
        self.final_observations_at = 5 * self.rows
        self._requests_at = 6 * self.rows  # Pickled actions are kept by leaf and environment.
        self._starts_at = self._requests_at + self._action_leaves * len(plan.rows)  # Each environment has two.

        arrays, end = map_arrays(file, self._shapes())
        leaves = range(len(plan.observations.leaves))
        self.observations: list[Any] = [arrays.get(("observations", leaf)) for leaf in leaves]  # None if it is pickled
        self.rewards = arrays["rewards"]
        self.flags = arrays["flags"]
        self.checksums = arrays["checksums"]
        self.has_left = arrays["has left"]  # The row's agent no longer acts, though the others play on.
        self.actions: list[Any] = [arrays.get(("actions", leaf)) for leaf in range(len(plan.actions.leaves))]
        self.action_types = arrays["action types"]  # This has a dtype's character for each leaf and environment.
        # Each of these holds a request for every environment.
        self.ended = arrays["ended"]  # Its step ended an episode, and the final block has all of that step.
        self.crashed = arrays["crashed"]  # Its answer shows a crash. A reset clears this.
        self.start_requests = arrays["start requests"]  # It began the episode whose start lies in each mailbox.
        self.arrivals = arrays["arrivals"]  # This has the time at which a first-ready request was answered.

        self.loans, self.loans_end = self._place_loans(end)
        self.mailboxes = Mailboxes(file, arrays["sizes"], arrays["heads"], arrays["segments"], self.loans_end)
        self.records = Records(arrays["schema ids"], self.mailboxes, np.tile(self.owners, 6))

        fixed = [column for column in self.observations if column is not None]
        self._columns = [*fixed, self.rewards, self.flags]
        if plan.checksums:
            self._columns.append(self.checksums)
        if plan.grouped:
            self._columns.append(self.has_left)
        self._final_columns = [*(fixed if plan.observations.plain else []), self.rewards, self.flags]
        self._observation_bytes = [column.reshape(len(column), column[0].size).view(np.uint8) for column in fixed]
        self.least_bytes = sum(column.nbytes for column in self._columns)

    @property
    def _action_leaves(self) -> int:
        """Count at least one, since the arguments of a reset lie where the first leaf's pickled action would."""
        return max(1, len(self.plan.actions.leaves))

    def _shapes(self) -> dict[Any, Any]:
        """Return the shape and the dtype of every array."""
        envs = len(self.plan.rows)
        mailboxes = self._starts_at + 2 * envs
        shapes: dict[Any, Any] = {}
        for number, leaf in enumerate(self.plan.observations.leaves):
            if leaf.shape is not None:
                shapes["observations", number] = (3 * self.rows, *leaf.shape), np.dtype(leaf.dtype.str)
        for number, leaf in enumerate(self.plan.actions.leaves):
            if leaf.shape is not None:
                shapes["actions", number] = (self.rows, math.prod(leaf.shape) * _ACTION_ITEM), np.uint8
        return shapes | {
            "action types": ((self._action_leaves, envs), np.uint8),
            "rewards": ((3 * self.rows,), np.float64),
            "flags": ((3 * self.rows,), np.uint32),
            "checksums": ((2 * self.rows,), np.uint32),
            "has left": ((2 * self.rows,), np.bool_),
            "start requests": ((envs, 2), np.int64),
            "ended": ((envs,), np.int64),
            "crashed": ((envs,), np.int64),
            "arrivals": ((envs,), np.int64),
            "schema ids": ((mailboxes,), np.int64),
            "sizes": ((mailboxes,), np.int64),
            "segments": ((mailboxes, SEGMENTS), np.int64),
            "heads": ((mailboxes, HEAD_BYTES), np.uint8),
        }

    def _place_loans(self, offset: int) -> tuple[dict[int, list[slice]], int]:
        """Return where in the file the loans of each large leaf lie, and the offset after them."""
        loans = {}
        for leaf, column in enumerate(self.observations):
            size = 0 if column is None else column.nbytes // 3
            if self.plan.lends and size >= _LARGE_BATCH:
                stride = round_up(size, mmap.ALLOCATIONGRANULARITY)
                starts = range(offset, offset + LOANS * stride, stride)
                loans[leaf] = [slice(start, start + size) for start in starts]
                offset = starts.stop
        return loans, offset

    # Finding rows

    def rows_of(self, envs: np.ndarray) -> np.ndarray:
        """Return the rows of these environments, in their order."""
        if self._one_row_each:
            return envs
        return np.concatenate([envs[:0], *map(np.arange, self.first_rows[envs], self.first_rows[envs + 1])])

    def result_rows_of(self, envs: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Return the result rows of these environments, each in its own slot."""
        if not self._one_row_each:
            slots = slots.repeat(self.first_rows[envs + 1] - self.first_rows[envs])
        return slots * self.rows + self.rows_of(envs)

    # Actions, and the arguments of resets

    def action_view(self, leaf: int, dtype: np.dtype) -> np.ndarray | None:
        """Return one leaf of every row's action as ``dtype``, or None if such actions must be pickled."""
        shape = self.plan.actions.leaves[leaf].shape
        if shape is None or dtype.kind not in "biuf" or dtype.itemsize > _ACTION_ITEM or not dtype.isnative:
            return None
        raw = self.actions[leaf]
        return raw.view(dtype)[:, : math.prod(shape)].reshape(len(raw), *shape)

    def action_mailbox(self, leaf: int, env: int) -> int:
        """Return the mailbox for one leaf of an environment's action, where that is pickled."""
        return self._requests_at + leaf * len(self.plan.rows) + env

    def reset_mailbox(self, env: int) -> int:
        """Return the mailbox for the arguments of an environment's reset."""
        return self.action_mailbox(0, env)

    def request_messages(self, envs: np.ndarray, requests: np.ndarray) -> dict[int, bytearray]:
        """Return copies of the pickled actions and the resets' arguments that go with these requests, by mailbox."""
        operations = operation_of(requests)
        pickled = (self.action_types[:, envs] == PICKLED_ACTION) & (operations == STEP)
        pickled[0] |= operations == RESET
        leaves, positions = pickled.nonzero()
        mailboxes = map(self.action_mailbox, leaves.tolist(), envs[positions].tolist())
        return {mailbox: self.mailboxes.read(mailbox) for mailbox in mailboxes}

    @staticmethod
    def packed_action(raw: bytes, rows: int, code: int) -> tuple[str, bytes]:
        """Turn the bytes that one leaf's rows have in the table into a dtype and the bytes of an array."""
        dtype = np.dtype(chr(code))
        room = len(raw) // rows
        used = room // _ACTION_ITEM * dtype.itemsize
        return dtype.str, b"".join([raw[row * room : row * room + used] for row in range(rows)])

    # The starts of episodes, which ``_replay/recorder.py`` writes

    def start_mailboxes(self, env: int) -> range:
        """Return the two mailboxes that take turns to hold the start of an environment's episode."""
        return range(self._starts_at + 2 * env, self._starts_at + 2 * env + 2)

    def read_start(self, env: int, request: int) -> bytes:
        """Return the start of the episode that this request began."""
        which = self.start_requests[env].tolist().index(request)
        return bytes(self.mailboxes.read(self.start_mailboxes(env)[which]))

    # Single results

    def observation(self, result_row: int) -> Any:
        """Return a copy of one observation."""
        layout = self.plan.observations
        pickled = {} if layout.fixed else self.records.read(self.leaves_at + result_row, {})
        columns = enumerate(self.observations)
        return layout.join([pickled[leaf] if column is None else column[result_row].copy() for leaf, column in columns])

    def info(self, mailbox: int) -> dict[str, Any]:
        """Return a copy of one info, or an empty dict if it names a class that only another process knows."""
        with suppress(UnreadableError):
            return self.records.read(mailbox, {})
        return {}

    def final_observation(self, row: int) -> Any:
        """Return an episode's last observation, just as the environment returned it."""
        record = self.records.read(self.final_observations_at + row, {})
        return record["final_obs"] if record else self.observations[0][2 * self.rows + row].copy()

    def observation_checksums(self, result_rows: list[int]) -> bytes:
        """Return the checksums of these observations, as a recording keeps them."""
        return np.array(list(map(self._observation_checksum, result_rows)), np.uint32).tobytes()

    def result_checksums(self, result_rows: list[int]) -> bytes:
        """Return ``result_checksum`` of each, as a recording keeps them."""
        return np.array(list(map(self.result_checksum, result_rows)), np.uint32).tobytes()

    def _observation_checksum(self, result_row: int) -> int:
        checksum = 0 if self.plan.observations.fixed else zlib.crc32(self.mailboxes.read(self.leaves_at + result_row))
        for raw in self._observation_bytes:
            checksum = zlib.crc32(raw[result_row], checksum)
        return checksum

    def result_checksum(self, result_row: int) -> int:
        """Return a checksum of the observation, and also of the reward if that is not one number."""
        checksum = self._observation_checksum(result_row)
        may_have_vector = self.records.schema_ids[result_row] and not self.rewards[result_row]
        if may_have_vector and REWARDS in (info := self.info(result_row)):
            return zlib.crc32(info[REWARDS].tobytes(), checksum)
        return checksum

    # Copies of many results

    def copy_out(self, result_rows: np.ndarray) -> Results:
        """Return a copy of these results."""
        columns = [column[result_rows] for column in self._columns]
        return Results(columns, self.records.copy_out(self._mailboxes_of(result_rows)))

    def copy_in(self, result_rows: np.ndarray, results: Results) -> None:
        """Write what ``copy_out`` returned."""
        for column, values in zip(self._columns, results.columns, strict=True):
            column[result_rows] = values
        self.records.copy_in(self._mailboxes_of(result_rows), *results.records)

    def _mailboxes_of(self, result_rows: np.ndarray) -> np.ndarray:
        if self.plan.observations.fixed:
            return result_rows
        return np.concatenate([result_rows, result_rows + self.leaves_at])

    def copy_finals_out(self, rows: np.ndarray) -> Results:
        """Return a copy of what these rows have in the final block."""
        columns = [column[rows + 2 * self.rows] for column in self._final_columns]
        return Results(columns, self.records.copy_out(self._final_mailboxes_of(rows)))

    def copy_finals_in(self, rows: np.ndarray, finals: Results) -> None:
        """Write what ``copy_finals_out`` returned."""
        for column, values in zip(self._final_columns, finals.columns, strict=True):
            column[rows + 2 * self.rows] = values
        self.records.copy_in(self._final_mailboxes_of(rows), *finals.records)

    def _final_mailboxes_of(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([rows + self.final_infos_at, rows + self.final_observations_at])

    def close(self) -> None:
        """Let go of the shared memory."""
        release(self.mailboxes, self.records, self)
