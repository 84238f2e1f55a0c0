"""Calls that go to many environments and finish together. One is in flight at a time."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from safevec._backends.backend import Request
from safevec._supervisor.seat import Seat
from safevec._system.interrupts import uninterrupted
from safevec._transport.messages import Access, Call
from safevec._vector.actions import Dtypes
from safevec._vector.blanks import Blanks
from safevec._vector.environments import Environments
from safevec._vector.express import Express
from safevec._vector.round import Round

_MOST_ROUTINE_CALLS = 256


class Lockstep:
    """A call is *abandoned* when its wait is interrupted or times out. The next call starts after it."""

    def __init__(self, environments: Environments) -> None:
        self._environments, self._supervisor = environments, environments.supervisor
        self._store, self._seats = environments.store, environments.seats
        self._copy = environments.options.copy
        self._round: Round | None = None
        self._unanswered = 0
        self._deferred: Callable[[], None] | None = None
        self._routine_steps: dict[tuple[int, Dtypes], list[tuple[Seat, Request]]] = {}
        self._routine_calls: dict[tuple[Any, ...], list[tuple[Seat, Request]]] = {}
        arrays = self._store.slots[0].observations
        self._blanks = [None if array is None else Blanks(array) for array in arrays]
        self._overlap = environments.overlap
        self.lockstep = not self._overlap and not environments.limited
        self._express: Express | None = None
        self._suits_express = self.lockstep and self._store.layout.fixed
        self._repeatable: Dtypes | None = None  # of the last call, if it was a step that the express can repeat
        self._supervisor.recall = self._recall

    def begin_step(self, columns: Sequence[Any]) -> None:
        express = self._express
        if (express is None or express.in_flight) and self._is_occupied():
            return self._defer(self.begin_step, columns)
        dtypes, loose = self._environments.actions.write(columns)
        if dtypes == self._repeatable:
            if self._express is None:
                self._express = Express.form(self._environments)
            if self._express is not None and self._express.depart():
                return
        self._recall()
        slot = 1 - self._store.current
        requests = self._step_requests(slot, dtypes, loose) if loose else self._routine_step(slot, dtypes)
        self._begin(slot, requests, self._overlap)
        if self._suits_express and not loose:
            self._repeatable = dtypes

    def _routine_step(self, slot: int, dtypes: Dtypes) -> list[tuple[Seat, Request]]:
        requests = self._routine_steps.get((slot, dtypes))
        if requests is None:
            requests = self._routine_steps[slot, dtypes] = self._step_requests(slot, dtypes, {})
        return requests

    def _step_requests(self, slot: int, dtypes: Dtypes, loose: dict[int, Any]) -> list[tuple[Seat, Request]]:
        requests = []
        for seat in self._seats:
            own = {leaf: list(column[seat.envs.start : seat.envs.stop]) for leaf, column in loose.items()}
            requests.append((seat, self._environments.step_request(seat, self, slot, dtypes, loose=own)))
        return requests

    def begin_reset(self, arguments: dict[int, dict[str, Any]]) -> None:
        """Reset the environments that have ``arguments``. The others keep their observations."""
        if self._is_occupied():
            return self._defer(self.begin_reset, arguments)
        requests = self._environments.reset_requests(self, arguments)
        if others := [env for env in range(self._environments.count) if env not in arguments]:
            self._store.carry(others, self._store.current)
        self._begin(1 - self._store.current, list(requests.items()))

    def begin_call(
        self, access: Access, name: str, envs: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if self._is_occupied():
            return self._defer(self.begin_call, access, name, envs, args, kwargs)
        routine = None if args or kwargs or name == "render" else (access, name, envs)
        requests = None if routine is None else self._routine_calls.get(routine)
        if requests is None:
            by_seat: dict[Seat, list[int]] = {}
            for env in envs:
                by_seat.setdefault(self._environments.seat_of[env], []).append(env)
            requests = [
                (seat, self._environments.call_request(self, Call(access, name, tuple(own), args, kwargs)))
                for seat, own in by_seat.items()
            ]
            if routine is not None and len(self._routine_calls) < _MOST_ROUTINE_CALLS:
                self._routine_calls[routine] = requests
        self._begin(None, requests)

    def begin_sets(self, access: Access, name: str, values: Sequence[Any]) -> None:
        """Set an attribute to a different value in each environment."""
        if self._is_occupied():
            return self._defer(self.begin_sets, access, name, values)
        calls = [Call(access, name, (env,), (value,), {}) for env, value in enumerate(values)]
        seat_of = self._environments.seat_of
        self._begin(None, [(seat_of[call.envs[0]], self._environments.call_request(self, call)) for call in calls])

    def call(self, access: Access, name: str, envs: tuple[int, ...], *args: Any, **kwargs: Any) -> list[Any]:
        self.begin_call(access, name, envs, args, kwargs)
        return self.values(self.wait(), envs)

    def _begin(self, slot: int | None, requests: list[tuple[Seat, Request]], overlap: bool = False) -> None:
        self._deferred = self._repeatable = None
        self._round = started = Round(slot)
        if overlap:
            started.copied = [None if blanks is None else blanks.take() for blanks in self._blanks]
        self._unanswered = len(requests)
        self._supervisor.submit_all(requests)

    def _is_occupied(self) -> bool:
        self._recall()
        return self._round is not None

    def _recall(self) -> None:
        """Disband the express. A step that it has in flight becomes the round."""
        if self._express is None:
            return
        with uninterrupted():
            express, self._express = self._express, None
            requests = []
            if express.in_flight:
                assert self._repeatable is not None
                requests = self._routine_step(express.slot, self._repeatable)
                self._round, self._unanswered = Round(express.slot), len(requests)
            express.disband(requests)

    def _defer(self, begin: Callable[..., None], *arguments: Any) -> None:
        try:
            arguments = copy.deepcopy(arguments)  # the caller is free to reuse its arrays
        except Exception:
            self.settle()
            return begin(*arguments)
        self._deferred = lambda: begin(*arguments)

    def settle(self, deadline: float = math.inf) -> bool:
        """Let an abandoned call finish, and drop what it brought."""
        self._recall()
        self._repeatable = None  # first-ready batches may now give the workers other steps
        if self._round is not None:
            self._supervisor.find_place_again()
            # Not by the count, which an interrupt may have spoilt.
            while any(request.listener is self for seat in self._seats for request in seat.work):
                if not self._pump_before(deadline):
                    return False
            self._conclude(self._round)
        return True

    def wait(self, timeout: float | None = None) -> Round | None:
        """The finished call, or None if ``timeout`` ran out first."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if (express := self._express) is not None:
            if (timeout is None or timeout > express.longest_wait) and (arrived := express.arrive()):
                return arrived
            self._recall()
        if self._deferred is not None:
            begin, self._deferred = self._deferred, None
            if not self.settle(deadline):
                return None
            begin()
        finished = self._round
        assert finished is not None
        while self._unanswered:
            if timeout is None:
                self._supervisor.pump()
            elif not self._pump_before(deadline) and self._unanswered:
                return None
        self._conclude(finished)
        if self._supervisor.ledger.notices:
            self._supervisor.ledger.give_notices()
        if finished.errors:
            raise finished.errors[min(finished.errors)]
        return finished

    def _pump_before(self, deadline: float) -> bool:
        left = deadline - time.monotonic()
        self._supervisor.pump(max(left, 0))
        return left > 0

    def _conclude(self, finished: Round) -> None:
        if finished.slot is not None:
            if 1 - finished.slot in self._store.good:
                for seat in self._seats:
                    self._store.keep(seat, finished.slot)
            self._store.current = finished.slot
        self._round = None

    def observations(self, finished: Round) -> Any:
        return self._store.observations(self._copy, finished.copied)

    @staticmethod
    def values(finished: Round | None, envs: Sequence[int]) -> list[Any]:
        assert finished is not None
        return [finished.values[env].pop(0) for env in envs]

    # The dispatcher's side

    def finished(self, seat: Seat, request: Request, records: list[Any]) -> None:
        current = self._round
        assert current is not None
        if current.slot is None:
            self._environments.note_call(request)
            for env, value in zip(request.message.envs, records[-1].values, strict=True):
                current.values.setdefault(env, []).append(value)
        else:
            if records or self._environments.continuity.has_leftovers:
                _, results, ended = self._environments.note_results(seat, request.message, records)
                current.ended += ended
                if results is not None:
                    current.infos.update(results.infos)
                    current.reset_infos.update(results.reset_infos)
            self._store.good[seat.index] = current.slot
            if current.copied is not None:  # while the other workers are still stepping
                rows = slice(seat.envs.start, seat.envs.stop)
                for source, target in zip(self._store.slots[current.slot].observations, current.copied, strict=True):
                    if source is not None:
                        target[rows] = source[rows]
        self._unanswered -= 1

    def failed(self, seat: Seat, request: Request, records: list[Any], error: BaseException) -> None:
        assert self._round is not None
        self._round.errors.setdefault(seat.index, error)
        self._unanswered -= 1
