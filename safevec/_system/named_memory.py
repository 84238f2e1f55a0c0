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

_BLOCK, _MOST_BLOCKS = 1 << 21, 1 << 17


class NamedMemory:
    """It has the methods of a ``SharedFile``."""

    def __init__(self, name: str, owner: int) -> None:
        self._name, self._owner = name, owner
        self._blocks: dict[int, mmap.mmap] = {}
        self._handles: Any = None  # in the owner, by block

    @classmethod
    def create(cls, purpose: str) -> "NamedMemory":
        memory = cls(f"Local\\safevec-{purpose}-{secrets.token_hex(16)}", os.getpid())
        if purpose != "status":  # which is only ever mapped
            memory._handle_table()
        return memory

    def _handle_table(self) -> Any:
        if self._handles is None:
            self._handles = memoryview(mmap.mmap(-1, 4 * _MOST_BLOCKS, f"{self._name}-handles")).cast("I")
        return self._handles

    def room(self) -> float:
        """A section gets all of its memory when it is made, or fails then."""
        return math.inf

    def map(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, self._name)

    def map_private(self, size: int) -> bytearray:
        content = bytearray(size)
        self.read_into(0, memoryview(content))
        for block in self._blocks.values():
            block.close()
        self._blocks.clear()
        return content

    def write(self, offset: int, data: bytes | bytearray | memoryview) -> None:
        for block, inside, piece in self._pieces(offset, memoryview(data)):
            block[inside] = piece

    def read_into(self, offset: int, into: memoryview) -> None:
        for block, inside, piece in self._pieces(offset, into):
            piece[:] = block[inside]

    def _pieces(self, offset: int, data: memoryview) -> Iterator[tuple[mmap.mmap, slice, memoryview]]:
        while data:
            number, start = divmod(offset, _BLOCK)
            piece, data = data[: _BLOCK - start], data[_BLOCK - start :]
            yield self._blocks.get(number) or self._open(number), slice(start, start + len(piece)), piece
            offset += len(piece)

    def _open(self, number: int) -> mmap.mmap:
        name, handles = f"{self._name}-{number}", self._handle_table()
        block = self._blocks[number] = mmap.mmap(-1, _BLOCK, name)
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
        handles, self._handles, self._blocks = self._handles, None, {}
        for handle in filter(None, handles) if handles is not None and os.getpid() == self._owner else ():
            _winapi.CloseHandle(handle)

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedMemory, (self._name, self._owner)
