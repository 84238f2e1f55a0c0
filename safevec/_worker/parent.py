"""The trainer, as a worker sees it through its socket."""

import atexit
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NoReturn, Protocol

from safevec._system.process.status import LOCAL_INDEX, PHASE, REQUEST
from safevec._system.process.worker_process import Endpoints
from safevec._transport.codec import ReplyEncoder, decode
from safevec._transport.connection import Connection
from safevec._transport.memory import REQUESTS_FILE
from safevec._transport.messages import Failure, Limit, Milestone, Notice, Order, Phase, Setup, Turn
from safevec._transport.requests import ATTENTION, Requests
from safevec._worker import failures

_MOST_WAITING_RECORDS = 50_000  # Beyond these, the oldest are dropped.
_DRAIN_PAUSE = 0.05


class Leaving(BaseException):
    """Unwinds a worker to its close. It is no ``Exception``, so that an environment's code does not catch it."""

    is_orderly = False


class _ToldToClose(Leaving):
    """The trainer has closed a healthy worker that was waiting for another order, as just after its build."""

    is_orderly = True


class Outbox(Protocol):
    """What building and stepping need of the trainer. ``safevec reproduce`` has no trainer, and brings its own."""

    encoder: ReplyEncoder

    def send(self, message: Any, name: str = "a message") -> None:
        """Send the trainer a message. ``name`` is what an error calls it."""

    def warn_once(self, topic: str, text: str) -> None:
        """Give the user a warning, unless one on this topic has been given."""

    def turn(self, limit: Limit) -> AbstractContextManager[None]:
        """Return a context that is entered once few enough other workers are doing the same."""


class Parent:
    """A worker's end of the socket, and its view of the counters. It is the worker's ``Outbox``."""

    def __init__(self, endpoints: Endpoints) -> None:
        self._status = endpoints.status
        self._pid = os.getpid()
        self._connection = Connection(endpoints.socket, blocking=True)
        self._sending = threading.RLock()
        # Each log record in here has its position among the status page's copies.
        self._backlog: deque[tuple[bytes, int]] = deque(maxlen=_MOST_WAITING_RECORDS)
        self._copying = threading.Lock()
        self._is_draining = False
        atexit.register(self._say_goodbye)  # This runs after all handlers that are registered later.
        self._orders: list[Any] = []
        self._topics: set[str] = set()
        self._turns: set[Limit] = set()
        self._thread = threading.get_ident()
        self.encoder = ReplyEncoder()
        self.setup: Setup = self.receive(Setup)
        self.requests = Requests(endpoints.files[REQUESTS_FILE], self.setup.first_envs)

    def send(self, message: Any, name: str = "a message") -> None:
        """Send a message, after any log records that are waiting.

        Any thread may send, so it gets an encoder of its own.
        """
        payload = b"".join(ReplyEncoder().encode(message, name))
        with self._sending:
            self._send_backlog()
            self._send(payload)

    def _send(self, payload: bytes) -> None:
        self._connection.send(payload)
        self.requests.control[ATTENTION] = 1  # A trainer that only ever spins does not look at its sockets.

    def _send_backlog(self) -> None:
        while self._backlog:
            payload, position = self._backlog.popleft()
            self._send(payload)
            self._status.unsent.mark_sent(position)

    def post(self, message: Any) -> None:
        """Send a log record without waiting.

        A trainer that is busy elsewhere reads nothing, and the socket fills up.
        """
        payload = b"".join(ReplyEncoder().encode(message, "a log record"))
        if not self._backlog and self._sending.acquire(blocking=False):
            try:
                if self._connection.has_room_for(payload):
                    self._send(payload)
                    return
            finally:
                self._sending.release()
        self._backlog.append((payload, self._keep_copy(payload)))
        if not self._is_draining:
            self._is_draining = True
            threading.Thread(target=self._drain, name="safevec-logs", daemon=True).start()

    def _keep_copy(self, payload: bytes) -> int:
        """Keep a record where the trainer finds it after a crash, and return its position there."""
        if not self._copying.acquire(blocking=False):  # This may be a signal handler in the middle of another copy.
            return 0
        try:
            return self._status.unsent.add(payload)
        finally:
            self._copying.release()

    def _drain(self) -> None:
        while True:
            with self._sending:
                self._send_backlog()
            time.sleep(_DRAIN_PAUSE)

    def _say_goodbye(self) -> None:
        if os.getpid() == self._pid:
            self.send(Milestone.TIDIED)
        self._connection.close_gently()

    def wake(self) -> None:
        """Wake a trainer that sleeps on its sockets."""
        with self._sending:
            self._connection.send(b"")

    def listen(self) -> None:
        """Wait until anything comes from the trainer."""
        self._orders += [decode(payload)[0] for payload in self._connection.receive() if payload]
        if self._connection.ended:
            raise Leaving

    def receive(self, kind: Any) -> Any:
        """Wait for the next order of this type, and keep any others for later. An order to close ends the wait."""
        while Order.CLOSE not in self._orders:
            for number, order in enumerate(self._orders):
                if isinstance(order, kind):
                    return self._orders.pop(number)
            self.listen()
        raise _ToldToClose

    def warn_once(self, topic: str, text: str) -> None:
        """Have the trainer give a warning, unless this worker has sent one on this topic."""
        if topic not in self._topics:
            self._topics.add(topic)
            self.send(Notice(topic, text))

    def can_wait(self) -> bool:
        """Return whether the caller may wait for an order. Only the worker's main thread reads the socket."""
        return threading.get_ident() == self._thread and os.getpid() == self._pid

    @contextmanager
    def turn(self, limit: Limit, needed: bool = True) -> Iterator[None]:
        """Wait until few enough other workers are doing the same, and give up the turn afterwards."""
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

    def retire(self) -> NoReturn:
        """Ask to be replaced, and leave the request in flight to the successor."""
        self.send(Milestone.RETIRING)
        raise Leaving

    def report(self, error: BaseException) -> None:
        """Let the trainer judge an exception. This returns if it is a bug of the user's, and not if it is a crash."""
        if isinstance(error, Leaving):
            raise error
        self.send(self.describe(error))
        try:
            self.receive(Order)
        except _ToldToClose:  # That is the verdict on a crash.
            raise Leaving from None

    def describe(self, error: BaseException) -> Failure:
        """Turn an exception into a message. A ``SystemExit``, or any exception in a fork, ends the process."""
        if isinstance(error, SystemExit):
            self._exit(error, error.code)
        if os.getpid() != self._pid:  # A fork of the environment's must not answer in our place.
            traceback.print_exception(error)
            os._exit(1)
        fields = self._status.fields
        return failures.describe(error, Phase(fields[PHASE]), fields[LOCAL_INDEX], fields[REQUEST])

    def _exit(self, error: BaseException, code: Any) -> NoReturn:
        """End the process at once. An orderly exit would wait for the environment's threads and children."""
        if os.getpid() == self._pid:
            self._status.record_stack("".join(traceback.format_exception(error)))
        with suppress(OSError, ValueError):
            if not isinstance(code, int | None):
                print(code, file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code if isinstance(code, int) else int(code is not None))
