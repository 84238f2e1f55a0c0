"""The one owner of a worker's state. Others send it events, and none writes its fields."""

import math

from safevec._backends.interface import Link
from safevec._reports.faults import Fault
from safevec._supervisor.states import SECONDS, Effect, Event, State, transition


class Worker:
    """A place in the vector, through all the processes that fill it. A spare has no environments."""

    def __init__(self, index: int, envs: range, variables: dict[str, str], close_timeout: float | None) -> None:
        self.index, self.envs, self.variables = index, envs, variables
        self.state, self.deadline = State.WAITING, 0.0
        self.link: Link | None = None
        self.fault: Fault | None = None  # the crash that ends, or ended, the latest process
        self.close_fault: Fault | None = None
        self.ever_built = False
        self.served = False  # whether the latest process has answered a request
        self._close_seconds = math.inf if close_timeout is None else close_timeout

    def handle(
        self,
        event: Event,
        now: float,
        *,
        fault: Fault | None = None,
        link: Link | None = None,
        seconds: float = math.inf,
    ) -> tuple[Effect, ...]:
        """Change state, and signal the process. Gives the effects, since some are the supervisor's to carry out.

        ``seconds`` is the pause before a restart, or the most that a close may take.
        """
        before, (self.state, effects) = self.state, transition(self.state, event)
        if event in (Event.CLOSE, Event.CLOSE_WHILE_BUSY):
            self._close_seconds = min(self._close_seconds, seconds)
        if self.state is not before:
            self._enter(now, link, seconds)
        for effect in effects:
            self._carry_out(effect, now, fault)
        # A close that was given no time at all is not slow.
        return tuple(each for each in effects if each is not Effect.WARN_OF_SLOW_CLOSE or self._close_seconds)

    def note_served(self) -> None:
        self.served = True

    def _enter(self, now: float, link: Link | None, seconds: float) -> None:
        state, lasts = self.state, SECONDS.get(self.state, math.inf)
        if state is State.WAITING:
            lasts, self.fault, self.close_fault = seconds, None, None
        elif state is State.STARTING:
            self.link, self.served = link, False
        elif state is State.READY:
            self.ever_built = True
        elif state in (State.FINISHING, State.CLOSING):
            lasts = min(lasts, self._close_seconds)
        elif state is State.DEAD:
            self.link = None
        self.deadline = now + lasts
        if self.link is not None:
            self.link.expect_messages(state is not State.READY and (bool(self.envs) or state is not State.STARTING))

    def _carry_out(self, effect: Effect, now: float, fault: Fault | None) -> None:
        if effect is Effect.BLAME:
            self.fault = fault
        elif effect is Effect.BLAME_CLOSE:
            self.close_fault = fault
        elif effect is Effect.HURRY and self.state is not State.KILLED:
            self.deadline = min(self.deadline, now + self._close_seconds)
        elif self.link is None:
            return
        elif effect is Effect.ASK_TO_CLOSE:
            self.link.ask_to_close()
        elif effect is Effect.ABORT:
            self.link.abort()
        elif effect is Effect.TERMINATE:
            self.link.terminate()
        elif effect is Effect.KILL:
            self.link.kill()
