"""Waiting for many sockets at once, and for what gives no sign of itself."""

import select
import selectors
import time
from collections.abc import Callable

from safevec._system.host import portable


def wait_until(condition: Callable[[], object], seconds: float) -> None:
    """Ask ``condition`` at ever longer intervals, until it holds or the time is up."""
    deadline = time.monotonic() + seconds
    pause = 0.0002
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(1.2 * pause, 0.02)


class Readiness:
    """Waits on many sockets. On Linux it uses bare epoll, which is quicker than ``selectors``."""

    def __init__(self) -> None:
        self._selector: select.epoll | selectors.BaseSelector
        if portable():
            self._selector = selectors.DefaultSelector()
            self._reading = selectors.EVENT_READ
            self._writing = selectors.EVENT_WRITE
        else:
            self._selector = select.epoll()
            self._reading = select.EPOLLIN
            self._writing = select.EPOLLOUT

    def add(self, fd: int) -> None:
        """Watch a socket for something to read."""
        self._selector.register(fd, self._reading)

    def watch_for_room(self, fd: int, wanted: bool) -> None:
        """Say whether room to write also makes this socket ready."""
        self._selector.modify(fd, self._reading | self._writing if wanted else self._reading)

    def remove(self, fd: int) -> None:
        """Stop watching a socket."""
        self._selector.unregister(fd)

    def poll(self, seconds: float) -> list[int]:
        """Wait until a socket is ready, for ``seconds`` at most, and return those that are."""
        if not isinstance(self._selector, selectors.BaseSelector):
            return [fd for fd, _ in self._selector.poll(seconds)]
        if not self._selector.get_map():  # Windows refuses to wait on nothing.
            time.sleep(seconds)
            return []
        return [key.fd for key, _ in self._selector.select(seconds)]

    def close(self) -> None:
        """Let go of the system's object."""
        self._selector.close()
