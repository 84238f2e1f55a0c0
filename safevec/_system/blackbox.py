"""A worker's flight recorder: what it was doing and what it last said, readable after its death."""

import faulthandler
import os
import signal

from safevec._system.shared_file import SharedFile

# Indices of the 64-bit status words. Each has one writer.
PID = 0  # worker
PHASE = 1  # worker
POSITION = 2  # worker: which of its environments is running
TICKS = 3  # worker: advances with every step of a long task
POSTED = 4  # worker: bytes of the reply so far
CANCELLED = 5  # parent
EXITED = 6  # keeper
EXIT_CODE = 7  # keeper
DRAINED = 8  # janitor: the tail of stderr is whole
_TAIL_SIZE = 9  # keeper or janitor

TAIL_BYTES = 4096
_TAIL_AT = 128
_PORTS_AT = 8192
_STACKS_AT = 256 * 1024

# Ignored by default, so it cannot kill a worker that has not registered for it yet.
STACK_SIGNAL: int | None = getattr(signal, "SIGURG", None)


class Recorder:
    """The writing side. A store to ``words`` is cheap enough for every step."""

    def __init__(self, file: SharedFile) -> None:
        self._file = file
        self._memory = memoryview(file.map(_STACKS_AT))
        self.words = self._memory[:_TAIL_AT].cast("q")
        self.ports = self._memory[_PORTS_AT:].cast("H")

    def record_stacks(self) -> None:
        os.lseek(self._file.fd, _STACKS_AT, os.SEEK_SET)
        faulthandler.enable(self._file.fd)
        if STACK_SIGNAL is not None:
            faulthandler.register(STACK_SIGNAL, self._file.fd)

    def record_stack(self, text: str) -> None:
        os.write(self._file.fd, text.encode(errors="replace"))

    def record_output(self, output: bytes) -> None:
        tail = (bytes(self._memory[_TAIL_AT : _TAIL_AT + self.words[_TAIL_SIZE]]) + output)[-TAIL_BYTES:]
        self._memory[_TAIL_AT : _TAIL_AT + len(tail)] = tail
        self.words[_TAIL_SIZE] = len(tail)


class Blackbox:
    """The reading side. It maps nothing, since a map would cost another descriptor for each worker."""

    def __init__(self) -> None:
        self.file = SharedFile.create("blackbox")
        self.file.resize(_STACKS_AT)
        self._stacks_read = _STACKS_AT

    def words(self) -> list[int]:
        return memoryview(self.file.read(0, _TAIL_AT)).cast("q").tolist()

    def ports(self, count: int) -> list[int]:
        return memoryview(self.file.read(_PORTS_AT, 2 * count)).cast("H").tolist()

    def output(self) -> str:
        return self.file.read(_TAIL_AT, self.words()[_TAIL_SIZE]).decode(errors="replace")

    def new_stacks(self) -> str:
        """What faulthandler has written since the last call."""
        start, self._stacks_read = self._stacks_read, self.file.size()
        return self.file.read(start, self._stacks_read - start).decode(errors="replace")

    def set_cancelled(self, cancelled: bool) -> None:
        self.file.write(8 * CANCELLED, bytes([cancelled]))
