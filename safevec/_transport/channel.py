"""Requests and replies between a parent and one worker, one at a time.

Only small fixed-size *tokens* cross the socket, so a send never blocks and a death never leaves half a
message. A payload that does not fit in its token lies in the worker's mailbox, in shared memory.

Requests are numbered, and a worker answers a repeated number by repeating its reply. That is how a parent
finds its place again after Ctrl-C has struck between any two lines.
"""

import select
import socket
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum

from safevec._system import blackbox
from safevec._system.process import Endpoints
from safevec._system.shared_file import Bytes, SharedFile
from safevec._transport.spin import Spinner

_INLINE = 488
_TOKEN = struct.Struct(f"<QQQ{_INLINE}s")  # number, kind, payload size, payload
_IN_MAILBOX = 1 << 62  # a flag on the size
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Kind(IntEnum):
    MESSAGE = 0
    ROUTINE = 1  # a request whose very bytes will come again, so the worker may keep it decoded
    CLOSE = 2
    DONE = 3
    FAILED = 4
    CLOSED = 5


def _receive(connection: socket.socket) -> bytes:
    """One token, or nothing if the other side is gone."""
    try:
        token = connection.recv(_TOKEN.size)
        while 0 < len(token) < _TOKEN.size:  # Windows' pairs are TCP, which may split it
            rest = connection.recv(_TOKEN.size - len(token))
            token = token + rest if rest else b""
    except OSError:
        return b""
    return token


def _send(connection: socket.socket, token: bytes) -> None:
    try:  # noqa: SIM105  (``suppress`` is slow for the hot path)
        connection.sendall(token, _NO_SIGPIPE)
    except OSError:
        pass  # the next receive reports the death


class ParentChannel:
    def __init__(self, connection: socket.socket, mailbox: SharedFile) -> None:
        connection.setblocking(True)
        self._socket, self._mailbox = connection, mailbox
        self._number = 0

    def send(self, number: int, kind: Kind, payload: bytes) -> None:
        size = len(payload)
        if size > _INLINE:
            if number != self._number:  # on a repeat, the reply may be in the mailbox already
                self._mailbox.write(0, payload)
            size, payload = size | _IN_MAILBOX, b""
        self._number = number
        _send(self._socket, _TOKEN.pack(number, kind, size, payload))

    def send_close(self) -> None:
        _send(self._socket, _TOKEN.pack(0, Kind.CLOSE, 0, b""))

    def receive(self) -> tuple[int, int, Bytes] | None:
        """The number, kind and payload of a reply, or None if the worker is gone."""
        token = _receive(self._socket)
        if not token:
            return None
        number, kind, size, inline = _TOKEN.unpack(token)
        if size < _IN_MAILBOX:
            return number, kind, inline[:size]
        return number, kind, self._mailbox.read(0, size - _IN_MAILBOX)


class WorkerChannel:
    def __init__(self, endpoints: Endpoints) -> None:
        self._socket, self._mailbox = endpoints.socket, endpoints.mailbox
        self._socket.setblocking(True)
        self._words = endpoints.recorder.words
        self._number = self._posted = 0
        self._last_reply = b""
        self.spinner = Spinner()
        self._poll: Callable[[int], object]
        if hasattr(select, "poll"):
            poller = select.poll()
            poller.register(self._socket, select.POLLIN)
            self._poll = poller.poll
        else:
            self._poll = lambda _: select.select([self._socket], [], [], 0)[0]

    def receive(self) -> tuple[int, Bytes]:
        """The kind and payload of the next request. A parent's death reads as a request to close."""
        while True:
            self.spinner.spin(self._poll)
            token = _receive(self._socket)
            if not token:
                return Kind.CLOSE, b""
            number, kind, size, inline = _TOKEN.unpack(token)
            if number != self._number or not number:
                break
            _send(self._socket, self._last_reply)
        self._number = number
        return kind, inline[:size] if size < _IN_MAILBOX else self._mailbox.read(0, size - _IN_MAILBOX)

    def post(self, chunks: Sequence[Bytes]) -> None:
        """Add to the reply now. What is posted reaches the parent even if the worker dies next."""
        offset = self._posted
        for chunk in chunks:
            self._mailbox.write(offset, chunk)
            offset += len(chunk)
        self._words[blackbox.POSTED] = self._posted = offset

    def reply(self, kind: Kind, chunks: Sequence[Bytes] = ()) -> None:
        if self._posted or len(chunks) > 1 or (chunks and len(chunks[0]) > _INLINE):
            self.post(chunks)
            size, inline = self._posted | _IN_MAILBOX, b""
            self._words[blackbox.POSTED] = self._posted = 0
        else:
            inline = bytes(chunks[0]) if chunks else b""
            size = len(inline)
        self._last_reply = _TOKEN.pack(self._number, kind, size, inline)
        _send(self._socket, self._last_reply)

    def free_mailbox(self) -> None:
        self._mailbox.resize(0)
