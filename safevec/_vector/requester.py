"""How the trainer asks its workers for anything: steps, resets, method calls and a pool's tasks.

Each call of the user's gets a *ticket*. A call is *abandoned* when an exception or a time-out ends the wait for it.
Nothing needs repair then. The workers finish it, and the next call starts once the counters say that they have.

Python may run a signal handler, which may raise or use the environments, at the start of any function, after any call
into C and at the end of a loop's turn. It runs none between a comparison and a plain store. So a ticket is compared
with ``current`` just before the store that depends on it, with no call in between.
"""

import copy
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from safevec._errors import MisuseError
from safevec._replay.journal import Entry, Journal
from safevec._reports.faults import Bug
from safevec._supervisor.supervisor import Supervisor
from safevec._system.interrupts import signals_held
from safevec._transport.requests import Counters

NO_TICKET = 0  # No call is current. First-ready batches run like this, since many of their requests are in flight.


def overtaken() -> MisuseError:
    """Return the error for a call whose ticket is no longer current."""
    return MisuseError(
        "the environments were used in the middle of this call, by a signal handler or another thread, so its result "
        "is lost. In a handler, set a flag and act on it afterwards."
    )


class Requester:
    """Raises one set of counters. A ticket is ``current`` until it is collected or fails, or until another begins."""

    def __init__(
        self, supervisor: Supervisor, counters: Counters, bugs: dict[int, Bug], journal: Journal | None
    ) -> None:
        self.current = NO_TICKET
        self._supervisor = supervisor
        self._counters = counters
        self._bugs = bugs
        self._journal = journal
        self._new_number = supervisor.requests.new_number
        self._ring = supervisor.ring
        self._postponed: Callable[[], None] | None = None

    def _ask(self, ticket: int, which: Any, number: int, requests: Any, entry: Entry | None, workers: int) -> None:
        """Store requests in the counters ``which``, and wake ``workers``. Nothing else raises a counter."""
        if self.current != ticket:
            raise overtaken()
        if self._journal is None or entry is None:
            self._counters.asked[which] = requests
        else:
            # This is one statement, so that no signal handler can run between asking and recording.
            self._counters.asked[which], self._journal.page[number] = requests, entry
        self._ring(self._new_number(), workers)  # Workers serve only requests that are below the bell's number.

    def _is_free(self) -> bool:
        """Return whether a new request can be asked at once."""
        return self._counters.all_answered()

    def _become_free(self, deadline: float = math.inf) -> bool:
        """Wait until ``_is_free``. Return False if the deadline came first."""
        return self._supervisor.wait(self._counters, deadline)

    def _begin(self, ask: Callable[[int, Any], None], argument: Any, is_free: Callable[[], bool]) -> int:
        """Begin a call with ``ask(ticket, argument)``, and return its ticket.

        If an abandoned call is still in flight, the asking is postponed until ``finish``, which can have a time-out.
        """
        ticket = self._new_number()
        self.current = ticket
        self._postponed = None
        if not is_free():
            with signals_held(), suppress(Exception):
                self._postponed = partial(ask, ticket, copy.deepcopy(argument))  # The caller may reuse its arrays.
                return ticket
            self._become_free()  # The argument cannot be copied, so there is nothing for it but to wait.
        self._bugs.clear()
        ask(ticket, argument)
        return ticket

    def finish(self, ticket: int, timeout: float | None = None) -> bool:
        """Wait for every answer, and raise an environment's exception. Return False if the time ran out."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if self._postponed is not None and self._become_free(deadline):
            self._ask_postponed()
        if self._postponed is not None or not self._supervisor.wait(self._counters, deadline):
            self.current = NO_TICKET
            return False
        if self._bugs:
            error = self._bugs[min(self._bugs)].error()
            self.current = NO_TICKET
            try:
                raise error
            finally:
                del error  # Its traceback has this frame. That cycle would keep dropped environments running.
        return True

    def _ask_postponed(self) -> None:
        with signals_held():
            ask = self._postponed
            self._postponed = None
            self._bugs.clear()
            try:
                if ask is not None:
                    ask()
            except BaseException:
                self.current = NO_TICKET
                raise
