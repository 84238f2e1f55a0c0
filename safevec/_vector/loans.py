"""Large observations that the trainer hands out without copying them.

Workers write each one twice: to its slot, which stays as the last good observation, and to a *loan*, which the user
gets. A loan is used again only when its array and every view of it are gone. While none is free, the trainer copies.
"""

import mmap
import os
import weakref
from typing import Any

import numpy as np

from safevec._system.interrupts import signals_held
from safevec._transport.table import LOANS, Table

_all: weakref.WeakSet["Loans"] = weakref.WeakSet()


class Loans:
    """They are numbered from 1."""

    def __init__(self, table: Table) -> None:
        self._table, self._leaves = table, list(table.loans)
        self._maps: dict[tuple[int, int], mmap.mmap] = {}  # by number and leaf
        self._lent: dict[tuple[int, int], weakref.ref[np.ndarray]] = {}
        self._numbers = range(1, LOANS + 1) if self._leaves else range(0)
        if self._leaves:
            table.file.resize(table.loans_end)
            _all.add(self)

    def free(self) -> int:
        """0 if there is none."""
        for number in self._numbers:
            if not any(self._is_out((number, leaf)) for leaf in self._leaves):
                return number
        return 0

    def _is_out(self, key: tuple[int, int]) -> bool:
        return key in self._lent and self._lent[key]() is not None

    def lend(self, number: int) -> dict[int, np.ndarray]:
        arrays = {}
        for leaf in self._leaves:
            column, key = self._table.observations[leaf], (number, leaf)
            # numpy takes this array, and not the map, as the base of all views.
            flat: Any = self._lent[key]() if self._is_out(key) else np.frombuffer(self._map(number, leaf), column.dtype)
            self._lent[key] = weakref.ref(flat)
            arrays[leaf] = flat.reshape(self._table.rows, *column.shape[1:])
        return arrays

    def _map(self, number: int, leaf: int) -> mmap.mmap:
        if (number, leaf) not in self._maps:
            from safevec._system.shared_loan import map_shared

            span = self._table.loans[leaf][number - 1]
            self._maps[number, leaf] = map_shared(self._table.file, span.start, span.stop - span.start)
        return self._maps[number, leaf]

    def give_away(self) -> None:
        """Turn the loans that are out into the user's own memory."""
        with signals_held():
            for key in [key for key in self._maps if self._is_out(key)]:
                from safevec._system.shared_loan import make_private

                make_private(self._maps.pop(key))
                del self._lent[key]

    def close(self) -> None:
        self.give_away()
        self._maps.clear()


def _before_fork() -> None:
    """The child's arrays must not change when we use their memory again."""
    for loans in list(_all):
        loans.give_away()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
