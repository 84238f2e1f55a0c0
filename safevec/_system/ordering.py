"""Memory barriers for shared memory. Python has none, but its locks contain them.

On x86, taking a lock is a locked instruction, which is a full barrier. On ARM, letting go of one is a release and
taking one is an acquire. Neither alone keeps an earlier store before a later load, but an acquire cannot pass an
earlier release, so the two in that order do.
"""

import threading

from safevec._system.host import orders_stores

_lock = threading.RLock()


def fence() -> None:
    """Nothing crosses this. It stands between a store and a look at the other side, or both could miss each other."""
    with _lock:
        pass
    if WEAK_ORDER:
        with _lock:
            pass


WEAK_ORDER = not orders_stores()
"""Whether it takes a fence to keep stores before later stores, and loads before later loads. x86 does that unasked."""
