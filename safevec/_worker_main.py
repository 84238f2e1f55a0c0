"""The program that every worker runs: set up, build, take over, answer requests until told to close, and close.

It stands above the folders that it joins: ``_inheritance``, ``_worker``, ``_replay``, ``_sharing`` and ``_pool``.
"""

import atexit
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from safevec._inheritance.apply import load_factories, set_up, sparing_files_in_imports
from safevec._inheritance.lost.comparison import Comparison, TrainersValues
from safevec._inheritance.lost.edited_files import ReadWatch
from safevec._inheritance.lost.optuna_trials import watch_captured_trials
from safevec._inheritance.lost.process_settings import comparing_process_settings
from safevec._inheritance.lost.seeding import DrawWatch
from safevec._sharing.neighbours import Neighbours
from safevec._sharing.workers_changes import WorkersChanges
from safevec._system.process.as_child import name_child
from safevec._system.process.status import LOCAL_INDEX, PHASE, StatusPage
from safevec._system.process.worker_process import Endpoints
from safevec._transport.memory import ARRAYS_FILE, TABLE_FILE
from safevec._transport.messages import Build, Closed, Limit, Milestone, Phase, StepPlan
from safevec._transport.requests import Operation
from safevec._transport.table import Table
from safevec._worker.calls import Caller
from safevec._worker.drivers.rows import OwnRows
from safevec._worker.environments import Environments, Recipe
from safevec._worker.looks import Looks
from safevec._worker.loop import Loop, Serve
from safevec._worker.monitored import replaces_dummy_vec_env
from safevec._worker.parent import Leaving, Parent
from safevec._worker.programs import Programs
from safevec._worker.stepping.server import StepServer
from safevec._worker.stepping.takeover import Succession


def live(endpoints: Endpoints) -> None:
    """Run a worker from its first message to its end."""
    with suppress(Leaving):
        parent = Parent(endpoints)
        environments = Environments(endpoints.status, parent)
        programs = Programs(parent)
        neighbours = Neighbours(parent.warn_once)
        looks = Looks()
        try:
            _start(endpoints, parent, environments, neighbours, looks).run()
            looks.look()
            programs.may_finish = True
        except Leaving as leaving:
            programs.may_finish = leaving.is_orderly
        neighbours.release()
        looks.release()
        _close(parent, environments)


def _start(
    endpoints: Endpoints, parent: Parent, environments: Environments, neighbours: Neighbours, looks: Looks
) -> Loop:
    """Do all that comes before the first request. The trainer hears of any exception."""
    try:
        _debug_through(parent)
        _end_hangs_by_closing(endpoints.status)
        reads = ReadWatch(is_restart=parent.setup.run_began is not None)
        with reads.watching():
            set_up(parent.setup, parent.post, parent.warn_once)
        if parent.setup.run_began is not None:
            _import_what_a_restart_needs()
        build: Build = parent.receive(Build)  # A spare waits here.
        name_child(build.process_identity)
        parent.send(Milestone.BUILDING)
        with parent.turn(Limit.STARTING, Limit.STARTING in build.limits), reads.watching():
            _build(endpoints, parent, environments, build, neighbours, looks)
        if reads.found.times:
            parent.send(reads.found)
        if build.for_pool:
            return Loop(endpoints, parent, build, _serve_pool(endpoints, parent, environments, build))
        serve = _serve_vector(endpoints, parent, environments, build, looks)
        if len(build.envs) > 1:
            neighbours.note_ready()
            looks.add(neighbours.look)
            looks.add_after_calls(neighbours.look)  # The next environment's call may undo a change.
        return Loop(endpoints, parent, build, {**serve, Operation.STEP: looks.around(serve[Operation.STEP])})
    except BaseException as error:
        parent.report(error)
        raise Leaving from None


def _import_what_a_restart_needs() -> None:
    """A spare has time for this while it waits. A first process may never need some of these."""
    for name in (
        "_inheritance.rerun.copies",
        "_inheritance.rerun.file_guard",
        "_replay.replay",
        "_worker.drivers.single",
    ):
        import_module(f"safevec.{name}")


def _build(
    endpoints: Endpoints, parent: Parent, environments: Environments, build: Build, neighbours: Neighbours, looks: Looks
) -> None:
    environments.status[PHASE] = Phase.BUILD
    environments.provide_contexts(build)
    copy_keeper = None
    if parent.setup.run_began is not None:
        from safevec._inheritance.rerun.copies import CopyKeeper
        from safevec._inheritance.rerun.file_guard import is_protecting

        copy_keeper = CopyKeeper(parent.setup.run_began, is_protecting, parent.warn_once)
        atexit.register(copy_keeper.drop_needless_copies, is_at_end=True)
    factories = load_factories(build.factories, endpoints.files[ARRAYS_FILE], parent.setup, parent.warn_once)
    watch_captured_trials(build.factories.imports, parent.warn_once)
    trainers_values = build.trainers_values or TrainersValues()
    neighbours.note_factories(build.envs, factories, lambda: environments.status[LOCAL_INDEX], trainers_values.scope)
    comparison = Comparison(trainers_values, parent.send)
    recipes = [Recipe.of(identity, build) for identity in build.identities]
    if any(identity.handover for identity in build.identities):
        from safevec._replay.episode_replay import recipe_for

        recipes = [recipe_for(identity, build) for identity in build.identities]
    elif build.first_life and not build.for_pool:  # Any other worker's generators are seeded or restored by safevec.
        draws = DrawWatch(build.envs.start, parent.setup.seed, replaces_dummy_vec_env(factories[0]), parent.send)
        looks.add(draws.look)
    changes = None
    if build.first_life and build.envs.start == 0 and replaces_dummy_vec_env(factories[0]):
        changes = WorkersChanges(factories[0], parent.warn_once)
    with (
        comparing_process_settings(parent.setup.inheritance.process_settings, parent.warn_once),
        sparing_files_in_imports(parent.setup, parent.warn_once),
    ):
        environments.build(factories, recipes, build, neighbours.note_built)
    if changes is not None:
        changes.note_built(environments.envs[0])
        looks.add(changes.look)
        looks.add_after_calls(changes.pass_over_changes)
    comparison.report_after_build()
    looks.add(comparison.report_what_was_filled)
    if copy_keeper is not None:
        copy_keeper.drop_needless_copies(is_at_end=False)


def _report_built(parent: Parent, environments: Environments, build: Build) -> None:
    environments.status[PHASE] = Phase.IDLE
    parent.send(environments.built(build), "an environment's spaces or metadata")


def _serve_pool(
    endpoints: Endpoints, parent: Parent, environments: Environments, build: Build
) -> Mapping[Operation, Serve]:
    from safevec._pool.runner import TaskRunner

    _report_built(parent, environments, build)
    return {Operation.CALL: TaskRunner(environments, parent, build, endpoints.tree_root).serve}


def _serve_vector(
    endpoints: Endpoints, parent: Parent, environments: Environments, build: Build, looks: Looks
) -> Mapping[Operation, Serve]:
    from safevec._replay.recorder import Recorders
    from safevec._replay.state.tracker import Trackers

    trackers = Trackers(environments.envs)
    if any(identity.handover for identity in build.identities):
        from safevec._replay.replay import replay_all

        plan: StepPlan = parent.receive(StepPlan)
        succession = replay_all(environments, trackers, parent, build, plan)
        _report_built(parent, environments, build)
    else:
        succession = Succession()
        _report_built(parent, environments, build)
        plan = parent.receive(StepPlan)  # At the first start, the trainer needs our spaces to make this.
    rows = OwnRows(Table(endpoints.files[TABLE_FILE], plan.table), build.envs, parent)
    recorders = Recorders(environments, trackers, rows.table, parent)
    server = StepServer(environments, parent, build, plan, rows, recorders, succession, endpoints.tree_root)
    distrust = trackers.checksums.distrust
    caller = Caller(environments, parent, build, server.episodes, recorders.snapshot, distrust, looks.after_call)
    return {**server.operations, Operation.CALL: caller.serve}


def _debug_through(parent: Parent) -> None:
    """Make ``breakpoint()`` open a debugger in the trainer's terminal."""
    debuggers: list[Any] = []

    def hook(*_: Any, **__: Any) -> None:
        from safevec._worker.debugger import Debugger

        if not parent.can_wait():
            parent.warn_once("breakpoint", "a breakpoint() in an environment's own thread or process is passed over.")
            return
        if not debuggers:
            debuggers.append(Debugger(parent))
        debuggers[0].set_trace(sys._getframe(1))

    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = hook


def _end_hangs_by_closing(page: StatusPage) -> None:
    """Unwind a hang in Python, so that ``close`` can give back what no signal reaches, such as a rented browser."""

    def leave() -> None:
        if page.fields[PHASE] != Phase.CLOSE:
            raise Leaving

    page.on_hang_signal(leave)


def _close(parent: Parent, environments: Environments) -> None:
    """Close every environment, even if one raises."""
    environments.status[PHASE] = Phase.CLOSE
    parent.send(Milestone.CLOSING)
    failures = []
    for local_index in range(len(environments.envs)):
        try:
            environments.close(local_index)
        except BaseException as error:
            failures.append(parent.describe(error))
    environments.release()
    parent.send(Closed(failures))
