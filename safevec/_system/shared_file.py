"""Memory that the trainer shares with its workers, and that vanishes with the last of them.

It is a memfd on Linux, which ``/dev/shm``'s size does not limit, and a self-deleting temporary file
elsewhere. Neither has a name that could outlive a killed run.
"""

import mmap
import os
import sys
from typing import Any

from safevec._system.host import portable

Bytes = bytes | bytearray | memoryview


class SharedFile:
    """A growable region. It reaches a worker as an argument of that worker's start."""

    def __init__(self, fd: int, path: str | None = None) -> None:
        self.fd = fd
        self._path = path

    @classmethod
    def create(cls, purpose: str) -> "SharedFile":
        if not portable() and hasattr(os, "memfd_create"):
            return cls(os.memfd_create(f"safevec-{purpose}"))
        import tempfile

        fd, path = tempfile.mkstemp(prefix=f"safevec-{purpose}-")
        if sys.platform == "win32":
            os.close(fd)
            return _open_by_name(path)
        os.unlink(path)
        return cls(fd)

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def resize(self, size: int) -> None:
        os.ftruncate(self.fd, size)

    def map(self, size: int) -> mmap.mmap:
        if self.size() < size:
            self.resize(size)
        return mmap.mmap(self.fd, size)

    def map_private(self) -> mmap.mmap:
        """All of it. A page is shared until it is written to."""
        return mmap.mmap(self.fd, self.size(), access=mmap.ACCESS_COPY)

    def write(self, offset: int, data: Bytes) -> None:
        written = _write_at(self.fd, data, offset)
        while written < len(data):
            written += _write_at(self.fd, memoryview(data)[written:], offset + written)

    def read_into(self, offset: int, into: memoryview) -> None:
        """What lies past the end of the file is left as it is."""
        while into and (count := _read_at(self.fd, into, offset)):
            offset, into = offset + count, into[count:]

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._path is not None:
            return _open_by_name, (self._path,)
        from multiprocess.reduction import DupFd

        return _inherit, (DupFd(self.fd),)


def _inherit(handle: Any) -> SharedFile:
    return SharedFile(handle.detach())


def _open_by_name(path: str) -> SharedFile:
    flags = os.O_RDWR | getattr(os, "O_BINARY", 0) | getattr(os, "O_TEMPORARY", 0)
    return SharedFile(os.open(path, flags), path)


if sys.platform == "win32":  # no positioned I/O, but each process has a file position of its own

    def _write_at(fd: int, data: Bytes, offset: int) -> int:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, data)

    def _read_at(fd: int, into: bytearray | memoryview, offset: int) -> int:
        os.lseek(fd, offset, os.SEEK_SET)
        data = os.read(fd, len(into))
        into[: len(data)] = data
        return len(data)

else:
    _write_at = os.pwrite

    def _read_at(fd: int, into: bytearray | memoryview, offset: int) -> int:
        return os.preadv(fd, [into], offset)
