"""A worker's life: set up, build, answer requests until told to close, and close."""

from contextlib import suppress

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
        set_up(parent.setup, parent)
        build: Build = parent.receive(Build)
        name_child(build.worker)
        parent.send(Milestone.BUILDING)
        with parent.turn(Limit.STARTING, Limit.STARTING in build.limits):
            built = environments.build(build)
        endpoints.status.words[PHASE] = Phase.IDLE
        parent.send(built, "an environment's spaces or metadata")
        plan = parent.receive(StepPlan | TaskPlan)
        if isinstance(plan, TaskPlan):
            from safevec._worker.tasks import TaskRunner

            return Loop(endpoints, parent, build, {Operation.CALL: TaskRunner(environments, parent, build).serve})
        stepper = Stepper(environments, parent, build, plan, Table(endpoints.files[1], plan.table))
        caller = Caller(environments, parent, build, stepper)
        return Loop(endpoints, parent, build, {**stepper.operations, Operation.CALL: caller.serve})
    except BaseException as error:
        parent.report(error)
        raise Leaving from None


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
