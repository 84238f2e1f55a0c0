"""A page that a worker shares with its parent. It says what the worker is doing, even after its death."""

import faulthandler
import os
import signal

from safevec._system.shared_file import SharedFile

# Indices of the 64-bit status words, and who writes each.
PID = 0  # worker
PHASE = 1  # worker
POSITION = 2  # worker: which of its environments is running
TICKS = 3  # worker: advances with every step of a long task
CANCELLED = 4  # parent
EXITED = 5  # keeper
EXIT_CODE = 6  # keeper
DRAINED = 7  # janitor: the tail of stderr is whole
_TAIL_SIZE = 8  # keeper or janitor

TAIL_BYTES = 4096
_TAIL_AT = 128
_CHANNEL_AT = 8 * 1024
_PORTS_AT = 64 * 1024
_STACKS_AT = 256 * 1024
_SIZE = 2 * 1024 * 1024  # only the pages that are touched take memory

# Ignored by default, so it cannot kill a worker that has not registered for it yet.
STACK_SIGNAL: int | None = getattr(signal, "SIGURG", None)


class Blackbox:
    """A store to ``words`` is cheap enough for every step. ``channel`` is the transport's to lay out."""

    def __init__(self, file: SharedFile) -> None:
        self._file = file
        self._map = file.map(_SIZE)
        memory = memoryview(self._map)
        self.words = memory[:_TAIL_AT].cast("q")
        self.channel = memory[_CHANNEL_AT:_PORTS_AT]
        self.ports = memory[_PORTS_AT:_STACKS_AT].cast("H")
        self._tail = memory[_TAIL_AT : _TAIL_AT + TAIL_BYTES]
        self._stacks_read = _STACKS_AT

    def record_stacks(self) -> None:
        os.lseek(self._file.fd, _STACKS_AT, os.SEEK_SET)
        faulthandler.enable(self._file.fd)
        if STACK_SIGNAL is not None:
            faulthandler.register(STACK_SIGNAL, self._file.fd)

    def record_stack(self, text: str) -> None:
        os.write(self._file.fd, text.replace("\0", "").encode(errors="replace"))

    def new_stacks(self) -> str:
        """What has been recorded since the last call."""
        start, end = self._stacks_read, self._map.find(b"\0", self._stacks_read)
        self._stacks_read = _SIZE if end < 0 else end
        return self._map[start : self._stacks_read].decode(errors="replace")

    def record_output(self, output: bytes) -> None:
        tail = (bytes(self._tail[: self.words[_TAIL_SIZE]]) + output)[-TAIL_BYTES:]
        self._tail[: len(tail)] = tail
        self.words[_TAIL_SIZE] = len(tail)

    def output(self) -> str:
        return bytes(self._tail[: self.words[_TAIL_SIZE]]).decode(errors="replace")

    def close(self) -> None:
        for view in (self.words, self.channel, self.ports, self._tail):
            view.release()
        self._map.close()
