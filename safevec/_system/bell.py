"""One word that all workers wait on, so that one store and at most one system call start them all.

On Linux, a sleeping worker waits on the word itself, with a futex. Elsewhere it waits on its socket, and the back end
writes to that.
"""

import ctypes
from collections.abc import Callable
from functools import partial

from safevec._system.host import portable, system_call
from safevec._system.ordering import WEAK_ORDER, fence

EVERYONE = 2**32 - 1
_WAIT_BITSET, _WAKE_BITSET = 9, 10
_SLEEPERS_AT = 64


def bit_of(worker: int) -> int:
    """A ring names workers by these bits. Past 32 they share one, and some wake for nothing."""
    return 1 << worker % 32


class Bell:
    """``knock(workers)`` wakes them where there is no futex."""

    def __init__(self, memory: memoryview, knock: Callable[[int], object] = int) -> None:
        self._knock = knock
        self.word = memory[:8].cast("q")
        self.sleepers = memory[_SLEEPERS_AT:]  # a byte for each worker
        self._nobody = bytes(len(self.sleepers))
        call = None if portable() else system_call("futex")
        self.has_futex = call is not None
        if call is not None:
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
            self._futex = partial(ctypes.CDLL(None).syscall, ctypes.c_long(call), address)

    @staticmethod
    def size(workers: int) -> int:
        return _SLEEPERS_AT + workers

    def ring(self, value: int, workers: int) -> None:
        """Raise the word to at least ``value``, which spinning workers see, and wake ``workers`` if any sleeps."""
        word = self.word
        if WEAK_ORDER:
            fence()
        word[0] = value if value > word[0] else word[0] + 1
        if WEAK_ORDER:
            fence()
        # On x86 this look may pass the store by some nanoseconds, and miss a worker that is just lying down. The kernel
        # reads the word again a whole system call later, and the supervisor rings again at each of its checks.
        if self.sleepers.tobytes() != self._nobody:
            self.wake(workers)

    def wake(self, workers: int) -> None:
        if self.has_futex:
            self._futex(_WAKE_BITSET, 2**31 - 1, None, None, workers)
        else:
            self._knock(workers)

    def sleep(self, seen: int, worker: int) -> None:
        """Until a wake or a signal. The kernel returns at once if the word's low half is no longer that of ``seen``."""
        self._futex(_WAIT_BITSET, seen & EVERYONE, None, None, bit_of(worker))
