"""The one owner of a worker's state. Others send it events, and none writes its fields."""

import math

from safevec._backends.interface import Link
from safevec._reports.faults import Fault
from safevec._supervisor.states import SECONDS, Effect, Event, State, transition

SPARE = -1  # This is the index of every spare.


class Worker:
    """One worker, through all the processes that serve as it. A spare is a worker with no environments."""

    def __init__(self, index: int, envs: range, variables: dict[str, str], close_timeout: float | None) -> None:
        self.index = index
        self.envs = envs
        self.variables = variables
        self.state = State.WAITING
        self.deadline = 0.0
        self.link: Link | None = None
        self.fault: Fault | None = None  # This crash ends, or has ended, the latest process.
        self.close_fault: Fault | None = None
        self.ever_built = False
        self.built = False  # The latest process has built its environments.
        self.served = False  # The latest process has answered a request.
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
        """Change state, and signal the process. Return the effects, since some are the manager's to carry out.

        ``seconds`` is the pause before a restart, or the most that a close may take.
        """
        before = self.state
        self.state, effects = transition(self.state, event)
        if event in (Event.CLOSE, Event.CLOSE_WHILE_BUSY):
            self._close_seconds = min(self._close_seconds, seconds)
        if self.state is not before:
            self._enter(now, link, seconds)
        for effect in effects:
            self._carry_out(effect, now, fault)
        # A close that was given no time at all is not slow.
        warnings = (Effect.WARN_OF_SLOW_CLOSE, Effect.WARN_OF_SLOW_EXIT)
        return tuple(each for each in effects if each not in warnings or self._close_seconds)

    def note_served(self) -> None:
        """Note that the latest process is about to give its first answer."""
        self.served = True

    def _enter(self, now: float, link: Link | None, seconds: float) -> None:
        state = self.state
        lasts = SECONDS.get(state, math.inf)
        if state is State.WAITING:
            lasts = seconds
            self.fault = None
            self.close_fault = None
            self.built = False
        elif state is State.STARTING:
            self.link = link
            self.served = False
        elif state is State.READY:
            self.ever_built = True
            self.built = True
        elif state in (State.FINISHING, State.CLOSING):
            lasts = min(lasts, self._close_seconds)
        elif state is State.DEAD:
            self.link = None
        self.deadline = now + lasts
        if self.link is not None:
            is_idle_spare = state is State.STARTING and not self.envs
            self.link.expect_messages(state is not State.READY and not is_idle_spare)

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
