"""Copies of the log records that wait in a worker for room in its socket, so that a crash does not take them along."""

import struct

_LENGTH = struct.Struct("=I")
_COUNTERS = 16  # The two counters take so many bytes.
_ADDED = 0
_SENT = 1


class UnsentRecords:
    """A ring in shared memory. Only the worker writes it, and the trainer reads it only after the worker's death.

    Two counters say how many bytes were ever added, and up to where they have been sent. Each record is followed by its
    length, so the ring is read backwards from the latest. If it overflows, the latest records are the ones that remain.
    """

    def __init__(self, memory: memoryview) -> None:
        self._counters = memory[:_COUNTERS].cast("q")
        self._ring = memory[_COUNTERS:]
        # A worker may die while it overwrites the oldest bytes, so the room for one record is never read.
        self._longest = len(self._ring) // 4

    def add(self, record: bytes) -> int:
        """Add a record, unless it is huge. Return the position to give ``mark_sent`` once it has been sent."""
        entry = record + _LENGTH.pack(len(record))
        if len(entry) <= self._longest:
            start = self._counters[_ADDED] % len(self._ring)
            head = entry[: len(self._ring) - start]
            self._ring[start : start + len(head)] = head
            self._ring[: len(entry) - len(head)] = entry[len(head) :]
            self._counters[_ADDED] += len(entry)
        return self._counters[_ADDED]

    def mark_sent(self, position: int) -> None:
        """Note that all records up to this position have been sent."""
        self._counters[_SENT] = max(position, self._counters[_SENT])

    def read(self) -> list[bytearray]:
        """Return the records that were not sent, the oldest first."""
        size = min(self._counters[_ADDED] - self._counters[_SENT], len(self._ring) - self._longest)
        if not size:
            return []
        end = self._counters[_ADDED] % len(self._ring)
        content = bytearray(self._ring[max(0, end - size) : end])
        if size > end:
            content[:0] = self._ring[end - size :]
        records = []
        while len(content) >= _LENGTH.size:
            (length,) = _LENGTH.unpack(content[-_LENGTH.size :])
            start = len(content) - _LENGTH.size - length
            if start < 0:  # Its beginning has been overwritten.
                break
            records.append(content[start : -_LENGTH.size])
            del content[start:]
        return records[::-1]

    def release(self) -> None:
        """Let go of the memory."""
        self._counters.release()
        self._ring.release()
