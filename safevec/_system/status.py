"""A page that a worker shares with the trainer. It says what the worker is doing, even after its death."""

import faulthandler
import os
import signal

from safevec._system.shared_file import SharedFile

# Indices of the 64-bit words, and who writes each.
PID = 0  # worker
PHASE = 1  # worker
POSITION = 2  # worker: which of its environments is running
REQUEST = 3  # worker: the one that it serves, or served last
TICKS = 4  # worker: advances with every step of a long task
CLOSING = 5  # trainer, or the keeper once the trainer is gone
EXITED = 6  # keeper
EXIT_CODE = 7  # keeper
DRAINED = 8  # janitor: the tail of stderr is whole
TERMINATING = 9  # trainer: the next SIGTERM is its own
TRAINER_HANDLES = 10  # trainer: a bit for each signal
_UNWRITTEN = 11  # worker: how much of the tail of stdout is still in its buffer

TAIL_BYTES = 4096
_WORDS_BYTES = 128
_CALL_AT, _CALL_BYTES = 128, 256
_STDERR_AT, _STDOUT_AT = 8 * 1024, 16 * 1024
_PORTS_AT = 64 * 1024
_EPISODES_AT = 256 * 1024
_STACKS_AT = 1024 * 1024
_SIZE = 3 * 1024 * 1024  # only the pages that are touched take memory

# Ignored by default, so it cannot kill a worker that has not registered for it yet.
STACK_SIGNAL: int | None = getattr(signal, "SIGURG", None)
# Fatal by default, with no core dump: a hung worker records its stack and dies.
HANG_SIGNAL: int | None = getattr(signal, "SIGVTALRM", None)


class Tail:
    """The last of what was written to a stream."""

    def __init__(self, memory: memoryview) -> None:
        self._size, self._bytes = memory[:8].cast("q"), memory[8 : 8 + TAIL_BYTES]

    def add(self, output: bytes) -> None:
        tail = (self.read() + output[-TAIL_BYTES:])[-TAIL_BYTES:]
        self._bytes[: len(tail)] = tail
        self._size[0] = len(tail)

    def read(self) -> bytes:
        return self._bytes[: self._size[0]].tobytes()

    def text(self) -> str:
        return self.read().decode(errors="replace")

    def release(self) -> None:
        self._size.release()
        self._bytes.release()


class StatusPage:
    """A store to ``words`` is cheap enough for every step."""

    stacks_fd = -1  # in a worker. Where the page is no file, this is a pipe to whoever calls ``add_stacks``.

    def __init__(self, file: SharedFile) -> None:
        self._file = file
        self._map = file.map(_SIZE)
        memory = memoryview(self._map)
        self.words = memory[:_WORDS_BYTES].cast("q")
        # For each environment: its first leased port, and its ``RecordEpisodeStatistics``' count.
        self.ports = memory[_PORTS_AT:_EPISODES_AT].cast("H")
        self.episodes = memory[_EPISODES_AT:_STACKS_AT].cast("q")
        self.stderr, self.stdout = Tail(memory[_STDERR_AT:]), Tail(memory[_STDOUT_AT:])
        self._stacks_read = self._stacks_added = _STACKS_AT

    def record_call(self, name: str) -> None:
        self._map[_CALL_AT : _CALL_AT + _CALL_BYTES] = ascii(name).encode()[:_CALL_BYTES].ljust(_CALL_BYTES)

    def call(self) -> str:
        """The quoted name of the latest method or attribute that was asked for."""
        return self._map[_CALL_AT : _CALL_AT + _CALL_BYTES].decode("unicode_escape", "replace").strip("\0 ")

    def record_stacks(self) -> None:
        if self.stacks_fd < 0:
            self.stacks_fd = self._file.fd
            os.lseek(self.stacks_fd, _STACKS_AT, os.SEEK_SET)
        faulthandler.enable(self.stacks_fd)
        if STACK_SIGNAL is not None and HANG_SIGNAL is not None:
            faulthandler.register(STACK_SIGNAL, self.stacks_fd)
            faulthandler.register(HANG_SIGNAL, self.stacks_fd, chain=True)

    def record_stack(self, text: str) -> None:
        os.write(self.stacks_fd, text.replace("\0", "").encode(errors="replace"))

    def add_stacks(self, chunk: bytes) -> None:
        start, self._stacks_added = self._stacks_added, min(_SIZE, self._stacks_added + len(chunk))
        self._map[start : self._stacks_added] = chunk[: self._stacks_added - start]

    def new_stacks(self) -> str:
        """What has been recorded since the last call."""
        start, end = self._stacks_read, self._map.find(b"\0", self._stacks_read)
        self._stacks_read = _SIZE if end < 0 else end
        return self._map[start : self._stacks_read].decode(errors="replace")

    def note_unwritten(self, size: int) -> None:
        self.words[_UNWRITTEN] = size

    def unwritten(self) -> bytes:
        """What a dead worker had printed, but not yet written."""
        return self.stdout.read()[-size:] if (size := self.words[_UNWRITTEN]) else b""

    def close(self) -> None:
        for view in (self.words, self.ports, self.episodes, self.stderr, self.stdout):
            view.release()
        self._map.close()
