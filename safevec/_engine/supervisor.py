"""Keeps a worker in every seat: starts them, replaces those that crash or retire, and ends them."""

import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from safevec._engine import faults, policy
from safevec._engine.backend import Backend, Remains, Request
from safevec._engine.blueprint import Blueprint, Factory, partition
from safevec._engine.dispatcher import Dispatcher, salvage
from safevec._engine.ending import Ending, Stage
from safevec._engine.faults import Fault
from safevec._engine.ledger import Ledger
from safevec._engine.local import LocalBackend
from safevec._engine.options import Options
from safevec._engine.report import CrashLoopError, CrashReport, name_envs
from safevec._engine.reporter import Reporter
from safevec._engine.seat import Seat
from safevec._engine.spares import Spares
from safevec._engine.watchdog import Watchdog
from safevec._errors import MisuseError, SafeVecError
from safevec._system.host import usable_cores
from safevec._system.interrupts import ending_on_interrupt, uninterrupted
from safevec._transport.channel import Kind
from safevec._transport.messages import Build, Built, Description, Failure, Phase

_CLOSE_AFTER_CRASH = 2.0  # lets a simulator's client remove its files, and neighbours finish theirs
_CLOSE_AFTER_INTERRUPT = 4.0


class Workload(Protocol):
    """What the workers are for: stepping a vector of environments, or running a pool's tasks."""

    def prepare(self, seat: Seat) -> list[Request]:
        """What a new worker needs after its build, before it takes up the seat's work."""

    def interrupted(self, seat: Seat, fault: Fault | None, records: list[Any]) -> dict[str, Any]:
        """The worker is gone, having sent ``records``. Adjust ``seat.work``, and give fields for the report."""


def count_workers(options: Options) -> int | None:
    if options.n_workers != "auto":
        return options.n_workers
    if options.backend == "ray":
        from safevec._engine.ray_cluster import capacity

        return capacity(options)
    return usable_cores()


class Supervisor:
    def __init__(
        self, factories: Sequence[Factory], options: Options, workload: Workload, limits: dict[type, int]
    ) -> None:
        groups = partition(len(factories), min(count_workers(options) or len(factories), len(factories)))
        self._options, self._workload, self._owner = options, workload, os.getpid()
        self._blueprint = Blueprint(factories, groups, options)
        self.seats = [Seat(index, group, options.variables_for(index)) for index, group in enumerate(groups)]
        self.ledger = Ledger(len(factories), options)
        self.reporter = Reporter(options.crash_log)
        self._watchdog = Watchdog(options)
        self._spares = Spares(options.spares, self.seats)
        self.backend = self._connect()
        if options.start_concurrency is not None:
            limits = {**limits, Build: options.start_concurrency}
        self._dispatcher = Dispatcher(self.backend, self.ledger, self, limits)
        self.submit, self.submit_all = self._dispatcher.submit, self._dispatcher.submit_all
        self._descriptions: dict[int, Description] = {}
        self._next_check = 0.0
        self._closed_because: str | None = None
        self._close_errors: list[BaseException] = []
        self._fatal: BaseException | None = None

    def _connect(self) -> Backend:
        if self._options.backend == "local":
            return LocalBackend(self._blueprint.surroundings, self._blueprint.placement)
        from safevec._engine.ray_backend import RayBackend

        return RayBackend(self._blueprint.placement, self._options)

    def start(self) -> list[Description]:
        """Build every environment. The caller closes us if this fails."""
        for seat in self.seats:
            with uninterrupted():
                self._launch(seat)
        while not all(seat.ever_built for seat in self.seats):
            self.pump()
        return [self._descriptions.pop(index) for index in range(len(self.ledger.envs))]

    def pump(self, seconds: float = 1.0) -> None:
        """Wait for something to happen, at most ``seconds``, and deal with it."""
        until_check = self._next_check - time.monotonic()
        if until_check > 0:
            self._dispatcher.pump(until_check if until_check < seconds else seconds)
        else:
            self._dispatcher.pump(0)  # first, so that no reply is taken for a hang
            with uninterrupted():
                self._check(time.monotonic())
        if self._fatal is not None:
            error, self._fatal = self._fatal, None
            self.close(f"it was closed by a {type(error).__name__}", quietly=True)
            raise error

    def find_place_again(self) -> None:
        self._dispatcher.repeat_requests()

    def require_open(self, action: str) -> None:
        if self._closed_because is not None:
            raise MisuseError(f"cannot {action}: {self._closed_because}. Create new environments.")

    @property
    def closed(self) -> bool:
        return self._closed_because is not None

    def pid_of(self, seat: Seat) -> int | None:
        return None if seat.link is None else seat.link.progress().pid or None

    # Starting

    def _launch(self, seat: Seat) -> None:
        replacing = self.ledger.of(seat)[0].lives > 0
        spare = self._spares.take(seat.variables) if replacing else None
        seat.served = False
        if spare is not None:
            seat.link, seat.boot, seat.flight = spare.link, spare.boot, spare.flight
            seat.number = spare.number
        else:
            try:
                seat.link, seat.boot = self.backend.launch(seat.variables), deque([self._blueprint.setup])
            except OSError as error:
                if not replacing:
                    raise SafeVecError(
                        f"cannot start the worker of {name_envs(seat.envs)}: {error}. Raise the limit that "
                        "was reached (`ulimit -n`, `ulimit -u`), or pack environments with n_workers='auto'."
                    ) from error
                return self.died(seat, Remains(lost=f"cannot start a process: {error}"))
        assert seat.link is not None
        self._dispatcher.seat_of[seat.link] = seat
        seat.boot.extend([self._blueprint.build(seat, self.ledger.of(seat)), *self._workload.prepare(seat)])
        self._dispatcher.advance(seat)

    def _stock_spares(self, now: float) -> None:
        missing, surplus = self._spares.missing_and_surplus()
        for spare in surplus:
            self._end(spare).kill(now)
        for variables in missing:
            try:
                link = self.backend.launch(variables)
            except (OSError, SafeVecError):  # a spare is only a convenience
                return
            spare = self._dispatcher.seat_of[link] = Seat(-1, range(0), variables, link)
            spare.boot.append(self._blueprint.spare_setup())
            self._spares.seats.append(spare)
            self._dispatcher.advance(spare)

    def _built(self, seat: Seat, built: Built) -> None:
        self._descriptions.update(zip(seat.envs, built.descriptions, strict=False))
        self._blueprint.learn_imports(built.stock_modules)
        for path, changed_at in built.source_files.items():
            if seat.source_files.setdefault(path, changed_at) != changed_at:
                self.ledger.warn_once(
                    f"{path} {changed_at}",
                    f"{path} has changed on disk since the start, and restarted workers run the new code.",
                )
        seat.ever_built = True
        self.reporter.recovered(seat, time.monotonic())

    # Rare events

    def served_first_call(self, seat: Seat) -> None:
        seat.served = True
        with uninterrupted():
            self.reporter.close(seat)

    def replied_unusually(self, seat: Seat, kind: int, records: list[Any]) -> None:
        request, now = seat.flight, time.monotonic()
        with uninterrupted():
            if seat.ending is not None:
                seat.ending.heard(now, closed=kind == Kind.CLOSED)
                if kind == Kind.CLOSED and seat.ending.fault is None:
                    self._close_failed(seat, records)
            elif request is None:
                return
            elif kind == Kind.FAILED:
                self._failed(seat, request, records, now)
            elif request.listener is None:
                if records and isinstance(records[-1], Built):
                    self._built(seat, records[-1])
                self._dispatcher.complete(seat, request)
            else:
                self._end(seat, None, records).ask(now, self._options.close_timeout)

    def _failed(self, seat: Seat, request: Request, records: list[Any], now: float) -> None:
        failure: Failure = records.pop()
        booting = request.listener is None
        if not seat.envs or (booting and seat.ever_built) or self._is_crash(failure):
            self._end(seat, Fault.of_exception(failure), records).ask(now, _CLOSE_AFTER_CRASH)
            return
        error = faults.users_error(failure, self._where(seat, failure))
        if request.listener is None:
            self._fatal = self._fatal or self._explained(error, seat)
            seat.boot.clear()
        else:
            request.listener.failed(seat, request, records, error)
        self._dispatcher.complete(seat, request)

    @staticmethod
    def _explained(error: BaseException, seat: Seat) -> BaseException:
        if not isinstance(error, ModuleNotFoundError) or seat.link is None or seat.link.node is None:
            return error
        from safevec._engine.ray_cluster import SHIP_MODULES

        explained = SafeVecError(f"{name_envs(seat.envs)}, on node {seat.link.node}: {error}. {SHIP_MODULES}")
        explained.__cause__ = error
        return explained

    def _is_crash(self, failure: Failure) -> bool:
        try:
            return faults.is_crash(failure, self._options.restart_on)
        except Exception as error:
            self.ledger.warn_once("restart_on", f"restart_on raised {error!r}, which is taken to mean False.")
            return False

    @staticmethod
    def _where(seat: Seat, failure: Failure) -> str:
        running = failure.phase not in (Phase.START, Phase.IDLE)
        return name_envs(seat.envs[failure.position : failure.position + 1] if running else seat.envs)

    def _close_failed(self, seat: Seat, failures: list[Failure]) -> None:
        for failure in failures:
            if self.closed and not self._is_crash(failure):
                self._close_errors.append(faults.users_error(failure, self._where(seat, failure)))
            elif seat.ending is not None:
                seat.ending.close_fault = Fault.of_exception(failure)

    def _end(self, seat: Seat, fault: Fault | None = None, records: list[Any] | None = None) -> Ending:
        assert seat.link is not None
        seat.ending = Ending(seat.link, fault, records)
        return seat.ending

    def died(self, seat: Seat, remains: Remains) -> None:
        with uninterrupted():
            ending, now = seat.ending, time.monotonic()
            fault = Fault.of_death(remains) if ending is None else ending.fault
            if remains.hopeless and seat.envs:
                self._fatal = self._fatal or SafeVecError(f"{name_envs(seat.envs)}: {remains.lost}")
                fault = None
            at_close = None if ending is None else ending.fault_in_close(remains)
            if seat.envs and (reported := fault or at_close):
                self.reporter.open(seat, self.ledger.report(seat, reported, remains), now)
            if not seat.envs:
                self._spares.lost(seat)
            link, restart = seat.link, bool(seat.envs) and not self.closed
            records = salvage(remains.posted) if ending is None or ending.records is None else ending.records
            seat.link, seat.flight, seat.ending, seat.boot = None, None, None, deque()
            if link is not None:
                del self._dispatcher.seat_of[link]
            try:
                if restart:
                    self._replace(seat, fault, records, remains, now)
            except Exception as error:
                self._fatal = self._fatal or error
            finally:
                if link is not None:
                    link.release()
            self._dispatcher.advance_all()

    def _replace(self, seat: Seat, fault: Fault | None, records: list[Any], remains: Remains, now: float) -> None:
        self.ledger.absorb(records)
        details = self._workload.interrupted(seat, fault, records)
        seat.start_at = now
        if fault is not None:
            self.reporter.amend(seat, **{name: details[name] for name in details.keys() - {"new_seeds"}})
            in_a_row = self.ledger.count_crash(seat, fault)
            crash = policy.Crash(fault.cause, fault.phase, in_a_row, seat.ever_built, seat.served)
            start_at = policy.restart_time(crash, self._options.max_consecutive_restarts, now)
            if start_at is None:
                raise self._crash_loop(self.reporter.crashes[-1], in_a_row)
            seat.start_at = start_at
        self.ledger.renew(seat, remains.ports, crashed=fault is not None)
        if fault is not None:
            self.reporter.amend(seat, **{"new_seeds": tuple(env.seed for env in self.ledger.of(seat)), **details})
        if seat.start_at <= now and self._fatal is None:
            self._launch(seat)

    def _crash_loop(self, report: CrashReport, in_a_row: int) -> CrashLoopError:
        limit = self._options.max_consecutive_restarts
        times = "once" if in_a_row == 1 else f"{in_a_row} times in a row"
        return CrashLoopError(f"giving up after crashing {times} (max_consecutive_restarts={limit}):\n{report}", report)

    # The clock

    def _check(self, now: float) -> None:
        self._next_check = now + self._watchdog.interval
        for seat in [*self.seats, *self._spares.seats]:
            if seat.ending is not None:
                if now >= seat.ending.deadline:
                    self._overdue(seat, seat.ending, now)
            elif self.closed or not seat.envs:
                continue
            elif seat.link is None:
                if now >= seat.start_at and self._fatal is None:
                    self._launch(seat)
            elif fault := self._watchdog.inspect(seat, now):
                self._end(seat, fault).kill(now)
        self.reporter.publish_overdue(now)
        if not self.closed and all(seat.ever_built and not seat.boot for seat in self.seats):
            self._stock_spares(now)  # not sooner: they would compete with the workers that are starting

    def _overdue(self, seat: Seat, ending: Ending, now: float) -> None:
        if ending.stage is Stage.KILLED:
            return self.died(seat, Remains(lost="the process could not be killed"))
        if ending.stage is Stage.CLOSING and ending.fault is None and ending.close_seconds > 0:
            self.ledger.warn_once(
                f"close {seat.index}",
                f"{name_envs(seat.envs)} did not close in time and was ended. If close has real work to do, "
                "such as encoding a video, raise close_timeout.",
            )
        ending.escalate(now)

    # Ending

    def close(self, reason: str = "it is closed", *, seconds: float | None = None, quietly: bool = False) -> None:
        """End everything. Unless ``quietly``, an exception from an environment's ``close`` is then raised."""
        if self.closed or os.getpid() != self._owner:  # a fork of the trainer owns no worker
            return
        limits = [
            self._options.close_timeout,
            seconds,
            _CLOSE_AFTER_INTERRUPT if ending_on_interrupt() else None,
        ]
        seconds = min((limit for limit in limits if limit is not None), default=None)
        try:
            self._closed_because = reason
            self._dispatcher.pump(0)
            self._ask_all_to_close(seconds)
            while self._dispatcher.seat_of:
                self.pump()
        finally:
            with uninterrupted():
                for seat in self.seats:
                    self.reporter.close(seat)
                    seat.link = None
                self.backend.close()
        for error in self._close_errors[not quietly :]:
            self.ledger.notices.append(f"an environment's close raised {error!r}, {error.__cause__}")
        self.ledger.give_notices()
        if self._close_errors and not quietly:
            raise self._close_errors[0]

    def _ask_all_to_close(self, seconds: float | None) -> None:
        now = time.monotonic()
        for seat in list(self._dispatcher.seat_of.values()):
            assert seat.link is not None
            self.reporter.close(seat)
            if seat.ending is not None:
                seat.ending.hurry(now, seconds)
            elif not seat.envs or seat.link.progress().phase is Phase.START:
                self._end(seat).kill(now)
            else:
                seat.link.set_cancelled(True)
                self._end(seat).ask(now, seconds, busy=seat.flight is not None)
