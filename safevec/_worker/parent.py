"""The trainer, as a worker sees it through its socket."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from safevec._system.process import Endpoints
from safevec._system.status import PHASE, POSITION, REQUEST
from safevec._transport.codec import ReplyEncoder, decode
from safevec._transport.connection import Connection
from safevec._transport.messages import Failure, Limit, Notice, Order, Phase, Setup, Turn
from safevec._transport.requests import ATTENTION, Requests
from safevec._worker import failures


class Leaving(BaseException):
    """Unwinds to the worker's close."""


class Parent:
    def __init__(self, endpoints: Endpoints) -> None:
        self._status, self._pid = endpoints.status, os.getpid()
        self._connection, self._sending = Connection(endpoints.socket, blocking=True), threading.RLock()
        self._orders: list[Any] = []
        self._topics: set[str] = set()
        self._turns: set[Limit] = set()
        self._thread = threading.get_ident()
        self.encoder = ReplyEncoder()
        self.setup: Setup = self.receive(Setup)
        self.requests = Requests(endpoints.files[0], self.setup.first_envs)

    def send(self, message: Any, name: str = "a message") -> None:
        """Any thread may log, and at any moment, so this has an encoder of its own."""
        payload = b"".join(ReplyEncoder().encode(message, name))
        with self._sending:
            self._connection.send(payload)
        self.requests.words[ATTENTION] = 1  # a trainer that only ever spins does not look at its sockets

    def wake(self) -> None:
        with self._sending:
            self._connection.send(b"")

    def listen(self) -> None:
        """Until anything comes."""
        self._orders += [decode(payload)[0] for payload in self._connection.receive() if payload]
        if self._connection.ended:
            raise Leaving

    def receive(self, kind: Any) -> Any:
        """The next order of this type. Others are kept for later."""
        while Order.CLOSE not in self._orders:
            for place, order in enumerate(self._orders):
                if isinstance(order, kind):
                    return self._orders.pop(place)
            self.listen()
        raise Leaving

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self.send(Notice(topic, text))

    def can_wait(self) -> bool:
        """Only the worker's main thread reads the socket."""
        return threading.get_ident() == self._thread and os.getpid() == self._pid

    @contextmanager
    def turn(self, limit: Limit, needed: bool = True) -> Iterator[None]:
        """Wait until few enough other workers are at the same."""
        if not needed or limit in self._turns or not self.can_wait():
            yield
            return
        self.send(Turn(limit, wanted=True))
        self.receive(Order)
        self._turns.add(limit)
        try:
            yield
        finally:
            self._turns.remove(limit)
            self.send(Turn(limit, wanted=False))

    def report(self, error: BaseException) -> None:
        """Let the trainer judge an exception. This returns if it is a bug of the user's, and not if it is a crash."""
        if isinstance(error, Leaving):
            raise error
        self.send(self.describe(error))
        self.receive(Order)

    def describe(self, error: BaseException) -> Failure:
        if isinstance(error, SystemExit):
            self._exit(error, error.code)
        if os.getpid() != self._pid:  # a fork of the environment's must not answer in our place
            traceback.print_exception(error)
            os._exit(1)
        words = self._status.words
        return failures.describe(error, Phase(words[PHASE]), words[POSITION], words[REQUEST])

    def _exit(self, error: BaseException, code: Any) -> NoReturn:
        """At once: an orderly exit would wait for the environment's threads and children."""
        if os.getpid() == self._pid:
            self._status.record_stack("".join(traceback.format_exception(error)))
        with suppress(OSError, ValueError):
            if not isinstance(code, int | None):
                print(code, file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code if isinstance(code, int) else int(code is not None))
