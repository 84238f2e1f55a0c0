"""Remembers what ``file_guard.py`` has kept from a file, since the code that wrote it may read it back.

A top level may use one scratch file for several things in turn. The real file then holds only the trainer's last.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

_MOST_FILES = 32  # Each takes a descriptor, so only the latest are remembered.
_CHUNK = 1 << 20
# Such files are read through Python's ``open``, if at all. Any other may be read by a native library, unseen.
_READ_BY_PYTHON = (".json", ".yaml", ".yml", ".toml", ".pkl", ".pickle", ".log")
_READ_BY_SIMULATORS = (".xml", ".mjcf", ".urdf", ".sdf", ".obj", ".stl", ".wad", ".sumocfg")


class DroppedWrites:
    """Holds the scratch files that stand for overwritten ones. The guard must be off while a method runs."""

    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        self._warn_once = warn_once
        self._scratch: dict[str, IO[bytes]] = {}  # These go by the real file's path.

    def __contains__(self, path: Any) -> bool:
        return _key(path) in self._scratch

    def stand_in(self, path: Any, overwrites: bool) -> int:
        """Return the descriptor of a scratch file, which takes the writes that are meant for this one."""
        key = _key(path)
        if overwrites:
            if key in self._scratch and not key.endswith(_READ_BY_PYTHON):
                self.warn_if_stale(key)
            self.forget(key)
            self._scratch[key] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (``forget`` closes it.)
        if key not in self._scratch:  # This only appends, as the trainer has done to the real file.
            with tempfile.TemporaryFile() as unread:
                return os.dup(unread.fileno())
        if len(self._scratch) > _MOST_FILES:
            self.forget(next(iter(self._scratch)))
        self._scratch[key].seek(0, os.SEEK_END)
        return os.dup(self._scratch[key].fileno())

    def rename(self, source: Any, target: Any) -> None:
        """Have the code find under a new name what it would have found under the old one."""
        if source in self:
            scratch = self._scratch.pop(_key(source))
            self.forget(target)
            self._scratch[_key(target)] = scratch
        elif os.path.isfile(source) and not os.path.exists(target):  # Otherwise the trainer's renamed file is there.
            with open(source, "rb") as real, open(self.stand_in(target, overwrites=True), "wb") as copy:
                shutil.copyfileobj(real, copy)

    def warn_if_stale(self, path: Any) -> None:
        """Warn if the real file lacks what was written to it here, and may have been read."""
        key = _key(path)
        if os.fstat(self._scratch[key].fileno()).st_size and self.differs(key):
            self._warn_once(
                f"stale {key}",
                f"a top level writes {key}, which the trainer has overwritten since. A worker runs that top level "
                "again, but may not change the file, so a library such as MuJoCo that reads it there gets what the "
                "trainer wrote last. If one does, give each version a name of its own, or write it inside the factory.",
            )

    def read_back(self, path: Any) -> int | None:
        """Return a descriptor from which to read what was written, or None if the real file has the same."""
        key = _key(path)
        if not self.differs(key):
            return None
        with tempfile.TemporaryFile(buffering=0) as copy:
            with _from_the_start(self._scratch[key]) as scratch:
                shutil.copyfileobj(scratch, copy)
            copy.seek(0)
            return os.dup(copy.fileno())

    def close(self) -> None:
        """Forget all files. A simulator's is taken to have been read."""
        for key in list(self._scratch):
            if key.endswith(_READ_BY_SIMULATORS):
                self.warn_if_stale(key)
            self.forget(key)

    def differs(self, key: str) -> bool:
        """Return whether the real file, given by its absolute path, differs from what was written here."""
        try:
            with _from_the_start(self._scratch[key]) as scratch, open(key, "rb") as real:
                while chunk := scratch.read(_CHUNK):
                    if chunk != real.read(len(chunk)):
                        return True
                return bool(real.read(1))
        except FileNotFoundError:  # The trainer has removed it meanwhile.
            return True

    def forget(self, path: Any) -> None:
        """Let go of what was written to this file, if anything was."""
        if path in self:
            self._scratch.pop(_key(path)).close()


@contextmanager
def _from_the_start(scratch: IO[bytes]) -> Iterator[IO[bytes]]:
    """Rewind a scratch file for a while. A writer that is still open shares its position."""
    position = scratch.tell()
    scratch.seek(0)
    try:
        yield scratch
    finally:
        scratch.seek(position)


def _key(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))
