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
_TAIL_SIZE = 9  # keeper or janitor

TAIL_BYTES = 4096
_TAIL_AT = 128
_CALL_AT, _CALL_BYTES = 8 * 1024, 256
_PORTS_AT = 64 * 1024
_STACKS_AT = 256 * 1024
_SIZE = 2 * 1024 * 1024  # only the pages that are touched take memory

# Ignored by default, so it cannot kill a worker that has not registered for it yet.
STACK_SIGNAL: int | None = getattr(signal, "SIGURG", None)
# Fatal by default, with no core dump: a hung worker records its stack and dies.
HANG_SIGNAL: int | None = getattr(signal, "SIGVTALRM", None)


class StatusPage:
    """A store to ``words`` is cheap enough for every step."""

    def __init__(self, file: SharedFile) -> None:
        self._file = file
        self._map = file.map(_SIZE)
        memory = memoryview(self._map)
        self.words = memory[:_TAIL_AT].cast("q")
        self.ports = memory[_PORTS_AT:_STACKS_AT].cast("H")
        self._tail = memory[_TAIL_AT : _TAIL_AT + TAIL_BYTES]
        self._stacks_read = _STACKS_AT

    def record_call(self, name: str) -> None:
        self._map[_CALL_AT : _CALL_AT + _CALL_BYTES] = ascii(name).encode()[:_CALL_BYTES].ljust(_CALL_BYTES)

    def call(self) -> str:
        """The quoted name of the latest method or attribute that was asked for."""
        return self._map[_CALL_AT : _CALL_AT + _CALL_BYTES].decode("unicode_escape", "replace").strip("\0 ")

    def record_stacks(self) -> None:
        os.lseek(self._file.fd, _STACKS_AT, os.SEEK_SET)
        faulthandler.enable(self._file.fd)
        if STACK_SIGNAL is not None and HANG_SIGNAL is not None:
            faulthandler.register(STACK_SIGNAL, self._file.fd)
            faulthandler.register(HANG_SIGNAL, self._file.fd, chain=True)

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
        for view in (self.words, self.ports, self._tail):
            view.release()
        self._map.close()
