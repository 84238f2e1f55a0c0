"""Says when a worker should make way for a fresh one."""

import time


class Recycler:
    def __init__(self, episodes: int | None, max_memory: int | None, tree_root: int) -> None:
        self._episodes_left, self._max_memory, self._tree_root = episodes, max_memory, tree_root
        self._next_measurement = 0.0

    def due_after(self, episodes: int) -> bool:
        if self._episodes_left is not None:
            self._episodes_left -= episodes
            if self._episodes_left <= 0:
                return True
        if self._max_memory is None or time.monotonic() < self._next_measurement:
            return False
        from safevec._system.tree import resident_bytes

        began = time.monotonic()
        used = resident_bytes(self._tree_root)
        self._next_measurement = began + 20 * (time.monotonic() - began)  # a twentieth of the time at most
        return used > self._max_memory
