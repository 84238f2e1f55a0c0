"""Keeps a worker in every seat, from the first start to the close. All waiting happens in ``pump``."""

import os
import time
from collections.abc import Callable, Sequence

from safevec._backends import ray_cluster
from safevec._backends.backend import Backend, Remains
from safevec._backends.local import LocalBackend
from safevec._errors import MisuseError, SafeVecError
from safevec._options import Options
from safevec._reports.report import name_envs
from safevec._supervisor.blueprint import Blueprint, Factory, partition
from safevec._supervisor.dispatcher import Dispatcher
from safevec._supervisor.ending import Ending, Stage
from safevec._supervisor.launcher import Launcher, Workload
from safevec._supervisor.ledger import Ledger
from safevec._supervisor.recovery import Recovery
from safevec._supervisor.reporter import Reporter
from safevec._supervisor.seat import Seat
from safevec._supervisor.spares import Spares
from safevec._supervisor.watchdog import Watchdog
from safevec._system.host import usable_cores
from safevec._system.interrupts import ending_on_interrupt, uninterrupted
from safevec._transport.messages import Build, Description, Phase

_CLOSE_AFTER_INTERRUPT = 3.0


def count_workers(options: Options) -> int | None:
    if options.n_workers != "auto":
        return options.n_workers
    return ray_cluster.capacity(options) if options.backend == "ray" else usable_cores()


def _connect(blueprint: Blueprint, options: Options) -> Backend:
    if options.backend == "local":
        return LocalBackend(blueprint.surroundings, blueprint.placement)
    from safevec._backends.ray_backend import RayBackend

    return RayBackend(blueprint.placement, options)


class Supervisor:
    def __init__(
        self, factories: Sequence[Factory], options: Options, workload: Workload, limits: dict[type, int]
    ) -> None:
        groups = partition(len(factories), min(count_workers(options) or len(factories), len(factories)))
        blueprint = Blueprint(factories, groups, options)
        if options.start_concurrency is not None:
            limits = {**limits, Build: options.start_concurrency}
        self.seats = [Seat(index, group, options.variables_for(index)) for index, group in enumerate(groups)]
        self.ledger, self.reporter = Ledger(len(factories), options), Reporter(options.crash_log)
        self.backend = _connect(blueprint, options)
        self.closed, self._closed_because = False, ""
        self._options, self._owner = options, os.getpid()
        self._watchdog, self.next_check = Watchdog(options), 0.0
        # On Ray an unasked-for spare would hold resources that the user has not offered.
        self._spares = Spares(0 if options.resources and options.spares == "auto" else options.spares, self.seats)
        self._dispatcher = Dispatcher(self.backend, self.ledger, limits)
        self._launcher = Launcher(self.backend, blueprint, self._dispatcher, self.ledger, self._spares, workload)
        self._recovery = Recovery(options, self._dispatcher, self._launcher, self.ledger, self.reporter)
        self._dispatcher.rare = self._recovery
        self.submit, self.submit_all = self._dispatcher.submit, self._dispatcher.submit_all
        self.find_place_again = self._dispatcher.repeat_requests
        self.recall: Callable[[], None] = lambda: None  # brings a step that went past the queues back to them

    def start(self) -> list[Description]:
        """Build every environment. The caller closes us if this fails."""
        for seat in self.seats:
            try:
                with uninterrupted():
                    self._launcher.launch(seat)
            except OSError as error:
                raise SafeVecError(
                    f"cannot start the worker of {name_envs(seat.envs)}: {error}. Raise the limit that was "
                    "reached (`ulimit -n`, `ulimit -u`), or pack environments with n_workers='auto'."
                ) from error
        while not all(seat.ever_built for seat in self.seats):
            self.pump()
        self._launcher.stock_spares(time.monotonic())
        return [self._launcher.descriptions.pop(index) for index in range(len(self.ledger.envs))]

    def pump(self, seconds: float = 1.0) -> None:
        """Wait for something to happen, at most ``seconds``, and deal with it."""
        until_check = self.next_check - time.monotonic()
        try:
            if until_check > 0:
                self._dispatcher.pump(until_check if until_check < seconds else seconds)
            else:
                self._dispatcher.pump(0)  # first, so that no reply is taken for a hang
                with uninterrupted():
                    self._check(time.monotonic())
        except (OSError, ValueError):
            self.require_open("go on")  # a signal handler may have closed us in mid-wait
            raise
        if self._recovery.fatal is not None and not self.closed:
            self.close(f"it was closed by a {type(self._recovery.fatal).__name__}", quietly=True)
            raise self._recovery.fatal

    def require_open(self, action: str) -> None:
        if self.closed:
            raise MisuseError(f"cannot {action}: {self._closed_because}. Create new environments.")

    def pid_of(self, seat: Seat) -> int | None:
        return None if seat.link is None else seat.link.progress().pid or None

    def _check(self, now: float) -> None:
        self.next_check = now + self._watchdog.interval
        for seat in [*self.seats, *self._spares.seats]:
            if seat.ending is not None:
                if now >= seat.ending.deadline:
                    self._overdue(seat, seat.ending, now)
            elif self.closed or not seat.envs:
                continue
            elif seat.link is None:
                self._recovery.relaunch_if_due(seat, now)
            elif fault := self._watchdog.inspect(seat, now):
                seat.end(fault).kill(now)
        self.reporter.publish_overdue(now)
        if not self.closed and all(seat.ever_built and not seat.boot for seat in self.seats):
            self._launcher.stock_spares(now)  # not sooner: they would compete with workers that are starting

    def _overdue(self, seat: Seat, ending: Ending, now: float) -> None:
        if ending.stage is Stage.KILLED:
            return self._recovery.died(seat, Remains(lost="the process could not be killed"))
        if ending.stage is Stage.BUSY and seat.link is not None and seat.link.progress().phase is Phase.CLOSE:
            return ending.heard(now, closed=False)  # an interrupt swallowed the reply that said so
        if ending.stage is Stage.CLOSING and ending.fault is None and ending.close_seconds > 0:
            self.ledger.warn_once(
                f"close {seat.index}",
                f"{name_envs(seat.envs)} did not close in time and was ended. If close has real work to do, "
                "such as encoding a video, raise close_timeout.",
            )
        ending.escalate(now)

    def close(self, reason: str = "it is closed", *, seconds: float | None = None, quietly: bool = False) -> None:
        """End everything. Unless ``quietly``, an exception from an environment's ``close`` is then raised."""
        if self.closed or os.getpid() != self._owner:  # a fork of the trainer owns no worker
            return
        limits = [self._options.close_timeout, seconds, _CLOSE_AFTER_INTERRUPT if ending_on_interrupt() else None]
        try:
            self.closed = self._recovery.closing = True
            self._closed_because = reason
            self.recall()
            self._dispatcher.pump(0)
            self._ask_all_to_close(min((limit for limit in limits if limit is not None), default=None))
            while self._dispatcher.seat_of:
                self.pump()
        finally:
            with uninterrupted():
                for seat in self.seats:
                    self.reporter.close(seat)
                    seat.link = None
                self.backend.close()
        errors = self._recovery.close_errors
        for error in errors if quietly else errors[1:]:
            self.ledger.notices.append(f"an environment's close raised {error!r}, {error.__cause__}")
        self.ledger.give_notices()
        if errors and not quietly:
            raise errors[0]

    def _ask_all_to_close(self, seconds: float | None) -> None:
        now = time.monotonic()
        for link, seat in list(self._dispatcher.seat_of.items()):
            self.reporter.close(seat)
            if seat.ending is not None:
                seat.ending.hurry(now, seconds)
            elif not seat.envs or link.progress().phase is Phase.START:
                seat.end().kill(now)
            else:
                link.set_cancelled(True)
                seat.end().ask(now, seconds, busy=seat.flight is not None)
