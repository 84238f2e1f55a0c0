"""Large arrays for the caller to keep. The system would zero and map each one anew, which costs more than a copy."""

import weakref
from collections import deque

import numpy as np

_MOST_KEPT = 2


class Blanks:
    """An array's memory is used again only when the array and every view of it are gone."""

    def __init__(self, like: np.ndarray) -> None:
        self._shape, self._dtype, self._size = like.shape, like.dtype, like.nbytes
        self._free: deque[np.ndarray] = deque(maxlen=_MOST_KEPT)

    def take(self) -> np.ndarray:
        block = self._free.pop() if self._free else np.empty(self._size, np.uint8)
        # Through a memoryview, so that numpy takes the loan, and not the block, as the base of all views.
        loan = np.frombuffer(block.data, self._dtype)
        weakref.finalize(loan, self._free.append, block).atexit = False
        return loan.reshape(self._shape)
