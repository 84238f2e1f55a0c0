"""Reads a worker's actions out of the table."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from safevec._transport.codec import decode
from safevec._transport.table import AS_PYTHON, PICKLED_ACTION, Table


def action_reader(table: Table, envs: range) -> Callable[[Sequence[int]], Any]:
    """Return a function from local indices to their actions, which have the types that the learner sent.

    The actions are copies, since an environment may keep the array that it is given. Where rows are grouped, each leaf
    of an environment's action is a batch.
    """
    layout = table.plan.actions
    kind = _GroupedLeaf if table.plan.grouped else _ActionLeaf
    leaves = [kind(table, leaf, envs).read for leaf in range(len(layout.leaves))]

    def read_nested(local_indices: Sequence[int]) -> list[Any]:
        columns = [read(local_indices) for read in leaves]
        return [layout.row(columns, row) for row in range(len(local_indices))]

    return read_nested if layout.nested else leaves[0]


class _ActionLeaf:
    """Reads one leaf of the action space, for environments with one row each."""

    def __init__(self, table: Table, leaf: int, envs: range) -> None:
        self._table = table
        self._leaf = leaf
        self._envs = envs
        self._types = table.action_types[leaf, envs.start : envs.stop].data
        self._views: dict[int, np.ndarray] = {}
        self._scalars = table.plan.actions.leaves[leaf].shape == ()  # Indexing gives a copy of a scalar anyway.
        edges = table.first_rows[envs.start : envs.stop + 1] - table.first_rows[envs.start]
        self._spans = list(itertools.starmap(slice, itertools.pairwise(edges.tolist())))

    def read(self, local_indices: Sequence[int]) -> Any:
        """Return one action for each local index. A range stands for all environments."""
        view = self._views.get(self._types[local_indices[0]])
        if view is None:
            return self._read_other(local_indices)
        if type(local_indices) is not range:
            return view.take(local_indices, 0)
        return view if self._scalars else view.copy()

    def _read_other(self, local_indices: Sequence[int]) -> Any:
        """Read actions that are pickled, that were Python's own numbers, or whose dtype has not been seen before."""
        table = self._table
        code = self._types[local_indices[0]]
        if code == PICKLED_ACTION:
            mailboxes = (table.action_mailbox(self._leaf, self._envs[local_index]) for local_index in local_indices)
            return [decode(table.mailboxes.read(mailbox))[0] for mailbox in mailboxes]
        dtype_code = code & ~AS_PYTHON
        if dtype_code not in self._views:
            view: Any = table.action_view(self._leaf, np.dtype(chr(dtype_code)))
            self._views[dtype_code] = view[table.first_rows[self._envs.start] : table.first_rows[self._envs.stop]]
        return self._as_python(self._views[dtype_code], local_indices) if code & AS_PYTHON else self.read(local_indices)

    def _as_python(self, view: np.ndarray, local_indices: Sequence[int]) -> list[Any]:
        return (view if type(local_indices) is range else view.take(local_indices, 0)).tolist()


class _GroupedLeaf(_ActionLeaf):
    """Reads one leaf of the action space, for environments that take the actions of several rows."""

    def read(self, local_indices: Sequence[int]) -> Any:
        """Return a batch of actions for each local index."""
        view = self._views.get(self._types[local_indices[0]])
        return (
            self._read_other(local_indices)
            if view is None
            else [view[self._spans[each]].copy() for each in local_indices]
        )

    def _as_python(self, view: np.ndarray, local_indices: Sequence[int]) -> list[Any]:
        return [view[self._spans[each]].tolist() for each in local_indices]
