"""A worker's life: set up, build, answer requests until told to close, and close."""

import os
import sys
from contextlib import suppress
from typing import Any

from safevec._system.as_child import name_child
from safevec._system.process import Endpoints
from safevec._system.status import PHASE, POSITION
from safevec._transport.messages import Build, Closed, Limit, Milestone, Phase, StepPlan, TaskPlan
from safevec._transport.requests import Operation
from safevec._transport.table import Table
from safevec._worker.calls import Caller
from safevec._worker.environments import Environments
from safevec._worker.loop import Loop
from safevec._worker.parent import Leaving, Parent
from safevec._worker.setup import set_up
from safevec._worker.stepper import Stepper


def live(endpoints: Endpoints) -> None:
    with suppress(Leaving):
        parent = Parent(endpoints)
        environments = Environments(endpoints, parent)
        with suppress(Leaving):
            _start(endpoints, parent, environments).run()
        _close(endpoints, parent, environments)


def _start(endpoints: Endpoints, parent: Parent, environments: Environments) -> Loop:
    try:
        _debug_through(parent)
        set_up(parent.setup, parent)
        build: Build = parent.receive(Build)
        name_child(build.worker)
        parent.send(Milestone.BUILDING)
        with parent.turn(Limit.STARTING, Limit.STARTING in build.limits):
            built = environments.build(build)
        plan = _resume(environments, parent, build)
        endpoints.status.words[PHASE] = Phase.IDLE
        parent.send(built, "an environment's spaces or metadata")
        plan = plan or parent.receive(StepPlan | TaskPlan)
        if isinstance(plan, TaskPlan):
            from safevec._worker.tasks import TaskRunner

            return Loop(endpoints, parent, build, {Operation.CALL: TaskRunner(environments, parent, build).serve})
        stepper = Stepper(environments, parent, build, plan, Table(endpoints.files[1], plan.table))
        caller = Caller(environments, parent, build, stepper)
        return Loop(endpoints, parent, build, {**stepper.operations, Operation.CALL: caller.serve})
    except BaseException as error:
        parent.report(error)
        raise Leaving from None


def _resume(environments: Environments, parent: Parent, build: Build) -> Any:
    """Gives the plan, if that was needed."""
    if not any(identity.recording for identity in build.identities):
        return None
    from safevec._worker.replay import replay_all

    plan = parent.receive(StepPlan)
    if failures := replay_all(environments, parent, build, plan):
        for message in (*failures, Milestone.RETIRING):
            parent.send(message)
        raise Leaving
    return plan


def _debug_through(parent: Parent) -> None:
    debuggers: list[Any] = []

    def hook(*_: Any, **__: Any) -> None:
        from safevec._worker.debugger import Debugger

        if parent.can_wait():
            debuggers[:] = debuggers or [Debugger(parent)]
            debuggers[0].set_trace(sys._getframe(1))
        else:
            parent.warn_once("breakpoint", "a breakpoint() in an environment's own thread or process is passed over.")

    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = hook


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
