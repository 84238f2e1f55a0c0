"""Memory barriers for shared memory. Python has none, but its locks contain them.

On x86, taking a lock is a locked instruction, which is a full barrier. On 64-bit ARM, letting go of a lock is a
release, which all earlier accesses precede, and taking one is an acquire, which all later accesses follow. Neither
alone keeps an earlier store before a later load. But that architecture also keeps an acquiring read-modify-write after
an earlier release, so the two in that order are a full barrier.

Shared memory is used in two patterns only:
- Publishing. The writer stores the data, fences, and stores a number: ``asked``, ``answered``, the bell, ``EXITED``.
  The reader sees the number, by spinning or after a sleep, fences, and reads the data.
- Going to sleep. The sleeper stores that it sleeps, fences, and looks once more. The waker stores its number, fences,
  and looks whether anyone sleeps. At least one of them sees the other's store.
"""

import threading

from safevec._system.host import orders_stores

_lock = threading.RLock()


def fence() -> None:
    """Keep every earlier access to memory before every later one."""
    with _lock:
        pass
    if WEAK_ORDER:
        with _lock:
            pass


WEAK_ORDER = not orders_stores()
"""Whether it takes a fence to keep stores before later stores, and loads before later loads. x86 does that unasked."""
