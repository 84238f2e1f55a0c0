"""Requests and replies between a parent and one worker, one at a time.

Both lie in shared memory, and become visible through one store of their number. So a send never blocks, a
death never leaves half a message, and after Ctrl-C between any two lines the memory still says where things
stand. The socket is only a bell for a side that sleeps, and the sign of a death.

Where the processor does not keep stores in order (ARM), the bell is rung for every message and a message is
read only after its bell: the system calls then provide the order.
"""

import socket
import threading
from collections.abc import Sequence
from enum import IntEnum

from safevec._system.affinity import on_core
from safevec._system.host import orders_stores
from safevec._system.shared_file import Bytes, SharedFile
from safevec._transport.spin import Spinner

# Indices of the channel's words. Each side's are on a cache line of their own.
_REQUEST, _REQUEST_SIZE, _RING_PARENT, _CLOSING = range(4)
REPLY, _REPLY_SIZE, _POSTED, _RING_WORKER = range(8, 12)
_WORDS_BYTES = 128
_KIND_BITS = 3  # a request's or reply's word is its number, followed by its kind
_KIND_MASK = (1 << _KIND_BITS) - 1
_HOMING_INTERVAL = 64  # requests; a worker that only ever spins may have drifted
_BELL_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0) | getattr(socket, "MSG_DONTWAIT", 0)


class Kind(IntEnum):
    MESSAGE = 0
    ROUTINE = 1  # a request whose very bytes will come again, so the worker may keep it decoded
    CLOSE = 2
    DONE = 3
    FAILED = 4
    CLOSED = 5


_FAILED = int(Kind.FAILED)


class _End:
    def __init__(self, connection: socket.socket, page: memoryview, overflow: SharedFile) -> None:
        connection.setblocking(True)
        self.words = page[:_WORDS_BYTES].cast("q")
        self.ordered = orders_stores()
        self._socket, self._overflow = connection, overflow
        self._near = page[_WORDS_BYTES:]  # a payload's start; the rest lies at its own offset in ``overflow``
        self._room = len(self._near)
        # Taking a lock is a memory fence. One stands between each store and the look at the other side's
        # flag that follows it; without it, both sides could miss each other and sleep.
        self._fence = threading.RLock()

    def _write(self, offset: int, data: Bytes) -> int:
        end = offset + len(data)
        if end <= self._room:
            self._near[offset:end] = data
        else:
            fits = max(0, self._room - offset)
            self._near[offset : offset + fits] = memoryview(data)[:fits]
            self._overflow.write(offset + fits, memoryview(data)[fits:])
        return end

    def _read(self, size: int) -> Bytes:
        if size <= self._room:
            return bytearray(self._near[:size])
        data = self._overflow.read(0, size)
        data[: self._room] = self._near
        return data

    def _ring(self) -> None:
        try:  # noqa: SIM105  (``suppress`` is slow for the hot path)
            self._socket.send(b"!", _BELL_FLAGS)
        except OSError:
            pass  # the other side is dead, which the next wait shows, or has bells enough

    def hear(self) -> bool:
        """Wait for the bell. False if the other side is gone."""
        try:
            return bool(self._socket.recv(256))
        except OSError as error:
            if error.errno is None:  # not the socket's: a signal handler raised it
                raise
            return False


class ParentChannel(_End):
    def __init__(self, connection: socket.socket, page: memoryview, overflow: SharedFile) -> None:
        super().__init__(connection, page, overflow)
        self.seen = 0  # the word of the last reply that was taken
        self.words[_RING_WORKER] = 1

    def send(self, number: int, kind: int, payload: bytes, ring_back: bool) -> bool:
        """True if this repeats a request whose reply is there already: an interrupt lost it, and its bell."""
        words, word = self.words, number << _KIND_BITS | kind
        words[_RING_PARENT] = ring_back
        if words[_REQUEST] != word:
            size = words[_REQUEST_SIZE] = len(payload)
            if size <= self._room:
                self._near[:size] = payload
            else:
                self._write(0, payload)
            words[_REQUEST] = word
        elif words[REPLY] >> _KIND_BITS == number:
            self.seen = 0
            return True
        with self._fence:
            if words[_RING_WORKER]:
                self._ring()
        return False

    def send_close(self) -> None:
        self.words[_RING_PARENT] = self.words[_CLOSING] = 1
        self._ring()

    def ask_for_bell(self) -> bool:
        """Before sleeping. False if the reply has come meanwhile."""
        self.words[_RING_PARENT] = 1
        with self._fence:
            return self.words[REPLY] == self.seen

    def receive(self) -> tuple[int, int, Bytes] | None:
        """The number, kind and payload of a new reply."""
        word = self.words[REPLY]
        if word == self.seen or not word:
            return None
        size = self.words[_REPLY_SIZE]
        self.seen = word
        return word >> _KIND_BITS, word & _KIND_MASK, self._read(size) if size else b""

    def posted(self) -> Bytes:
        """What a dead worker had written of its reply."""
        return self._read(self.words[_POSTED])

    def release(self) -> None:
        self.words.release()
        self._near.release()


class WorkerChannel(_End):
    def __init__(self, connection: socket.socket, page: memoryview, overflow: SharedFile) -> None:
        super().__init__(connection, page, overflow)
        self.spinner: Spinner | None = None
        self.home_core: int | None = None
        self._word = self._posted = self._requests = 0

    def receive(self) -> tuple[int, Bytes]:
        """The kind and payload of the next request. A parent's death reads as a request to close."""
        words = self.words
        if not (self.spinner and self.spinner.until_changed(words, _REQUEST, self._word)) and not self._sleep():
            self._word += 1 << _KIND_BITS
            return Kind.CLOSE, b""
        self._word = word = words[_REQUEST]
        self._requests += 1
        if not self._requests % _HOMING_INTERVAL and self.home_core is not None:
            on_core(self.home_core, int)
        size = words[_REQUEST_SIZE]
        return word & _KIND_MASK, self._read(size) if size > self._room else self._near[:size].tobytes()

    def _sleep(self) -> bool:
        words = self.words
        words[_RING_WORKER] = 1
        with self._fence:
            heard = self.ordered
        while not (heard and words[_REQUEST] != self._word):
            if words[_CLOSING] or not (self.hear() if self.home_core is None else on_core(self.home_core, self.hear)):
                return False
            heard = True
        words[_RING_WORKER] = not self.ordered
        return True

    def post(self, chunks: Sequence[Bytes]) -> None:
        """Add to the reply now. What is posted reaches the parent even if the worker dies next."""
        offset = self._posted
        for chunk in chunks:
            offset = self._write(offset, chunk)
        self.words[_POSTED] = self._posted = offset

    def reply(self, kind: int, chunks: Sequence[Bytes] = ()) -> None:
        words = self.words
        if chunks:
            self.post(chunks)
        words[_REPLY_SIZE] = self._posted
        words[_POSTED] = self._posted = 0
        words[REPLY] = self._word & ~_KIND_MASK | kind
        with self._fence:
            if words[_RING_PARENT] or kind == _FAILED:
                self._ring()

    def free_overflow(self) -> None:
        self._overflow.resize(0)
