"""Linux: a mapping of shared memory that can turn into private memory, at the same address and with the same content.

That lets an array on it be handed to a user as their own: it never keeps the shared file alive, and a fork never shares
it.
"""

import ctypes
import mmap
import os

from safevec._system.shared_file import SharedFile

_MAP_FIXED = 0x10
_MREMAP_TO = 3  # MAYMOVE | FIXED
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes, _libc.mremap.argtypes = [ctypes.c_long] * 6, [ctypes.c_long] * 5
_libc.mmap.restype = _libc.mremap.restype = ctypes.c_long


def map_shared(file: SharedFile, offset: int, size: int) -> mmap.mmap:
    """Python's object owns only the addresses. One that mapped the file itself would hold it open."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    _checked(_libc.mmap(_address(memory), size, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, file.fd, offset))
    return memory


def make_private(memory: mmap.mmap) -> None:
    """A copy takes the mapping's place in one step, so a thread that is reading notices nothing."""
    size = len(memory)
    copy = _checked(_libc.mmap(0, size, _READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
    ctypes.memmove(copy, _address(memory), size)
    _checked(_libc.mremap(copy, size, size, _MREMAP_TO, _address(memory)))


def _address(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _checked(address: int) -> int:
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address
