"""Memory that the trainer shares with its workers, and that vanishes with the last of them.

It is a memfd on Linux, which the size of ``/dev/shm`` does not limit, and named sections on Windows. On macOS it is a
file that is deleted at once, since shared memory proper cannot grow there. None has a name that could outlive a killed
run.
"""

import ctypes
import mmap
import os
import sys
from typing import Any

from safevec._system.host import available_memory, portable, system_call
from safevec._system.memory.mappings import map_file

Bytes = bytes | bytearray | memoryview
_CLOSE_ON_EXEC = 1
_PUNCH_HOLE = 3  # This is FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE.
MOST_AT_ONCE = 2**30  # macOS refuses to read or write 2 GB or more in one call.

if sys.platform == "win32":
    from safevec._system.memory.windows_sections import NamedMemory

    SharedFile = NamedMemory
else:

    class SharedFile:
        """A region that can grow. It reaches a worker as an argument of that worker's start."""

        def __init__(self, fd: int, on_disk: bool = False) -> None:
            self.fd = fd
            self._on_disk = on_disk

        @classmethod
        def create(cls, purpose: str) -> "SharedFile":
            """Return a new, empty one. ``purpose`` shows in the system's list of open files."""
            # conda's Python lacks ``os.memfd_create``, since it is built against an old C library.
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
            """Return how many more bytes can be written to a mapping.

            One more would be a fatal signal, and no error.
            """
            if not self._on_disk:
                return available_memory()
            disk = os.fstatvfs(self.fd)
            return disk.f_bavail * disk.f_frsize

        def resize(self, size: int) -> None:
            """Set the file's size."""
            os.ftruncate(self.fd, size)

        def map(self, size: int) -> mmap.mmap:
            """Map the first ``size`` bytes, and grow the file if it is shorter."""
            if os.fstat(self.fd).st_size < size:
                self.resize(size)
            return map_file(self.fd, 0, size, is_shared=True)

        def map_private(self, size: int) -> mmap.mmap:
            """Map the first ``size`` bytes so that a page is shared only until this process writes to it."""
            return map_file(self.fd, 0, size, is_shared=False)

        def allocate(self, size: int, otherwise: int) -> int:
            """Return the start of ``size`` bytes that no other call, in any process, has been given.

            All processes share the file's position, and the kernel moves that atomically. So no lock is needed, which a
            worker could die or be stopped with. The file stays dense, and within any ``ulimit -f``.
            """
            return os.lseek(self.fd, size, os.SEEK_CUR) - size

        def discard(self, offset: int, size: int) -> None:
            """Give back the memory of a range whose content is no longer needed, where the system can do that."""
            if not portable():
                ctypes.CDLL(None).fallocate(self.fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size))

        def write(self, offset: int, data: Bytes) -> None:
            """Write at an offset, and grow the file if need be."""
            rest = memoryview(data)
            while rest:
                written = os.pwrite(self.fd, rest[:MOST_AT_ONCE], offset)
                offset += written
                rest = rest[written:]

        def read_into(self, offset: int, into: memoryview) -> None:
            """Read at an offset. What would lie past the end of the file is left as it is."""
            while into and (count := _read_at(self.fd, into[:MOST_AT_ONCE], offset)):
                offset += count
                into = into[count:]

        def close(self) -> None:
            """Close the descriptor. Mappings stay valid."""
            fd = self.fd
            self.fd = -1
            if fd >= 0:
                os.close(fd)

        def __reduce__(self) -> tuple[Any, ...]:
            from multiprocess.reduction import DupFd

            return _inherit, (DupFd(self.fd),)

    def _inherit(handle: Any) -> SharedFile:
        return SharedFile(handle.detach())

    def _read_at(fd: int, into: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):  # macOS has had this only since version 11.
            return os.preadv(fd, [into], offset)
        data = os.pread(fd, len(into), offset)
        into[: len(data)] = data
        return len(data)
