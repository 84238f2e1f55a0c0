"""A worker's side of the counters: wait for the bell, serve what was asked, and answer.

``_system/memory/ordering.py`` explains the fences.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import time_ns
from typing import NamedTuple

from safevec._system.affinity import move_to_core, tied_to_core
from safevec._system.memory.ordering import WEAK_ORDER, fence
from safevec._system.process.status import ABORTED, BEGAN, CLOSING, PHASE, REQUEST
from safevec._system.process.worker_process import Endpoints
from safevec._transport.messages import Build, Milestone, Phase
from safevec._transport.requests import Counters, Operation, operation_of
from safevec._transport.spin import Spinner, never_spin
from safevec._transport.tallies import are_quick
from safevec._worker.parent import Leaving, Parent

_IDLE = int(Phase.IDLE)
# A worker that only ever spins may drift to another core, and so moves home about once in so many rings. The number is
# a prime, since the bell's values are multiples of a power of two.
_HOMING_INTERVAL = 67

# This serves a request, given the local indices that it was asked of. They are a range if it was asked of all.
Serve = Callable[[int, Sequence[int]], None]


class _OwnCounters:
    """The counters of this worker's environments, or the one for its calls."""

    def __init__(self, counters: Counters, own: range) -> None:
        self.counters = counters
        self.alarm = counters.alarm
        self.all = range(len(own))
        self.asked = counters.asked[own.start : own.stop].data
        self.answered = counters.answered[own.start : own.stop].data
        # These two views are equal just when all environments have the same request.
        self.all_but_first = self.asked[1:]
        self.all_but_last = self.asked[:-1]

    def unanswered(self, bell: int) -> list["_Work"]:
        """Return each request that the bell has announced and that is not answered yet."""
        if self.asked == self.answered:
            return []
        asked_of: dict[int, list[int]] = {}
        for local_index, (request, answer) in enumerate(zip(self.asked.tolist(), self.answered.tolist(), strict=True)):
            if answer != request and request < bell:
                asked_of.setdefault(request, []).append(local_index)
        return [
            _Work(request, some if len(some) < len(self.all) else self.all, self) for request, some in asked_of.items()
        ]


class _Work(NamedTuple):
    """One request. These sort in the order in which they were asked."""

    request: int
    local_indices: Sequence[int]
    counters: _OwnCounters


class Loop:
    """Answers requests with the functions in ``serve``."""

    def __init__(self, endpoints: Endpoints, parent: Parent, build: Build, serve: Mapping[Operation, Serve]) -> None:
        requests = parent.requests
        self._status = endpoints.status.fields
        self._parent = parent
        self._bell = requests.bell
        self._worker = build.worker
        self._home = build.home
        self._tallies = requests.tallies[build.envs.start : build.envs.stop]
        self._steps = _OwnCounters(requests.steps, build.envs)
        self._calls = _OwnCounters(requests.calls, range(build.worker, build.worker + 1))
        self._serve = {int(operation): function for operation, function in serve.items()}
        self._spin = Spinner().until if parent.setup.spin else never_spin
        self._has_served = False
        self._alarm_checked_after = 0  # This is the request after which the trainer's alarm was last looked at.

    def run(self) -> None:
        """Serve until the worker is asked to close."""
        bell = self._bell.value
        steps = self._steps
        calls = self._calls
        status = self._status
        heard = memoryview(bytearray(8)).cast("q")
        has_rung = partial(operator.ne, bell, heard)  # Spinning on this runs no Python code.
        status[PHASE] = _IDLE
        if status[CLOSING]:  # It was asked to close while it was building.
            return
        while True:
            rung = bell[0]
            heard[0] = rung
            if WEAK_ORDER:
                fence()
            is_closing = status[CLOSING]
            request = steps.asked[0]
            is_new = steps.answered[0] != request and request < rung
            if is_new and steps.all_but_first == steps.all_but_last and calls.asked[0] == calls.answered[0]:
                self._answer(request, steps.all, steps)  # This is a step in lockstep, and there is nothing to sort.
            else:
                for work in sorted(steps.unanswered(rung) + calls.unanswered(rung)):
                    self._answer(*work)
            if is_closing and not has_rung():
                return
            if not self._spin(has_rung):
                self._sleep(rung)
            elif not rung % _HOMING_INTERVAL:
                self._move_home()

    def _answer(self, request: int, local_indices: Sequence[int], own: _OwnCounters) -> None:
        self._status[REQUEST] = request
        self._status[BEGAN] = time_ns()
        self._serve[operation_of(request)](request, local_indices)
        if self._status[ABORTED]:  # The environment has swallowed the exception that was to end its hang.
            raise Leaving
        self._status[PHASE] = _IDLE
        if not self._has_served:
            self._parent.send(Milestone.SERVED)
            self._has_served = True
        if WEAK_ORDER:
            fence()
        if local_indices is own.all:
            own.answered[:] = own.asked
        else:
            for local_index in local_indices:
                own.answered[local_index] = request
        if WEAK_ORDER:  # On x86 we may just miss an alarm for want of this fence, and so look again before we sleep.
            fence()
        if own.alarm[0]:
            self._wake_trainer_if_due(own.counters)

    def _wake_trainer_if_due(self, counters: Counters) -> None:
        fence()  # Otherwise two workers that answer at once could each leave it to the other.
        self._alarm_checked_after = self._status[REQUEST]
        if counters.alarm_is_due():
            self._parent.wake()

    def _move_home(self) -> None:
        if self._home is not None and (not self._home.shared or are_quick(self._tallies)):
            move_to_core(self._home.core)

    def _sleep(self, rung: int) -> None:
        bell = self._bell
        bell.sleepers[self._worker] = 1
        fence()
        for own in (self._steps, self._calls):
            if own.alarm[0] and self._alarm_checked_after != self._status[REQUEST]:
                self._wake_trainer_if_due(own.counters)
        while bell.value[0] == rung and not self._status[CLOSING]:
            if self._home is None or self._home.shared:
                self._block(rung)
            else:
                with tied_to_core(self._home.core):
                    self._block(rung)
        bell.sleepers[self._worker] = 0

    def _block(self, rung: int) -> None:
        if self._bell.has_futex:
            self._bell.sleep(rung, self._worker)
        else:
            self._parent.listen()
