"""The *bell* is one number that all workers watch, so that one store and at most one system call start them all.

On Linux, a sleeping worker waits on that number itself, with a futex. Elsewhere it waits on its socket, and the back
end *knocks* there.
"""

import ctypes
from collections.abc import Callable, Iterable
from functools import partial

from safevec._system.host import portable, system_call
from safevec._system.memory.ordering import WEAK_ORDER, fence

EVERYONE = 2**32 - 1
_WAIT_BITSET = 9
_WAKE_BITSET = 10
_ALL_WAITERS = 2**31 - 1
_SLEEPERS_AT = 64  # They get a cache line apart from the value, on which workers spin.


def bit_of(worker: int) -> int:
    """Return the bit by which a ring names this worker. Past 32, workers share bits, and some wake for nothing."""
    return 1 << worker % 32


def bits_of(workers: Iterable[int]) -> int:
    """Return the bits by which a ring names all of these workers."""
    return sum(set(map(bit_of, workers)))


class Bell:
    """A view of the bell. ``knock`` takes workers' bits, and wakes those workers where there is no futex."""

    def __init__(self, memory: memoryview, knock: Callable[[int], None] | None = None) -> None:
        self.value = memory[:8].cast("q")
        self.sleepers = memory[_SLEEPERS_AT:]  # Each worker sets its byte while it sleeps.
        self._knock = knock
        self._nobody = bytes(len(self.sleepers))
        call = None if portable() else system_call("futex")
        self.has_futex = call is not None
        if call is not None:
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
            self._futex = partial(ctypes.CDLL(None).syscall, ctypes.c_long(call), address)

    @staticmethod
    def size(workers: int) -> int:
        """Return how many bytes a bell for so many workers takes."""
        return _SLEEPERS_AT + workers

    def ring(self, number: int, workers: int) -> None:
        """Raise the value to ``number``, or else by one. Spinning workers see that, and ``workers`` are woken."""
        value = self.value
        if WEAK_ORDER:
            fence()
        value[0] = number if number > value[0] else value[0] + 1
        if WEAK_ORDER:
            fence()
        # On x86 this look may pass the store by some nanoseconds, and miss a worker that is just lying down. The kernel
        # reads the value again a whole system call later, and the supervisor rings again at each of its checks.
        if self.sleepers.tobytes() != self._nobody:
            self.wake(workers)

    def wake(self, workers: int) -> None:
        """Wake the workers with these bits."""
        if self.has_futex:
            self._futex(_WAKE_BITSET, _ALL_WAITERS, None, None, workers)
        elif self._knock is not None:
            self._knock(workers)

    def sleep(self, seen: int, worker: int) -> None:
        """Sleep until a wake or a signal.

        The kernel returns at once if the value's low half is no longer that of ``seen``.
        """
        self._futex(_WAIT_BITSET, seen & 0xFFFFFFFF, None, None, bit_of(worker))
