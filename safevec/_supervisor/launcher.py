"""Starts a worker for a seat, from a spare if there is one, and keeps the spares stocked."""

from collections import deque
from typing import Any, Protocol

from safevec._backends.backend import Backend, Request
from safevec._errors import SafeVecError
from safevec._reports.faults import Fault
from safevec._supervisor.blueprint import Blueprint
from safevec._supervisor.dispatcher import Dispatcher
from safevec._supervisor.ledger import Ledger
from safevec._supervisor.seat import Seat
from safevec._supervisor.spares import Spares
from safevec._transport.messages import Built, Description


class Workload(Protocol):
    """What the workers are for: stepping a vector of environments, or running a pool's tasks."""

    def prepare(self, seat: Seat) -> list[Request]:
        """What a new worker needs after its build, before it takes up the seat's work."""

    def interrupted(self, seat: Seat, fault: Fault | None, records: list[Any]) -> dict[str, Any]:
        """The worker is gone, having sent ``records``. Adjust ``seat.work``, and give fields for the report."""


class Launcher:
    def __init__(
        self,
        backend: Backend,
        blueprint: Blueprint,
        dispatcher: Dispatcher,
        ledger: Ledger,
        spares: Spares,
        workload: Workload,
    ) -> None:
        self.spares, self.workload = spares, workload
        self.descriptions: dict[int, Description] = {}
        self._backend, self._blueprint, self._dispatcher, self._ledger = backend, blueprint, dispatcher, ledger

    def launch(self, seat: Seat) -> None:
        """Raises ``OSError`` if the system has no room for another process."""
        envs = self._ledger.of(seat)
        spare = self.spares.take(seat.variables) if envs[0].lives else None
        if spare is None:
            seat.link, seat.boot = self._backend.launch(seat.variables), deque([self._blueprint.setup])
        else:
            seat.link, seat.boot, seat.flight, seat.number = spare.link, spare.boot, spare.flight, spare.number
        assert seat.link is not None
        self._dispatcher.seat_of[seat.link] = seat
        seat.served = False
        seat.boot.extend([self._blueprint.build(seat, envs), *self.workload.prepare(seat)])
        self._dispatcher.advance(seat)

    def built(self, seat: Seat, built: Built) -> None:
        self.descriptions.update(zip(seat.envs, built.descriptions, strict=False))
        self._blueprint.learn_imports(built.stock_modules)
        for path, changed_at in built.source_files.items():
            if seat.source_files.setdefault(path, changed_at) != changed_at:
                self._ledger.warn_once(
                    f"{path} {changed_at}",
                    f"{path} has changed on disk since the start, and restarted workers run the new code.",
                )
        seat.ever_built = True

    def stock_spares(self, now: float) -> None:
        missing, surplus = self.spares.missing_and_surplus()
        for spare in surplus:
            spare.end().kill(now)
        for variables in missing:
            try:
                link = self._backend.launch(variables)
            except (OSError, SafeVecError):  # a spare is only a convenience
                return
            spare = self._dispatcher.seat_of[link] = Seat(-1, range(0), variables, link)
            spare.boot.append(self._blueprint.spare_setup())
            self.spares.seats.append(spare)
            self._dispatcher.advance(spare)
