"""Puts a batch of actions where workers can read them, with the dtypes and values that were sent."""

import itertools
import math
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from safevec._errors import BadTypeError, BadValueError
from safevec._transport.casting import untensor
from safevec._transport.codec import encode_each
from safevec._transport.layout import Leaf
from safevec._transport.table import PICKLED_ACTION, Table

_NO_VIEW = np.empty(0, [("none", bool)])


class ActionWriter:
    """Has ``write(actions, rows, count)``, where ``rows`` is an array of ``count`` rows, or ``...`` for all."""

    def __init__(self, table: Table) -> None:
        self.leaves = [_ActionLeaf(table, number) for number in range(len(table.plan.actions.leaves))]
        self.write = self._write_nested if table.plan.actions.nested else self.leaves[0].write

    def _write_nested(self, columns: Sequence[Any], rows: Any, count: int) -> None:
        for leaf, column in zip(self.leaves, columns, strict=True):
            leaf.write(column, rows, count)


class _ActionLeaf:
    """Writes one leaf of the action space."""

    def __init__(self, table: Table, number: int) -> None:
        self._table = table
        self._number = number
        self._leaf = table.plan.actions.leaves[number]
        self._shape = self._leaf.shape or ()
        self._view = _NO_VIEW  # If every environment's action has the same dtype, this is a view with that dtype.

    def write(self, column: Any, rows: Any, count: int) -> None:
        """Write one batch. The usual one is an array like the last, and needs a single copy."""
        view = self._view
        if type(column) is np.ndarray and column.dtype == view.dtype and column.shape == (count, *self._shape):
            view[rows] = column
        else:
            self._write_new_type(column, rows, count)

    def _write_new_type(self, column: Any, rows: Any, count: int) -> None:
        """Write actions together with their type. Those that no array can hold as they are, are pickled."""
        table = self._table
        envs = self._table.owners[rows]
        column = _checked_column(self._leaf, column, count, envs)
        types = table.action_types[self._number]
        fits = type(column) is np.ndarray and column.shape[1:] == self._leaf.shape
        view = table.action_view(self._number, column.dtype) if fits else None
        self._view = _NO_VIEW
        if view is None:
            types[envs] = PICKLED_ACTION
            if table.plan.grouped:
                edges = [*np.flatnonzero(np.diff(envs, prepend=-1)).tolist(), count]
                envs = envs[edges[:-1]]
                column = [column[start:stop] for start, stop in itertools.pairwise(edges)]
            for env, message in zip(envs.tolist(), encode_each(column, "step"), strict=True):
                table.mailboxes.write(table.action_mailbox(self._number, env), [message])
        else:
            view[rows] = column
            code = ord(column.dtype.char)
            types[envs] = code
            self._view = view if types.tobytes().count(code) == len(types) else _NO_VIEW


def require_count(actions: Any, count: int, name: str = "actions") -> None:
    """Raise an error unless there is one action for each of ``count`` environments."""
    if not isinstance(actions, Sized) or getattr(actions, "ndim", 1) == 0:
        raise BadTypeError(
            f"{name}: got a single {type(actions).__name__} for {count} environments. Pass one action for each."
        )
    if len(actions) != count:
        raise BadValueError(f"{name}: got {len(actions)} for {count} environments. Pass one action for each.")


def _checked_column(leaf: Leaf, column: Any, count: int, envs: np.ndarray) -> Any:
    """Return a batch as an array, if each environment would get the same from that, and otherwise as a list."""
    column = untensor(column)
    require_count(column, count, leaf.name("actions"))
    if not isinstance(column, np.ndarray):
        column = [untensor(action) for action in column]
        kinds = {(type(each), each.dtype, each.shape) if _is_numpy(each) else None for each in column}
        if leaf.shape is None or len(kinds) != 1 or None in kinds:
            return column
        column = np.array(column)
    numeric = leaf.shape is not None and column.dtype.kind in "biuf"
    if count and numeric and math.prod(column.shape[1:]) != math.prod(leaf.shape or ()):
        raise BadValueError(
            f"environment {envs[0]}: {leaf.name('action')} has shape {column.shape[1:]}, "
            f"but its space has shape {leaf.shape}. Pass a batch of shape {(count, *(leaf.shape or ()))}."
        )
    return column


def _is_numpy(value: Any) -> bool:
    """Return whether a row of an array would be of the same type as this value."""
    return isinstance(value, np.number | np.bool_) or (type(value) is np.ndarray and value.ndim > 0)
