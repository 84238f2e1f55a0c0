"""Spares are started, idle processes that make a restart quick."""

from typing import Literal

from safevec._supervisor.states import State
from safevec._supervisor.worker import Worker

_MOST_FAILURES = 3


class Spares:
    """Says which spares should exist. With ``"auto"`` there is none until the first restart, and then one.

    A process gets its environment variables when it starts, so a spare can only replace a worker with the same ones.
    """

    def __init__(self, wanted: int | Literal["auto"], workers: list[Worker]) -> None:
        self.workers: list[Worker] = []
        self._automatic = wanted == "auto"
        self._wanted = 0 if wanted == "auto" else wanted
        self._failures = 0
        # These are the workers' different variables. Those of the worker that was last replaced come first.
        self._demand = list({tuple(sorted(each.variables.items())): each.variables for each in workers}.values())

    def take(self, variables: dict[str, str]) -> Worker | None:
        """Return a spare for a worker with these variables, if there is one."""
        if self._automatic:
            self._wanted = 1
        self._demand.sort(key=lambda each: each != variables)
        for spare in self.workers:
            if spare.variables == variables and spare.state is State.STARTING:
                self.workers.remove(spare)
                self._failures = 0
                return spare
        return None

    def lost(self, spare: Worker) -> None:
        """Forget a spare whose process has ended. If spares keep crashing, no more are started."""
        self.workers.remove(spare)
        if spare.fault is not None:
            self._failures += 1

    def missing_and_surplus(self) -> tuple[list[dict[str, str]], list[Worker]]:
        """Return the variables of each spare that should be started, and the spares that should be ended."""
        count = self._wanted if self._failures < _MOST_FAILURES else 0
        missing = [self._demand[number % len(self._demand)] for number in range(count)]
        surplus = []
        for spare in self.workers:
            if spare.variables in missing:
                missing.remove(spare.variables)
            else:
                surplus.append(spare)
        return missing, surplus
