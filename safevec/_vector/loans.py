"""Large observations that the trainer hands out without copying them.

Workers write each one twice: to its slot, which stays as the last good observation, and to a *loan*, which the user
gets. A loan is used again only when its array and every view of it are gone. While none is free, the trainer copies.

A fork would share a loan with its parent, and see it used again. So the child swaps each one for a private copy, which
is made just before the fork. The parent's memory is not touched, since another of its threads may be writing there.
"""

import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from safevec._system.interrupts import signals_held
from safevec._system.memory.mappings import make_private, map_file
from safevec._transport.table import LOANS, Table

_all: weakref.WeakSet["Loans"] = weakref.WeakSet()
_copies_for_forks: dict[int, dict[int, bytes]] = {}  # These go by the forking thread, and by the id of the mapping.


class Loans:
    """The loans of one table. They are numbered from 1, and each has a mapping for every large leaf."""

    def __init__(self, table: Table) -> None:
        table.file.resize(table.loans_end)
        self._table = table
        self._leaves = list(table.loans)
        self._maps: dict[tuple[int, int], mmap.mmap] = {}  # These go by number and leaf.
        self._lent: dict[tuple[int, int], weakref.ref[np.ndarray]] = {}
        _all.add(self)

    def free(self) -> int:
        """Return a loan that the user no longer holds, or 0 if there is none."""
        for number in range(1, LOANS + 1):
            if all(self._lent_array((number, leaf)) is None for leaf in self._leaves):
                return number
        return 0

    def _lent_array(self, key: tuple[int, int]) -> np.ndarray | None:
        return self._lent[key]() if key in self._lent else None

    def lend(self, number: int) -> dict[int, np.ndarray]:
        """Return this loan's array for each large leaf."""
        arrays = {}
        for leaf in self._leaves:
            column = self._table.observations[leaf]
            flat: Any = self._lent_array((number, leaf))
            if flat is None:
                flat = np.frombuffer(self._map(number, leaf), column.dtype)
                self._lent[number, leaf] = weakref.ref(flat)  # Every view keeps this array alive, as its base.
            arrays[leaf] = flat.reshape(self._table.rows, *column.shape[1:])
        return arrays

    def _map(self, number: int, leaf: int) -> mmap.mmap:
        if (number, leaf) not in self._maps:
            span = self._table.loans[leaf][number - 1]
            self._maps[number, leaf] = map_file(self._table.file.fd, span.start, span.stop - span.start, is_shared=True)
        return self._maps[number, leaf]

    def held_by_user(self) -> list[mmap.mmap]:
        """Return the mappings of the loans that are out."""
        return [memory for key, memory in list(self._maps.items()) if self._lent_array(key) is not None]

    def close(self) -> None:
        """Turn the loans that are out into the user's own memory, so that they keep no shared file alive."""
        with signals_held():
            for memory in self.held_by_user():
                make_private(memory, memory)
            self._maps.clear()


def _before_fork() -> None:
    held = [memory for loans in list(_all) for memory in loans.held_by_user()]
    _copies_for_forks[threading.get_ident()] = {id(memory): bytes(memory) for memory in held}


def _after_fork_in_parent() -> None:
    _copies_for_forks.pop(threading.get_ident(), None)


def _after_fork_in_child() -> None:
    copies = _copies_for_forks.get(threading.get_ident(), {})
    _copies_for_forks.clear()
    for loans in list(_all):
        for memory in loans.held_by_user():  # Another thread may have been lent one since the copies were made.
            make_private(memory, copies.get(id(memory), memory))
    _all.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
