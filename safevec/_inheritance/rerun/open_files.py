"""Looks after the files that a top level has opened for writing, and that are still open when its protection ends.

Such a file, say a log, has been writing to a scratch file. From then on it writes to the real one, unless that would
ruin it.
"""

import gc
import io
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from os import open as real_open  # The guard replaces the functions in ``os``.
from typing import Any, NamedTuple

_TEXT = (".log", ".out", ".txt", ".csv", ".tsv", ".jsonl")


class _Redirected(NamedTuple):
    """A descriptor that leads to a scratch file."""

    path: str  # This is the real file's.
    scratch: tuple[int, int]  # This is the scratch file's device and its inode.
    is_for_writing: bool


class OpenFiles:
    """Remembers the old files that are opened for writing under one guard."""

    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        self._warn_once = warn_once
        self._modes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._redirected: dict[int, _Redirected] = {}
        self._muted: weakref.WeakSet[Any] = weakref.WeakSet()

    def note_opened(self, file: Any, mode: str) -> None:
        """Note a file object."""
        self._modes[file] = mode

    def note_redirected(self, fd: int, path: Any) -> None:
        """Note that this descriptor takes the writes that are meant for the file at ``path``."""
        self._redirected[fd] = _Redirected(os.path.abspath(path), identity(os.fstat(fd)), is_for_writing=True)

    def note_read_back(self, fd: int, path: Any) -> None:
        """Note that this descriptor reads a copy of what was written for the file at ``path``."""
        self._redirected[fd] = _Redirected(os.path.abspath(path), identity(os.fstat(fd)), is_for_writing=False)

    def real_path_of(self, fd: int) -> str | None:
        """Return the path of the file that this descriptor stands for, or None if it leads to no scratch file."""
        return self._redirected[fd].path if self._is_redirected(fd) else None

    def duplicate(self, real: Any, fd: int, *args: Any, **kwargs: Any) -> int:
        """Stand for ``os.dup`` and ``os.dup2``, by which a top level may send all of its output to a log."""
        duplicate: int = real(fd, *args, **kwargs)
        if self._is_redirected(fd):
            self._redirected[duplicate] = self._redirected[fd]
        return duplicate

    def mute(self, file: Any) -> None:
        """Turn off the writes to a real file. The replacements take the same arguments as the methods."""
        file.write = len
        file.writelines = list
        file.truncate = lambda size=0: size
        self._muted.add(file)

    def release(self) -> None:
        """Let the files that are still open write to the real ones."""
        files = {file: mode for file, mode in self._modes.items() if not file.closed}
        for file, mode in files.items():
            if _may_be_an_archive(file, mode):
                self._keep_muted(file)
            elif file in self._muted:
                del file.write, file.writelines, file.truncate
            elif "a" not in mode and self._is_redirected(file.fileno()):
                path = self._redirected[file.fileno()].path
                before_the_next_seek(file, partial(reopen, file.fileno(), path, os.O_RDWR))
        writers = {fd: each.path for fd, each in self._redirected.items() if each.is_for_writing}
        still_open = {fd: path for fd, path in writers.items() if self._is_redirected(fd)}
        for file in _file_objects_of(still_open):
            file.flush()
        for fd, path in still_open.items():
            reopen(fd, path, os.O_RDWR | os.O_APPEND)

    def _is_redirected(self, fd: int) -> bool:
        """Return False if the descriptor has been closed, or now stands for another file."""
        with suppress(OSError):
            return fd in self._redirected and identity(os.fstat(fd)) == self._redirected[fd].scratch
        return False

    def _keep_muted(self, file: Any) -> None:
        self._redirected.pop(file.fileno(), None)
        path = file.name

        def drop(data: Any) -> int:
            if not sys.is_finalizing():
                self.warn_of_dropped_writes(path)
            return memoryview(data).nbytes

        file.write = drop

    def warn_of_dropped_writes(self, path: Any) -> None:
        """Warn that what an environment writes does not reach this file."""
        self._warn_once(
            f"muted {path}",
            f"what an environment writes to {path} is dropped. The script or one of its modules has opened that file "
            "in the trainer too, and two writers would ruin it. Open it in the factory, with env_context().index in "
            "its name.",
        )


def identity(found: os.stat_result) -> tuple[int, int]:
    """Return what tells a file from all others, by whatever path it is reached."""
    return found.st_dev, found.st_ino


def _may_be_an_archive(file: Any, mode: str) -> bool:
    """Return whether this may write a trailer when it is closed, as an archive does, and so ruin the trainer's file.

    A binary file is no archive if it was opened to append, and has no header that was dropped. Nor is text, which
    ``codecs.open`` writes as bytes.
    """
    if "b" not in mode or str(file.name).endswith(_TEXT):
        return False
    return "a" not in mode or "+" in mode or bool(file.tell())


def before_the_next_seek(file: Any, stop_appending: Callable[[], None]) -> None:
    """Have a file stop appending at its first ``seek``, since the code then means to write at that position."""
    reference = weakref.ref(file)  # The file must still be closed as soon as nothing else holds it.

    def seek(position: int, whence: int = os.SEEK_SET) -> int:
        file: Any = reference()
        if whence == os.SEEK_SET:
            del file.seek
            file.flush()
            stop_appending()
        return type(file).seek(file, position, whence)

    file.seek = seek


def reopen(fd: int, path: str, flags: int) -> None:
    """Make a descriptor lead to the real file, unless that is gone."""
    with suppress(OSError):
        real = real_open(path, flags | getattr(os, "O_BINARY", 0))  # Windows would translate each line's end again.
        os.dup2(real, fd, inheritable=os.get_inheritable(fd))
        os.close(real)


def _file_objects_of(fds: dict[int, str]) -> Iterator[Any]:
    """Yield the file objects with these descriptors, whose buffers hold what was written to the scratch files."""
    for file in gc.get_objects() if fds else ():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                if file.fileno() in fds:
                    yield file
