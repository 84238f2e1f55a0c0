"""Puts a batch of actions where workers can read them, with the dtypes and values that were sent."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from safevec._errors import BadTypeError, BadValueError
from safevec._transport.buffers import Buffers
from safevec._transport.casting import untensor
from safevec._transport.layout import Layout, Leaf

Dtypes = tuple[str | None, ...]


class ActionWriter:
    def __init__(self, buffers: Buffers, layout: Layout, count: int) -> None:
        self._buffers, self._leaves, self._count = buffers, layout.leaves, count
        self._views: dict[tuple[int, np.dtype], np.ndarray] = {}
        self._usual: tuple[np.ndarray, tuple[Dtypes, dict[int, Any]]] | None = None  # one array, as last time

    def write(self, columns: Sequence[Any], envs: Sequence[int] | None = None) -> tuple[Dtypes, dict[int, Any]]:
        """``columns`` has, for each leaf, the values of all ``envs``.

        Gives each leaf's dtype, and the columns that must be pickled to arrive as they were sent.
        """
        if self._usual is not None and envs is None:
            (view, outcome), (column,) = self._usual, columns
            if type(column) is np.ndarray and column.dtype == view.dtype and column.shape == view.shape:
                view[...] = column
                return outcome
        return self._write_any(columns, envs)

    def _write_any(self, columns: Sequence[Any], envs: Sequence[int] | None) -> tuple[Dtypes, dict[int, Any]]:
        count = self._count if envs is None else len(envs)
        dtypes: list[str | None] = []
        loose = {}
        for number, (leaf, column) in enumerate(zip(self._leaves, columns, strict=True)):
            view = self._views.get((number, column.dtype)) if type(column) is np.ndarray else None
            if view is None or column.shape != (count, *view.shape[1:]):
                column = _checked_column(leaf, column, count, envs)
                view = self._view(number, leaf, column)
            if view is None:
                loose[number] = column
                dtypes.append(None)
            else:
                view[... if envs is None else envs] = column
                dtypes.append(column.dtype.char)
                if len(self._leaves) == 1:
                    self._usual = view, (tuple(dtypes), {})
        return tuple(dtypes), loose

    def _view(self, number: int, leaf: Leaf, column: Any) -> np.ndarray | None:
        fits = type(column) is np.ndarray and column.shape[1:] == leaf.shape
        if not (fits and self._buffers.holds_actions_of(column.dtype)):
            return None
        view = self._views[number, column.dtype] = self._buffers.actions(number, column.dtype.char)
        return view


def require_count(actions: Any, count: int, name: str = "actions") -> None:
    try:
        given = len(actions)
    except TypeError:
        raise BadTypeError(
            f"{name}: got a single {type(actions).__name__} for {count} environments. Pass one action for each."
        ) from None
    if given != count:
        raise BadValueError(f"{name}: got {given} for {count} environments. Pass one action for each.")


def _checked_column(leaf: Leaf, column: Any, count: int, envs: Sequence[int] | None) -> Any:
    column = untensor(column)
    require_count(column, count, leaf.name("actions"))
    if not isinstance(column, np.ndarray):
        column = [untensor(action) for action in column]
        kinds = {(type(each), each.dtype, each.shape) if _is_numpy(each) else None for each in column}
        if leaf.shape is None or len(kinds) > 1 or None in kinds:
            return column
        column = np.array(column)
    numeric = leaf.shape is not None and column.dtype.kind in "biuf"
    if numeric and math.prod(column.shape[1:]) != math.prod(leaf.shape or ()):
        raise BadValueError(
            f"environment {0 if envs is None else envs[0]}: {leaf.name('action')} has shape {column.shape[1:]}, "
            f"but its space has shape {leaf.shape}. Pass a batch of shape {(count, *(leaf.shape or ()))}."
        )
    return column


def _is_numpy(value: Any) -> bool:
    """Whether a row of an array would be of the same type."""
    return isinstance(value, np.number | np.bool_) or (type(value) is np.ndarray and value.ndim > 0)
