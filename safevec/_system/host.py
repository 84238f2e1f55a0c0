"""What this machine offers."""

import math
import os
import sys


def portable() -> bool:
    """Whether to do without Linux-only features. Tests force this on Linux."""
    return sys.platform != "linux" or os.environ.get("SAFEVEC_PORTABLE") == "1"


def orders_stores() -> bool:
    """Whether other cores see stores in the order that they were made, so that flags in memory can be trusted."""
    return not portable() and os.uname().machine in ("x86_64", "i686")


def usable_cores() -> int:
    """The cores that this process may use, counting its affinity and any cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(cores, cgroup_quota())))


def cgroup_quota(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float:
    """The tightest CPU quota, in cores, on this process's cgroup or one above it."""
    quotas = [_words(f"{root}/cpu/cpu.cfs_quota_us") + _words(f"{root}/cpu/cpu.cfs_period_us")]
    group = next((line[3:] for line in _words(membership) if line.startswith("0::")), "")
    parts = group.rstrip("/").split("/")
    quotas += [_words(f"{root}{'/'.join(parts[: depth + 1])}/cpu.max") for depth in range(len(parts))]
    limits = [int(words[0]) / int(words[1]) for words in quotas if len(words) == 2 and words[0].isdigit()]
    return min(limits, default=math.inf)


def _words(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []
