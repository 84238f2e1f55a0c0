"""The *status page*, which a worker shares with the trainer. It says what the worker is doing, even after its death."""

import faulthandler
import os
import signal
from collections.abc import Callable

from safevec._system.memory.shared_file import SharedFile
from safevec._system.process.unsent import UnsentRecords

# These are the indices of the page's 64-bit fields. The worker writes these:
PID = 0
PHASE = 1
LOCAL_INDEX = 2  # This says which of its environments is running.
REQUEST = 3  # This is the request that it serves, or served last.
BEGAN = 4  # It began that request, or a pool's task, at this time, in nanoseconds.
TICKS = 5  # This advances with every step of a long task or replay.
_UNWRITTEN = 6  # So much of the tail of stdout is still in its buffer.
# The trainer writes these. The keeper sets CLOSING too, once the trainer is gone.
CLOSING = 7
ABORTED = 8  # The worker has been declared hung, and must give no more answers.
TERMINATING = 9  # The next SIGTERM is the trainer's own.
TRAINER_HANDLES = 10  # This has a bit for each signal that the trainer handles.
# The keeper writes the first two of these, and the janitor the third.
EXITED = 11
EXIT_CODE = 12
DRAINED = 13  # The tail of stderr is whole.
FIELD_COUNT = 16

TAIL_BYTES = 4096
_CALL_AT = 8 * FIELD_COUNT
_CALL_BYTES = 256
_STDERR_AT = 8 * 1024
_STDOUT_AT = 16 * 1024
_PORTS_AT = 24 * 1024
_EPISODES_AT = 128 * 1024
_UNSENT_AT = 512 * 1024
_STACKS_AT = 2560 * 1024
_SIZE = 3072 * 1024  # Only the pages that are touched take memory.

# This one is ignored by default, so it cannot kill a worker that has not registered for it yet.
STACK_SIGNAL: int | None = getattr(signal, "SIGURG", None)
# This one is fatal by default, with no core dump. A hung worker records its stack, and then dies or closes.
HANG_SIGNAL: int | None = getattr(signal, "SIGVTALRM", None)


class Tail:
    """The last of what was written to a stream."""

    def __init__(self, memory: memoryview) -> None:
        self._size = memory[:8].cast("q")
        self._bytes = memory[8 : 8 + TAIL_BYTES]

    def add(self, output: bytes) -> None:
        """Add output, and drop what no longer fits."""
        tail = (self.read() + output[-TAIL_BYTES:])[-TAIL_BYTES:]
        self._bytes[: len(tail)] = tail
        self._size[0] = len(tail)

    def read(self) -> bytes:
        """Return the tail."""
        return self._bytes[: self._size[0]].tobytes()

    def text(self) -> str:
        """Return the tail as text."""
        return self.read().decode(errors="replace")

    def release(self) -> None:
        """Let go of the memory."""
        self._size.release()
        self._bytes.release()


class StatusPage:
    """A view of the page. A store to ``fields`` is cheap enough for every step."""

    # A worker writes its stacks to this. Where the page is no file, it is a pipe to whoever calls ``add_stacks``.
    stacks_fd = -1

    def __init__(self, file: SharedFile) -> None:
        self._file = file
        self._map = file.map(_SIZE)
        memory = memoryview(self._map)
        self.fields = memory[:_CALL_AT].cast("q")
        self.ports = memory[_PORTS_AT:_EPISODES_AT].cast("H")  # This has each environment's first leased port.
        self.episodes = memory[_EPISODES_AT:_UNSENT_AT].cast("q")  # This has each ``RecordEpisodeStatistics``' count.
        self.stderr = Tail(memory[_STDERR_AT:])
        self.stdout = Tail(memory[_STDOUT_AT:])
        self.unsent = UnsentRecords(memory[_UNSENT_AT:_STACKS_AT])
        self._stacks_read = _STACKS_AT
        self._stacks_added = _STACKS_AT

    def record_call(self, name: str) -> None:
        """Note the name of the method or attribute that is being asked for."""
        self._map[_CALL_AT : _CALL_AT + _CALL_BYTES] = ascii(name).encode()[:_CALL_BYTES].ljust(_CALL_BYTES)

    def call(self) -> str:
        """Return that name, quoted."""
        return self._map[_CALL_AT : _CALL_AT + _CALL_BYTES].decode("unicode_escape", "replace").strip("\0 ")

    def record_stacks(self) -> None:
        """In a worker, have the stacks written to the page at a fatal signal, a hang, or the trainer's request."""
        if self.stacks_fd < 0:
            self.stacks_fd = self._file.fd
            os.lseek(self.stacks_fd, _STACKS_AT, os.SEEK_SET)
        faulthandler.enable(self.stacks_fd)
        if STACK_SIGNAL is not None and HANG_SIGNAL is not None:
            faulthandler.register(STACK_SIGNAL, self.stacks_fd)
            faulthandler.register(HANG_SIGNAL, self.stacks_fd, chain=True)

    def on_hang_signal(self, handler: Callable[[], None]) -> None:
        """Call ``handler`` after a hang's stack is recorded, in place of dying. In native code it never gets to run."""
        if HANG_SIGNAL is not None:
            faulthandler.unregister(HANG_SIGNAL)
            signal.signal(HANG_SIGNAL, lambda number, frame: handler())
            faulthandler.register(HANG_SIGNAL, self.stacks_fd, chain=True)
            signal.siginterrupt(HANG_SIGNAL, True)  # faulthandler would have a blocked ``recv`` simply go on.

    def record_stack(self, text: str) -> None:
        """In a worker, add a traceback of its own."""
        os.write(self.stacks_fd, text.replace("\0", "").encode(errors="replace"))

    def add_stacks(self, chunk: bytes) -> None:
        """In the trainer, add what has come through the pipe."""
        start = self._stacks_added
        self._stacks_added = min(_SIZE, start + len(chunk))
        self._map[start : self._stacks_added] = chunk[: self._stacks_added - start]

    def new_stacks(self) -> str:
        """Return what has been recorded since the last call."""
        start = self._stacks_read
        end = self._map.find(b"\0", start)
        self._stacks_read = _SIZE if end < 0 else end
        return self._map[start : self._stacks_read].decode(errors="replace")

    def note_unwritten(self, size: int) -> None:
        """Note how much of the tail of stdout the worker has not yet written to the real one."""
        self.fields[_UNWRITTEN] = size

    def unwritten(self) -> bytes:
        """Return what a dead worker had printed, but not yet written."""
        size = self.fields[_UNWRITTEN]
        return self.stdout.read()[-size:] if size else b""

    def close(self) -> None:
        """Let go of the memory."""
        for view in (self.fields, self.ports, self.episodes, self.stderr, self.stdout, self.unsent):
            view.release()
        self._map.close()
