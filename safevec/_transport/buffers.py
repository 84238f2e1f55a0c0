"""Where observations, rewards, flags and actions lie in shared memory.

Results have two *slots*. Workers write to one while the other holds the last good step, so a worker
that dies in mid-write tears nothing that anybody will read.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from safevec._system.shared_file import SharedFile
from safevec._transport.layout import Layout

Span = tuple[int, int]  # offset and size in bytes
_ACTION_ITEM = 8  # bytes kept for each number of an action, which arrives in whatever dtype it was sent
_ALIGNMENT = 64


@dataclass(frozen=True)
class Slot:
    observations: list[Any]  # an array for each fixed leaf, None for each loose one
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    def arrays(self) -> list[np.ndarray]:
        fixed = [array for array in self.observations if array is not None]
        return [*fixed, self.rewards, self.terminated, self.truncated]


class Buffers:
    """Parent and workers each make one from the same arguments, and so agree on every offset."""

    def __init__(self, file: SharedFile, count: int, observations: Layout, actions: Layout) -> None:
        self._action_layout = actions
        results = [(leaf.shape, leaf.dtype) for leaf in observations.leaves]
        results += [((), np.dtype(np.float64)), ((), np.dtype(bool)), ((), np.dtype(bool))]
        raw_actions = [
            (None if leaf.shape is None else (math.prod(leaf.shape) * _ACTION_ITEM,), np.dtype(np.uint8))
            for leaf in actions.leaves
        ]
        wanted = [*results, *results, *raw_actions]
        sizes = [0 if shape is None else count * math.prod(shape) * dtype.itemsize for shape, dtype in wanted]
        offsets = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
        # frombuffer keeps the map alive for as long as any view of it is.
        self._memory = np.frombuffer(file.map(offsets[-1]), np.uint8)
        arrays: list[Any] = [
            None if shape is None else self._memory[offset : offset + size].view(dtype).reshape(count, *shape)
            for (shape, dtype), offset, size in zip(wanted, offsets, sizes, strict=False)
        ]
        first, second = arrays[: len(results)], arrays[len(results) : 2 * len(results)]
        self.slots = [Slot(part[:-3], *part[-3:]) for part in (first, second)]
        self._actions = arrays[2 * len(results) :]

    @staticmethod
    def holds_actions_of(dtype: np.dtype) -> bool:
        return dtype.kind in "biuf" and dtype.itemsize <= _ACTION_ITEM and dtype.isnative

    def actions(self, leaf: int, dtype: str) -> np.ndarray:
        """One leaf of every environment's action. An environment's bytes are the same for any dtype."""
        shape, raw = self._action_layout.leaves[leaf].shape, self._actions[leaf]
        assert shape is not None
        return raw.view(dtype)[:, : math.prod(shape)].reshape(len(raw), *shape)

    def action_spans(self, rows: range) -> list[Span]:
        return self._spans([array for array in self._actions if array is not None], rows)

    def result_spans(self, slot: int, rows: range) -> list[Span]:
        return self._spans(self.slots[slot].arrays(), rows)

    def _spans(self, arrays: list[np.ndarray], rows: range) -> list[Span]:
        parts = [array[rows.start : rows.stop] for array in arrays]
        return [(part.ctypes.data - self._memory.ctypes.data, part.nbytes) for part in parts if part.nbytes]
