"""A worker's life: set up, build, answer requests until told to close, and close."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from safevec._system.affinity import on_core
from safevec._system.ordering import fence, order
from safevec._system.process import Endpoints
from safevec._system.status import CLOSING, PHASE, POSITION, REQUEST
from safevec._transport.messages import Build, Closed, Limit, Milestone, Phase, StepPlan, TaskPlan
from safevec._transport.requests import OPERATION, Operation, OwnCells
from safevec._transport.spin import Spinner
from safevec._transport.table import Table
from safevec._worker import script
from safevec._worker.calls import Caller
from safevec._worker.environments import Environments
from safevec._worker.parent import Leaving, Parent
from safevec._worker.stepper import Stepper

_IDLE, _CALL = int(Phase.IDLE), int(Operation.CALL)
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
        self._spinner = Spinner() if parent.setup.spin else None

    def run(self) -> None:
        status, bell, steps, calls, spinner = self._status, self._bell.word, self._steps, self._calls, self._spinner
        status[PHASE], served, rings = _IDLE, False, 0
        while not status[CLOSING] or served:
            raw = bell.tobytes()
            rung, closing = bell[0], status[CLOSING]
            order()
            pending = steps.pending(rung) + calls.pending(rung)
            if len(pending) > 1:
                pending.sort()
            for word, positions in pending:
                status[REQUEST] = word
                cells, serve = (calls, self._serve_calls) if word & OPERATION == _CALL else (steps, self._serve_steps)
                serve(word, positions)
                status[PHASE] = _IDLE
                if not served:
                    self._parent.send(Milestone.SERVED)
                    served = True
                if cells.answer(word, positions):
                    self._parent.wake()
            if closing and bell[0] == rung:
                return
            if spinner is None or not spinner.until_changed(bell.tobytes, raw):
                self._sleep(rung)
            elif self._home_core is not None and not (rings := rings + 1) % _HOMING_INTERVAL:
                on_core(self._home_core, int)

    def _sleep(self, rung: int) -> None:
        bell = self._bell
        sleep = partial(bell.sleep, rung, self._worker) if bell.has_futex else self._parent.listen
        bell.sleepers[self._worker] = 1
        fence()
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
