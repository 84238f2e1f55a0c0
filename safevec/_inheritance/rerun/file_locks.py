"""Lets a top level that runs again pass a file lock which the trainer holds, such as one against a second run.

A worker would wait for that lock until the trainer ends. Any other lock is real, since workers may take turns by it.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any


@contextmanager
def passing_trainers_locks(trainers_pid: int, applies: Callable[[], bool]) -> Iterator[None]:
    """Within the block, locking a file that the trainer has open does nothing, if ``applies()``."""

    def passing(real: Callable[..., Any]) -> Callable[..., Any]:
        def lock(file: Any, *args: Any) -> Any:
            if applies() and _is_open_in(trainers_pid, file):
                return None
            return real(file, *args)

        return lock

    with ExitStack() as replacements:
        if sys.platform != "win32":
            import fcntl

            for name in ("flock", "lockf"):
                real = getattr(fcntl, name)
                replacements.callback(setattr, fcntl, name, real)
                setattr(fcntl, name, passing(real))
        yield


def _is_open_in(pid: int, file: Any) -> bool:
    """Return whether that process has this file open too. ``file`` is a descriptor, or an object that has one."""
    import psutil

    locked = os.fstat(file if isinstance(file, int) else file.fileno())
    with suppress(psutil.Error):  # On Ray, the trainer may be on another machine.
        for opened in psutil.Process(pid).open_files():
            with suppress(OSError):
                if os.path.samestat(os.stat(opened.path), locked):
                    return True
    return False
