"""``on_nan``: looks for NaN in observations and rewards, before the learner gets them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from safevec._system.process.status import LOCAL_INDEX
from safevec._worker.drivers.rows import OwnRows

_FEW = 512  # Up to so many numbers, a memoryview is quicker than numpy.


class NaNError(FloatingPointError):
    """It is raised with ``on_nan="crash"``. The trainer knows it by its name, and treats it as a crash."""


class Nans:
    """Does what ``on_nan`` says about a NaN."""

    def __init__(self, on_nan: str, warn_once: Callable[[str, str], None]) -> None:
        self.watching = on_nan != "ignore"
        self._crashes = on_nan == "crash"
        self._warn_once = warn_once

    def check(self, env: int, named_values: Iterable[tuple[str, Any]]) -> None:
        """Look at values that are not in the table."""
        if not self.watching:
            return
        for name, values in named_values:
            if isinstance(values, np.ndarray | float | np.floating) and _holds_nan(values):
                self.found(env, name)

    def found(self, env: int, name: str) -> None:
        """Raise an error, or warn."""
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


class _EqualUnlessNaN:
    """Compares as a memoryview of floats does with itself, and is quicker for a large array."""

    def __init__(self, flat: np.ndarray) -> None:
        self._flat = flat

    def __eq__(self, other: object) -> bool:
        largest = self._flat.item(self._flat.argmax())  # This is a NaN, if there is one.
        return largest == largest


class TableWatch:
    """Looks for NaN in a worker's rows of the table.

    ``is_clean[slot]()`` runs after every step, so it is a single call into C: it compares the rows with themselves,
    which only a NaN fails. ``check`` then finds out whose it is.
    """

    def __init__(self, nans: Nans, rows: OwnRows, first_index: int, status: Any) -> None:
        self._nans = nans
        self._rows = rows
        self._first_index = first_index
        self._status = status
        self._columns: dict[str, np.ndarray] = {}
        if nans.watching:
            leaves = zip(rows.table.plan.observations.leaves, rows.table.observations, strict=True)
            self._columns = {leaf.name("observation"): column for leaf, column in leaves if leaf.dtype.kind == "f"}
            self._columns["reward"] = rows.table.rewards
        self.is_clean = self._comparisons()

    def _comparisons(self) -> list[Callable[[], bool]]:
        all_rows = slice(self._rows.spans[0].start, self._rows.spans[-1].stop)

        def views(slot: int) -> list[Any]:
            flats = [self._block(column, slot, all_rows).reshape(-1) for column in self._columns.values()]
            return [
                flat.data if flat.size <= _FEW and flat.itemsize in (4, 8) else _EqualUnlessNaN(flat) for flat in flats
            ]

        # Each side has views of its own, since a list takes an item to be equal to itself without asking it.
        return [partial(operator.eq, views(slot), views(slot)) for slot in (0, 1)]

    def _block(self, column: np.ndarray, slot: int, rows: slice) -> np.ndarray:
        return column[slot * self._rows.table.rows :][rows]

    def check(self, slot: int, local_indices: Sequence[int]) -> None:
        """Warn of a NaN in these environments' results, or raise ``NaNError``."""
        if self.is_clean[slot]():
            return
        for local_index in local_indices:
            self._status[LOCAL_INDEX] = local_index  # The crash report names this environment.
            for name, column in list(self._columns.items()):
                if _holds_nan(self._block(column, slot, self._rows.spans[local_index])):
                    self._nans.found(self._first_index + local_index, name)
                    del self._columns[name]  # The warning is given only once, so this column needs no more looks.
                    self.is_clean = self._comparisons()
