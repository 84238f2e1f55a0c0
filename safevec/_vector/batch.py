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

StackLeaf = Callable[[Leaf, list[Any]], Any]  # a framework's way to batch values that have no fixed shape


class Group(NamedTuple):
    """The records in ``boxes``, which are for ``positions``. They have one form, or there is one, and it is pickled."""

    positions: np.ndarray
    boxes: np.ndarray
    columns: Columns | None


class Batch:
    """The results in ``places``, which belong to ``rows``. A *position* counts within them.

    ``index`` picks those places from a column. If it is a slice, the arrays here are views, and always up to date.
    """

    def __init__(self, table: Table, places: np.ndarray, rows: np.ndarray, index: Any, stack: StackLeaf, copy: bool):
        self.count, self.places, self.rows, self.records = len(places), places, rows, table.records
        self.final_observation, self.final_infos_at = table.final_observation, table.final_infos_at
        pick = operator.itemgetter(index) if type(index) is slice else operator.methodcaller("take", index, 0)
        self.rewards = pick(table.rewards)
        self.terminated, self.truncated, self.from_reset = flag_columns(pick(table.flags))
        self._table, self._stack = table, stack
        self._digests, self._no_infos = pick(table.records.digests).data, bytes(8 * len(places))
        self._leaves = {
            leaf: _getter(column, index, copy) for leaf, column in enumerate(table.observations) if column is not None
        }
        self.observations = self._leaves[0] if table.plan.observations.plain else self.observations_with

    @cached_property
    def _boxes(self) -> list[int]:
        return self.places.tolist()

    @classmethod
    def of_slot(cls, table: Table, slot: int, stack: StackLeaf, copy: bool) -> "Batch":
        rows, first = np.arange(table.rows), slot * table.rows
        return cls(table, rows + first, rows, slice(first, first + table.rows), stack, copy)

    @classmethod
    def of_envs(cls, table: Table, envs: np.ndarray, slots: np.ndarray, stack: StackLeaf) -> "Batch":
        places = table.places_of(envs, slots)
        return cls(table, places, table.rows_of(envs), places, stack, copy=True)

    def observations_with(self, given: dict[int, np.ndarray] = {}) -> Any:  # noqa: B006
        """``given`` has the leaves that need no copy."""
        layout, at = self._table.plan.observations, self._table.leaves_at
        pickled = [] if layout.fixed else [self.records.read(at + box, {}) for box in self._boxes]
        parts = []
        for number, leaf in enumerate(layout.leaves):
            if leaf.shape is None:
                parts.append(self._stack(leaf, [own[number] for own in pickled]))
            else:
                parts.append(given[number] if number in given else self._leaves[number]())
        return layout.join(parts)

    def has_infos(self) -> bool:
        return self._digests.tobytes() != self._no_infos

    def infos(self, extra: Record) -> list[Record]:
        """Each with the items of ``extra`` added."""
        digests = self._digests.tobytes()
        if digests == self._no_infos:
            return list(map(dict.copy, itertools.repeat(extra, self.count)))
        read = self.records.reader(self._boxes[0]) if digests[8:] == digests[:-8] else self.records.read
        return list(map(read, self._boxes, itertools.repeat(extra)))

    def groups(self, positions: np.ndarray, boxes: np.ndarray) -> Sequence[Group]:
        """The records in ``boxes``, sorted by form."""
        digests = self.records.digests.take(boxes)
        raw = digests.tobytes()
        groups: list[Group] = []
        for digest in (None,) if raw[8:] == raw[:-8] else dict.fromkeys(digests.tolist()):
            own = ... if digest is None else (digests == digest).nonzero()[0]
            group = Group(positions[own], boxes[own], self.records.columns(boxes[own].item(0)))
            if group.columns is None:
                groups += map(Group, group.positions[:, None], group.boxes[:, None], itertools.repeat(None))
            else:
                groups.append(group)
        return groups


def _getter(column: np.ndarray, index: Any, copy: bool) -> Callable[[], np.ndarray]:
    if type(index) is slice:
        return column[index].copy if copy else column[index].view
    return partial(column.take, index, 0)
