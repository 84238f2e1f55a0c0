"""What steps and method calls have in common: one is in flight at a time, and any may be abandoned.

A call is *abandoned* when an exception or a time-out ends the wait for it. Nothing needs repair then. The workers
finish it, and the next call starts once the counters say that they have.
"""

import copy
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from safevec._errors import MisuseError
from safevec._reports.faults import Bug
from safevec._supervisor.supervisor import Supervisor
from safevec._system.interrupts import signals_held
from safevec._transport.requests import Counters


def overtaken() -> MisuseError:
    return MisuseError(
        "the environments were used in the middle of this call, by a signal handler or another thread, so its result "
        "is lost. In a handler, set a flag and act on it afterwards."
    )


class Requester:
    """A call goes by its *ticket*, a new word. It is ``current`` until it is collected, fails, or another begins."""

    def __init__(self, supervisor: Supervisor, counters: Counters, bugs: dict[int, Bug]) -> None:
        self.current = 0
        self._supervisor, self._counters, self._bugs = supervisor, counters, bugs
        self._new_word = supervisor.requests.new_word
        self._postponed: Callable[[], None] | None = None

    def _is_free(self) -> bool:
        return self._counters.all_answered()

    def _become_free(self, deadline: float = math.inf) -> bool:
        return self._supervisor.wait(self._counters, deadline)

    def _begin(self, ask: Callable[[int, Any], None], argument: Any, is_free: Callable[[], bool] | None = None) -> int:
        """``ask(ticket, argument)`` raises the counters. This never waits, so a time-out can still be given."""
        ticket = self.current = self._new_word()
        self._postponed = None
        if not (is_free or self._is_free)():
            with signals_held(), suppress(Exception):  # the caller is free to reuse its arrays
                self._postponed = partial(ask, ticket, copy.deepcopy(argument))
                return ticket
            self._become_free()
        self._bugs.clear()
        ask(ticket, argument)
        return ticket

    def finish(self, ticket: int, timeout: float | None = None) -> bool:
        """Wait for every answer, and raise an environment's exception. False if the time ran out."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if self._postponed is not None and self._become_free(deadline):
            self._ask_postponed()
        if self._postponed is not None or not self._supervisor.wait(self._counters, deadline):
            self.current = 0
            return False
        if self._bugs:
            error, self.current = self._bugs[min(self._bugs)].error(), 0
            raise error
        return True

    def _ask_postponed(self) -> None:
        with signals_held():
            ask, self._postponed = self._postponed, None
            self._bugs.clear()
            try:
                if ask is not None:
                    ask()
            except BaseException:
                self.current = 0
                raise
