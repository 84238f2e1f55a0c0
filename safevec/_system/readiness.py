"""Waits on many sockets at once."""

import select
import selectors
import time

from safevec._system.host import portable


class Readiness:
    """Bare epoll is the fastest way to do that."""

    def __init__(self) -> None:
        self._selector: select.epoll | selectors.BaseSelector
        if portable():
            self._selector = selectors.DefaultSelector()
            self._reading, self._writing = selectors.EVENT_READ, selectors.EVENT_WRITE
        else:
            self._selector = select.epoll()
            self._reading, self._writing = select.EPOLLIN, select.EPOLLOUT

    def add(self, fd: int) -> None:
        self._selector.register(fd, self._reading)

    def watch_for_room(self, fd: int, wanted: bool) -> None:
        self._selector.modify(fd, self._reading | self._writing * wanted)

    def remove(self, fd: int) -> None:
        self._selector.unregister(fd)

    def poll(self, seconds: float) -> list[int]:
        if not isinstance(self._selector, selectors.BaseSelector):
            return [fd for fd, _ in self._selector.poll(seconds)]
        if not self._selector.get_map():  # Windows refuses to wait on nothing
            time.sleep(seconds)
            return []
        return [key.fd for key, _ in self._selector.select(seconds)]

    def close(self) -> None:
        self._selector.close()
