"""Before a later life truncates or replaces a file that was written earlier in the run, a copy is kept."""

import os
import shutil
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from safevec._system.file_guard import is_protecting

LARGEST_COPY = 100 * 2**20
MOST_COPIES = 100  # of one file
_CLOCK_TICK = 0.02  # a file's time comes from a coarser clock


def keep_copies(run_began: float, warn_once: Callable[[str, str], None]) -> None:
    seen: set[str] = set()  # written anew by this life
    pid = os.getpid()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if not isinstance(flags, int) or not flags & (os.O_TRUNC | os.O_CREAT):
                return
            truncates = bool(flags & os.O_TRUNC)
        elif event in ("os.truncate", "os.rename"):
            path, truncates = arguments[event == "os.rename"], True
        else:
            return
        if is_protecting():  # then nothing is about to be lost
            return
        with suppress(OSError, TypeError, ValueError):
            path = os.path.realpath(
                f"/proc/self/fd/{path}" if isinstance(path, int) and event != "open" else os.fsdecode(path)
            )
            if path not in seen and os.getpid() == pid and (truncates or not os.path.exists(path)):
                seen.add(path)
                keep(path)

    def keep(path: str) -> None:
        found = os.stat(path)
        written = stat.S_ISREG(found.st_mode) and found.st_size and found.st_mtime >= run_began - _CLOCK_TICK
        if not written or "__pycache__" in path or path.startswith("/sys/"):
            return
        try:
            if found.st_size > LARGEST_COPY:
                raise OSError(f"it is larger than {LARGEST_COPY >> 20} MB")
            _copy(path, seen)
        except OSError as error:
            warn_once(
                f"copy {path}",
                f"a restarted environment overwrites {path}, and no copy is kept: {error}. "
                "Open it to append, or put env_context().restarts in its name.",
            )

    sys.addaudithook(audit)


def _copy(path: str, seen: set[str]) -> None:
    """The name ends otherwise than the file's, so that readers such as ``load_results`` pass over it."""
    for number in range(1, MOST_COPIES + 1):
        seen.add(name := f"{path}.before-restart-{number}")
        with suppress(FileExistsError), open(name, "xb") as copy, open(path, "rb") as original:
            return shutil.copyfileobj(original, copy)
    raise OSError(f"it has {MOST_COPIES} already")
