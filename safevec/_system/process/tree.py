"""Finds, measures and ends the processes that a worker started. Never by name."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from safevec._system.waiting import wait_until

_TERMINATE_GRACE = 1.0
_KILL_PATIENCE = 3.0
# A simulator removes these files only in an orderly close. Any other mapped file may be the user's data.
_LITTER = ("/dev/shm/ViZDoom",)


def descendants() -> list[psutil.Process]:
    """Return all that this process has started, directly or not."""
    return psutil.Process().children(recursive=True)


def marked(marker: str) -> list[psutil.Process]:
    """Return the processes that inherited the environment variable ``marker``, and their descendants."""
    found = []
    for pid in psutil.pids():
        # On macOS, psutil can raise SystemError for the environment of another user's process.
        with suppress(psutil.Error, OSError, SystemError):
            process = psutil.Process(pid)
            if marker in process.environ():
                found += [process, *process.children(recursive=True)]
    return [process for process in found if process.pid != os.getpid()]


def in_our_session() -> list[psutil.Process]:
    """Return the other processes of this one's session. While we are in it, no other session can have its id."""
    found = []
    for pid in set(psutil.pids()) - {0, os.getpid()}:
        with suppress(psutil.Error, OSError):
            found += [psutil.Process(pid)] if os.getsid(pid) == os.getsid(0) else []
    return found


def running(process: psutil.Process) -> bool:
    """Return whether a process still runs, and is no zombie."""
    try:
        # A process whose first thread has ended looks like a zombie while the others still run.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def wait_for(processes: list[psutil.Process], seconds: float) -> None:
    """Wait until none of these processes runs, for ``seconds`` at most."""
    wait_until(lambda: not any(map(running, processes)), seconds)


def end(find: Callable[[], list[psutil.Process]]) -> None:
    """Terminate and then kill what ``find`` returns, until it has nothing left. A dying process may start another."""
    processes = find()
    litter = {path for process in processes for path in _litter_of(process)}
    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
    wait_for(processes, _TERMINATE_GRACE)
    deadline = time.monotonic() + _KILL_PATIENCE
    while processes and time.monotonic() < deadline:
        processes = [process for process in {*processes, *find()} if running(process)]
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        wait_for(processes, 0.1)
    for path in litter:
        with suppress(OSError):
            os.unlink(path)


def resident_bytes(root: int) -> int:
    """Return the memory of a process and of all its descendants."""
    total = 0
    family = []
    with suppress(psutil.Error):
        family = [psutil.Process(root), *psutil.Process(root).children(recursive=True)]
    for process in family:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _litter_of(process: psutil.Process) -> list[str]:
    try:
        return [region.path for region in process.memory_maps() if region.path.startswith(_LITTER)]
    except (psutil.Error, OSError, AttributeError):  # macOS has no memory_maps
        return []
