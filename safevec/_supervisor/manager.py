"""Carries each worker from its launch to its end, and on to its successor. All of it runs with signals held.

Messages, deaths and the clock become events for a ``Worker``, whose table (``states.py``) says what follows. Every end
of a process, whatever began it, arrives at ``_reap``. Nothing here waits, so workers recover side by side.
"""

import math
import time
import weakref
from collections import deque
from typing import Any

from safevec._backends.interface import Backend, Death, Link
from safevec._errors import SafeVecError
from safevec._inheritance.logs.delivery import handle_in_trainer
from safevec._inheritance.logs.records import Logged
from safevec._inheritance.lost.comparison import Differences
from safevec._inheritance.lost.edited_files import FilesRead
from safevec._inheritance.lost.seeding import Draws
from safevec._options import Options
from safevec._reports import faults
from safevec._reports.faults import Bug, Fault
from safevec._reports.report import CrashLoopError, name_envs
from safevec._reports.reporter import Reporter
from safevec._supervisor import policy
from safevec._supervisor.blueprint import Blueprint
from safevec._supervisor.history import History, ports_of
from safevec._supervisor.spares import Spares
from safevec._supervisor.states import RUNNING, Effect, Event, State
from safevec._supervisor.turns import GO_ON, Turns
from safevec._supervisor.watchdog import Clock, Watchdog
from safevec._supervisor.worker import SPARE, Worker
from safevec._supervisor.workload import Aftermath, End, Workload
from safevec._system.memory.bell import bits_of
from safevec._system.memory.shared_file import Bytes
from safevec._transport.codec import decode_reply, encode
from safevec._transport.messages import Built, Closed, Description, Failure, Milestone, Notice, Prompt, StepPlan, Turn
from safevec._transport.requests import CALL, operation_of

_EVENTS = {
    Milestone.BUILDING: Event.BUILD_BEGAN,
    Milestone.RETIRING: Event.RETIRED,
    Milestone.CLOSING: Event.CLOSE_BEGAN,
    Milestone.TIDIED: Event.TIDIED,
}


class WorkerManager:
    """Owns every ``Worker``, and carries out the effects that need more than one of them knows."""

    def __init__(
        self, blueprint: Blueprint, backend: Backend, options: Options, reporter: Reporter, history: History
    ) -> None:
        self.workers = [
            Worker(index, envs, blueprint.variables[index], options.close_timeout)
            for index, envs in enumerate(blueprint.groups)
        ]
        self.descriptions: dict[int, Description] = {}
        # The user's own exceptions wait here for whoever made the request.
        self.step_bugs: dict[int, Bug] = {}  # These go by environment.
        self.call_bugs: dict[int, Bug] = {}  # These go by worker.
        self.close_bugs: list[Bug] = []
        self.fatal: BaseException | None = None  # This is the first error that no restart can mend.
        self.prompts: deque[tuple[Link, str]] = deque()  # These debuggers wait for the user.
        self._watchdog = Watchdog(options, reporter.prefix)
        self.check_interval = self._watchdog.interval
        self._clock = Clock(longest_gap=2 * self.check_interval)
        self._blueprint = blueprint
        self._backend = backend
        self._requests = backend.requests
        self._reporter = reporter
        self._history = history
        self._users_options = weakref.ref(options)  # ``restart_on`` may refer back to the environments.
        self._most_restarts = options.max_consecutive_restarts
        # On Ray, a spare that nobody asked for would hold resources that the user has not offered.
        self._spares = Spares(0 if options.resources and options.spares == "auto" else options.spares, self.workers)
        self._turns = Turns(blueprint.limits)
        self._owners: dict[Link, Worker] = {}
        self._is_closing = False
        self._first_start_ended = math.inf  # A file that has changed since is not what the first workers read.
        # Workers must be built before anyone can know how to step them, so these two change once, when that is done.
        self._workload = Workload()
        self._plan: bytes | None = None

    def assign(self, workload: Workload, plan: StepPlan | None = None) -> None:
        """Give every worker, now and later, its work."""
        self._workload = workload
        if plan is not None:
            self._plan = encode(plan)
            for worker in self.workers:
                if worker.link is not None:
                    worker.link.send(self._plan)

    def dispatch(self, worker: Worker, event: Event, death: Death | None = None, **details: Any) -> None:
        """Send a worker an event, and carry out the effects that are not its own."""
        link = worker.link
        for effect in worker.handle(event, self._clock.now, **details):
            if effect is Effect.LAUNCH:
                self._relaunch(worker)
            elif effect is Effect.REAP:
                self._reap(worker, link, death or Death(lost="the process could not be killed"))
            elif effect is Effect.WARN_OF_SLOW_CLOSE:
                self._reporter.warn_once(
                    f"close {worker.index}",
                    f"{name_envs(worker.envs)} did not close in time and was ended. If close has real work to do, "
                    "such as encoding a video, raise close_timeout.",
                )
            elif effect is Effect.WARN_OF_SLOW_EXIT:
                self._reporter.warn_once(
                    "slow exit",
                    f"{name_envs(worker.envs)} had closed, but a thread, a child process or an exit handler went on "
                    "running, and was ended. Its work may be unfinished. Stop it or wait for it in the environment's "
                    "close.",
                )

    # Starting

    def launch(self, worker: Worker) -> None:
        """Give a worker a process: a spare's if there is one. Raise ``OSError`` if the system has no room."""
        histories = self._history.of(worker.envs)
        is_restart = bool(histories) and histories[0].ended_processes > 0
        spare = self._spares.take(worker.variables) if is_restart else None
        if spare is not None and spare.link is not None:
            link = spare.link
            self.dispatch(spare, Event.LET_GO)
        else:
            link = self._backend.launch(self._blueprint.with_hash_seed(worker.variables))
            link.send(self._blueprint.setup(worker.index, is_first=bool(histories) and not is_restart))
        self._owners[link] = worker
        self.dispatch(worker, Event.LAUNCHED, link=link)
        if worker.envs:
            identities = [self._history.identity(env, self._workload.handover(env)) for env in worker.envs]
            after_crash = histories[0].crashes.ended_abruptly
            link.assign(worker.index)
            link.send(self._blueprint.build(worker.index, identities, is_restart, after_crash, not worker.ever_built))
            if self._plan is not None:
                link.send(self._plan)

    def _relaunch(self, worker: Worker) -> None:
        try:
            if self.fatal is None:
                self.launch(worker)
        except OSError as error:
            self._on_death(worker, Death(lost=f"cannot start a process: {error}"))

    def stock_spares(self) -> None:
        """Start the spares that are missing, and end those that are no longer wanted."""
        missing, surplus = self._spares.missing_and_surplus()
        for spare in surplus:
            self.dispatch(spare, Event.DISMISS)
        for variables in missing:
            spare = Worker(SPARE, range(0), variables, None)
            try:
                self.launch(spare)
            except (OSError, SafeVecError):  # A spare is only a convenience.
                return
            self._spares.workers.append(spare)

    def dismiss_spares(self) -> None:
        """End the spares, so that new ones are started."""
        for spare in self._spares.workers:
            self.dispatch(spare, Event.DISMISS)

    # What workers say

    def on_events(self, events: list[tuple[Link, Bytes | Death]]) -> None:
        """Deal with all that one wait of the back end has brought."""
        self._clock.tick()
        for link, event in events:
            if (worker := self._owners.get(link)) is None:
                continue
            if isinstance(event, Death):
                self._on_death(worker, event)
                continue
            try:
                (message,) = decode_reply(event, worker.envs.start)
            except SafeVecError as error:
                self.fatal = self.fatal or error
            else:
                self._on_message(worker, link, message)

    def _on_message(self, worker: Worker, link: Link, message: Any) -> None:
        match message:
            case Milestone.SERVED:
                worker.note_served()
                self._finish_reports(worker)
            case Milestone():
                self.dispatch(worker, _EVENTS[message])
            case Built():
                self._on_built(worker, message)
            case Failure():
                self._judge(worker, link, message)
            case Closed(failures):
                self._on_closed(worker, link, failures)
            case Turn(limit, wanted=True):
                self._turns.ask(worker, limit)
            case Turn(limit, wanted=False):
                self._turns.end(worker, limit)
            case Prompt(text):
                self.prompts.append((link, text))
            case Logged():
                handle_in_trainer(message)
            case Differences(found):
                self._blueprint.lost_settings.add(found)
                if all(each.ever_built for each in self.workers):  # Until then they are gathered into one warning.
                    self.warn_of_lost_settings()
            case Draws():
                for topic, text in self._blueprint.seed_check.warnings(message):
                    self._reporter.warn_once(topic, text)
            case FilesRead():
                if text := message.warning(self._first_start_ended):
                    self._reporter.warn_once(text, text)
            case Notice(topic, text):
                self._reporter.warn_once(topic, text)
            case _:
                self._workload.on_message(worker.index, message)
                self._history.on_message(message)

    def _on_built(self, worker: Worker, built: Built) -> None:
        if not worker.ever_built:
            self._first_start_ended = time.time()
            for text in self._blueprint.warnings_of_edited_modules(built):
                self._reporter.warn_once(text, text)
        self.descriptions.update(zip(worker.envs, built.descriptions, strict=False))
        for path, changed_at in self._blueprint.note_imports(worker.index, built):
            self._reporter.warn_once(
                f"{path} {changed_at}",
                f"{path} has changed on disk since the start, and restarted workers run the new code.",
            )
        self._reporter.note_recovery(worker.index)
        self._workload.on_built(worker.index, worker.envs)
        self.dispatch(worker, Event.BUILT)

    def warn_of_lost_settings(self) -> None:
        """Give one warning for all settings that workers have so far been found to lack."""
        if text := self._blueprint.lost_settings.take_warning():
            self._reporter.warn_once(text, text)

    def _judge(self, worker: Worker, link: Link, failure: Failure) -> None:
        """Decide whether an exception is a crash or a bug of the user's. The worker waits to hear which."""
        is_starting = not failure.request
        # A factory that worked before and fails now has met an outage, such as a licence server that is down.
        if not worker.envs or (is_starting and worker.ever_built) or self._is_crash(failure):
            self.dispatch(worker, Event.RAISED, fault=Fault.of_exception(failure))
            return
        bug = self._bug(worker, link, failure)
        if is_starting:
            self.fatal = self.fatal or bug.error()
            return
        if operation_of(failure.request) == CALL:
            self.call_bugs[worker.index] = bug
        else:
            self.step_bugs[worker.envs[failure.local_index]] = bug
        self._workload.on_bug(worker.index, worker.envs, failure)
        link.send(GO_ON)

    def _bug(self, worker: Worker, link: Link, failure: Failure) -> Bug:
        path = self._workload.write_recording(worker.index, worker.envs, Fault.of_exception(failure), is_crash=False)
        return Bug(failure, worker.envs, link.node, self._reporter.prefix, path)

    def _is_crash(self, failure: Failure) -> bool:
        options = self._users_options()
        try:
            return faults.is_crash(failure, getattr(options, "restart_on", ()), getattr(options, "raise_on", ()))
        except Exception as error:
            self._reporter.warn_once(
                "restart_on", f"restart_on or raise_on raised {error!r}, so the environment's exception is raised."
            )
            return False

    def _on_closed(self, worker: Worker, link: Link, failures: list[Failure]) -> None:
        fault = None
        if worker.fault is None:  # After a crash, it is no news that ``close`` fails too.
            for failure in failures:
                if self._is_closing and not self._is_crash(failure):
                    self.close_bugs.append(self._bug(worker, link, failure))
                else:
                    fault = Fault.of_exception(failure)
        self.dispatch(worker, Event.CLOSED, fault=fault)

    # The end of a process

    def _on_death(self, worker: Worker, death: Death) -> None:
        self.dispatch(worker, Event.DIED, death, fault=Fault.of_death(death))

    def _reap(self, worker: Worker, link: Link | None, death: Death) -> None:
        """Report a process's end if it was a crash, plan its successor, and release it."""
        self._turns.end_all(worker)
        try:
            if not worker.envs:
                self._spares.lost(worker)
            elif death.hopeless:
                raise SafeVecError(f"{name_envs(worker.envs)}: {death.lost}")
            else:
                self._report(worker, link, death)
                if not self._is_closing:
                    self._replace(worker, End(worker.index, worker.envs, worker.fault, death, worker.built))
        except Exception as error:
            self.fatal = self.fatal or error
        finally:
            if link is not None:
                del self._owners[link]
                link.release()  # This may wait, so it comes last, while the successor is already building.

    def _report(self, worker: Worker, link: Link | None, death: Death) -> None:
        self._reporter.note_ports(worker.index, ports_of(worker.envs, death.ports))
        if worker.fault is None and worker.built:  # It had recovered from any earlier crash.
            self._reporter.finish(worker.index)
        if (fault := worker.fault or worker.close_fault) is None:
            return
        running = fault.running_env(worker.envs)
        report = fault.report(
            worker.envs,
            death,
            node=link.node if link else None,
            episode_step=None if running is None else self._workload.episode_step(running),
            recording=self._workload.write_recording(worker.index, worker.envs, fault, is_crash=True),
            **self._history.facts_for_report(worker.envs, death),
        )
        self._reporter.open(worker.index, report)

    def _replace(self, worker: Worker, end: End) -> None:
        aftermath = self._workload.on_end(end)
        pause = 0.0 if end.fault is None else self._pause_after(worker, end.fault, aftermath)
        self._history.renew(end, aftermath)
        if not aftermath.is_recycle:
            self._reporter.amend(worker.index, new_seeds=aftermath.new_seeds or self._history.seeds_of(worker.envs))
        self.dispatch(worker, Event.RESTART, seconds=pause)
        if not pause:
            self.dispatch(worker, Event.DUE)

    def _pause_after(self, worker: Worker, fault: Fault, aftermath: Aftermath) -> float:
        """Return how long to wait before the restart, or raise ``CrashLoopError``."""
        limit = self._most_restarts
        in_a_row = self._history.count_crash(worker.envs, fault, aftermath)
        # Failed resumes lengthen the pause too. They are capped, so that they alone never make us give up.
        tries = max(in_a_row, min(aftermath.attempts, limit))
        crash = policy.Crash(fault.cause, fault.phase, tries, worker.ever_built, worker.served)
        pause = policy.pause_before_restart(crash, limit)
        if pause is None:
            self._workload.on_giving_up(worker.index)
            report = self._reporter.crashes[-1]
            times = "one crash" if in_a_row == 1 else f"{in_a_row} crashes in a row"
            raise CrashLoopError(f"giving up after {times} (max_consecutive_restarts={limit}):\n{report}", report)
        return pause

    def _finish_reports(self, worker: Worker) -> None:
        self._note_ports(worker)
        self._reporter.finish(worker.index)

    def _note_ports(self, worker: Worker) -> None:
        if worker.link is not None:
            self._reporter.note_ports(worker.index, ports_of(worker.envs, worker.link.ports()))

    # The clock

    def check(self) -> None:
        """Do what is done a few times a second: look at deadlines, hangs, open reports and spares."""
        busy = self.busy_workers()
        for worker in [*self.workers, *self._spares.workers]:
            self._check_time(worker, worker in busy)
        for worker in [self.workers[index] for index in self._reporter.workers_with_open_reports()]:
            self._note_ports(worker)
            if worker.state is State.READY and worker not in busy:
                self._reporter.finish(worker.index)
        self._reporter.print_overdue()
        if busy:  # An exception in the trainer may have come between a request and its ring.
            self._backend.ring(self._requests.new_number(), bits_of(worker.index for worker in busy))
        if self.all_ready():  # Any sooner, spares would compete with workers that are starting.
            self.stock_spares()

    def _check_time(self, worker: Worker, is_busy: bool) -> None:
        if self._clock.now >= worker.deadline:
            self.dispatch(worker, Event.DUE)
        elif worker.envs and worker.state in RUNNING:
            has_work = (is_busy or worker.state is not State.READY) and not self._turns.is_waiting(worker)
            if fault := self._watchdog.inspect(worker, has_work, self._clock.now):
                self.dispatch(worker, Event.HUNG, fault=fault)

    def all_ready(self) -> bool:
        """Return whether every worker has built its environments."""
        return all(worker.state is State.READY for worker in self.workers)

    def busy_workers(self) -> set[Worker]:
        """Return the workers that have a request in flight."""
        steps = self._requests.steps
        stepping = (steps.asked != steps.answered).tolist()
        return {
            worker
            for worker in self.workers
            if self._requests.calls.is_in_flight(worker.index) or any(stepping[worker.envs.start : worker.envs.stop])
        }

    # Closing

    def stop_restarts(self) -> None:
        """From now on, a worker that ends is not replaced."""
        self._is_closing = True

    def close(self, seconds: float = math.inf) -> None:
        """Ask all workers at once to close. They are gone when ``any_alive`` says so."""
        busy = self.busy_workers()
        for worker in [*self.workers, *self._spares.workers]:
            self._finish_reports(worker)
            self.dispatch(worker, Event.CLOSE_WHILE_BUSY if worker in busy else Event.CLOSE, seconds=seconds)

    def any_alive(self) -> bool:
        """Return whether any process is left."""
        return bool(self._owners)

    def let_go(self) -> None:
        """Forget every process. Whatever still runs is the back end's to kill."""
        self._owners.clear()
        for worker in [*self.workers, *self._spares.workers]:
            self._finish_reports(worker)
            self.dispatch(worker, Event.LET_GO)
        self.fatal = None  # Its traceback would keep the environments alive.
