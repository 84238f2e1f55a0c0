"""Puts a batch of actions where workers can read them, with the dtypes and values that were sent."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from safevec._errors import BadTypeError, BadValueError
from safevec._transport.casting import untensor
from safevec._transport.codec import encode_each
from safevec._transport.layout import Leaf
from safevec._transport.table import AS_PYTHON, PICKLED_ACTION, Table

_NO_VIEW = np.empty(0, [("none", bool)])
_DTYPES: dict[Any, type] = {bool: np.bool_, int: np.int64, float: np.float64}
_dtype_of = operator.attrgetter("dtype")
_shape_of = operator.attrgetter("shape")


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
        column = untensor(column)
        require_count(column, count, self._leaf.name("actions"))
        numbers = _python_numbers(self._leaf, column)
        column = _checked_column(self._leaf, column, count, envs) if numbers is None else numbers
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
            types[envs] = code if numbers is None else code + AS_PYTHON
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
    if not isinstance(column, np.ndarray):
        kinds = set(map(type, column))
        if not kinds <= {np.ndarray, int, float, list}:
            column = list(map(untensor, column))
            kinds = set(map(type, column))
        if leaf.shape is None or len(kinds) != 1 or not _are_alike_in_numpy(column, kinds.pop()):
            return list(column)
        column = np.array(column)
    numeric = leaf.shape is not None and column.dtype.kind in "biuf"
    if count and numeric and math.prod(column.shape[1:]) != math.prod(leaf.shape or ()):
        raise BadValueError(
            f"environment {envs[0]}: {leaf.name('action')} has shape {column.shape[1:]}, "
            f"but its space has shape {leaf.shape}. Pass a batch of shape {(count, *(leaf.shape or ()))}."
        )
    return column


def _are_alike_in_numpy(values: Sequence[Any], kind: type) -> bool:
    """Return whether the rows of one array would be just like these values, which are all of one type."""
    if kind is not np.ndarray:
        return issubclass(kind, np.number | np.bool_)
    dtypes = list(map(_dtype_of, values))
    shapes = list(map(_shape_of, values))
    return shapes[0] != () and dtypes.count(dtypes[0]) == shapes.count(shapes[0]) == len(values)


def _python_numbers(leaf: Leaf, column: Any) -> np.ndarray | None:
    """Return a list of Python's numbers, or of lists of them, as an array whose ``tolist`` gives the same again."""
    if type(column) not in (list, tuple) or leaf.shape is None:
        return None
    numbers = column
    for length in leaf.shape:
        if set(map(type, numbers)) != {list} or set(map(len, numbers)) != {length}:
            return None
        numbers = functools.reduce(operator.iadd, numbers, [])
    kind: Any = type(numbers[0]) if numbers else None
    if kind not in _DTYPES or list(map(type, numbers)).count(kind) != len(numbers):
        return None
    try:
        return np.fromiter(numbers, _DTYPES[kind], len(numbers)).reshape(len(column), *leaf.shape)
    except OverflowError:
        return None
