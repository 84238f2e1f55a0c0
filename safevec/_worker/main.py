"""A worker's life: set up, build, answer requests until told to close, and close."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from safevec._system.affinity import on_core
from safevec._system.ordering import fence, order
from safevec._system.process import Endpoints
from safevec._system.status import CLOSING, PHASE, POSITION, REQUEST
from safevec._transport.messages import Build, Closed, Limit, Milestone, Phase, StepPlan, TaskPlan
from safevec._transport.requests import OwnCells
from safevec._transport.spin import Spinner
from safevec._transport.table import Table
from safevec._worker import script
from safevec._worker.calls import Caller
from safevec._worker.environments import Environments
from safevec._worker.parent import Leaving, Parent
from safevec._worker.stepper import Stepper

_IDLE = int(Phase.IDLE)
_HOMING_INTERVAL = 64  # rings; a worker that only ever spins may have drifted to another core

Serve = Callable[[int, Sequence[int]], None]


def live(endpoints: Endpoints) -> None:
    with suppress(Leaving):
        parent = Parent(endpoints)
        environments = Environments(endpoints, parent)
        with suppress(Leaving):
            _start(endpoints, parent, environments).run()
        _close(endpoints, parent, environments)


def _start(endpoints: Endpoints, parent: Parent, environments: Environments) -> "_Loop":
    try:
        script.set_up(parent.setup)
        build: Build = parent.receive(Build)
        parent.send(Milestone.BUILDING)
        with parent.turn(Limit.STARTING, Limit.STARTING in build.limits):
            built = environments.build(build)
        parent.send(built, "an environment's spaces or metadata")
        plan = parent.receive(StepPlan | TaskPlan)
        if isinstance(plan, TaskPlan):
            from safevec._worker.tasks import TaskRunner

            return _Loop(endpoints, parent, build, None, TaskRunner(environments, parent, build).serve)
        stepper = Stepper(environments, parent, build, plan, Table(endpoints.files[1], plan.table))
        return _Loop(endpoints, parent, build, stepper.serve, Caller(environments, parent, build, stepper).serve)
    except BaseException as error:
        parent.report(error)
        raise Leaving from None


class _Loop:
    def __init__(self, endpoints: Endpoints, parent: Parent, build: Build, steps: Serve | None, calls: Serve) -> None:
        self._status, self._parent, self._bell = endpoints.status.words, parent, parent.requests.bell
        self._worker, self._home_core = build.worker, build.home_core
        first = build.identities[0].env
        self._steps = OwnCells(parent.requests.steps, range(first, first + len(build.identities)))
        self._calls = OwnCells(parent.requests.calls, range(build.worker, build.worker + 1))
        self._serve_steps, self._serve_calls = steps or calls, calls
        self._spin = Spinner().until if parent.setup.spin else lambda done: False
        self._served, self._woke_for = False, 0

    def run(self) -> None:
        status, bell, steps, spin, serve = self._status, self._bell.word, self._steps, self._spin, self._serve_steps
        calls, heard = self._parent.requests.calls, memoryview(bytearray(8)).cast("q")
        calls_asked, calls_answered, me = calls.asked.data, calls.answered.data, self._worker
        has_rung, rings = partial(operator.ne, bell, heard), 0
        status[PHASE] = _IDLE
        # One that is closed before its first request was still building, and does not begin.
        while self._served or not status[CLOSING]:
            heard[0] = rung = bell[0]
            closing = status[CLOSING]
            order()
            word, positions = steps.next_request(rung)
            if calls_answered[me] != calls_asked[me] < word:
                self._answer(self._calls, self._serve_calls, calls_asked[me], self._calls.all)
                if positions:
                    continue
            elif positions:
                self._answer(steps, serve, word, positions)
                if positions is not steps.all or calls_answered[me] != calls_asked[me]:
                    continue
            if closing and not has_rung():
                return
            if not spin(has_rung):
                self._sleep(rung)
            elif not (rings := rings + 1) % _HOMING_INTERVAL and self._home_core is not None:
                on_core(self._home_core, int)

    def _answer(self, cells: OwnCells, serve: Serve, word: int, positions: Sequence[int]) -> None:
        self._status[REQUEST] = word
        serve(word, positions)
        self._status[PHASE] = _IDLE
        if not self._served:
            self._parent.send(Milestone.SERVED)
            self._served = True
        if cells.answer(word, positions):
            self._parent.wake()
            self._woke_for = word

    def _sleep(self, rung: int) -> None:
        bell = self._bell
        sleep = partial(bell.sleep, rung, self._worker) if bell.has_futex else self._parent.listen
        bell.sleepers[self._worker] = 1
        fence()
        if self._woke_for != self._status[REQUEST] and (self._steps.is_awaited() or self._calls.is_awaited()):
            self._parent.wake()
        while bell.word[0] == rung and not self._status[CLOSING]:
            sleep() if self._home_core is None else on_core(self._home_core, sleep)
        bell.sleepers[self._worker] = 0


def _close(endpoints: Endpoints, parent: Parent, environments: Environments) -> None:
    status, failures = endpoints.status.words, []
    status[PHASE] = Phase.CLOSE
    parent.send(Milestone.CLOSING)
    for position, env in enumerate(environments.envs):
        status[POSITION] = position
        try:
            env.close()
        except BaseException as error:
            failures.append(parent.describe(error))
    parent.send(Closed(failures))
