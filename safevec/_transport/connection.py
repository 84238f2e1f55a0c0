"""Whole messages over a worker's socket, for all that is rare: its start, its exceptions, its end.

An empty message only wakes the other side.
"""

import errno
import select
import socket
import struct
from collections import deque
from contextlib import suppress

from safevec._system.memory.shared_file import Bytes

_SIZE = struct.Struct("<Q")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_CHUNK = 64 * 1024
_SURE_TO_FIT = 2048  # Any system's socket takes so many bytes at once, if it says that it can be written to.


def _means_other_side_is_gone(error: OSError) -> bool:
    """An error with no number is a signal handler's. macOS says ENOTCONN if the other side dies in mid-call."""
    return error.errno == errno.ENOTCONN or (isinstance(error, ConnectionError) and error.errno is not None)


class Connection:
    """One end of a worker's socket.

    A worker's end blocks. The trainer's never does, so a worker that is stopped, or dies in mid-message, holds up
    nothing.
    """

    def __init__(self, end: socket.socket, blocking: bool) -> None:
        end.setblocking(blocking)
        self.ended = False
        self._socket = end
        self._blocking = blocking
        self._unsent: deque[memoryview] = deque()
        self._unread = bytearray()
        self._flushing = False

    def send(self, message: Bytes) -> bool:
        """Send a message. Return False if some of it is left for ``flush``."""
        header = _SIZE.pack(len(message))
        self._unsent.extend(map(memoryview, [header + message] if len(message) < _CHUNK else [header, message]))
        return self.flush()

    def flush(self) -> bool:
        """Send what is waiting. Return False if the socket has no room for all of it."""
        if self._flushing:  # A signal handler is logging in the middle of a send, which will take its record along.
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
            except OSError as error:
                if not _means_other_side_is_gone(error):
                    raise
                # ``receive`` will show the end.
                self._unsent.clear()
                break
            if rest := self._unsent.popleft()[sent:]:
                self._unsent.appendleft(rest)
        return True

    def has_room_for(self, message: Bytes) -> bool:
        """Return whether a blocking end can send this without waiting."""
        if len(message) + _SIZE.size > _SURE_TO_FIT:
            return False
        if not hasattr(select, "poll"):  # Windows has none, but its ``select`` takes any socket.
            return bool(select.select([], [self._socket], [], 0)[1])
        poller = select.poll()
        poller.register(self._socket, select.POLLOUT)
        return bool(poller.poll(0))

    def close_gently(self) -> None:
        """On Windows the socket is TCP.

        Closing it with unread data resets it, and the trainer loses our last messages.
        """
        if self._socket.family in (socket.AF_INET, socket.AF_INET6):
            with suppress(OSError), self._socket:
                self._socket.setblocking(False)
                while self._socket.recv(_CHUNK):
                    pass

    def receive(self) -> list[bytearray]:
        """Return the messages that have come whole. A blocking end first waits for some bytes."""
        while not self.ended:
            try:
                data = self._socket.recv(_CHUNK)
            except BlockingIOError:
                break
            except OSError as error:
                if not _means_other_side_is_gone(error):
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
