"""The one way to step: write the actions, raise the counters, wait until they match, read the table.

A full step, a reset and a first-ready batch differ only in their set of environments. Each takes a fixed number of
array operations, however many workers and environments there are. A crash needs no code here: the dead worker's
successor answers the same request, with the step that shows the crash.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from safevec._errors import BadValueError, MisuseError
from safevec._options import whole_number
from safevec._supervisor.supervisor import Supervisor
from safevec._system.bell import EVERYONE, bit_of
from safevec._system.interrupts import signals_held
from safevec._system.ordering import order
from safevec._transport.codec import encode_each
from safevec._transport.requests import FIRST_READY, LOAN, LOAN_SHIFT, SLOT, Operation
from safevec._transport.table import Origin, Table
from safevec._vector.actions import write_actions
from safevec._vector.batch import Batch, StackLeaf
from safevec._vector.loans import Loans
from safevec._vector.requester import Request, Requester

_STEP, _RESET, _KEEP = int(Operation.STEP), int(Operation.RESET), int(Operation.KEEP)
ResetArguments = dict[int, dict[str, Any]]  # by environment


class Steps(Requester):
    def __init__(
        self, supervisor: Supervisor, table: Table, loans: Loans, stack: StackLeaf, copy: bool, seed: int | None
    ):
        super().__init__(supervisor, supervisor.requests.steps, supervisor.step_bugs)
        self._table, self._loans, self._stack, self._copy, self._first_seed = table, loans, stack, copy, seed
        self._ring = supervisor.backend.ring
        self._envs, rows = np.arange(len(table.plan.rows)), np.arange(table.rows)
        self._bits = np.repeat(list(map(bit_of, range(len(supervisor.groups)))), list(map(len, supervisor.groups)))
        self._whole = [Batch(table, rows + slot * table.rows, rows, stack) for slot in (0, 1)]
        self.all_reset = False

    def never_reset(self) -> np.ndarray:
        """Which environments cannot be stepped yet."""
        if self.all_reset:
            return self._envs[:0]
        self._become_free()  # a first reset may have been abandoned
        places = self._table.first_rows[:-1] + (self._counters.answered & SLOT) * self._table.rows
        (missing,) = (self._table.origins[places] == Origin.NOTHING).nonzero()
        self.all_reset = not len(missing)
        return missing

    # All environments together

    def _is_free(self) -> bool:
        """Nothing is in flight, and all last results lie in the same slot, so that the next ones are one block."""
        counters = self._counters
        asked = counters.asked.tobytes()
        if asked != counters.answered.tobytes():
            return False
        return asked == asked[:8] * (len(asked) >> 3) or not np.ptp(counters.asked & SLOT)

    def _become_free(self, deadline: float = math.inf) -> bool:
        while self._supervisor.wait(self._counters, deadline):
            if self._is_free():
                return True
            (behind,) = (self._counters.asked & SLOT).nonzero()
            self._counters.asked[behind] = self._requests.new_word() | _KEEP
            self._ring(EVERYONE)
        return False

    def begin_step(self, columns: Sequence[Any]) -> Request:
        """``columns`` has the actions of all rows, for each leaf."""
        return self._begin("step", self._ask_step, columns)

    def _ask_step(self, request: Request, columns: Sequence[Any]) -> None:
        counters = self._counters
        write_actions(self._table, columns, None)
        operations: Any = _STEP
        if counters.asked.tobytes() != counters.collected.tobytes():
            # A crash that an abandoned step never showed is shown by this one, which drops that action.
            operations = np.where(self._table.crashed > counters.collected, _KEEP, _STEP)
        self._ask_all(request, operations, ...)

    def begin_reset(self, arguments: ResetArguments) -> Request:
        """Reset the environments that have ``arguments``. The others keep their results."""
        return self._begin("reset", self._ask_reset, arguments)

    def _ask_reset(self, request: Request, arguments: ResetArguments) -> None:
        operations, envs = np.full(len(self._envs), _KEEP), list(arguments)
        operations[envs] = _RESET
        with signals_held():
            request.require_current()
            self._post_resets(arguments)
            self._ask_all(request, operations, envs)

    def _post_resets(self, arguments: ResetArguments) -> None:
        table, given = self._table, []
        first = set() if self._first_seed is None else set(self.never_reset().tolist())
        for env, own in arguments.items():
            seed = whole_number(0, None).check(f"the seed of environment {env}", own["seed"])
            given.append({**own, "seed": (self._first_seed or 0) + env if seed is None and env in first else seed})
        for env, own, message in zip(arguments, given, encode_each(given, "reset"), strict=True):
            table.mailboxes.write(table.requests_at + env, [message])
            if own["seed"] is not None:
                self._supervisor.history.note_seed(env, own["seed"])

    def _ask_all(self, request: Request, operations: Any, envs: Any) -> None:
        counters = self._counters
        word = self._requests.new_word() | self._loans.free() << LOAN_SHIFT | ~counters.asked.item(0) & SLOT
        request.asked = word, envs
        request.require_current()
        counters.asked[...] = word | operations
        self._ring(EVERYONE)

    def results(self, request: Request) -> tuple[Any, Batch]:
        """The observations, and the rest, of a finished request."""
        word = request.asked[0]
        batch = self._whole[word & SLOT]
        if word & LOAN:
            return batch.observations(self._loans.lend((word & LOAN) >> LOAN_SHIFT)), batch
        return batch.observations({} if self._copy else batch.views()), batch

    def rows_of(self, request: Request) -> np.ndarray:
        """Those that a reset was for."""
        return self._table.rows_of(self._envs[request.asked[1]])

    def collect(self, request: Request) -> None:
        """The last thing before the results go to the user, with no call after it at which a handler could run."""
        request.require_current()
        counters, envs = self._counters, request.asked[1]
        counters.collected[envs] = counters.asked[envs]
        request.over = True

    # First-ready batches. An environment is in flight, ready, or with the learner.

    def start_all(self, arguments: ResetArguments) -> None:
        """Let all that is in flight finish, drop it, and begin to reset."""
        self._latest.over = True
        self._become_free()
        with signals_held():
            self._bugs.clear()
            self._post_resets(arguments)
            self._ask_some(self._envs, _RESET)

    def send(self, columns: Sequence[Any], envs: np.ndarray) -> None:
        counters = self._counters
        in_range = not len(envs) or envs.astype(np.uint64).max() < len(self._envs)
        chosen = np.zeros(len(self._envs), bool)
        chosen[envs if in_range else self._envs[:0]] = True
        if np.count_nonzero(chosen & (counters.asked == counters.collected)) < len(envs):
            self._refuse(envs.tolist())
        write_actions(self._table, columns, envs)
        self._ask_some(envs, _STEP)

    def _refuse(self, envs: list[int]) -> None:
        for place, env in enumerate(envs):
            if not 0 <= env < len(self._envs):
                raise BadValueError(f"there is no environment {env}: ids run from 0 to {len(self._envs) - 1}.")
            if env in envs[:place]:
                raise BadValueError(f"environment {env} is in env_ids twice. Send each one action.")
            if self._counters.asked[env] != self._counters.collected[env]:
                raise MisuseError(
                    f"environment {env} is still busy: recv has not returned its last result. "
                    "Send only to the ids in info['env_id']."
                )

    def _ask_some(self, envs: np.ndarray, operation: int) -> None:
        asked = self._counters.asked
        asked[envs] = asked[envs] & SLOT ^ (self._requests.new_word() | operation | FIRST_READY | SLOT)
        self._ring(int(np.bitwise_or.reduce(self._bits[envs])))

    def first_ready(self, count: int) -> tuple[np.ndarray, Batch]:
        """The first ``count`` environments to have answered, in that order."""
        counters, table = self._counters, self._table
        uncollected = counters.asked != counters.collected
        sent = int(np.count_nonzero(uncollected))
        while sent >= count and not self._bugs and not self._supervisor.wait_briefly(counters, sent - count):
            pass
        if self._bugs:
            self._raise_bug(min(self._bugs))
        if sent < count:
            raise MisuseError(
                f"recv would wait for ever: a batch is {count} environments, but only {sent} have been sent an "
                "action. Call send for the others."
            )
        (ready,) = (uncollected & (counters.asked == counters.answered)).nonzero()
        order()
        envs = ready[table.arrivals[ready].argsort(kind="stable")[:count]]
        return envs, Batch(table, table.places_of(envs, counters.asked[envs] & SLOT), table.rows_of(envs), self._stack)

    def _raise_bug(self, env: int) -> None:
        """The environment is then with the learner again, and has no result."""
        counters = self._counters
        while counters.asked[env] != counters.answered[env]:
            self._supervisor.wait_briefly(counters, counters.unanswered() - 1)
        with signals_held():
            self.collect_some(np.array([env]))
            raise self._bugs.pop(env).error()

    def collect_some(self, envs: np.ndarray) -> None:
        """As ``collect``."""
        self._counters.collected[envs] = self._counters.asked[envs]
