"""Started, idle workers that make a restart quick."""

from typing import Literal

from safevec._supervisor.states import State
from safevec._supervisor.worker import Worker

_MOST_FAILURES = 3


class Spares:
    """Says which spares should exist. Each is a worker without environments."""

    def __init__(self, wanted: int | Literal["auto"], workers: list[Worker]) -> None:
        self.workers: list[Worker] = []
        self._automatic = wanted == "auto"
        self._wanted = 0 if wanted == "auto" else wanted
        self._failures = 0
        # Most urgent first: the variables of the worker that was last replaced.
        self._demand = list({tuple(sorted(each.variables.items())): each.variables for each in workers}.values())

    def take(self, variables: dict[str, str]) -> Worker | None:
        self._wanted = max(self._wanted, self._automatic)
        self._demand.sort(key=lambda each: each != variables)
        for spare in self.workers:
            if spare.variables == variables and spare.state is State.STARTING:
                self.workers.remove(spare)
                self._failures = 0
                return spare
        return None

    def lost(self, spare: Worker) -> None:
        self.workers.remove(spare)
        self._failures += spare.fault is not None

    def missing_and_surplus(self) -> tuple[list[dict[str, str]], list[Worker]]:
        count = self._wanted if self._failures < _MOST_FAILURES else 0
        missing = [self._demand[number % len(self._demand)] for number in range(count)]
        surplus = []
        for spare in self.workers:
            if spare.variables in missing:
                missing.remove(spare.variables)
            else:
                surplus.append(spare)
        return missing, surplus
