"""Numbered boxes in a shared file, each for one message of any size. They outlive whoever wrote to them.

A message begins in mapped memory. What does not fit goes on in segments that double in size. Each segment of each box
has a fixed place in the file, so no process allocates, and the file is sparse, so only what is written takes memory.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from safevec._system.shared_file import Bytes, SharedFile

_FIRST_SEGMENT = 64 * 1024


class Mailboxes:
    """``heads`` has a row for the beginning of each message. The file is free from ``tails_at`` on."""

    def __init__(self, file: SharedFile, sizes: np.ndarray, heads: np.ndarray, tails_at: int) -> None:
        self.heads, self.sizes, self.memory = heads, sizes.data, heads.reshape(-1).data
        self._file, self._tails_at = file, tails_at
        self._count, self._room = heads.shape

    def write(self, box: int, chunks: Iterable[Bytes]) -> None:
        self.sizes[box] = 0
        self.append(box, chunks)

    def put(self, box: int, message: bytes) -> None:
        """``write``, for a box that nobody reads before some other store says so."""
        if len(message) > self._room:
            return self.write(box, [message])
        self.memory[box * self._room : box * self._room + len(message)], self.sizes[box] = message, len(message)

    def append(self, box: int, chunks: Iterable[Bytes]) -> None:
        """The size is stored last, so a writer that dies leaves the message as it was."""
        end, head = self.sizes[box], box * self._room
        for chunk in chunks:
            start, end = end, end + len(chunk)
            if end <= self._room:
                self.memory[head + start : head + end] = chunk
                continue
            data, fits = memoryview(chunk), max(0, self._room - start)
            self.memory[head + self._room - fits : head + self._room] = data[:fits]
            for offset, piece in self._segments(box, start + fits, data[fits:]):
                self._file.write(offset, piece)
        self.sizes[box] = end

    def read(self, box: int) -> bytearray:
        size, head = self.sizes[box], box * self._room
        if size <= self._room:
            return bytearray(self.memory[head : head + size])
        message = bytearray(size)
        message[: self._room] = self.memory[head : head + self._room]
        for offset, piece in self._segments(box, self._room, memoryview(message)[self._room :]):
            self._file.read_into(offset, piece)
        return message

    def _segments(self, box: int, start: int, data: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Where in the file each piece of ``data`` lies, if it begins at byte ``start`` of the box's message."""
        position = start - self._room
        while data:
            size = _FIRST_SEGMENT << (position // _FIRST_SEGMENT + 1).bit_length() - 1
            before = size - _FIRST_SEGMENT  # all smaller segments together
            piece, data = data[: before + size - position], data[before + size - position :]
            yield self._tails_at + self._count * before + box * size + position - before, piece
            position += len(piece)
