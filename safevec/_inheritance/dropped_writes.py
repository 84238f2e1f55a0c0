"""Remembers what ``file_guard.py`` has kept from a file, since the code that wrote it may read it back.

A top level may use one scratch file for several things in turn. The real file then holds only the trainer's last.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from typing import IO, Any

_MOST_FILES = 32  # Each takes a descriptor, so only the latest are remembered.
_CHUNK = 1 << 20


class DroppedWrites:
    """Holds the scratch files that stand for overwritten ones. The guard must be off while a method runs."""

    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        self._warn_once = warn_once
        self._scratch: dict[str, IO[bytes]] = {}  # These go by the real file's path.
        self._read_back: set[str] = set()

    def __contains__(self, path: Any) -> bool:
        return _key(path) in self._scratch

    def stand_in(self, path: Any, overwrites: bool) -> int:
        """Return the descriptor of a new scratch file, which takes the writes that are meant for this one."""
        key = _key(path)
        if overwrites and key in self._scratch and key not in self._read_back and self._differs(key):
            self._warn_once(
                f"rewritten {key}",
                f"a top level writes {key} several times. A worker runs it again, but may not change that file, so a "
                "native library that reads it there gets what the trainer wrote last. If one does, give each version "
                "a name of its own.",
            )
        self._forget(key)
        scratch = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (``_forget`` closes it.)
        self._scratch[key] = scratch
        fd = os.dup(scratch.fileno())
        if not overwrites:  # It lacks what was in the file before.
            self._forget(key)
        if len(self._scratch) > _MOST_FILES:
            self._forget(next(iter(self._scratch)))
        return fd

    def read_back(self, path: Any) -> int | None:
        """Return a descriptor from which to read what was written, or None if the real file has the same."""
        key = _key(path)
        self._read_back.add(key)
        if not self._differs(key):
            return None
        with tempfile.TemporaryFile(buffering=0) as copy:
            self._scratch[key].seek(0)
            shutil.copyfileobj(self._scratch[key], copy)
            copy.seek(0)
            return os.dup(copy.fileno())

    def close(self) -> None:
        """Forget all files."""
        for key in list(self._scratch):
            self._forget(key)

    def _differs(self, key: str) -> bool:
        scratch = self._scratch[key]
        scratch.seek(0)
        try:
            with open(key, "rb") as real:
                while chunk := scratch.read(_CHUNK):
                    if chunk != real.read(len(chunk)):
                        return True
                return bool(real.read(1))
        except FileNotFoundError:  # The trainer has removed it meanwhile.
            return True
        finally:
            scratch.seek(0, os.SEEK_END)  # A writer that is still open shares this position.

    def _forget(self, key: str) -> None:
        self._read_back.discard(key)
        if key in self._scratch:
            self._scratch.pop(key).close()


def _key(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))
