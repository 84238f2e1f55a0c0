"""Decides whether a memory map is of a real file, or of the scratch file that stands for it.

A map is how processes share data, and it outlasts the top level that makes it. So it is of the real file, unless the
top level could harm that file through it.
"""

import mmap
import os
from collections.abc import Callable

from safevec._inheritance.rerun.dropped_writes import DroppedWrites
from safevec._inheritance.rerun.open_files import OpenFiles, reopen


class MemoryMaps:
    """``is_repeating`` says whether the script's own statement is running. The guard must be off in ``before_map``."""

    def __init__(self, dropped: DroppedWrites, open_files: OpenFiles, is_repeating: Callable[[], bool]) -> None:
        self._dropped = dropped
        self._open_files = open_files
        self._is_repeating = is_repeating

    def before_map(self, fd: int, access: int) -> None:
        """Make a descriptor that is about to be mapped lead to the real file, if that is safe."""
        path = self._open_files.real_path_of(fd)
        if path is None or path not in self._dropped:
            return
        if access in (mmap.ACCESS_READ, mmap.ACCESS_COPY):
            self._dropped.warn_if_stale(path)
            if os.path.getsize(path) == os.fstat(fd).st_size:
                _lead_to(path, fd, os.O_RDONLY)
        elif self._is_repeating():
            return  # The script's writes would be made a second time.
        elif self._dropped.differs(path):
            self._open_files.warn_of_dropped_writes(path)
        else:  # The trainer has run the same code, and has left the file just so.
            _lead_to(path, fd, os.O_RDWR)


def _lead_to(path: str, fd: int, flags: int) -> None:
    position = os.lseek(fd, 0, os.SEEK_CUR)
    reopen(fd, path, flags)
    os.lseek(fd, position, os.SEEK_SET)
