"""Carries each worker from launch to burial, and on to its successor. All of it runs with signals held.

Messages, deaths and the clock become events for a ``Worker``, whose table says what follows. Every end of a process,
whatever began it, arrives at ``_bury``. Nothing here waits, so workers recover side by side.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from safevec._backends.interface import Backend, Death, Link
from safevec._errors import SafeVecError
from safevec._options import Options
from safevec._reports import faults
from safevec._reports.faults import Bug, Fault
from safevec._reports.report import CrashLoopError, name_envs
from safevec._reports.reporter import Reporter
from safevec._supervisor import policy
from safevec._supervisor.archive import Archive
from safevec._supervisor.blueprint import Blueprint
from safevec._supervisor.history import History, ports_of
from safevec._supervisor.resuming import Resumer
from safevec._supervisor.spares import Spares
from safevec._supervisor.states import Effect, Event, State
from safevec._supervisor.turns import GO_ON, Turns
from safevec._supervisor.watchdog import Clock, Watchdog
from safevec._supervisor.worker import Worker
from safevec._system.bell import bit_of
from safevec._system.shared_file import Bytes
from safevec._transport.codec import decode_reply, encode
from safevec._transport.messages import (
    Built,
    Closed,
    Description,
    Differences,
    Failure,
    Logged,
    Milestone,
    Notice,
    NotResumed,
    Prompt,
    Turn,
)
from safevec._transport.requests import OPERATION, Operation

# Told of a worker's end before its successor starts. Gives fields for the report.
OnEnd = Callable[[int, Fault | None], dict[str, Any]]
_EVENTS = {
    Milestone.BUILDING: Event.BUILD_BEGAN,
    Milestone.RETIRING: Event.RETIRED,
    Milestone.CLOSING: Event.CLOSE_BEGAN,
}
_RUNNING = (State.STARTING, State.BUILDING, State.READY)


class Lives:
    def __init__(
        self,
        blueprint: Blueprint,
        backend: Backend,
        options: Options,
        reporter: Reporter,
        history: History,
        on_end: OnEnd,
    ) -> None:
        self.workers = [
            Worker(index, envs, variables, options.close_timeout)
            for index, (envs, variables) in enumerate(zip(blueprint.placement.groups, blueprint.variables, strict=True))
        ]
        self.descriptions: dict[int, Description] = {}
        # The user's own exceptions, for whoever made the request: by environment, by worker, and in ``close``.
        self.step_bugs: dict[int, Bug] = {}
        self.call_bugs: dict[int, Bug] = {}
        self.close_bugs: list[Bug] = []
        self.fatal: BaseException | None = None  # the first error that no restart can mend
        self.prompts: deque[tuple[Link, str]] = deque()  # of debuggers, which wait for the user
        self.archive = Archive(options, blueprint, history, backend.requests, reporter)
        self._resumer = Resumer(options, history, reporter)
        self._replaying_anew: set[Worker] = set()  # they retire because a replay has spoilt an environment
        self.watchdog = Watchdog(options, reporter.prefix)
        self.clock = Clock(longest_gap=2 * self.watchdog.interval)
        self._blueprint, self._backend, self._reporter, self._history = blueprint, backend, reporter, history
        self._given, self._most_restarts, self._on_end = weakref.ref(options), options.max_consecutive_restarts, on_end
        # On Ray an unasked-for spare would hold resources that the user has not offered.
        self._spares = Spares(0 if options.resources and options.spares == "auto" else options.spares, self.workers)
        self._turns = Turns(blueprint.limits)
        self._owners: dict[Link, Worker] = {}
        self._plan: bytes | None = None
        self._closing = False

    def tell(self, worker: Worker, event: Event, death: Death | None = None, **details: Any) -> None:
        link = worker.link
        for effect in worker.handle(event, self.clock.now, **details):
            if effect is Effect.LAUNCH:
                self._relaunch(worker)
            elif effect is Effect.BURY:
                self._bury(worker, link, death or Death(lost="the process could not be killed"))
            elif effect is Effect.WARN_OF_SLOW_CLOSE:
                self._reporter.warn_once(
                    f"close {worker.index}",
                    f"{name_envs(worker.envs)} did not close in time and was ended. If close has real work to do, "
                    "such as encoding a video, raise close_timeout.",
                )

    # Starting

    def launch(self, worker: Worker) -> None:
        """Raises ``OSError`` if the system has no room for another process."""
        histories = self._history.of(worker.envs)
        spare = self._spares.take(worker.variables) if histories and histories[0].lives else None
        if spare is None or spare.link is None:
            link = self._backend.launch(worker.variables)
            link.send(self._blueprint.setup(worker.index, later=not histories or histories[0].lives > 0))
        else:
            link = spare.link
            self.tell(spare, Event.LET_GO)
        self._owners[link] = worker
        self.tell(worker, Event.LAUNCHED, link=link)
        if worker.envs:
            link.assign(worker.index)
            link.send(self._blueprint.build(worker.index, histories, describe=not worker.ever_built))
            if self._plan is not None:
                link.send(self._plan)

    def _relaunch(self, worker: Worker) -> None:
        try:
            if self.fatal is None:
                self.launch(worker)
        except OSError as error:
            self._died(worker, Death(lost=f"cannot start a process: {error}"))

    def set_plan(self, plan: Any) -> None:
        """What every worker, now and later, is to do once it is built."""
        self._plan = encode(plan)
        for worker in self.workers:
            if worker.link is not None:
                worker.link.send(self._plan)

    def stock_spares(self) -> None:
        missing, surplus = self._spares.missing_and_surplus()
        for spare in surplus:
            self.tell(spare, Event.DISMISS)
        for variables in missing:
            spare = Worker(-1, range(0), variables, None)
            try:
                self.launch(spare)
            except (OSError, SafeVecError):  # a spare is only a convenience
                return
            self._spares.workers.append(spare)

    # What workers say

    def hear(self, link: Link, event: Bytes | Death) -> None:
        if (worker := self._owners.get(link)) is None:
            return
        if isinstance(event, Death):
            return self._died(worker, event)
        try:
            (message,) = decode_reply(event, worker.envs.start)
        except SafeVecError as error:
            self.fatal = self.fatal or error
            return
        match message:
            case Milestone.SERVED:
                worker.note_served()
                self._resumer.served(worker.index)
                self._finish_report(worker)
            case Milestone():
                self.tell(worker, _EVENTS[message])
            case Built():
                self._built(worker, message)
            case Failure():
                self._judge(worker, link, message)
            case Closed(failures):
                self._closed(worker, link, failures)
            case Turn(limit, wanted):
                (self._turns.ask if wanted else self._turns.end)(worker, limit)
            case NotResumed():
                self._replaying_anew.add(worker)
                self._resumer.not_resumed(message)
            case Prompt(text):
                self.prompts.append((link, text))
            case Logged():
                self._reporter.log(message)
            case Differences(found):
                self._blueprint.lost_settings.add(found)
                self.warn_of_settings()
            case Notice(topic, text):
                self._reporter.warn_once(topic, text)
            case _:
                self._history.note(message)

    def _built(self, worker: Worker, built: Built) -> None:
        self.descriptions.update(zip(worker.envs, built.descriptions, strict=False))
        for path, changed_at in self._blueprint.learn(worker.index, built):
            self._reporter.warn_once(
                f"{path} {changed_at}",
                f"{path} has changed on disk since the start, and restarted workers run the new code.",
            )
        self._blueprint.lost_settings.add(built.differences)
        self._reporter.recovered(worker.index)
        self._resumer.built(worker.index, worker.envs)
        self.tell(worker, Event.BUILT)

    def warn_of_settings(self) -> None:
        if text := self._blueprint.lost_settings.take_warning():
            self._reporter.warn_once(text, text)

    def _judge(self, worker: Worker, link: Link, failure: Failure) -> None:
        """The worker waits to hear whether its exception is a crash."""
        starting = not failure.request
        if not worker.envs or (starting and worker.ever_built) or self._is_crash(failure):
            self.tell(worker, Event.RAISED, fault=Fault.of_exception(failure))
        elif starting:
            self.fatal = self.fatal or self._bug(worker, link, failure).error()
        else:
            if failure.request & OPERATION == Operation.CALL:
                self.call_bugs[worker.index] = self._bug(worker, link, failure)
                if self._history.journal is not None:
                    self._history.journal.cut_call(failure.request, worker.envs[failure.position])
            else:
                self.step_bugs[worker.envs[failure.position]] = self._bug(worker, link, failure)
            link.send(GO_ON)

    def _bug(self, worker: Worker, link: Link, failure: Failure) -> Bug:
        path = self.archive.write(worker.index, worker.envs, Fault.of_exception(failure), crash=False)
        return Bug(failure, worker.envs, link.node, self._reporter.prefix, path)

    def _is_crash(self, failure: Failure) -> bool:
        try:
            return faults.is_crash(failure, getattr(self._given(), "restart_on", ()))
        except Exception as error:
            self._reporter.warn_once("restart_on", f"restart_on raised {error!r}, which is taken to mean False.")
            return False

    def _closed(self, worker: Worker, link: Link, failures: list[Failure]) -> None:
        fault = None
        for failure in failures if worker.fault is None else ():
            if self._closing and not self._is_crash(failure):
                self.close_bugs.append(self._bug(worker, link, failure))
            else:
                fault = Fault.of_exception(failure)
        self.tell(worker, Event.CLOSED, fault=fault)

    # Ends

    def _died(self, worker: Worker, death: Death) -> None:
        self.tell(worker, Event.DIED, death, fault=Fault.of_death(death))

    def _bury(self, worker: Worker, link: Link | None, death: Death) -> None:
        self._turns.end_all(worker)
        try:
            if not worker.envs:
                self._spares.lost(worker)
            elif death.hopeless:
                raise SafeVecError(f"{name_envs(worker.envs)}: {death.lost}")
            else:
                if fault := worker.fault or worker.close_fault:
                    self._reporter.note_ports(worker.index, ports_of(worker.envs, death.ports))
                    self._resumer.before_report(worker.index)
                    self._reporter.open(
                        worker.index, self._history.report(worker.envs, fault, death, link.node if link else None)
                    )
                    self._reporter.amend(worker.index, recording=self.archive.write(worker.index, worker.envs, fault))
                if not self._closing:
                    self._replace(worker, worker.fault, death)
        except Exception as error:
            self.fatal = self.fatal or error
        finally:
            if link is not None:
                del self._owners[link]
                link.release()  # last, so that the new worker builds meanwhile

    def _replace(self, worker: Worker, fault: Fault | None, death: Death) -> None:
        details = self._on_end(worker.index, fault)
        self._resumer.forget_loads(worker.envs)
        self._drop_abandoned_call(worker, fault)
        new_seeds = details.pop("new_seeds", None)
        repeat = details.pop("repeat", False) or (fault is not None and self._resumer.is_repeat(worker.envs, fault))
        self._reporter.amend(worker.index, **details)
        recycled = fault is None and worker not in self._replaying_anew and not self._resumer.is_loading(worker.envs)
        self._replaying_anew.discard(worker)
        self._resumer.plan(worker.index, worker.envs, fault, death, recycled)
        pause = 0.0 if fault is None else self._pause_after(worker, fault, repeat)
        self._history.renew(worker.envs, death, fault is not None, recycled)
        if not recycled:
            self._reporter.amend(
                worker.index, new_seeds=new_seeds or tuple(e.seed for e in self._history.of(worker.envs))
            )
        self.tell(worker, Event.RESTART, seconds=pause)
        if not pause:
            self.tell(worker, Event.DUE)

    def _drop_abandoned_call(self, worker: Worker, fault: Fault | None) -> None:
        """A method that hung, and that the user gave up on, would hang every successor too."""
        calls = self._backend.requests.calls
        if (
            fault is not None
            and not calls.awaited
            and calls.answered[worker.index] != calls.asked[worker.index] == fault.request
        ):
            text = f"{name_envs(worker.envs)} crashed in this call after it was interrupted. Make it again."
            failure = Failure(fault.phase, fault.position or 0, fault.request, ("crash",), text, (), "", None)
            self.call_bugs[worker.index], calls.answered[worker.index] = Bug(failure, worker.envs, None), fault.request
            if self._history.journal is not None:
                self._history.journal.forget_call(fault.request)

    def _pause_after(self, worker: Worker, fault: Fault, repeat: bool) -> float:
        limit, in_a_row = self._most_restarts, self._history.count_crash(worker.envs, fault, repeat)
        tries = max(len(env.attempts) for env in self._history.of(worker.envs))
        crash = policy.Crash(
            fault.cause, fault.phase, max(in_a_row, min(tries, limit)), worker.ever_built, worker.served
        )
        pause = policy.restart_time(crash, limit, now=0.0)
        if pause is None:
            report = self._reporter.crashes[-1]
            times = "one crash" if in_a_row == 1 else f"{in_a_row} crashes in a row"
            raise CrashLoopError(f"giving up after {times} (max_consecutive_restarts={limit}):\n{report}", report)
        return pause

    def _finish_report(self, worker: Worker) -> None:
        self._note_ports(worker)
        self._reporter.close(worker.index)

    def _note_ports(self, worker: Worker) -> None:
        if worker.link is not None:
            self._reporter.note_ports(worker.index, ports_of(worker.envs, worker.link.ports()))

    # The clock

    def check(self) -> None:
        """Deadlines, hangs, reports that are held, and spares."""
        busy, now = self._busy(), self.clock.now
        for worker in [*self.workers, *self._spares.workers]:
            if now >= worker.deadline:
                self.tell(worker, Event.DUE)
            elif worker.envs and worker.state in _RUNNING:
                has_work = (worker.state is not State.READY or worker in busy) and not self._turns.is_waiting(worker)
                if fault := self.watchdog.inspect(worker, has_work, now):
                    self.tell(worker, Event.HUNG, fault=fault)
        for worker in [self.workers[index] for index in self._reporter.open_reports]:
            self._note_ports(worker)
            if worker.state is State.READY and worker not in busy:
                self._reporter.close(worker.index)
        self._reporter.publish_overdue()
        if busy:  # an exception may have come between a request and its ring
            self._backend.ring(self._backend.requests.new_word(), sum({bit_of(worker.index) for worker in busy}))
        if all(worker.state is State.READY for worker in self.workers):
            self.stock_spares()  # not sooner: they would compete with workers that are starting

    def _busy(self) -> set[Worker]:
        steps, calls = self._backend.requests.steps, self._backend.requests.calls
        stepping, calling = (steps.asked != steps.answered).tolist(), (calls.asked != calls.answered).tolist()
        return {each for each in self.workers if calling[each.index] or any(stepping[each.envs.start : each.envs.stop])}

    # Closing

    def close(self, seconds: float = math.inf) -> None:
        """Ask all at once. They are gone when ``any_alive`` says so."""
        self._closing, busy = True, self._busy()
        for worker in [*self.workers, *self._spares.workers]:
            self._finish_report(worker)
            self.tell(worker, Event.CLOSE_WHILE_BUSY if worker in busy else Event.CLOSE, seconds=seconds)

    def stop_restarts(self) -> None:
        self._closing = True

    def any_alive(self) -> bool:
        return bool(self._owners)

    def let_go(self) -> None:
        """Whatever still runs is the back end's to kill."""
        self._owners.clear()
        for worker in [*self.workers, *self._spares.workers]:
            self._finish_report(worker)
            self.tell(worker, Event.LET_GO)
