"""Hides the files that a top level believes it has removed, since ``file_guard.py`` has only pretended that.

A top level may clear a cache, and then fill it ``if not os.path.exists(...)``. It must take the same branch in a worker
as in the trainer. A file is hidden only until something writes it again, which the file's time shows for native code.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from os import listdir as real_listdir  # The guard replaces the functions in ``os``.
from os import stat as real_stat
from typing import Any, NamedTuple


class Version(NamedTuple):
    """A folder's entry as it is now, by whatever path it is reached. A hard link to its file is another entry."""

    folder: tuple[int, int]  # This is the folder's device and its inode.
    name: str
    modified: int | None  # A folder has None, since other workers may change its time.


class RemovedFiles:
    """Knows which files are hidden. A method that takes ``real`` stands for that function of ``os`` or ``os.path``."""

    def __init__(self, applies: Callable[[], bool]) -> None:
        self._applies = applies
        self._hidden: set[Version] = set()

    def hide(self, path: Any, dir_fd: int | None = None) -> None:
        """Hide a file, or a folder with all that is in it."""
        if self._applies():
            self._hidden.update(_versions_under(path, dir_fd))

    def show(self, path: Any, dir_fd: int | None = None) -> None:
        """Show a file or a folder that has been made again. What was in the folder stays hidden."""
        if self._hidden and not isinstance(path, int):
            self._hidden.discard(version_of(path, dir_fd))

    def show_with_content(self, path: Any, dir_fd: int | None = None) -> None:
        """Show a file, or a folder with all that is in it."""
        self._hidden.difference_update(_versions_under(path, dir_fd))

    def show_all(self) -> None:
        """Go back to what the trainer has left, since it is not known which files the top level would have made."""
        self._hidden.clear()

    def is_hidden(self, path: Any, dir_fd: int | None = None) -> bool:
        """Return whether this is hidden. A folder is not, if native code has written into it."""
        if not self._hidden or isinstance(path, int) or version_of(path, dir_fd) not in self._hidden:
            return False
        return self._hidden.issuperset(_versions_under(path, dir_fd))

    def require_shown(self, path: Any, dir_fd: int | None = None) -> None:
        """Raise the error for a missing file, if this one is hidden."""
        if self.is_hidden(path, dir_fd):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))

    def stat(self, real: Any, path: Any, **settings: Any) -> Any:
        """Find no hidden file."""
        self.require_shown(path, settings.get("dir_fd"))
        return real(path, **settings)

    def exists(self, real: Any, path: Any) -> bool:
        """Find no hidden file. On Windows, the tests in ``os.path`` do not call ``os.stat``."""
        return real(path) and not self.is_hidden(path)

    def listdir(self, real: Any, path: Any = None) -> list[Any]:
        """List no hidden file."""
        return [name for name in real(path) if not self._is_hidden_in(path, name)]

    def scandir(self, real: Any, path: Any = None) -> Any:
        """List no hidden file."""
        if not self._hidden:
            return real(path)
        with real(path) as entries:
            return _Entries([entry for entry in entries if not self._is_hidden_in(path, entry.name)])

    def _is_hidden_in(self, folder: Any, name: Any) -> bool:
        if isinstance(folder, int):
            return self.is_hidden(name, dir_fd=folder)
        return self.is_hidden(name if folder is None else os.path.join(folder, name))


class _Entries(AbstractContextManager["_Entries"], Iterator[Any]):
    """Can be used as the result of ``os.scandir`` can."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Give no more entries."""
        self._entries = iter(())


def version_of(path: Any, dir_fd: int | None) -> Version | None:
    """Return the entry at this path, or None if there is none."""
    try:
        parent, name = os.path.split(os.path.normpath(os.fsdecode(path)))
        folder = real_stat(parent or os.curdir, dir_fd=dir_fd)
        found = real_stat(path, dir_fd=dir_fd, follow_symlinks=False)
    except (OSError, ValueError):
        return None
    modified = None if stat.S_ISDIR(found.st_mode) else found.st_mtime_ns
    return Version((folder.st_dev, folder.st_ino), os.path.normcase(name), modified)


def _versions_under(path: Any, dir_fd: int | None) -> Iterator[Version]:
    """Yield the version of this file or folder, and of all that is in it."""
    version = version_of(path, dir_fd)
    if version is None:
        return
    yield version
    # ``rmtree`` names a folder by another's descriptor, and visits what is in it by itself.
    if version.modified is None and dir_fd is None:
        with suppress(OSError):
            for name in real_listdir(path):
                yield from _versions_under(os.path.join(path, name), None)
