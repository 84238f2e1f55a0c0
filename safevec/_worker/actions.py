"""Reads a worker's actions out of the table."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from safevec._transport.codec import decode
from safevec._transport.table import PICKLED_ACTION, Table


def action_reader(table: Table, envs: range) -> Callable[[Sequence[int]], Any]:
    """From positions to their actions, with the types that were sent, in memory that an environment may keep.

    Where rows are grouped, each leaf of an environment's action is a batch.
    """
    layout, kind = table.plan.actions, _GroupedLeaf if table.plan.grouped else _ActionLeaf
    leaves = [kind(table, leaf, envs).read for leaf in range(len(layout.leaves))]

    def read_nested(positions: Sequence[int]) -> list[Any]:
        columns = [read(positions) for read in leaves]
        return [layout.row(columns, row) for row in range(len(positions))]

    return read_nested if layout.nested else leaves[0]


class _ActionLeaf:
    def __init__(self, table: Table, leaf: int, envs: range) -> None:
        self._table, self._leaf, self._envs = table, leaf, envs
        self._types = table.action_types[leaf, envs.start : envs.stop].data
        self._views: dict[int, np.ndarray] = {}
        self._scalars = table.plan.actions.leaves[leaf].shape == ()  # each is a copy as it is
        edges = table.first_rows[envs.start : envs.stop + 1] - table.first_rows[envs.start]
        self._spans = list(itertools.starmap(slice, itertools.pairwise(edges.tolist())))

    def read(self, positions: Sequence[int]) -> Any:
        view = self._views.get(self._types[positions[0]])
        if view is None:
            return self._read_other(positions)
        if type(positions) is not range:
            return view.take(positions, 0)
        return view if self._scalars else view.copy()

    def _read_other(self, positions: Sequence[int]) -> Any:
        """Pickled ones, or a dtype that is new."""
        table, code = self._table, self._types[positions[0]]
        if code == PICKLED_ACTION:
            boxes = (table.request_box(self._leaf, self._envs[position]) for position in positions)
            return [decode(table.mailboxes.read(box))[0] for box in boxes]
        view: Any = table.action_view(self._leaf, np.dtype(chr(code)))
        self._views[code] = view[table.first_rows[self._envs.start] : table.first_rows[self._envs.stop]]
        return self.read(positions)


class _GroupedLeaf(_ActionLeaf):
    def read(self, positions: Sequence[int]) -> Any:
        view = self._views.get(self._types[positions[0]])
        return self._read_other(positions) if view is None else [view[self._spans[each]].copy() for each in positions]
