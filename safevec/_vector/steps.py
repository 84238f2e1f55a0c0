"""The one way to step: write the actions, raise the counters, wait until they match, read the table.

A full step, a reset and a first-ready batch differ only in their set of environments. Each takes a fixed number of
array operations, however many workers and environments there are. A crash needs no code here: the dead worker's
successor answers the same request, with the step that shows the crash.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from safevec._errors import BadValueError, MisuseError
from safevec._options import whole_number
from safevec._supervisor.supervisor import Supervisor
from safevec._system.bell import EVERYONE, bit_of
from safevec._system.interrupts import signals_held
from safevec._system.ordering import WEAK_ORDER, fence
from safevec._transport.codec import encode_each
from safevec._transport.journal import Journal
from safevec._transport.memory import release
from safevec._transport.requests import FIRST_READY, LOAN, LOAN_SHIFT, OPERATION, RENEW, SLOT, Operation
from safevec._transport.table import Table
from safevec._vector.actions import ActionWriter
from safevec._vector.batch import Batch, StackLeaf
from safevec._vector.loans import Loans
from safevec._vector.requester import Requester, overtaken

_STEP, _RESET, _KEEP = int(Operation.STEP), int(Operation.RESET), int(Operation.KEEP)
ResetArguments = dict[int, dict[str, Any]]  # by environment


class Steps(Requester):
    def __init__(
        self,
        supervisor: Supervisor,
        table: Table,
        journal: Journal,
        stack: StackLeaf,
        copy: bool,
        first_seeds: list[int] | None,
    ) -> None:
        super().__init__(supervisor, supervisor.requests.steps, supervisor.step_bugs)
        self.all_reset = False
        self._table, self._journal, self._stack, self._first_seeds = table, journal, stack, first_seeds
        self._actions, self._loans, self._ring = ActionWriter(table), Loans(table), supervisor.ring
        self._lends, self._row_count, self._write_actions = bool(table.loans), table.rows, self._actions.write
        self.begin_step: Callable[[Any], int] = partial(self._begin, self._ask_step)
        self._envs, self._ids = np.arange(len(table.plan.rows)), frozenset(range(len(table.plan.rows)))
        self._bits = np.repeat(list(map(bit_of, range(len(supervisor.groups)))), list(map(len, supervisor.groups)))
        self._whole = [Batch.of_slot(table, slot, stack, copy) for slot in (0, 1)]
        self._word, self._reset_envs = 0, self._envs  # of the latest request for all
        supervisor.before_release(self._close)

    def _close(self) -> None:
        self._loans.close()
        release(self._journal, *self._whole, *self._actions.leaves)

    def never_reset(self) -> np.ndarray:
        """Which environments cannot be stepped yet."""
        if self.all_reset:
            return self._envs[:0]
        self._become_free()  # a first reset may have been abandoned
        places = self._table.first_rows[:-1] + (self._counters.answered & SLOT) * self._table.rows
        (missing,) = (self._table.flags[places] == 0).nonzero()
        self.all_reset = not len(missing)
        return missing

    # All environments together

    def _is_free(self) -> bool:
        """Nothing is in flight, and all last results lie in the same slot, so that the next ones are one block."""
        counters = self._counters
        asked = counters.asked_words.tobytes()
        return counters.all_answered() and (asked[8:] == asked[:-8] or not np.ptp(counters.asked & SLOT))

    def _become_free(self, deadline: float = math.inf) -> bool:
        while self._supervisor.wait(self._counters, deadline):
            if self._is_free():
                return True
            (behind,) = (self._counters.asked & SLOT).nonzero()
            self._counters.asked[behind] = self._new_word() | _KEEP
            self._ring(self._new_word(), EVERYONE)
        return False

    def _ask_step(self, ticket: int, actions: Any) -> None:
        """``actions`` are those of all rows: for a nested space, a list of each leaf's."""
        self._write_actions(actions, ..., self._row_count)
        if self._counters.all_collected():
            self._ask_all(ticket)
        else:  # a crash that an abandoned step never showed is shown by this one, which drops that action
            self._ask_all(ticket, np.where(self._table.crashed > self._counters.collected, _KEEP, _STEP))

    def begin_reset(self, arguments: ResetArguments) -> int:
        """Reset the environments that have ``arguments``. The others keep their results."""
        return self._begin(self._ask_reset, arguments)

    def _ask_reset(self, ticket: int, arguments: ResetArguments) -> None:
        operations, self._reset_envs = np.full(len(self._envs), _KEEP), np.fromiter(arguments, int)
        operations[self._reset_envs] = _RESET
        with signals_held():
            self._post_resets(arguments)
            self._ask_all(ticket, operations)

    def _post_resets(self, arguments: ResetArguments) -> None:
        table, given = self._table, []
        first = set() if self._first_seeds is None else set(self.never_reset().tolist())
        for env, own in arguments.items():
            seed = whole_number(0, None).check(f"the seed of environment {env}", own["seed"])
            given.append(
                {**own, "seed": self._first_seeds[env] if self._first_seeds and seed is None and env in first else seed}
            )
        for env, own, message in zip(arguments, given, encode_each(given, "reset"), strict=True):
            table.mailboxes.write(table.request_box(0, env), [message])
            if own["seed"] is not None:
                self._supervisor.history.note_seed(env, own["seed"])

    def _ask_all(self, ticket: int, operations: Any = _STEP) -> None:
        counters = self._counters
        word = self._new_word() | ~counters.asked_words[0] & SLOT | (self._lends and self._loans.free() << LOAN_SHIFT)
        entry = self._journal.entry_of_all(word, operations)
        if self.current != ticket:
            raise overtaken()
        self._word, counters.asked[:], self._journal.page[word] = word, word | operations, entry
        self._ring(word | OPERATION, EVERYONE)

    def settled_table(self) -> Table:
        """With nothing in flight."""
        self._supervisor.wait(self._counters)
        return self._table

    def begin_renewal(self, prepare: Callable[[int], None]) -> int:
        """Have each worker replaced, by one that is built from what ``prepare(word)`` leaves in the history."""
        self.current, self._postponed = 0, None
        self._become_free()
        with signals_held():
            ticket = self.current = self._new_word()
            self._bugs.clear()
            prepare(ticket)
            self._ask_all(ticket, _KEEP | RENEW | FIRST_READY)
        return ticket

    def results(self) -> tuple[Any, Batch]:
        """The observations, and the rest, of the finished request."""
        word = self._word
        batch = self._whole[word & SLOT]
        if word & LOAN:
            return batch.observations_with(self._loans.lend((word & LOAN) >> LOAN_SHIFT)), batch
        return batch.observations(), batch

    # Chosen environments together

    def begin_some(self, actions: Any, envs: np.ndarray) -> int:
        if not len(envs):
            raise BadValueError("env_ids is empty. Name at least one environment.")
        self._require_ids(envs.tolist())
        return self._begin(self._ask_chosen, (actions, envs), self._counters.all_answered)

    def _ask_chosen(self, ticket: int, request: tuple[Any, np.ndarray]) -> None:
        (actions, envs), counters, rows = request, self._counters, self._table.rows_of(request[1])
        self._write_actions(actions, rows, len(rows))
        unshown = self._table.crashed[envs] > counters.collected[envs]
        if self.current != ticket:
            raise overtaken()
        self._ask_some(envs, counters.asked[envs], np.where(unshown, _KEEP, _STEP))

    def results_of(self, envs: np.ndarray) -> Batch:
        return Batch.of_envs(self._table, envs, self._counters.asked.take(envs) & SLOT, self._stack)

    # Each of these is the last thing before results go to the user, with no call after it at which a handler could run.

    def collect_step(self, ticket: int) -> None:
        if self.current != ticket:
            raise overtaken()
        self._counters.collected_words[:], self.current = self._counters.asked_words, 0

    def collect_reset(self, ticket: int) -> None:
        self.collect_chosen(ticket, self._reset_envs)

    def collect_chosen(self, ticket: int, envs: np.ndarray) -> None:
        if self.current != ticket:
            raise overtaken()
        self._counters.collected[envs], self.current = self._counters.asked[envs], 0

    def collect_some(self, envs: np.ndarray) -> None:
        self._counters.collected[envs] = self._counters.asked.take(envs)

    # First-ready batches. An environment is in flight, ready, or with the learner.

    def start_all(self, arguments: ResetArguments) -> None:
        """Let all that is in flight finish, drop it, and begin to reset."""
        self.current, self._postponed = 0, None
        self._become_free()
        with signals_held():
            self._bugs.clear()
            self._post_resets(arguments)
            self._ask_some(self._envs, self._counters.asked, _RESET | FIRST_READY)

    def send(self, actions: Any, envs: np.ndarray) -> None:
        counters = self._counters
        self._require_ids(envs.tolist())
        words = counters.asked.take(envs)
        if words.tobytes() != counters.collected.take(envs).tobytes():
            raise MisuseError(
                f"environment {envs[words != counters.collected[envs]][0]} is still busy: recv has not returned its "
                "last result. Send only to the ids in info['env_id']."
            )
        rows = self._table.rows_of(envs)
        self._write_actions(actions, rows, len(rows))
        self._ask_some(envs, words, _STEP | FIRST_READY)

    def _require_ids(self, envs: list[int]) -> None:
        for place, env in enumerate(envs) if len(self._ids.intersection(envs)) < len(envs) else ():
            if env not in self._ids:
                raise BadValueError(f"there is no environment {env}: ids run from 0 to {len(self._envs) - 1}.")
            if env in envs[:place]:
                raise BadValueError(f"environment {env} is in env_ids twice. Send each one action.")

    def _ask_some(self, envs: np.ndarray, last_words: np.ndarray, operation: Any) -> None:
        word, entry = self._new_word(), self._journal.entry_of_some(envs, last_words, operation)
        self._counters.asked[envs], self._journal.page[word] = last_words & SLOT ^ (word | SLOT | operation), entry
        self._ring(self._new_word(), int(np.bitwise_or.reduce(self._bits.take(envs))))

    def first_ready(self, count: int, timeout: float | None) -> np.ndarray:
        """The first ``count`` environments to have answered, in that order. After ``timeout``, one is enough."""
        counters = self._counters
        uncollected = counters.asked != counters.collected
        sent = uncollected.tobytes().count(1)
        if timeout is not None and sent:
            self._await(max(0, sent - count), time.monotonic() + timeout)
        needed = count if timeout is None else 1
        if sent >= needed:
            self._await(sent - needed, math.inf)
        if self._bugs:
            self._raise_bug(min(self._bugs))
        if sent < needed:
            raise MisuseError(
                f"recv would wait for ever: a batch is {count} environments, but only {sent} have been sent an "
                "action. Call send for the others."
            )
        (ready,) = (uncollected & (counters.asked == counters.answered)).nonzero()
        if WEAK_ORDER:
            fence()
        return ready.take(self._table.arrivals.take(ready).argsort(kind="stable")[:count])

    def _await(self, unanswered: int, deadline: float) -> None:
        while not (self._bugs or self._supervisor.wait(self._counters, deadline, unanswered, briefly=True)):
            if time.monotonic() >= deadline:
                return

    def _raise_bug(self, env: int) -> None:
        """The environment is then with the learner again, and has no result."""
        counters = self._counters
        while counters.asked[env] != counters.answered[env]:
            self._supervisor.wait(counters, at_most=max(0, counters.unanswered() - 1), briefly=True)
        with signals_held():
            self.collect_some(np.array([env]))
            raise self._bugs.pop(env).error()
