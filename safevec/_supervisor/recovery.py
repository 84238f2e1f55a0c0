"""All that is not an ordinary reply: builds, exceptions, retirements and deaths.

Every worker's end, whatever began it, arrives at ``died``. That is the one place where a seat is refilled.
"""

import time
from collections import deque
from typing import Any

from safevec._backends.backend import Remains, Request
from safevec._backends.ray_cluster import SHIP_MODULES
from safevec._errors import SafeVecError
from safevec._options import Options
from safevec._reports import faults
from safevec._reports.faults import Fault
from safevec._reports.report import CrashLoopError, name_envs
from safevec._supervisor import policy
from safevec._supervisor.dispatcher import Dispatcher, salvage
from safevec._supervisor.launcher import Launcher
from safevec._supervisor.ledger import Ledger
from safevec._supervisor.reporter import Reporter
from safevec._supervisor.seat import Seat
from safevec._system.interrupts import uninterrupted
from safevec._transport.channel import Kind
from safevec._transport.messages import Built, Failure, Phase

_CLOSE_AFTER_CRASH = 2.0  # lets a simulator's client remove its files, and neighbours finish theirs


class Recovery:
    def __init__(
        self, options: Options, dispatcher: Dispatcher, launcher: Launcher, ledger: Ledger, reporter: Reporter
    ) -> None:
        self.closing = False
        self.fatal: BaseException | None = None  # the first error that no restart can mend
        self.close_errors: list[BaseException] = []
        self._options, self._dispatcher, self._launcher = options, dispatcher, launcher
        self._ledger, self._reporter = ledger, reporter

    def served_first_call(self, seat: Seat) -> None:
        with uninterrupted():
            seat.served = True
            self._reporter.close(seat)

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
                self._failed(seat, request, records[-1], records[:-1], now)
            elif request.listener is None:
                if records and isinstance(records[-1], Built):
                    self._launcher.built(seat, records[-1])
                    self._reporter.recovered(seat, now)
                self._dispatcher.complete(seat, request)
            else:  # it is retiring
                seat.end(None, records).ask(now, self._options.close_timeout)

    def _failed(self, seat: Seat, request: Request, failure: Failure, records: list[Any], now: float) -> None:
        worked_before = request.listener is None and seat.ever_built
        if not seat.envs or worked_before or self._is_crash(failure):
            seat.end(Fault.of_exception(failure), records).ask(now, _CLOSE_AFTER_CRASH)
            return
        error = faults.users_error(failure, _where(seat, failure))
        if isinstance(error, ModuleNotFoundError) and seat.link is not None and seat.link.node is not None:
            missing, error = error, SafeVecError(f"on node {seat.link.node}: {error}. {SHIP_MODULES}")
            error.__cause__ = missing
        if request.listener is None:
            self.fatal = self.fatal or error
            seat.boot.clear()
        else:
            request.listener.failed(seat, request, records, error)
        self._dispatcher.complete(seat, request)

    def _is_crash(self, failure: Failure) -> bool:
        try:
            return faults.is_crash(failure, self._options.restart_on)
        except Exception as error:
            self._ledger.warn_once("restart_on", f"restart_on raised {error!r}, which is taken to mean False.")
            return False

    def _close_failed(self, seat: Seat, failures: list[Failure]) -> None:
        for failure in failures:
            if self.closing and not self._is_crash(failure):
                self.close_errors.append(faults.users_error(failure, _where(seat, failure)))
            elif seat.ending is not None:
                seat.ending.close_fault = Fault.of_exception(failure)

    def died(self, seat: Seat, remains: Remains) -> None:
        with uninterrupted():
            link, ending, now = seat.link, seat.ending, time.monotonic()
            fault = Fault.of_death(remains) if ending is None else ending.fault
            reported = fault or (ending and ending.fault_in_close(remains))
            if not seat.envs:
                self._launcher.spares.lost(seat)
            elif remains.hopeless:
                self.fatal = self.fatal or SafeVecError(f"{name_envs(seat.envs)}: {remains.lost}")
            elif reported:
                self._reporter.open(seat, self._ledger.report(seat, reported, remains), now)
            records = salvage(remains.posted) if ending is None or ending.records is None else ending.records
            seat.link, seat.flight, seat.ending, seat.boot = None, None, None, deque()
            if link is not None:
                del self._dispatcher.seat_of[link]
            try:
                if seat.envs and not self.closing and not remains.hopeless:
                    self._replace(seat, fault, records, remains, now)
            except Exception as error:
                self.fatal = self.fatal or error
            finally:
                if link is not None:
                    link.release()  # last, so that the new worker builds meanwhile
            self._dispatcher.advance_all()

    def _replace(self, seat: Seat, fault: Fault | None, records: list[Any], remains: Remains, now: float) -> None:
        self._ledger.absorb(records)
        details = self._launcher.workload.interrupted(seat, fault, records)
        new_seeds = details.pop("new_seeds", None)
        self._reporter.amend(seat, **details)
        seat.start_at = now if fault is None else self._restart_time(seat, fault, now)
        self._ledger.renew(seat, remains.ports, crashed=fault is not None)
        if fault is not None:
            self._reporter.amend(seat, new_seeds=new_seeds or tuple(env.seed for env in self._ledger.of(seat)))
        self.relaunch_if_due(seat, now)

    def _restart_time(self, seat: Seat, fault: Fault, now: float) -> float:
        limit, in_a_row = self._options.max_consecutive_restarts, self._ledger.count_crash(seat, fault)
        crash = policy.Crash(fault.cause, fault.phase, in_a_row, seat.ever_built, seat.served)
        when = policy.restart_time(crash, limit, now)
        if when is None:
            report = self._reporter.crashes[-1]
            times = "one crash" if in_a_row == 1 else f"{in_a_row} crashes in a row"
            raise CrashLoopError(f"giving up after {times} (max_consecutive_restarts={limit}):\n{report}", report)
        return when

    def relaunch_if_due(self, seat: Seat, now: float) -> None:
        if now >= seat.start_at and self.fatal is None:
            try:
                self._launcher.launch(seat)
            except OSError as error:
                self.died(seat, Remains(lost=f"cannot start a process: {error}"))


def _where(seat: Seat, failure: Failure) -> str:
    running = failure.phase not in (Phase.START, Phase.IDLE)
    return name_envs(seat.envs[failure.position : failure.position + 1] if running else seat.envs)
