"""What steps and method calls have in common: one is in flight at a time, and any may be abandoned.

A call is *abandoned* when an exception or a time-out ends the wait for it. Nothing needs repair then. The workers
finish it, and the next call starts once the counters say that they have.
"""

import copy
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from safevec._errors import MisuseError
from safevec._reports.faults import Bug
from safevec._supervisor.supervisor import Supervisor
from safevec._system.interrupts import signals_held
from safevec._transport.requests import Counters


class Request:
    """One call, from its beginning until it is ``over``: collected, failed, timed out, or followed by another."""

    __slots__ = ("asked", "name", "over", "postponed")

    def __init__(self, name: str) -> None:
        self.name, self.over = name, False
        self.asked: Any = None  # what whoever asks will need to read the answer
        self.postponed: Callable[[], None] | None = None

    def require_current(self) -> None:
        if self.over:
            raise MisuseError(
                f"the environments were used in the middle of this {self.name}, by a signal handler or another "
                "thread, so its result is lost. In a handler, set a flag and act on it afterwards."
            )


NO_REQUEST = Request("")
NO_REQUEST.over = True


class Requester:
    def __init__(self, supervisor: Supervisor, counters: Counters, bugs: dict[int, Bug]) -> None:
        self._supervisor, self._requests, self._counters, self._bugs = supervisor, supervisor.requests, counters, bugs
        self._latest = NO_REQUEST

    def _is_free(self) -> bool:
        return not self._counters.unanswered()

    def _become_free(self, deadline: float = math.inf) -> bool:
        return self._supervisor.wait(self._counters, deadline)

    def _begin(self, name: str, ask: Callable[..., None], *arguments: Any) -> Request:
        """``ask(request, *arguments)`` raises the counters. This never waits, so a time-out can still be given."""
        self._latest.over = True
        request = self._latest = Request(name)
        if not self._is_free():
            with signals_held():
                try:  # the caller is free to reuse its arrays
                    request.postponed = partial(ask, request, *copy.deepcopy(arguments))
                    return request
                except Exception:
                    pass
            self._become_free()
        self._bugs.clear()
        ask(request, *arguments)
        return request

    def finish(self, request: Request, timeout: float | None = None) -> bool:
        """Wait for every answer, and raise an environment's exception. False if the time ran out."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if request.postponed is not None and self._become_free(deadline):
            with signals_held():
                request.require_current()
                ask, request.postponed = request.postponed, None
                self._bugs.clear()
                try:
                    ask()
                except BaseException:
                    request.over = True
                    raise
        if request.postponed is not None or not self._supervisor.wait(self._counters, deadline):
            request.over = True
            return False
        if self._bugs:
            error, request.over = self._bugs[min(self._bugs)].error(), True
            raise error
        return True
