"""Memory that the trainer shares with its workers, and that vanishes with the last of them.

It is a memfd on Linux, which ``/dev/shm``'s size does not limit, and named sections on Windows. On macOS it is a file
that is deleted at once: shared memory proper cannot grow there. None has a name that could outlive a killed run.
"""

import ctypes
import mmap
import os
import sys
from typing import Any

from safevec._system.host import available_memory, portable, system_call

Bytes = bytes | bytearray | memoryview
_CLOSE_ON_EXEC = 1

if sys.platform == "win32":
    from safevec._system.named_memory import NamedMemory

    SharedFile = NamedMemory
else:

    class SharedFile:
        """A growable region. It reaches a worker as an argument of that worker's start."""

        def __init__(self, fd: int, on_disk: bool = False) -> None:
            self.fd, self._on_disk = fd, on_disk

        @classmethod
        def create(cls, purpose: str) -> "SharedFile":
            # Not ``os.memfd_create``, which conda's Python lacks: it is built against an old C library.
            number = None if portable() else system_call("memfd_create")
            if number is not None:
                name = f"safevec-{purpose}".encode()
                if (fd := ctypes.CDLL(None).syscall(ctypes.c_long(number), name, _CLOSE_ON_EXEC)) >= 0:
                    return cls(fd)
            import tempfile

            fd, path = tempfile.mkstemp(prefix=f"safevec-{purpose}-")
            os.unlink(path)
            return cls(fd, on_disk=True)

        def room(self) -> float:
            """How many more bytes can be written to. One more would be a fatal signal, and no error."""
            if not self._on_disk:
                return available_memory()
            disk = os.fstatvfs(self.fd)
            return disk.f_bavail * disk.f_frsize

        def resize(self, size: int) -> None:
            os.ftruncate(self.fd, size)

        def map(self, size: int) -> mmap.mmap:
            if os.fstat(self.fd).st_size < size:
                self.resize(size)
            return mmap.mmap(self.fd, size)

        def map_private(self, size: int) -> mmap.mmap:
            """A page is shared until it is written to."""
            return mmap.mmap(self.fd, size, access=mmap.ACCESS_COPY)

        def write(self, offset: int, data: Bytes) -> None:
            written = os.pwrite(self.fd, data, offset)
            while written < len(data):
                written += os.pwrite(self.fd, memoryview(data)[written:], offset + written)

        def read_into(self, offset: int, into: memoryview) -> None:
            """What lies past the end of the file is left as it is."""
            while into and (count := _read_at(self.fd, into, offset)):
                offset, into = offset + count, into[count:]

        def close(self) -> None:
            fd, self.fd = self.fd, -1
            if fd >= 0:
                os.close(fd)

        def __reduce__(self) -> tuple[Any, ...]:
            from multiprocess.reduction import DupFd

            return _inherit, (DupFd(self.fd),)

    def _inherit(handle: Any) -> SharedFile:
        return SharedFile(handle.detach())

    def _read_at(fd: int, into: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):  # not before macOS 11
            return os.preadv(fd, [into], offset)
        data = os.pread(fd, min(len(into), 1 << 30), offset)
        into[: len(data)] = data
        return len(data)
