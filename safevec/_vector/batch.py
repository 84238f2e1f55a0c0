"""Reads some results out of the table, into arrays and dicts that are the caller's own."""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from safevec._transport.layout import Leaf
from safevec._transport.records import Columns, Record
from safevec._transport.table import Table, flag_columns

StackLeaf = Callable[[Leaf, list[Any]], Any]  # This is a framework's way to batch values that have no fixed shape.


class Group(NamedTuple):
    """Some records that have one schema, or a single one that is pickled and has no ``columns``."""

    positions: np.ndarray
    mailboxes: np.ndarray
    columns: Columns | None


class Batch:
    """Some results of the table. ``rows`` says whose they are, and a *position* counts within them.

    ``index`` picks their ``result_rows`` from a column. If it is a slice, the arrays here are views, and always up to
    date.
    """

    def __init__(
        self, table: Table, result_rows: np.ndarray, rows: np.ndarray, index: Any, stack: StackLeaf, copy: bool
    ):
        self.count = len(result_rows)
        self.result_rows = result_rows
        self.rows = rows
        self.records = table.records
        self.final_observation = table.final_observation
        self.final_infos_at = table.final_infos_at
        pick = operator.itemgetter(index) if type(index) is slice else operator.methodcaller("take", index, 0)
        self.rewards = pick(table.rewards)
        self.terminated, self.truncated, self.from_reset = flag_columns(pick(table.flags))
        self._table = table
        self._stack = stack
        self._schema_ids = pick(table.records.schema_ids).data
        self._no_infos = bytes(8 * len(result_rows))
        self._leaves = {
            leaf: _getter(column, index, copy) for leaf, column in enumerate(table.observations) if column is not None
        }
        self.observations = self._leaves[0] if table.plan.observations.plain else self.observations_with

    @cached_property
    def _mailboxes(self) -> list[int]:
        return self.result_rows.tolist()

    @classmethod
    def of_slot(cls, table: Table, slot: int, stack: StackLeaf, copy: bool) -> "Batch":
        """Return the batch of all rows in one slot, which can be used again and again."""
        rows = np.arange(table.rows)
        first = slot * table.rows
        return cls(table, rows + first, rows, slice(first, first + table.rows), stack, copy)

    @classmethod
    def of_envs(cls, table: Table, envs: np.ndarray, slots: np.ndarray, stack: StackLeaf) -> "Batch":
        """Return the batch of some environments, each in its own slot."""
        result_rows = table.result_rows_of(envs, slots)
        return cls(table, result_rows, table.rows_of(envs), result_rows, stack, copy=True)

    def observations_with(self, given: dict[int, np.ndarray] = {}) -> Any:  # noqa: B006
        """Return the observations. ``given`` has the leaves that are lent, and need no copy."""
        layout = self._table.plan.observations
        at = self._table.leaves_at
        pickled = [] if layout.fixed else [self.records.read(at + mailbox, {}) for mailbox in self._mailboxes]
        parts = []
        for number, leaf in enumerate(layout.leaves):
            if leaf.shape is None:
                parts.append(self._stack(leaf, [own[number] for own in pickled]))
            else:
                parts.append(given[number] if number in given else self._leaves[number]())
        return layout.join(parts)

    def has_infos(self) -> bool:
        """Return whether any info is not empty."""
        return self._schema_ids.tobytes() != self._no_infos

    def info(self, position: int) -> Record:
        """Return one info."""
        return self.records.read(self.result_rows.item(position), {})

    def final_info(self, row: int, extra: Record) -> Record:
        """Return the info of a row's last step before a reset in the same step, with the items of ``extra`` added."""
        return self.records.read(self.final_infos_at + row, extra)

    def infos(self, extra: Record) -> list[Record]:
        """Return a dict for each position, with the items of ``extra`` added."""
        schema_ids = self._schema_ids.tobytes()
        if schema_ids == self._no_infos:
            return list(map(dict.copy, itertools.repeat(extra, self.count)))
        read = self.records.reader(self._mailboxes[0]) if all_alike(schema_ids) else self.records.read
        return list(map(read, self._mailboxes, itertools.repeat(extra)))

    def groups(self, positions: np.ndarray, mailboxes: np.ndarray) -> Sequence[Group]:
        """Sort the records in these mailboxes, which are for these positions, by their schema."""
        if not len(positions):
            return []
        schema_ids = self.records.schema_ids.take(mailboxes)
        if all_alike(schema_ids.tobytes()):
            alike = [(positions, mailboxes)]
        else:
            masks = (schema_ids == schema_id for schema_id in dict.fromkeys(schema_ids.tolist()))
            alike = [(positions[mask], mailboxes[mask]) for mask in masks]
        groups: list[Group] = []
        for own_positions, own_mailboxes in alike:
            columns = self.records.columns(own_mailboxes.item(0))
            if columns is None:
                groups += map(Group, own_positions[:, None], own_mailboxes[:, None], itertools.repeat(None))
            else:
                groups.append(Group(own_positions, own_mailboxes, columns))
        return groups


def all_alike(numbers: bytes) -> bool:
    """Return whether each 64-bit number equals the next. On a small batch, numpy takes ten times as long."""
    return numbers[8:] == numbers[:-8]


def _getter(column: np.ndarray, index: Any, copy: bool) -> Callable[[], np.ndarray]:
    if type(index) is slice:
        return column[index].copy if copy else column[index].view
    return partial(column.take, index, 0)
