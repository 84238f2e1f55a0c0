"""Windows: shared memory in named sections, which the paging file backs, and no file of their own.

A section can neither grow nor have holes. So the mapped start is one, and what is written beyond it lies in blocks that
are made on demand. A section goes with its last handle, so whoever makes a block also puts a handle in the owner.
"""

import sys

assert sys.platform == "win32"

import _winapi
import math
import mmap
import os
import secrets
from collections.abc import Iterator
from typing import Any

_BLOCK = 1 << 21
_MOST_BLOCKS = 1 << 17


class NamedMemory:
    """Windows' ``SharedFile``, with the same methods."""

    def __init__(self, name: str, owner: int) -> None:
        self._name = name
        self._owner = owner
        self._blocks: dict[int, mmap.mmap] = {}
        self._handles: Any = None  # This is a shared table with the owner's handle of each block.

    @classmethod
    def create(cls, purpose: str) -> "NamedMemory":
        """Return a new, empty one."""
        memory = cls(f"Local\\safevec-{purpose}-{secrets.token_hex(16)}", os.getpid())
        if purpose != "status":  # A status page is only ever mapped.
            memory._handle_table()
        return memory

    def _handle_table(self) -> Any:
        if self._handles is None:
            self._handles = memoryview(mmap.mmap(-1, 4 * _MOST_BLOCKS, f"{self._name}-handles")).cast("I")
        return self._handles

    def room(self) -> float:
        """Return infinity, since a section gets all of its memory when it is made, or fails then."""
        return math.inf

    def map(self, size: int) -> mmap.mmap:
        """Map the start, which is a section of its own."""
        return mmap.mmap(-1, size, self._name)

    def map_private(self, size: int) -> bytearray:
        """Return a copy of what has been written."""
        content = bytearray(size)
        self.read_into(0, memoryview(content))
        for block in self._blocks.values():
            block.close()
        self._blocks.clear()
        return content

    def allocate(self, size: int, otherwise: int) -> int:
        """Return ``otherwise``. Only the blocks that are written to exist, so offsets may lie far apart."""
        return otherwise

    def discard(self, offset: int, size: int) -> None:
        """Do nothing, since a section cannot shrink."""

    def write(self, offset: int, data: bytes | bytearray | memoryview) -> None:
        """Write at an offset."""
        for block, inside, piece in self._pieces(offset, memoryview(data)):
            block[inside] = piece

    def read_into(self, offset: int, into: memoryview) -> None:
        """Read at an offset."""
        for block, inside, piece in self._pieces(offset, into):
            piece[:] = block[inside]

    def _pieces(self, offset: int, data: memoryview) -> Iterator[tuple[mmap.mmap, slice, memoryview]]:
        while data:
            number, start = divmod(offset, _BLOCK)
            piece = data[: _BLOCK - start]
            data = data[_BLOCK - start :]
            yield self._blocks.get(number) or self._open(number), slice(start, start + len(piece)), piece
            offset += len(piece)

    def _open(self, number: int) -> mmap.mmap:
        """Open a block, and make sure that the owner has a handle, so that it outlives this process."""
        name = f"{self._name}-{number}"
        handles = self._handle_table()
        block = mmap.mmap(-1, _BLOCK, name)
        self._blocks[number] = block
        if not handles[number]:
            section = _winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, name)
            owner = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, self._owner)
            try:
                how = _winapi.DUPLICATE_SAME_ACCESS | _winapi.DUPLICATE_CLOSE_SOURCE
                handles[number] = _winapi.DuplicateHandle(_winapi.GetCurrentProcess(), section, owner, 0, False, how)
            finally:
                _winapi.CloseHandle(owner)
        return block

    def close(self) -> None:
        """Let go of the blocks. In the owner, that frees them."""
        handles = self._handles
        self._handles = None
        self._blocks = {}
        if handles is not None and os.getpid() == self._owner:
            for handle in filter(None, handles):
                _winapi.CloseHandle(handle)

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedMemory, (self._name, self._owner)
