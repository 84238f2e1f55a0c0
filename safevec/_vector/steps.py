"""The one way to step: write the actions, raise the counters, wait until they match, and read the table.

A step in lockstep, a reset and a first-ready batch differ only in their operation and their set of environments. Each
takes a fixed number of array operations, however many workers and environments there are. A crash needs no code here,
since the dead worker's successor answers the same request.

An adapter calls ``begin_step`` or ``begin_reset``, and then ``finish``, ``results`` and ``collect``.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from safevec._errors import BadValueError
from safevec._options import whole_number
from safevec._replay.journal import Journal
from safevec._supervisor.supervisor import Supervisor
from safevec._system.interrupts import signals_held
from safevec._system.memory.bell import EVERYONE, bit_of
from safevec._transport.codec import encode_each
from safevec._transport.memory import release
from safevec._transport.requests import FIRST_READY, KEEP, RENEW, RESET, STEP, loan_of, next_request, slot_of, with_loan
from safevec._transport.table import Table
from safevec._vector.actions import ActionWriter
from safevec._vector.batch import Batch, StackLeaf, all_alike
from safevec._vector.loans import Loans
from safevec._vector.requester import NO_TICKET, Requester, overtaken

ResetArguments = dict[int, dict[str, Any]]  # These go by environment.
ALL: Any = ...  # This stands for all environments where an array of some could stand, and indexes an array as such.


class Steps(Requester):
    """Steps and resets environments. ``first_seeds`` are for each one's first reset, if that is given no seed."""

    def __init__(
        self,
        supervisor: Supervisor,
        table: Table,
        journal: Journal,
        stack: StackLeaf,
        copy: bool,
        first_seeds: list[int] | None,
    ) -> None:
        super().__init__(supervisor, supervisor.requests.steps, supervisor.step_bugs, journal)
        self.all_reset = False  # Once this is true, ``never_reset`` need not be asked.
        self._table = table
        self._history = supervisor.history
        self._entry = journal.entry
        self._stack = stack
        self._first_seeds = first_seeds
        self._actions = ActionWriter(table)
        self._loans = Loans(table) if table.loans else None
        self._envs = np.arange(len(table.plan.rows))
        self._env_set = frozenset(self._envs.tolist())
        self._worker_bits = np.array([bit_of(worker) for worker, envs in enumerate(supervisor.groups) for _ in envs])
        self._batch_of_slot = [Batch.of_slot(table, slot, stack, copy) for slot in (0, 1)]

    def close(self) -> None:
        """Let go of the shared memory."""
        if self._loans is not None:
            self._loans.close()
        release(self._journal, *self._batch_of_slot, *self._actions.leaves)

    # Asking

    def ask(self, ticket: int, envs: Any, operations: Any) -> None:
        """Ask environments for one operation, or each for its own. Their actions or arguments must be in place."""
        if envs is ALL:
            previous = self._counters.asked_view[0]  # All are in the same slot, so one stands for all.
            workers = EVERYONE
            if self._loans is not None:
                operations = with_loan(operations, self._loans.free())
        else:
            previous = self._counters.asked.take(envs)
            workers = int(np.bitwise_or.reduce(self._worker_bits.take(envs)))
        number = self._new_number()
        entry = self._entry(envs, previous, operations)
        self._ask(ticket, envs, number, next_request(previous, number, operations), entry, workers)

    def _is_free(self) -> bool:
        """A request for all also needs their last results to lie in one slot, so that the next ones form one block."""
        if not self._counters.all_answered():
            return False
        return self.were_asked_together() or not np.ptp(slot_of(self._counters.asked))

    def _become_free(self, deadline: float = math.inf) -> bool:
        while self._supervisor.wait(self._counters, deadline):
            if self._is_free():
                return True
            (in_slot_one,) = slot_of(self._counters.asked).nonzero()
            self.ask(self.current, in_slot_one, KEEP)
        return False

    def begin_step(self, actions: Any, envs: Any = ALL) -> int:
        """Begin a step. ``actions`` has an entry for each row or, for a nested space, such a batch for each leaf."""
        if envs is ALL:
            return self._begin(self._ask_step_of_all, actions, self._is_free)
        if not len(envs):
            raise BadValueError("env_ids is empty. Name at least one environment.")
        self.require_envs(envs)
        return self._begin(self._ask_step_of_some, (actions, envs), self._counters.all_answered)

    def _ask_step_of_all(self, ticket: int, actions: Any) -> None:
        self._actions.write(actions, ALL, self._table.rows)
        self.ask(ticket, ALL, STEP if self._counters.all_collected() else self.step_or_show_crash(ALL))

    def _ask_step_of_some(self, ticket: int, actions_and_envs: tuple[Any, np.ndarray]) -> None:
        actions, envs = actions_and_envs
        self.write_actions(actions, envs)
        self.ask(ticket, envs, self.step_or_show_crash(envs))

    def step_or_show_crash(self, envs: Any) -> np.ndarray:
        """If an abandoned step met a crash that the user never saw, this step shows it again, and drops the action."""
        return np.where(self._table.crashed[envs] > self._counters.collected[envs], KEEP, STEP)

    def write_actions(self, actions: Any, envs: Any) -> None:
        """Put the actions of some environments, or of all, in place."""
        if envs is ALL:
            self._actions.write(actions, ALL, self._table.rows)
        else:
            rows = self._table.rows_of(envs)
            self._actions.write(actions, rows, len(rows))

    def latest_requests(self) -> bytes:
        """Return each environment's latest request, in a form that is quick to compare."""
        return self._counters.asked_view.tobytes()

    def were_asked_together(self) -> bool:
        """Return whether all environments have the very same latest request."""
        return all_alike(self.latest_requests())

    def require_envs(self, envs: np.ndarray) -> None:
        """Raise an error unless each of these environments exists, and is named once."""
        listed = envs.tolist()
        if len(self._env_set.intersection(listed)) == len(listed):
            return
        for number, env in enumerate(listed):
            if env not in self._env_set:
                raise BadValueError(f"there is no environment {env}: ids run from 0 to {len(self._envs) - 1}.")
            if env in listed[:number]:
                raise BadValueError(f"environment {env} is in env_ids twice. Send each one action.")

    def begin_reset(self, arguments: ResetArguments) -> int:
        """Begin to reset the environments that have ``arguments``. The others keep their results."""
        return self._begin(self._ask_reset, arguments, self._is_free)

    def _ask_reset(self, ticket: int, arguments: ResetArguments) -> None:
        operations = np.full(len(self._envs), KEEP)
        operations[list(arguments)] = RESET
        with signals_held():
            self.write_reset_arguments(arguments)
            self.ask(ticket, ALL, operations)

    def write_reset_arguments(self, arguments: ResetArguments) -> None:
        """Check the seeds, and put the arguments in place. Signals must be held."""
        completed = []
        for env, own in arguments.items():
            seed = whole_number(0, None).check(f"the seed of environment {env}", own["seed"])
            if seed is None and self._first_seeds is not None and not self._has_result(env):
                seed = self._first_seeds[env]
            completed.append({**own, "seed": seed})
        for env, own, message in zip(arguments, completed, encode_each(completed, "reset"), strict=True):
            self._table.mailboxes.write(self._table.reset_mailbox(env), [message])
            if own["seed"] is not None:
                self._history.note_seed(env, own["seed"])
            if isinstance(own.get("options"), dict) and own["options"].keys() - {"reset_mask"}:
                self._history.note_reset_options(env)

    def begin_load(self, prepare: Callable[[int], None]) -> int:
        """Have each worker replaced by one that is built from a checkpoint, which ``prepare(ticket)`` puts in place."""
        self.drop_all()
        self._supervisor.wait_until_ready()  # Otherwise, news of an earlier replay would be taken for the checkpoint's.
        with signals_held():
            ticket = self._new_number()
            self.current = ticket
            prepare(ticket)
            self.ask(ticket, ALL, KEEP | RENEW | FIRST_READY)
        return ticket

    def drop_all(self) -> None:
        """Abandon the current call, let whatever is in flight finish, and forget its exceptions."""
        self.current = NO_TICKET
        self._postponed = None
        self._become_free()
        self._bugs.clear()

    def never_reset(self) -> list[int]:
        """Return the environments that cannot be stepped yet."""
        if self.all_reset:
            return []
        self._supervisor.wait(self._counters)  # A first reset may have been abandoned.
        missing = [env for env in self._envs.tolist() if not self._has_result(env)]
        self.all_reset = not missing
        return missing

    def _has_result(self, env: int) -> bool:
        slot = slot_of(self._counters.answered.item(env))
        return bool(self._table.flags[slot * self._table.rows + self._table.first_rows[env]])

    # Reading and collecting

    def results(self, envs: Any = ALL) -> tuple[Any, Batch]:
        """Return the observations of environments that have answered, and a ``Batch`` with the rest."""
        if envs is not ALL:
            batch = Batch.of_envs(self._table, envs, slot_of(self._counters.asked.take(envs)), self._stack)
            return batch.observations(), batch
        request = self._counters.asked_view[0]
        batch = self._batch_of_slot[slot_of(request)]
        if self._loans is not None and (loan := loan_of(request)):
            return batch.observations_with(self._loans.lend(loan)), batch
        return batch.observations(), batch

    def collect(self, ticket: int, envs: Any = ALL) -> None:
        """Note that the user has these results. It must be the last call before they are returned.

        If a signal handler raises any sooner, the call counts as abandoned, and a crash that it shows is not lost.
        """
        if self.current != ticket:
            raise overtaken()
        self._counters.collected[envs] = self._counters.asked[envs]
        self.current = NO_TICKET
