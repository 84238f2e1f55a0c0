"""POSIX: what Python's ``mmap`` cannot do by itself.

Each function replaces the pages under an anonymous ``mmap`` object. That object then owns only the addresses, and
unmaps whatever lies there when it goes.
"""

import ctypes
import functools
import mmap
import os
from typing import Any

_MAP_FIXED = 0x10
_MREMAP_TO_ADDRESS = 3  # This is MREMAP_MAYMOVE | MREMAP_FIXED.


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_long] * 6
    libc.mmap.restype = ctypes.c_long
    return libc


def map_file(fd: int, offset: int, size: int, is_shared: bool) -> mmap.mmap:
    """Map part of a file. Unlike Python's own way, this keeps no descriptor, and on macOS flushes nothing to disk."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    flags = mmap.MAP_SHARED if is_shared else mmap.MAP_PRIVATE
    _checked(_libc().mmap(_address(memory), size, _read_write(), flags | _MAP_FIXED, fd, offset))
    return memory


def make_private(memory: mmap.mmap, content: Any) -> None:
    """On Linux, put private pages with this content under a mapping in one step, which no reader notices."""
    size = len(memory)
    pages = _checked(_libc().mmap(0, size, _read_write(), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
    memoryview((ctypes.c_char * size).from_address(pages)).cast("B")[:] = content
    mremap = _libc().mremap
    mremap.argtypes = [ctypes.c_long] * 5
    mremap.restype = ctypes.c_long
    _checked(mremap(pages, size, size, _MREMAP_TO_ADDRESS, _address(memory)))


def _read_write() -> int:
    return mmap.PROT_READ | mmap.PROT_WRITE


def _address(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _checked(address: int) -> int:
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address
