"""Whole messages over a worker's socket, for all that is rare: its start, its exceptions, its end.

An empty message only wakes the other side.
"""

import socket
import struct
from collections import deque

from safevec._system.shared_file import Bytes

_SIZE = struct.Struct("<Q")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_CHUNK = 64 * 1024


class Connection:
    """A worker's end blocks. The trainer's never does, so a worker that is stopped or dies midway holds up nothing."""

    def __init__(self, end: socket.socket, blocking: bool) -> None:
        end.setblocking(blocking)
        self.ended = False
        self._socket, self._blocking = end, blocking
        self._unsent: deque[memoryview] = deque()
        self._unread, self._flushing = bytearray(), False

    def send(self, message: Bytes) -> bool:
        """False if some of it is left for ``flush``."""
        header = _SIZE.pack(len(message))
        self._unsent.extend(map(memoryview, [header + message] if len(message) < _CHUNK else [header, message]))
        return self.flush()

    def flush(self) -> bool:
        if self._flushing:  # a signal handler logs in the middle of a send, which will take that along
            return False
        try:
            self._flushing = True
            return self._flush()
        finally:
            self._flushing = False

    def _flush(self) -> bool:
        while self._unsent:
            try:
                sent = self._socket.send(self._unsent[0], _NO_SIGPIPE)
            except BlockingIOError:
                return False
            except ConnectionError:  # the other side is gone, which ``receive`` will show
                self._unsent.clear()
                break
            if rest := self._unsent.popleft()[sent:]:
                self._unsent.appendleft(rest)
        return True

    def receive(self) -> list[bytearray]:
        """The messages that have come whole. A blocking end waits for some bytes first."""
        while not self.ended:
            try:
                data = self._socket.recv(_CHUNK)
            except BlockingIOError:
                break
            except ConnectionError as error:
                if error.errno is None:  # not the socket's: a signal handler raised it
                    raise
                data = b""
            self._unread += data
            self.ended = not data
            if self._blocking or 0 < len(data) < _CHUNK:
                break
        messages = []
        while len(self._unread) >= _SIZE.size:
            end = _SIZE.size + _SIZE.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                break
            messages.append(self._unread[_SIZE.size : end])
            del self._unread[:end]
        return messages
