"""Warns if a restarted worker reads a file that has been edited since the first workers read theirs.

People edit a configuration file for their next run while this one is still going. An environment that crashes after
that would go on with the next run's settings. The worker notes what it reads, and the trainer compares the times.
The workers of a later vector environment, as in a sweep, are checked for edited modules too.
"""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from safevec._inheritance.own_modules import is_own

_OF_THE_SYSTEM = ("/proc/", "/sys/")  # Such a file's time is that of the first look at it.
_CODE = (".py", ".pyc")  # The user's modules have a warning of their own.
_MOST_SHOWN = 3


class _Version(NamedTuple):
    """The version of a module that the trainer is taken to have."""

    spec: Any  # This is the module's ``__spec__`` in the trainer, which a reload replaces.
    changed_at: int  # The first worker that imported the module has found this time on its file.


_trainers_versions: dict[str, _Version] = {}  # These go by the file's path.


def edited_module_warnings(trainers_files: Mapping[str, str], workers_times: Mapping[str, int]) -> Iterator[str]:
    """Yield a warning for each module that a new worker has in a later version than the trainer."""
    for name, path in trainers_files.items():
        if path not in workers_times:
            continue
        spec = getattr(sys.modules.get(name), "__spec__", None)
        version = _trainers_versions.get(path)
        if version is None or version.spec is not spec:
            _trainers_versions[path] = _Version(spec, workers_times[path])
        elif version.changed_at != workers_times[path]:
            yield (
                f"{path} has changed on disk since the trainer imported it. These workers run the new code, and "
                "earlier ones ran the old. To edit a project while it trains, start the run from a copy of it."
            )


class FilesRead(NamedTuple):
    """A restarted worker's message with the files that it has read, and the time at which each last changed."""

    times: dict[str, float]

    def warning(self, since: float) -> str:
        """Return a warning for the files that have changed after this time, or "" if none has."""
        edited = sorted(path for path, changed_at in self.times.items() if changed_at > since)
        if not edited:
            return ""
        return (
            f"a restarted worker has read {', '.join(edited[:_MOST_SHOWN])}, which changed on disk after the start. So "
            "its environments may differ from the others. If they must not, read such a file once in the script's main "
            "block, and give the factory its content."
        )


class ReadWatch:
    """Notes the files that a worker reads while it starts.

    It does nothing in a first process, since an audit hook can never be removed and slows the process a little.
    """

    def __init__(self, is_restart: bool) -> None:
        self.found = FilesRead({})
        self._is_watching = False
        self._read: set[str] = set()
        self._written: set[str] = set()
        if is_restart:
            sys.addaudithook(self._audit)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note the files that are read in this ``with`` block, apart from those that were made for this process."""
        began = time.time()
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False
        for path in filter(_may_hold_settings, self._read - self._written):
            with suppress(OSError, ValueError):
                changed_at = _changed_at(path)
                # A newer file was written by native code, or by a program that an environment has just started.
                if os.path.isfile(path) and changed_at < began:
                    self.found.times[path] = changed_at
        self._read.clear()

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_watching or event != "open":
            return
        file, _, flags = arguments
        with suppress(OSError, TypeError):  # This may be a descriptor, or the working directory may be gone.
            path = os.path.abspath(os.fsdecode(file))
            is_written = flags & (os.O_WRONLY | os.O_RDWR)
            (self._written if is_written else self._read).add(path)


def _changed_at(path: str) -> float:
    """Return when this path got its present content, whether by a write, a rename or a new link.

    A file keeps its time of modification through a rename or ``shutil.copy2``. Its time of change is then new, except
    on Windows.
    """
    file = os.stat(path)
    return max(file.st_mtime, file.st_ctime, os.lstat(path).st_ctime)


def _may_hold_settings(path: str) -> bool:
    is_code = path.endswith(_CODE) or "__pycache__" in path
    return is_own(path) and not is_code and not path.startswith(_OF_THE_SYSTEM)
