"""Numbered mailboxes in a shared file, each for one message of any size. They outlive whoever wrote to them.

A message begins in mapped memory, in its mailbox's *head*. What does not fit goes on in *segments* that double in size.
A mailbox gets a segment when it first needs it, at the end of the file, and keeps it.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from safevec._system.memory.shared_file import Bytes, SharedFile

_FIRST_SEGMENT = 64 * 1024
SEGMENTS = 24  # Together they hold a terabyte.
LARGE_MESSAGE = 2**20  # The memory of a larger message is given back when a much smaller one follows.


class Mailboxes:
    """``heads`` and ``segments`` have a row for each mailbox. The file is free from ``free_from`` on."""

    def __init__(
        self, file: SharedFile, sizes: np.ndarray, heads: np.ndarray, segments: np.ndarray, free_from: int
    ) -> None:
        self.heads = heads
        self.sizes = sizes.data
        self.memory = heads.reshape(-1).data
        self._file = file
        self._segments = segments  # This has each segment's offset in the file, or 0 until it is needed.
        self._free_from = free_from
        self._room = heads.shape[1]

    def write(self, mailbox: int, chunks: Iterable[Bytes]) -> None:
        """Replace a mailbox's message by these chunks, joined."""
        size_before = self.sizes[mailbox]
        self.sizes[mailbox] = 0
        self.append(mailbox, chunks)
        if size_before > LARGE_MESSAGE and size_before > 4 * self.sizes[mailbox]:
            self._give_back_memory(mailbox)

    def put(self, mailbox: int, message: bytes) -> None:
        """Do as ``write`` does, but more quickly, for a mailbox that nobody reads before some later store says so."""
        if len(message) > self._room:
            self.write(mailbox, [message])
            return
        head = mailbox * self._room
        self.memory[head : head + len(message)] = message
        self.sizes[mailbox] = len(message)

    def append(self, mailbox: int, chunks: Iterable[Bytes]) -> None:
        """Add to a message. The size is stored last, so a writer that dies leaves the message as it was."""
        head = mailbox * self._room
        end = self.sizes[mailbox]
        for chunk in chunks:
            start = end
            end += len(chunk)
            if end <= self._room:
                self.memory[head + start : head + end] = chunk
                continue
            data = memoryview(chunk)
            fits = max(0, self._room - start)
            self.memory[head + self._room - fits : head + self._room] = data[:fits]
            for offset, piece in self._pieces(mailbox, start + fits, data[fits:]):
                self._file.write(offset, piece)
        self.sizes[mailbox] = end

    def read(self, mailbox: int) -> bytearray:
        """Return a copy of a mailbox's message."""
        head = mailbox * self._room
        size = self.sizes[mailbox]
        if size <= self._room:
            return bytearray(self.memory[head : head + size])
        message = bytearray(size)
        message[: self._room] = self.memory[head : head + self._room]
        for offset, piece in self._pieces(mailbox, self._room, memoryview(message)[self._room :]):
            self._file.read_into(offset, piece)
        return message

    def _pieces(self, mailbox: int, start: int, data: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Yield where in the file each piece of ``data`` lies, if it begins at byte ``start`` of the message."""
        position = start - self._room
        while data:
            segment = (position // _FIRST_SEGMENT + 1).bit_length() - 1
            size = _FIRST_SEGMENT << segment
            # All smaller segments together are that much shorter than this.
            inside = position - (size - _FIRST_SEGMENT)
            if not self._segments[mailbox, segment]:
                self._segments[mailbox, segment] = self._free_from + self._allocate(mailbox, size)
            piece = data[: size - inside]
            yield self._segments.item(mailbox, segment) + inside, piece
            data = data[len(piece) :]
            position += len(piece)

    def _allocate(self, mailbox: int, size: int) -> int:
        # Where processes cannot allocate together, every segment of every mailbox has a place of its own, far apart.
        smaller_segments = len(self.heads) * (size - _FIRST_SEGMENT)
        return self._file.allocate(size, otherwise=smaller_segments + mailbox * size)

    def _give_back_memory(self, mailbox: int) -> None:
        for segment, offset in enumerate(self._segments[mailbox].tolist()):
            size = _FIRST_SEGMENT << segment
            if offset and self._room + size - _FIRST_SEGMENT >= self.sizes[mailbox]:
                self._file.discard(offset, size)
