"""A worker's side of the counters: wait for the bell, serve what was asked, and answer."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from safevec._system.affinity import on_core
from safevec._system.ordering import WEAK_ORDER, fence
from safevec._system.process import Endpoints
from safevec._system.status import CLOSING, PHASE, REQUEST
from safevec._transport.messages import Build, Milestone, Phase
from safevec._transport.requests import OPERATION, Counters, Operation
from safevec._transport.spin import Spinner
from safevec._worker.parent import Parent
from safevec._worker.tally import are_quick

_IDLE = int(Phase.IDLE)
_HOMING_INTERVAL = 67  # rings, on average. A worker that only ever spins may have drifted to another core.

Serve = Callable[[int, Sequence[int]], None]  # a word, and the positions that it was asked of: a range, if all


class _Cells:
    """This worker's own."""

    def __init__(self, counters: Counters, cells: range) -> None:
        self.counters, self.alarm, self.all = counters, counters.alarm, range(len(cells))
        self.asked = counters.asked[cells.start : cells.stop].data
        self.answered = counters.answered[cells.start : cells.stop].data
        self.later, self.earlier = self.asked[1:], self.asked[:-1]  # equal, if all words are

    def unanswered(self, rung: int) -> list[tuple[int, Sequence[int], "_Cells"]]:
        if self.asked == self.answered:
            return []
        batches: dict[int, list[int]] = {}
        for position, (word, answer) in enumerate(zip(self.asked.tolist(), self.answered.tolist(), strict=True)):
            if answer != word <= rung:
                batches.setdefault(word, []).append(position)
        return [(word, own if len(own) < len(self.all) else self.all, self) for word, own in batches.items()]


class Loop:
    def __init__(self, endpoints: Endpoints, parent: Parent, build: Build, serve: Mapping[Operation, Serve]) -> None:
        self._status, self._parent, self._bell = endpoints.status.words, parent, parent.requests.bell
        self._worker, self._home = build.worker, build.home
        envs = range(build.identities[0].env, build.identities[-1].env + 1)
        self._tallies = parent.requests.tallies[envs.start : envs.stop]
        self._steps = _Cells(parent.requests.steps, envs)
        self._calls = _Cells(parent.requests.calls, range(build.worker, build.worker + 1))
        self._serve = {int(operation): function for operation, function in serve.items()}
        self._served, self._looked_after = False, 0

    def run(self) -> None:
        """Until the worker is asked to close."""
        bell, steps, calls, heard = self._bell.word, self._steps, self._calls, memoryview(bytearray(8)).cast("q")
        spin = Spinner().until if self._parent.setup.spin else lambda done: False
        has_rung = partial(operator.ne, bell, heard)
        status = self._status
        status[PHASE] = _IDLE
        if status[CLOSING]:  # while it was building
            return
        while True:
            heard[0] = rung = bell[0]
            if WEAK_ORDER:
                fence()
            word, closing = steps.asked[0], status[CLOSING]
            if (
                steps.answered[0] != word <= rung
                and steps.later == steps.earlier
                and calls.asked[0] == calls.answered[0]
            ):
                self._answer(word, steps.all, steps)  # one word for all, and nothing to sort
            else:
                for request in sorted(steps.unanswered(rung) + calls.unanswered(rung)):
                    self._answer(*request)
            if closing and not has_rung():
                return
            if not spin(has_rung):
                self._sleep(rung)
            elif not rung % _HOMING_INTERVAL and (home := self._home) and (not home.shared or are_quick(self._tallies)):
                on_core(home.core, int)

    def _answer(self, word: int, positions: Sequence[int], cells: _Cells) -> None:
        self._status[REQUEST] = word
        self._serve[word & OPERATION](word, positions)
        self._status[PHASE] = _IDLE
        if not self._served:
            self._parent.send(Milestone.SERVED)
            self._served = True
        if WEAK_ORDER:
            fence()
        if positions is cells.all:
            cells.answered[:] = cells.asked
        else:
            for position in positions:
                cells.answered[position] = word
        if WEAK_ORDER:  # on x86 we may just miss an alarm, and so look again before we sleep
            fence()
        if cells.alarm[0]:
            self._wake_if_due(cells.counters)

    def _wake_if_due(self, counters: Counters) -> None:
        fence()  # or two that answer at once could each leave it to the other
        self._looked_after = self._status[REQUEST]
        if counters.alarm_is_due():
            self._parent.wake()

    def _sleep(self, rung: int) -> None:
        bell, status = self._bell, self._status
        bell.sleepers[self._worker] = 1
        fence()
        for cells in (self._steps, self._calls):
            if cells.alarm[0] and self._looked_after != status[REQUEST]:
                self._wake_if_due(cells.counters)
        while bell.word[0] == rung and not status[CLOSING]:
            sleep = partial(bell.sleep, rung, self._worker) if bell.has_futex else self._parent.listen
            sleep() if self._home is None or self._home.shared else on_core(self._home.core, sleep)
        bell.sleepers[self._worker] = 0
