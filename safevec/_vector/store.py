"""The parent's view of the results: two slots, and which of them is each worker's last good one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from safevec._supervisor.seat import Seat
from safevec._transport.buffers import Buffers
from safevec._transport.layout import Layout, Leaf

BatchLoose = Callable[[Leaf, list[Any]], Any]


class Store:
    def __init__(self, buffers: Buffers, layout: Layout, count: int, workers: int, batch_loose: BatchLoose) -> None:
        self.slots, self.layout = buffers.slots, layout
        self.current = 0  # the slot that the learner last saw
        self.good = [0] * workers  # ahead of ``current`` for a worker that has finished the call in flight
        self.loose: list[list[Any]] = [[None] * len(layout.leaves)] * count
        self._batch_loose = batch_loose
        self._arrays = [slot.arrays() for slot in self.slots]
        self._plain = layout.plain

    def carry(self, rows: Any, source: int) -> None:
        """Copy some environments' results to the other slot."""
        for old, new in zip(self._arrays[source], self._arrays[1 - source], strict=True):
            new[rows] = old[rows]

    def keep(self, seat: Seat, slot: int) -> None:
        """Have ``slot`` show the seat's last good results, since it brought no new ones."""
        if self.good[seat.index] != slot:
            self.carry(slice(seat.envs.start, seat.envs.stop), 1 - slot)
            self.good[seat.index] = slot

    def show_all(self, slot: int) -> None:
        """Every worker has filled ``slot``."""
        self.good = [slot] * len(self.good)
        self.current = slot

    def observations(self, copy: bool, copied: list[Any] | None = None) -> Any:
        arrays = copied or self.slots[self.current].observations
        if copy and copied is None:
            if self._plain:
                return arrays[0].copy()
            arrays = [None if array is None else array.copy() for array in arrays]
        return self._join(arrays, range(len(self.loose)))

    def gather(self, envs: np.ndarray) -> Any:
        arrays = self.slots[self.current].observations
        return self._join([None if array is None else array[envs] for array in arrays], envs.tolist())

    def last_good(self, seat: Seat, env: int) -> tuple[Any, bool]:
        """One environment's observation, and whether its episode ended there."""
        slot = self.slots[self.good[seat.index]]
        parts = [
            self.loose[env][leaf] if array is None else array[env].copy()
            for leaf, array in enumerate(slot.observations)
        ]
        return self.layout.join(parts), bool(slot.terminated[env] or slot.truncated[env])

    def _join(self, arrays: list[Any], envs: Sequence[int]) -> Any:
        if self._plain:
            return arrays[0]
        parts = [
            self._batch_loose(leaf, [self.loose[env][number] for env in envs]) if array is None else array
            for number, (leaf, array) in enumerate(zip(self.layout.leaves, arrays, strict=True))
        ]
        return self.layout.join(parts)
