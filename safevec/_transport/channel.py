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
REQUEST, _REQUEST_SIZE, RING_PARENT, _CLOSING = range(4)
REPLY, REPLY_SIZE, _POSTED, RING_WORKER = range(8, 12)
_WORDS_BYTES = 128
# A request's or reply's word holds its number, then whether a reply has a payload, then its kind.
NUMBER_SHIFT = 4
HAS_PAYLOAD = 8
_KIND_MASK = 7
_NUMBER_MASK = -1 << NUMBER_SHIFT
_HOMING_MASK = 63 << NUMBER_SHIFT  # every 64th request, since a worker that only ever spins may have drifted
_BELL_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0) | getattr(socket, "MSG_DONTWAIT", 0)


class Kind(IntEnum):
    MESSAGE = 0
    ROUTINE = 1  # a request whose very bytes will come again, so the worker may keep it decoded
    CLOSE = 2
    DONE = 3
    FAILED = 4
    CLOSED = 5
    STEP_AGAIN = 6  # plus the slot: a step like the last one. It has no payload.


_FAILED = int(Kind.FAILED)


class _End:
    def __init__(self, connection: socket.socket, page: memoryview, overflow: SharedFile) -> None:
        connection.setblocking(True)
        self.words = page[:_WORDS_BYTES].cast("q")
        self.near = page[_WORDS_BYTES:]  # a payload's start; the rest lies at its own offset in ``overflow``
        self.ordered = orders_stores()
        self._socket, self._overflow, self._room = connection, overflow, len(self.near)
        # Taking a lock is a memory fence. One stands between a store and the look at the other side's flag
        # that follows it, or both sides could miss each other and sleep. A reply's is put off until ``_sleep``.
        self._fence = threading.RLock()

    def _write(self, offset: int, data: Bytes) -> None:
        fits = max(0, min(len(data), self._room - offset))
        self.near[offset : offset + fits] = memoryview(data)[:fits]
        if fits < len(data):
            self._overflow.write(offset + fits, memoryview(data)[fits:])

    def _read(self, size: int) -> Bytes:
        if size <= self._room:
            return bytearray(self.near[:size])
        data = self._overflow.read(0, size)
        data[: self._room] = self.near
        return data

    def ring(self) -> None:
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
        self.words[RING_WORKER] = 1

    def send(self, number: int, kind: int, payload: bytes, ring_back: bool) -> bool:
        """True if this repeats a request whose reply is there already, and perhaps without a bell."""
        words = self.words
        words[RING_PARENT] = ring_back
        if words[REQUEST] >> NUMBER_SHIFT != number:
            size = words[_REQUEST_SIZE] = len(payload)
            if size <= self._room:
                self.near[:size] = payload
            else:
                self._write(0, payload)
            words[REQUEST] = number << NUMBER_SHIFT | kind
        elif words[REPLY] >> NUMBER_SHIFT == number:
            self.seen = 0
            return True
        with self._fence:
            if words[RING_WORKER]:
                self.ring()
        return False

    def send_close(self) -> None:
        self.words[RING_PARENT] = self.words[_CLOSING] = 1
        self.ring()

    def ask_for_bell(self) -> bool:
        """Before sleeping. False if the reply has come meanwhile."""
        self.words[RING_PARENT] = 1
        with self._fence:
            return self.words[REPLY] == self.seen

    def receive(self) -> tuple[int, int, Bytes] | None:
        """The number, kind and payload of a new reply."""
        word = self.words[REPLY]
        if word == self.seen or not word:
            return None
        self.seen = word
        payload = self._read(self.words[REPLY_SIZE]) if word & HAS_PAYLOAD else b""
        return word >> NUMBER_SHIFT, word & _KIND_MASK, payload

    def posted(self) -> Bytes:
        """What a dead worker had written of its reply."""
        return self._read(self.words[_POSTED])

    def release(self) -> None:
        self.words.release()
        self.near.release()


class WorkerChannel(_End):
    def __init__(self, connection: socket.socket, page: memoryview, overflow: SharedFile) -> None:
        super().__init__(connection, page, overflow)
        self.spinner: Spinner | None = None
        self.home_core: int | None = None
        self._word = self._posted = 0
        self._announced = 0  # the last request whose reply had a bell

    def receive(self) -> int:
        """The kind of the next request. A parent's death reads as a request to close."""
        words = self.words
        if not (self.spinner and self.spinner.until_changed(words, REQUEST, self._word)) and not self._sleep():
            self._word += 1 << NUMBER_SHIFT
            return Kind.CLOSE
        self._word = word = words[REQUEST]
        if not word & _HOMING_MASK and self.home_core is not None:
            on_core(self.home_core, int)
        return word & _KIND_MASK

    def payload(self) -> Bytes:
        size = self.words[_REQUEST_SIZE]
        return self._read(size) if size > self._room else self.near[:size].tobytes()

    def _sleep(self) -> bool:
        words = self.words
        words[RING_WORKER] = 1
        with self._fence:
            heard = self.ordered
            # ``reply`` looked without a fence, so it may just have missed a parent that went to sleep.
            if words[RING_PARENT] and self._announced != self._word:
                self._announce()
        while not (heard and words[REQUEST] != self._word):
            if words[_CLOSING] or not (self.hear() if self.home_core is None else on_core(self.home_core, self.hear)):
                return False
            heard = True
        words[RING_WORKER] = not self.ordered
        return True

    def post(self, chunks: Sequence[Bytes]) -> None:
        """Add to the reply now. What is posted reaches the parent even if the worker dies next."""
        end = self._posted
        for chunk in chunks:
            start, end = end, end + len(chunk)
            if end <= self._room:
                self.near[start:end] = chunk
            else:
                self._write(start, chunk)
        self.words[_POSTED] = self._posted = end

    def reply(self, kind: int) -> None:
        """Hand over what was posted."""
        words = self.words
        if self._posted:
            words[REPLY_SIZE] = self._posted
            words[_POSTED] = self._posted = 0
            words[REPLY] = self._word & _NUMBER_MASK | HAS_PAYLOAD | kind
        else:
            words[REPLY] = self._word & _NUMBER_MASK | kind
        if words[RING_PARENT] or kind == _FAILED:
            self._announce()

    def _announce(self) -> None:
        self._announced = self._word
        self.ring()

    def free_overflow(self) -> None:
        self._overflow.resize(0)
