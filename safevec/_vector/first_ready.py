"""First-ready batches: the learner takes whichever environments answer first, and sends each its next action.

The counters say where each environment is:

    in flight          ``asked != answered``
    ready              ``asked == answered != collected``
    with the learner   ``asked == collected``
"""

import math
import time
from typing import Any

import numpy as np

from safevec._errors import MisuseError
from safevec._supervisor.supervisor import Supervisor
from safevec._system.interrupts import signals_held
from safevec._system.memory.ordering import WEAK_ORDER, fence
from safevec._transport.requests import FIRST_READY, KEEPS_SEED, RESET, STEP
from safevec._transport.table import Table
from safevec._vector.requester import NO_TICKET
from safevec._vector.steps import ALL, ResetArguments, Steps


class FirstReady:
    """Asks single environments through ``Steps``, and waits for some of the answers."""

    def __init__(self, supervisor: Supervisor, steps: Steps, table: Table) -> None:
        self._supervisor = supervisor
        self._steps = steps
        self._counters = supervisor.requests.steps
        self._bugs = supervisor.step_bugs
        self._table = table

    def reset_all(self, arguments: ResetArguments, are_tasks: bool) -> None:
        """Let all that is in flight finish, drop it, and begin to reset every environment."""
        self._steps.drop_all()
        self._ask_resets(arguments, are_tasks)

    def reset_some(self, arguments: ResetArguments) -> None:
        """Give environments that are with the learner a new task."""
        self._require_with_learner(np.fromiter(arguments, int))
        self._ask_resets(arguments, are_tasks=True)

    def _ask_resets(self, arguments: ResetArguments, are_tasks: bool) -> None:
        with signals_held():
            self._steps.write_reset_arguments(arguments)
            operation = RESET | FIRST_READY | (KEEPS_SEED if are_tasks else 0)
            self._steps.ask(NO_TICKET, np.fromiter(arguments, int), operation)

    def send(self, actions: Any, envs: np.ndarray) -> None:
        """Begin a step of environments that are with the learner."""
        self._require_with_learner(envs)
        self._steps.write_actions(actions, envs)
        self._steps.ask(NO_TICKET, envs, STEP | FIRST_READY)

    def _require_with_learner(self, envs: np.ndarray) -> None:
        self._steps.require_envs(envs)
        asked = self._counters.asked.take(envs)
        collected = self._counters.collected.take(envs)
        if asked.tobytes() != collected.tobytes():
            raise MisuseError(
                f"environment {envs[asked != collected][0]} is still busy: recv has not returned its "
                "last result. Send only to the ids in info['env_id']."
            )

    def with_learner(self) -> np.ndarray:
        """Return the environments whose latest result the learner has."""
        return (self._counters.asked == self._counters.collected).nonzero()[0]

    def wait(self, count: int, timeout: float | None) -> np.ndarray:
        """Return the first ``count`` environments to have answered, in that order. After ``timeout``, one is enough."""
        sent = self._count_sent()
        if timeout is not None and sent:
            self._wait_for_answers(max(0, sent - count), time.monotonic() + timeout)
        needed = count if timeout is None else 1
        if sent >= needed:
            self._wait_for_answers(sent - needed, math.inf)
        if self._bugs:
            self._raise_bug(min(self._bugs))
        if sent < needed:
            raise MisuseError(
                f"recv would wait for ever: a batch is {count} environments, but only {sent} have been sent an "
                "action. Call send for the others."
            )
        ready = self._ready()
        if WEAK_ORDER:
            fence()
        return ready.take(self._table.arrivals.take(ready).argsort(kind="stable")[:count])

    def wait_for_any(self, patience: float) -> Any:
        """Wait for all that is in flight for ``patience`` seconds, and after that for at least one answer.

        Return the environments that are ready, in their own order. Even environments usually stay together. This then
        returns ``ALL``, and their results are one block, as in lockstep.
        """
        counters = self._counters
        self._wait_for_answers(0, time.monotonic() + patience)
        if not counters.all_answered():
            self._wait_for_answers(self._count_sent() - 1, math.inf)
        if self._bugs:
            self._raise_bug(min(self._bugs))
        are_together = counters.all_answered() and self._steps.were_asked_together() and counters.none_collected()
        ready = ALL if are_together else self._ready()
        if WEAK_ORDER:
            fence()
        return ready

    def _count_sent(self) -> int:
        """Return how many environments are in flight or ready."""
        return int(np.count_nonzero(self._counters.asked != self._counters.collected))

    def _ready(self) -> np.ndarray:
        counters = self._counters
        return ((counters.asked == counters.answered) & (counters.asked != counters.collected)).nonzero()[0]

    def _wait_for_answers(self, at_most_unanswered: int, deadline: float) -> None:
        """An environment's exception ends this wait too."""
        while not self._bugs:
            if self._supervisor.wait(self._counters, deadline, at_most_unanswered, briefly=True):
                return
            if time.monotonic() >= deadline:
                return

    def _raise_bug(self, env: int) -> None:
        """Raise an environment's exception. It is then with the learner again, and has no new result."""
        counters = self._counters
        while counters.is_in_flight(env):
            self._supervisor.wait(counters, at_most=max(0, counters.unanswered() - 1), briefly=True)
        with signals_held():
            self.collect(np.array([env]))
            raise self._bugs.pop(env).error()

    def collect(self, envs: np.ndarray) -> None:
        """Note that the learner has these environments' results."""
        self._steps.collect(NO_TICKET, envs)
