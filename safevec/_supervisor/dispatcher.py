"""Sends each worker its next request, and passes each reply to whoever asked."""

import math
from typing import Any, Protocol

from safevec._backends.backend import Backend, Link, Remains, Request
from safevec._errors import SafeVecError
from safevec._supervisor.ledger import Ledger
from safevec._supervisor.seat import Seat
from safevec._system.shared_file import Bytes
from safevec._transport.channel import Kind
from safevec._transport.codec import decode
from safevec._transport.messages import Retiring

_DONE = int(Kind.DONE)


class RareEvents(Protocol):
    def died(self, seat: Seat, remains: Remains) -> None: ...

    def replied_unusually(self, seat: Seat, kind: int, records: list[Any]) -> None: ...

    def served_first_call(self, seat: Seat) -> None: ...


class Dispatcher:
    rare: RareEvents  # set by the owner, since it needs this dispatcher too

    def __init__(self, backend: Backend, ledger: Ledger, limits: dict[type, int]) -> None:
        self.seat_of: dict[Link, Seat] = {}
        self._backend, self._ledger = backend, ledger
        self._limits = limits  # how many workers may be on one type of message at once

    def submit(self, seat: Seat, request: Request) -> None:
        seat.work.append(request)
        self.advance(seat)

    def submit_all(self, requests: list[tuple[Seat, Request]]) -> None:
        for seat, request in requests:
            self.submit(seat, request)
        self._backend.flush()

    def advance(self, seat: Seat) -> None:
        queue = seat.boot or seat.work
        if seat.flight is not None or not queue or seat.link is None or seat.ending is not None:
            return
        if self._limits and self._is_full(type(queue[0].message)):
            return
        seat.number += 1
        seat.flight = queue[0]
        seat.link.send(seat.number, queue[0])

    def advance_all(self) -> None:
        for seat in self.seat_of.values():
            self.advance(seat)

    def repeat_requests(self) -> None:
        """After an interrupt, which may have struck before a send or after a receive."""
        for link, seat in self.seat_of.items():
            if seat.flight is not None and seat.ending is None:
                link.send(seat.number, seat.flight)
        self.advance_all()

    def pump(self, seconds: float) -> None:
        for link, event in self._backend.wait(seconds):
            seat = self.seat_of.get(link)
            if seat is None:
                continue
            if not isinstance(event, tuple):
                self.rare.died(seat, event)
                continue
            number, kind, payload = event
            request = seat.flight
            if seat.ending is not None:
                self.rare.replied_unusually(seat, kind, salvage(payload) if kind == Kind.CLOSED else [])
            elif request is not None and number == seat.number:
                try:
                    records = decode(payload) if payload else []
                except Exception as error:
                    self._unreadable(seat, request, error)
                    continue
                if records:
                    self._ledger.absorb(records)
                if kind != _DONE or request.listener is None or (records and type(records[-1]) is Retiring):
                    self.rare.replied_unusually(seat, kind, records)
                else:
                    request.listener.finished(seat, request, records)
                    self.complete(seat, request)

    def complete(self, seat: Seat, request: Request) -> None:
        queue = seat.boot or seat.work
        if queue and queue[0] is request:
            queue.popleft()
        seat.flight = None
        if request.listener is not None and not seat.served:
            self.rare.served_first_call(seat)
        if self._limits:
            self.advance_all()
        elif queue or seat.work:
            self.advance(seat)

    def _is_full(self, kind: type) -> bool:
        flights = (seat.flight for seat in self.seat_of.values() if seat.flight is not None)
        return sum(type(flight.message) is kind for flight in flights) >= self._limits.get(kind, math.inf)

    def _unreadable(self, seat: Seat, request: Request, cause: Exception) -> None:
        error = SafeVecError(
            f"environment {seat.envs[0]}, or a neighbour in its worker, returned something that cannot be "
            f"unpickled in this process ({type(cause).__name__}: {cause}). Return plain data in its place."
        )
        error.__cause__ = cause
        if request.listener is None:
            raise error
        request.listener.failed(seat, request, [], error)
        self.complete(seat, request)


def salvage(payload: Bytes) -> list[Any]:
    try:
        return decode(payload)
    except Exception:
        return []
