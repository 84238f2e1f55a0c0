"""A run of ordinary steps that goes past the queues, whose bookkeeping costs more than a cheap environment does.

It handles nothing but success in good time. For anything else it is disbanded: the step in flight joins the
queues as if it had always been there, and the dispatcher takes over.
"""

from time import monotonic

from safevec._backends.backend import Request
from safevec._supervisor.seat import Seat
from safevec._transport.codec import decode
from safevec._transport.convoy import Convoy
from safevec._transport.messages import Ended, Results
from safevec._vector.environments import Environments
from safevec._vector.round import Round


class Express:
    def __init__(self, environments: Environments, convoy: Convoy) -> None:
        self.in_flight, self.slot, self.longest_wait = False, 0, convoy.longest_wait
        self._convoy, self._seats, self._supervisor = convoy, environments.seats, environments.supervisor
        self._store, self._continuity = environments.store, environments.continuity
        self._number = max(seat.number for seat in self._seats)
        self._expiry = self._supervisor.next_check
        self._uneventful = Round(None)

    @classmethod
    def form(cls, environments: Environments) -> "Express | None":
        """Every worker's last request must have been the step that is to be repeated."""
        links = [seat.link for seat in environments.seats if seat.link is not None and seat.is_idle()]
        convoy = environments.supervisor.backend.convoy(links) if len(links) == len(environments.seats) else None
        return None if convoy is None else cls(environments, convoy)

    def depart(self) -> bool:
        """False when the supervisor is due a turn."""
        if monotonic() > self._expiry:
            return False
        # In this order, so that an interrupt between any two lines leaves a state that ``disband`` can read.
        self.slot = 1 - self._store.current
        self._number += 1
        self.in_flight = True
        try:
            self._convoy.send(self._number, self.slot)
        except ValueError:
            self._supervisor.require_open("go on")  # a signal handler may have closed us
            raise
        return True

    def arrive(self) -> Round | None:
        try:
            payload = self._convoy.gather(self._number)
        except ValueError:
            self._supervisor.require_open("go on")
            raise
        if payload is None:
            return None
        finished = self._sort(payload) if payload else self._uneventful
        if finished is not None:
            if payload or self._continuity.has_leftovers:
                self._continuity.note_step_of_all(finished)
            self._store.show_all(self.slot)
            self.in_flight = False
        return finished

    def _sort(self, payload: bytearray) -> Round | None:
        try:
            records = decode(payload)
        except Exception:  # the dispatcher will say whose it is
            return None
        finished = Round(self.slot)
        for record in records:
            if type(record) is Ended:
                finished.ended.append(record)
            elif type(record) is Results:
                finished.infos |= record.infos
                finished.reset_infos |= record.reset_infos
            else:
                return None
        return finished

    def disband(self, in_flight: list[tuple[Seat, Request]]) -> None:
        self._convoy.disband()
        # The step in flight is sent again under its own number, which a worker that has it already ignores.
        for seat in self._seats:
            seat.number = self._number - 1 if in_flight else self._number
        self._supervisor.submit_all(in_flight)
