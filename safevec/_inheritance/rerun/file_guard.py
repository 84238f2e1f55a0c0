"""While it is on, Python code cannot delete, truncate or replace a file that was there before.

The usual functions pretend to succeed, so that the code after them still runs. Any other way is refused by an audit
hook, except that an environment's module may overwrite a file once a copy is kept: refusing that would end the run.
Native code and other programs are out of reach. ``dropped_writes.py`` keeps what was held back,
``removed_files.py`` hides what was to be removed, ``new_files.py`` warns of the files that are really made, and
``open_files.py`` looks after those that stay open.
"""

import builtins
import functools
import io
import operator
import os
import pathlib
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os import stat as real_stat  # The guard's own ``os.stat`` finds no removed file.
from typing import Any

import numpy as np

from safevec._inheritance.rerun.copies import keep_copy_unless_large
from safevec._inheritance.rerun.dropped_writes import DroppedWrites
from safevec._inheritance.rerun.memory_maps import MemoryMaps
from safevec._inheritance.rerun.native_writers import copy_files_through_python
from safevec._inheritance.rerun.new_files import NewFiles
from safevec._inheritance.rerun.open_files import OpenFiles, identity
from safevec._inheritance.rerun.questions import only_asks_git
from safevec._inheritance.rerun.removed_files import RemovedFiles, Version, version_of

_WRITING = os.O_WRONLY | os.O_RDWR
_COMPRESSED = (".gz", ".bz2", ".xz", ".lzma")  # numpy compresses a file with such a name.


class RefusedError(PermissionError):
    """Code has tried to change an old file in a way that cannot be pretended."""

    pass


class _Guard:
    """One stretch of protection. A file is *old* unless it was created during this stretch.

    Each method stands for the function of its name, and is given the real one first.
    """

    def __init__(
        self,
        warn_once: Callable[[str, str], None],
        is_first_worker: bool,
        is_rerunning: Callable[[], bool],
        is_repeating: Callable[[], bool],
    ) -> None:
        self.active = True
        self.removed = RemovedFiles(is_rerunning)
        self._is_first_worker = is_first_worker
        self._is_rerunning = is_rerunning
        self._is_repeating = is_repeating
        self._warn_once = warn_once
        self._created: set[tuple[int, int]] = set()
        # These links and pipes are new. They go by their names, since the file that a link leads to may be old.
        self._entries: set[Version | None] = set()
        self.open_files = OpenFiles(warn_once)
        self._dropped = DroppedWrites(warn_once)
        self._new_files = NewFiles(is_repeating, warn_once)
        self._maps = MemoryMaps(self._dropped, self.open_files, is_repeating)
        self._trusted = False

    def is_old(self, path: Any, dir_fd: int | None = None, follow: bool = False) -> bool:
        """Return whether this exists, and was not created under this guard.

        With ``follow``, a link stands for its file, and only a regular file counts.
        """
        try:
            if "__pycache__" in str(path):
                return False
            found = os.fstat(path) if isinstance(path, int) else real_stat(path, dir_fd=dir_fd, follow_symlinks=follow)
        except (OSError, ValueError):
            return False
        if not follow and self._is_new_entry(path, dir_fd):
            return False
        return identity(found) not in self._created and (not follow or stat.S_ISREG(found.st_mode))

    def _is_new_entry(self, path: Any, dir_fd: int | None) -> bool:
        entry = version_of(path, dir_fd) if self._entries and not isinstance(path, int) else None
        return entry is not None and entry in self._entries

    def _note_created(self, path: Any, dir_fd: int | None = None) -> None:
        self._created.add(identity(os.stat(path) if isinstance(path, int) else os.stat(path, dir_fd=dir_fd)))

    def os_open(self, real: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        """Open a scratch file in place of an old one that would be truncated or appended to."""
        if not flags & _WRITING:
            return real(path, flags, mode, dir_fd=dir_fd)
        if not self.is_old(path, dir_fd, follow=True):
            fd = real(path, flags, mode, dir_fd=dir_fd)
            self._note_created(fd)
            if dir_fd is None and os.path.isfile(path):
                self._new_files.note_created(path)
            return fd
        overwrites = bool(flags & os.O_TRUNC) or self.removed.is_hidden(path, dir_fd)
        self.removed.show(path, dir_fd)
        if flags & (os.O_TRUNC | os.O_APPEND) and os.stat(path, dir_fd=dir_fd).st_size:
            return self._stand_in(path, overwrites)
        self._trusted = True  # This may be a lock file, which must be the real one.
        try:
            return real(path, flags & ~os.O_TRUNC, mode, dir_fd=dir_fd)
        finally:
            self._trusted = False

    def open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Open a scratch file in place of an old one.

        To update a file that the code has not written, open the real one with writing off. It has the update already.
        """
        if isinstance(file, int):
            return real(file, mode, *args, **kwargs)
        if not set(mode) & set("wax"):  # Only these modes create a file, so any other needs it to be there.
            self.removed.require_shown(file)
        if not set(mode) & set("wax+"):
            return self._open_to_read(real, file, mode, *args, **kwargs)
        if not self.is_old(file, follow=True):
            opened = real(file, mode, *args, **kwargs)
            self._note_created(opened.fileno())
            if os.path.isfile(file):  # It may be a device, or the folder of a file that has no name.
                self._new_files.note_created(file)
            return opened
        overwrites = "w" in mode or self.removed.is_hidden(file)
        self.removed.show(file)
        if mode in ("a", "at") and not overwrites and self._may_append_to(file):
            return real(file, mode, *args, **kwargs)
        self._trusted = True
        try:
            if "r" in mode and file not in self._dropped:
                opened = real(file, mode, *args, **kwargs)
                self.open_files.mute(opened)
            else:
                kwargs["opener"] = lambda path, flags: self._stand_in(path, overwrites)
                opened = real(file, mode, *args, **kwargs)
                if "r" in mode:
                    opened.seek(0)
            self.open_files.note_opened(opened, mode)
            return opened
        finally:
            self._trusted = False

    def _may_append_to(self, file: Any) -> bool:
        """Return whether these lines are the worker's own, as when an environment's module notes the seed of its map.

        A restart adds none, since a table would get its heading again in the middle.
        """
        return self._is_first_worker and not self._is_repeating() and file not in self._dropped

    def _open_to_read(self, real: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        """Give the code back what it has written to this file, though that was dropped."""
        if file not in self._dropped:
            return real(file, *args, **kwargs)
        with self._paused():
            fd = self._dropped.read_back(file)
            if fd is not None:
                kwargs["opener"] = lambda path, flags: fd
                self.open_files.note_read_back(fd, file)
            return real(file, *args, **kwargs)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self.active = False
        try:
            yield
        finally:
            self.active = True

    def _stand_in(self, path: Any, overwrites: bool) -> int:
        with self._paused():
            fd = self._dropped.stand_in(path, overwrites)
        self.open_files.note_redirected(fd, path)
        self._note_created(fd)
        return fd

    def remove(self, real: Any, path: Any, *, dir_fd: int | None = None) -> None:
        """Remove only what is new."""
        if dir_fd is None and not self.is_old(path):
            self._dropped.forget(path)
        if self.is_old(path, dir_fd):
            self.removed.hide(path, dir_fd)
        else:
            with suppress(FileNotFoundError):  # The trainer's run has removed it.
                real(path, dir_fd=dir_fd)

    def rename(self, real: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        """Rename only what is new. If that would replace an old file, the new one is dropped."""
        self.removed.show_with_content(dst, dst_dir_fd)
        if self.is_old(src, src_dir_fd):
            if src_dir_fd is None and dst_dir_fd is None:
                with self._paused():
                    self._dropped.rename(src, dst)
            self.removed.hide(src, src_dir_fd)
            return
        with suppress(FileNotFoundError):
            if not self.is_old(dst, dst_dir_fd):
                is_link = self._is_new_entry(src, src_dir_fd)
                real(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
                self._new_files.note_created(dst)
                if is_link:
                    self._entries.add(version_of(dst, dst_dir_fd))
            elif os.path.islink(src):
                os.remove(src)
            elif os.path.isfile(src):
                with open(src, "rb") as new, open(self._stand_in(dst, overwrites=True), "wb") as stand_in:
                    shutil.copyfileobj(new, stand_in)
                os.remove(src)
            elif os.path.isdir(src):
                shutil.rmtree(src, ignore_errors=True)  # Another worker may be filling it just now.

    def truncate(self, real: Any, path: Any, length: int) -> None:
        """Truncate only what is new."""
        if not self.is_old(path, follow=True):
            real(path, length)

    def mkdir(self, real: Any, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        """Make a folder, unless it is an old one, which the code may believe that it has removed."""
        self.removed.show(path, dir_fd)
        if not (self.is_old(path, dir_fd) and os.path.isdir(path)):
            real(path, mode, dir_fd=dir_fd)
            self._note_created(path, dir_fd)
            if dir_fd is None:
                self._new_files.note_created(path)

    def link(self, real: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        """Make a link, unless an old one is there."""
        dir_fd = kwargs.get("dir_fd", kwargs.get("dst_dir_fd"))
        self._make_entry(functools.partial(real, src, dst, *args, **kwargs), dst, dir_fd)

    def mkfifo(self, real: Any, path: Any, mode: int = 0o666, *, dir_fd: int | None = None) -> None:
        """Make a named pipe, unless an old one is there."""
        self._make_entry(functools.partial(real, path, mode, dir_fd=dir_fd), path, dir_fd)

    def _make_entry(self, make: Callable[[], None], path: Any, dir_fd: int | None) -> None:
        """The code may believe that it has removed an old entry, so one that is there is no error."""
        self.removed.show(path, dir_fd)
        if self.is_old(path, dir_fd):
            return
        with suppress(FileExistsError):  # Another worker has just made it.
            make()
            self._entries.add(version_of(path, dir_fd))
            if dir_fd is None:
                self._new_files.note_created(path)

    def change_status(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """Change the mode or the time only of what is new. ``Path.touch`` sets the time to make a file."""
        self.removed.show(path, kwargs.get("dir_fd"))
        is_link = self._is_new_entry(path, kwargs.get("dir_fd"))
        if not is_link and not self.is_old(path, kwargs.get("dir_fd")):  # A new link may lead to an old file.
            real(path, *args, **kwargs)

    def savetxt(self, real: Any, fname: Any, *args: Any, **kwargs: Any) -> None:
        """Open the file as ``open`` does. numpy has kept the real one for this function."""
        if not isinstance(fname, str | os.PathLike):
            real(fname, *args, **kwargs)
        elif not os.fspath(fname).endswith(_COMPRESSED):
            with open(fname, "w", encoding=kwargs.get("encoding")) as file:
                real(file, *args, **kwargs)
        elif self.is_old(fname, follow=True):
            self.removed.show(fname)
        else:
            real(fname, *args, **kwargs)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Refuse a change that has come by some way other than the replaced functions."""
        if self._trusted:
            return
        if event == "mmap.__new__":
            fd, _, access, _ = arguments
            with self._paused(), suppress(OSError):  # The map may be of no file.
                self._maps.before_map(fd, access)
            return
        if event == "open":
            self._look_for_a_stale_read(arguments[0], arguments[2])
            harms = isinstance(arguments[2], int) and arguments[2] & os.O_TRUNC and not isinstance(arguments[0], int)
            harmed = harms and self.is_old(arguments[0], follow=True)
        elif event == "os.rename":
            harmed = self.is_old(arguments[0], _fd(arguments[2])) or self.is_old(arguments[1], _fd(arguments[3]))
        else:
            harmed = self.is_old(arguments[0], None if event == "os.truncate" else _fd(arguments[1]))
        if harmed and event == "open" and not self._is_rerunning():
            self._copy(os.fsdecode(arguments[0]))
        elif harmed:
            raise RefusedError(f"safevec does not let this change {arguments[0]!r} again in a worker")

    def _look_for_a_stale_read(self, path: Any, flags: Any) -> None:
        """Notice code that has kept the real ``open``, as ``np.loadtxt`` has, and so reads the trainer's file."""
        if isinstance(flags, int) and not flags & _WRITING and not isinstance(path, int) and path in self._dropped:
            with self._paused():
                self._dropped.warn_if_stale(path)

    def _copy(self, path: str) -> None:
        try:
            keep_copy_unless_large(path)
            outcome = "What was there is kept beside it, as *.before-restart-N."
        except OSError as error:
            outcome = f"No copy is kept: {error}."
        self._warn_once(
            f"copy {path}",
            f"a module overwrites {path} when a worker imports it again. {outcome} Write that file in a function that "
            "only the trainer calls.",
        )

    def end(self) -> None:
        """Stop protecting. A file that is still open, such as a log, appends to the real file from now on."""
        self.active = False
        self._dropped.close()
        with suppress(OSError):  # Another worker may remove a file meanwhile.
            self._new_files.warn_of_those_left()
        self.open_files.release()


def _fd(number: int | None) -> int | None:
    return None if number is None or number < 0 else number


_guards: list[_Guard] = []  # This has the latest guard, once there has been one.
_AUDITED = frozenset({"open", "os.remove", "os.rmdir", "os.rename", "os.truncate", "mmap.__new__"})
# For each function of ``os`` that is replaced, this has the guard's method.
_METHODS = {
    "open": "os_open",
    "mkdir": "mkdir",
    **({"mkfifo": "mkfifo"} if hasattr(os, "mkfifo") else {}),
    **dict.fromkeys(("link", "symlink"), "link"),
    **dict.fromkeys(("chmod", "utime"), "change_status"),
    **dict.fromkeys(("truncate", "ftruncate"), "truncate"),
    **dict.fromkeys(("remove", "unlink", "rmdir"), "remove"),
    **dict.fromkeys(("rename", "replace"), "rename"),
    **dict.fromkeys(("stat", "lstat"), "removed.stat"),
    **dict.fromkeys(("dup", "dup2"), "open_files.duplicate"),
    "listdir": "removed.listdir",
    "scandir": "removed.scandir",
}


def is_protecting() -> bool:
    """Return whether files are being protected."""
    return bool(_guards) and _guards[0].active


def show_removed_files() -> None:
    """Stop hiding files, since a program or a statement that was cut short may have been meant to make them again."""
    if is_protecting():
        _guards[0].removed.show_all()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("subprocess.Popen", "os.system") and not only_asks_git(event, arguments):
        show_removed_files()
    if event in _AUDITED and is_protecting():
        _guards[0].audit(event, arguments)


def _guarded(real: Callable[..., Any], method: str) -> Callable[..., Any]:
    """Return the replacement for a function. A module may keep it, and afterwards it does what the real one does."""

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not _guards[0].active:
            return real(*args, **kwargs)
        return operator.attrgetter(method)(_guards[0])(real, *args, **kwargs)

    # A plain function would bind itself if a class kept it.
    replacement = functools.update_wrapper(functools.partial(guarded), real)
    for supporting in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):  # ``shutil`` looks at these.
        if real in supporting:
            supporting.add(replacement)
    return replacement


@contextmanager
def protecting_files(
    warn_once: Callable[[str, str], None],
    is_first_worker: bool,
    is_rerunning: Callable[[], bool],
    is_repeating: Callable[[], bool] = lambda: False,
) -> Iterator[None]:
    """Protect files for the length of a ``with`` block.

    ``is_rerunning`` says if a statement can safely be refused, and ``is_repeating`` if the trainer has done the same.
    """
    if is_protecting():
        yield
        return
    if not _guards:
        sys.addaudithook(_audit)
        copy_files_through_python()
    guard = _Guard(warn_once, is_first_worker, is_rerunning, is_repeating)
    _guards[:] = [guard]
    places: list[tuple[Any, str, str]] = [(builtins, "open", "open"), (io, "open", "open"), (np, "savetxt", "savetxt")]
    places += [(os, name, method) for name, method in _METHODS.items()]
    places += [(os.path, name, "removed.exists") for name in ("exists", "lexists", "isfile", "isdir")]
    if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10
        places += [
            (accessor, name, method) for name, method in {**_METHODS, "open": "open"}.items() if name in vars(accessor)
        ]
    originals = [getattr(holder, name) for holder, name, _ in places]
    for (holder, name, method), real in zip(places, originals, strict=True):
        setattr(holder, name, _guarded(real, method))
    try:
        yield
    finally:
        for (holder, name, _), real in zip(places, originals, strict=True):
            setattr(holder, name, real)
        guard.end()
