"""Started, idle workers that make a restart quick."""

from typing import Literal

from safevec._supervisor.seat import Seat

_MOST_FAILURES = 3


class Spares:
    """Says which spares should exist. Each is a seat without environments."""

    def __init__(self, wanted: int | Literal["auto"], seats: list[Seat]) -> None:
        self.seats: list[Seat] = []
        self._automatic = wanted == "auto"
        self._wanted = 0 if wanted == "auto" else wanted
        self._failures = 0
        # Most urgent first: the variables of the worker that was last replaced.
        self._demand = list({tuple(sorted(seat.variables.items())): seat.variables for seat in seats}.values())

    def take(self, variables: dict[str, str]) -> Seat | None:
        self._wanted = max(self._wanted, self._automatic)
        self._demand.sort(key=lambda each: each != variables)
        for spare in self.seats:
            if spare.variables == variables and spare.ending is None:
                self.seats.remove(spare)
                self._failures = 0
                return spare
        return None

    def lost(self, spare: Seat) -> None:
        self.seats.remove(spare)
        self._failures += spare.ending is None or spare.ending.fault is not None

    def missing_and_surplus(self) -> tuple[list[dict[str, str]], list[Seat]]:
        count = self._wanted if self._failures < _MOST_FAILURES else 0
        missing = [self._demand[number % len(self._demand)] for number in range(count)]
        surplus = []
        for spare in self.seats:
            if spare.variables in missing:
                missing.remove(spare.variables)
            elif spare.ending is None:
                surplus.append(spare)
        return missing, surplus
