"""Waits on many sockets at once."""

import select
import selectors
import time
from collections.abc import Callable, Sequence

from safevec._system.host import portable


class Readiness:
    """``poll(seconds)`` gives ``(descriptor, events)`` pairs. Bare epoll is the fastest way to do that."""

    poll: Callable[[float], Sequence[tuple[int, int]]]

    def __init__(self) -> None:
        self._selector: select.epoll | selectors.BaseSelector
        if portable():
            self._selector, self._readable = selectors.DefaultSelector(), selectors.EVENT_READ
            self.poll = self._select
        else:
            self._selector, self._readable = select.epoll(), select.EPOLLIN
            self.poll = self._selector.poll

    def add(self, fd: int) -> None:
        self._selector.register(fd, self._readable)

    def remove(self, fd: int) -> None:
        self._selector.unregister(fd)

    def close(self) -> None:
        self._selector.close()

    def _select(self, seconds: float) -> list[tuple[int, int]]:
        assert isinstance(self._selector, selectors.BaseSelector)
        if not self._selector.get_map():  # Windows refuses to wait on nothing
            time.sleep(seconds)
            return []
        return [(key.fd, events) for key, events in self._selector.select(seconds)]
