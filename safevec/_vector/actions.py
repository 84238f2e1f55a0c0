"""Puts a batch of actions where workers can read them, with the dtypes and values that were sent."""

import math
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from safevec._errors import BadTypeError, BadValueError
from safevec._transport.casting import untensor
from safevec._transport.codec import encode_each
from safevec._transport.layout import Leaf
from safevec._transport.table import PICKLED_ACTION, Table


def write_actions(table: Table, columns: Sequence[Any], envs: np.ndarray | None) -> None:
    """``columns`` has, for each leaf, the values of all rows of ``envs``, or of the whole table."""
    rows = ... if envs is None else table.rows_of(envs)
    count = table.rows if rows is ... else len(rows)
    types, pickled = "", {}
    for number, leaf in enumerate(table.plan.actions.leaves):
        column = columns[number]
        if type(column) is not np.ndarray or column.shape != (count, *(leaf.shape or ())):
            column = _checked_column(leaf, column, count, envs)
        fits = type(column) is np.ndarray and column.shape[1:] == leaf.shape
        if fits and (view := table.action_view(number, column.dtype)) is not None:
            view[rows] = column
            types += column.dtype.char
        else:
            pickled[number] = column
            types += PICKLED_ACTION.decode()
    if pickled:
        owners = table.owners[rows].tolist()
        parts = ({number: column[row] for number, column in pickled.items()} for row in range(count))
        for env, message in zip(owners, encode_each(parts, "step"), strict=True):
            table.mailboxes.write(table.requests_at + env, [message])
    table.action_types[... if envs is None else envs] = types.encode()


def require_count(actions: Any, count: int, name: str = "actions") -> None:
    if not isinstance(actions, Sized) or getattr(actions, "ndim", 1) == 0:
        raise BadTypeError(
            f"{name}: got a single {type(actions).__name__} for {count} environments. Pass one action for each."
        )
    if len(actions) != count:
        raise BadValueError(f"{name}: got {len(actions)} for {count} environments. Pass one action for each.")


def _checked_column(leaf: Leaf, column: Any, count: int, envs: np.ndarray | None) -> Any:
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
            f"environment {0 if envs is None else envs[0]}: {leaf.name('action')} has shape {column.shape[1:]}, "
            f"but its space has shape {leaf.shape}. Pass a batch of shape {(count, *(leaf.shape or ()))}."
        )
    return column


def _is_numpy(value: Any) -> bool:
    """Whether a row of an array would be of the same type."""
    return isinstance(value, np.number | np.bool_) or (type(value) is np.ndarray and value.ndim > 0)
