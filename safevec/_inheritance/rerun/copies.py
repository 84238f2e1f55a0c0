"""Keeps a copy of a file that an earlier process of the run wrote, before a restarted environment overwrites it."""

import filecmp
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from safevec._inheritance.rerun.native_writers import OVERWRITE_EVENT

LARGEST_COPY = 100 * 2**20
MOST_COPIES = 100  # This is the limit for one file.
_CLOCK_TICK = 0.02  # A file's time comes from a coarser clock than ``time.time``.


def keep_copy(path: str) -> str:
    """Copy a file, and return the copy's path. Its name ends otherwise, so that ``load_results`` passes over it."""
    for number in range(1, MOST_COPIES + 1):
        name = f"{path}.before-restart-{number}"
        if (
            number > 1
            and not os.path.exists(name)
            and filecmp.cmp(path, f"{path}.before-restart-{number - 1}", shallow=False)
        ):
            return ""  # The latest copy has this content already.
        with suppress(FileExistsError), open(name, "xb") as copy, open(path, "rb") as original:
            shutil.copyfileobj(original, copy)
            return name
    raise OSError(f"it has {MOST_COPIES} already")


def keep_copy_unless_large(path: str) -> str:
    """Do as ``keep_copy`` does, for a file that is overwritten at each restart, whose copies could fill the disk."""
    if os.path.getsize(path) > LARGEST_COPY:
        raise OSError(f"it is larger than {LARGEST_COPY >> 20} MB")
    return keep_copy(path)


class CopyKeeper:
    """Watches, through an audit hook, for Python code that may overwrite, replace or delete such a file.

    A file's time says who wrote it, so the many files that this process may create need not be remembered.
    """

    def __init__(
        self, run_began: float, is_protecting: Callable[[], bool], warn_once: Callable[[str, str], None]
    ) -> None:
        self._is_protecting = is_protecting
        self._run_began = run_began
        self._began = time.time()
        self._warn_once = warn_once
        self._pid = os.getpid()
        # This process wrote these so soon that their time could be a predecessor's.
        self._written_at_once: set[str] = set()
        self._appended_to: set[str] = set()  # These have a new time, but still hold what a predecessor wrote.
        self._copies: dict[str, str] = {}
        self._updated: set[str] = set()  # These were opened to be changed in place, which may happen at any time.
        self._is_copying = False
        sys.addaudithook(self._audit)

    def _is_watching(self) -> bool:
        return not (self._is_copying or self._is_protecting() or os.getpid() != self._pid)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        # ``rmtree`` removes each file by its bare name and a folder's descriptor, so it is looked at as a whole.
        deletes = event == "shutil.rmtree" or (event == "os.remove" and arguments[1] in (None, -1))
        if deletes and self._is_watching():
            with suppress(OSError, TypeError, ValueError):
                self._before_deleting(os.fsdecode(arguments[0]))
            return
        is_in_place = False
        if event == "open":
            path, _, flags = arguments
            if isinstance(path, int) or not isinstance(flags, int) or not flags & (os.O_WRONLY | os.O_RDWR):
                return
            truncates = bool(flags & os.O_TRUNC)
            is_in_place = not truncates and not flags & os.O_APPEND
            overwrites = truncates or is_in_place
        elif event == "os.truncate":
            path = f"/proc/self/fd/{arguments[0]}" if isinstance(arguments[0], int) else arguments[0]
            overwrites = True
        elif event == "os.rename":
            path = arguments[1]
            overwrites = True
        elif event == OVERWRITE_EVENT:
            path = arguments[0]
            overwrites = True
        elif event == "os.utime":  # ``Path.touch`` gives a predecessor's file a new time, as appending does.
            path = arguments[0]
            overwrites = False
        else:
            return
        if self._is_watching():
            with suppress(OSError, TypeError, ValueError):
                self._before_writing(os.path.realpath(os.fsdecode(path)), overwrites, is_in_place)

    def _before_writing(self, path: str, overwrites: bool, is_in_place: bool) -> None:
        if not os.path.exists(path):  # It has been renamed or deleted since, so what is written now is a new file.
            self._appended_to.discard(path)
        is_predecessors = self._is_predecessors(path)
        if is_predecessors and not overwrites:
            self._appended_to.add(path)
            return
        if time.time() < self._began + 3 * _CLOCK_TICK:
            self._written_at_once.add(path)
        if is_predecessors and path not in self._copies:
            self._appended_to.discard(path)
            self._copy(path)
            if is_in_place:
                self._updated.add(path)

    def _before_deleting(self, path: str) -> None:
        """Only warn. A copy beside the file would keep the environment from removing the folder."""
        if path.endswith(".bak") and os.path.exists(f"{path.removesuffix('.bak')}.dat"):
            return  # `shelve` replaces this backup of its index whenever it saves.
        inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
        files = (os.path.realpath(each) for each in (path, *inside) if not os.path.islink(each))
        if any(map(self._is_predecessors, files)):
            self._warn_once(
                "deleted",
                f"a restarted environment deletes {os.path.abspath(path)}, with what this run has written there, and "
                "no copy is kept. If you need that, delete old output only if env_context().restarts is 0.",
            )

    def _is_predecessors(self, path: str) -> bool:
        return path in self._appended_to or (path not in self._written_at_once and self._is_from_before(path))

    def _is_from_before(self, path: str) -> bool:
        if not os.path.exists(path) or "__pycache__" in path or path.startswith("/sys/"):
            return False
        found = os.stat(path)
        is_in_time = self._run_began - _CLOCK_TICK <= found.st_mtime <= self._began + _CLOCK_TICK
        return is_in_time and stat.S_ISREG(found.st_mode) and found.st_size > 0

    def _copy(self, path: str) -> None:
        self._is_copying = True
        try:
            self._copies[path] = keep_copy_unless_large(path)
        except OSError as error:
            self._warn_once(
                f"copy {path}",
                f"a restarted environment overwrites {path}, and no copy is kept: {error}. "
                "Open it to append, or put env_context().restarts in its name.",
            )
        finally:
            self._is_copying = False

    def drop_needless_copies(self, is_at_end: bool) -> None:
        """Delete each copy whose file was written again with the same content, as a scene file is at each build."""
        filecmp.clear_cache()
        for path, copy in list(self._copies.items()):
            if path in self._updated and not is_at_end:
                continue
            with suppress(OSError):
                if copy and filecmp.cmp(path, copy, shallow=False):
                    self._written_at_once.add(copy)  # Deleting it is no reason for a warning.
                    os.unlink(copy)
                    del self._copies[path]
