"""What this machine offers: its cores, its memory and its system calls."""

import math
import os
import sys
from collections.abc import Iterator

_SYSTEM_CALLS = {  # These are Linux's numbers. All of these machines are little-endian.
    "x86_64": {"futex": 202, "memfd_create": 319},
    "aarch64": {"futex": 98, "memfd_create": 279},
    "riscv64": {"futex": 98, "memfd_create": 279},
    "ppc64le": {"futex": 221, "memfd_create": 360},
}

# ``safevec run`` names a file in this variable, and each checkpoint touches it.
PROGRESS_FILE = "SAFEVEC_PROGRESS_FILE"


def portable() -> bool:
    """Return whether to do without what only Linux has. Tests force this on Linux."""
    return sys.platform != "linux" or os.environ.get("SAFEVEC_PORTABLE") == "1"


def machine() -> str:
    """Return the name of the processor's architecture."""
    if sys.platform == "win32":  # These give the real one, also where this Python is emulated.
        return (os.environ.get("PROCESSOR_ARCHITEW6432") or os.environ.get("PROCESSOR_ARCHITECTURE", "")).lower()
    return os.uname().machine


def system_call(name: str) -> int | None:
    """Return the number of one of Linux's system calls, or None if it is not known for this machine."""
    return _SYSTEM_CALLS.get(machine(), {}).get(name) if sys.maxsize > 2**32 else None


def orders_stores() -> bool:
    """Return whether other cores see stores in the order in which they were made. Tests force the other case."""
    return machine() in ("x86_64", "amd64", "i686") and os.environ.get("SAFEVEC_PORTABLE") != "1"


def usable_cores() -> int:
    """Return how many cores this process may use, by its affinity and any cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(cores, cgroup_quota())))


def cgroup_quota(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float:
    """Return the tightest CPU quota, in cores, on this process's cgroup or one above it."""
    quotas = (
        _words(f"{folder}/cpu.max") or _words(f"{folder}/cpu.cfs_quota_us") + _words(f"{folder}/cpu.cfs_period_us")
        for folder in _cgroups("cpu", root, membership)
    )
    return min((int(own[0]) / int(own[1]) for own in quotas if len(own) == 2 and own[0].isdigit()), default=math.inf)


def available_memory(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float:
    """Return the most bytes that could be had on Linux, with swap, and within any cgroup's limit."""
    words = _words("/proc/meminfo")
    free = [1024 * int(words[words.index(name) + 1]) for name in ("MemAvailable:", "SwapFree:") if name in words]
    limits = (
        _words(f"{folder}/memory.max") or _words(f"{folder}/memory.limit_in_bytes")
        for folder in _cgroups("memory", root, membership)
    )
    return min([sum(free) or math.inf, *(int(own[0]) for own in limits if own and own[0].isdigit())])


def _cgroups(controller: str, root: str, membership: str) -> Iterator[str]:
    """Yield the folders of our cgroup and of all above it, in either version.

    In a container, only the top one exists.
    """
    for line in ["0::", f"0:{controller}:", *_words(membership)]:
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            parts = group.rstrip("/").split("/")
            mount = f"{root}/{controller}" if controllers else root
            yield from (mount + "/".join(parts[: depth + 1]) for depth in range(len(parts)))


def _words(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []
