"""``on_nan``: looks for NaN in observations and rewards, before the learner gets them."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from safevec._transport.table import Table

_FEW = 512  # numbers, up to which a memoryview is quicker than numpy


class NaNError(FloatingPointError):
    """It counts as a crash, by this name."""


class Nans:
    def __init__(self, on_nan: str, warn_once: Callable[[str, str], None]) -> None:
        self.watching, self._crashes, self._warn_once = on_nan != "ignore", on_nan == "crash", warn_once

    def check(self, env: int, named: Iterable[tuple[str, Any]]) -> None:
        for name, values in named if self.watching else ():
            if isinstance(values, np.ndarray | float | np.floating) and _holds_nan(values):
                self.found(env, name)

    def found(self, env: int, name: str) -> None:
        text = f"environment {env}: its {name} holds NaN"
        if self._crashes:
            raise NaNError(text)
        self._warn_once(
            f"NaN {name}",
            f"{text}, which will spread through the learner's weights. With on_nan='crash' the learner never sees it, "
            "and on_nan='ignore' turns this warning off.",
        )


def _holds_nan(values: Any) -> bool:
    return np.asarray(values).dtype.kind == "f" and bool(np.isnan(values).any())


class _Many:
    def __init__(self, flat: np.ndarray) -> None:
        self._flat = flat

    def __eq__(self, other: object) -> bool:
        largest = self._flat.item(self._flat.argmax())  # which is a NaN, if there is one
        return largest == largest


class TableWatch:
    """``clean[slot]()`` is one comparison of a worker's rows with themselves, which only a NaN fails."""

    def __init__(self, nans: Nans, table: Table, rows: slice) -> None:
        self._nans, self._table, self._rows = nans, table, rows
        leaves = zip(table.plan.observations.leaves, table.observations, strict=True)
        columns = {leaf.name("observation"): column for leaf, column in leaves if leaf.dtype.kind == "f"}
        self._columns = {**columns, "reward": table.rewards} if nans.watching else {}
        self.clean = self._comparisons()

    def _comparisons(self) -> list[Callable[[], bool]]:
        def sides(slot: int) -> list[Any]:
            flats = [self._block(column, slot, self._rows).reshape(-1) for column in self._columns.values()]
            return [flat.data if flat.size <= _FEW and flat.itemsize in (4, 8) else _Many(flat) for flat in flats]

        return [partial(operator.eq, sides(slot), sides(slot)) for slot in (0, 1)]

    def _block(self, column: np.ndarray, slot: int, rows: slice) -> np.ndarray:
        return column[slot * self._table.rows :][rows]

    def inspect(self, slot: int, env: int, rows: slice) -> None:
        for name, column in list(self._columns.items()):
            if _holds_nan(self._block(column, slot, rows)):
                self._nans.found(env, name)
                del self._columns[name]  # the warning has been given
                self.clean[:] = self._comparisons()
