"""Finds, measures and ends the processes that a worker started. Never by name."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from safevec._system.waiting import wait_until

_TERMINATE_GRACE = 1.0
_KILL_PATIENCE = 3.0
# Files that a simulator removes only in an orderly close. Any other mapped file may be the user's data.
_LITTER = ("/dev/shm/ViZDoom",)


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def marked(marker: str) -> list[psutil.Process]:
    """The processes that inherited the environment variable ``marker``, and their descendants."""
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if marker in process.environ():
                found += [process, *process.children(recursive=True)]
    return [process for process in found if process.pid != os.getpid()]


def in_our_session() -> list[psutil.Process]:
    """While we are in it, no other session can have its id."""
    found = []
    for pid in set(psutil.pids()) - {0, os.getpid()}:
        with suppress(psutil.Error, OSError):
            found += [psutil.Process(pid)] if os.getsid(pid) == os.getsid(0) else []
    return found


def running(process: psutil.Process) -> bool:
    try:
        # A process whose first thread has ended looks like a zombie while the others still run.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def wait_for(processes: list[psutil.Process], seconds: float) -> None:
    wait_until(lambda: not any(map(running, processes)), seconds)


def end(find: Callable[[], list[psutil.Process]]) -> None:
    """Terminate, then kill, until ``find`` has nothing left: a dying process may start another."""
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
    """The memory of a process and of all its descendants."""
    total, family = 0, []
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
