"""Serves the requests of a vector: steps, resets, and copies of the last result."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from safevec._system.process.status import LOCAL_INDEX, PHASE
from safevec._transport.codec import decode
from safevec._transport.messages import Autoreset, Build, Limit, Phase, StepPlan
from safevec._transport.requests import FIRST_READY, KEEPS_SEED, RENEW, Operation, loan_of, slot_of
from safevec._transport.tallies import Tally
from safevec._worker.drivers.base import DriverSetup
from safevec._worker.drivers.kinds import episodes_at_once, make_driver
from safevec._worker.drivers.nans import NaNError, Nans, TableWatch
from safevec._worker.drivers.rows import OwnRows
from safevec._worker.environments import Environments
from safevec._worker.loop import Serve
from safevec._worker.parent import Parent
from safevec._worker.progress import Recycler, Stability
from safevec._worker.stepping.actions import action_reader
from safevec._worker.stepping.episodes import EpisodeCounter, Recorder, ServedEpisodes
from safevec._worker.stepping.stepper import Stepper
from safevec._worker.stepping.takeover import Succession, Takeover, keys_so_far

_STEP = int(Phase.STEP)


class StepServer:
    """Has a method for each operation. Each takes the request, and the local indices that it was asked of."""

    def __init__(
        self,
        environments: Environments,
        parent: Parent,
        build: Build,
        plan: StepPlan,
        rows: OwnRows,
        recorder: Recorder,
        succession: Succession,
        tree_root: int,
    ) -> None:
        self._environments = environments
        self._status = environments.status
        self._parent = parent
        self._build = build
        self._rows = rows
        self._recorder = recorder
        self._same_step = plan.autoreset is Autoreset.SAME_STEP
        self._was_loaded = bool(succession.loaded_results)
        self._read_actions = action_reader(rows.table, build.envs)
        self._tally = Tally(parent.requests.tallies, build.envs)
        self._stability = Stability(parent, build, succession.resumed)
        self._recycler = Recycler(build, sum(map(episodes_at_once, environments.envs)), tree_root)
        self._delivery = _Delivery(rows)

        nans = Nans(build.on_nan, parent.warn_once)
        counter = EpisodeCounter(environments, self._tally, self._stability, self._recycler)
        driver = make_driver(
            DriverSetup(
                environments.envs,
                build.envs.start,
                rows,
                self._status,
                plan,
                parent,
                nans,
                count_episodes=counter.count,
                already_reset=succession.already_reset,
            )
        )
        self._watch = TableWatch(nans, rows, build.envs.start, self._status)
        self.episodes = ServedEpisodes(
            environments,
            parent,
            driver,
            rows,
            plan.autoreset,
            recorder,
            self._watch,
            counter,
            self._tally,
            self._recycler,
        )
        self._stepper = Stepper(driver, rows, self._status, plan.autoreset, self.episodes)
        self._takeover = Takeover(build, plan, rows, self._stepper, self.episodes)
        if not build.first_life:
            self._takeover.run(parent.requests.steps, succession, driver.ends_own_episodes)

    @property
    def operations(self) -> dict[Operation, Serve]:
        """The function that serves each operation."""
        operations = {Operation.STEP: self._step, Operation.RESET: self._reset, Operation.KEEP: self._keep}
        if Limit.STEPPING in self._build.limits:
            return {operation: partial(self._in_turn, serve) for operation, serve in operations.items()}
        return dict(operations)

    def _in_turn(self, serve: Serve, request: int, local_indices: Sequence[int]) -> None:
        with self._parent.turn(Limit.STEPPING):
            serve(request, local_indices)

    def _step(self, request: int, local_indices: Sequence[int]) -> None:
        slot = slot_of(request)
        self._status[PHASE] = _STEP
        try:
            actions: Any = zip(local_indices, self._read_actions(local_indices))  # noqa: B905
        except BaseException as error:  # The actions cannot be unpickled.
            for local_index in local_indices:
                self._status[LOCAL_INDEX] = local_index
                self._fail(error, request)
            self._delivery.deliver(request, local_indices)
            return
        self._rows.clear(slot, local_indices)
        if self._tally.timing_is_due():
            actions = self._tally.timed(actions, self._stepper.stand_ins)
        failed: tuple[int, ...] = ()
        while True:
            try:
                self._stepper.step(actions, slot)
                break
            except BaseException as error:  # One environment's bug does not keep its neighbours from their step.
                failed += (self._fail(error, request),)
                self._status[PHASE] = _STEP
        self._check(slot, local_indices)
        if self._recycler.is_due and not self.episodes.retires_at_reset:
            self._cut_episodes(request, local_indices, failed)
            self._parent.retire()
        self._tally.add_step(local_indices)
        self._delivery.deliver(request, local_indices)

    def _reset(self, request: int, local_indices: Sequence[int]) -> None:
        self.episodes.retire_if_due()
        self._status[PHASE] = Phase.RESET
        for local_index in local_indices:
            self._status[LOCAL_INDEX] = local_index
            try:
                self._reset_one(request, local_index)
            except BaseException as error:
                self._fail(error, request)
        self._check(slot_of(request), local_indices)
        self._delivery.deliver(request, local_indices)

    def _reset_one(self, request: int, local_index: int) -> None:
        table = self._rows.table
        identity = self._build.identities[local_index]
        slot = slot_of(request)
        (arguments,) = decode(table.mailboxes.read(table.reset_mailbox(identity.env)))
        seed_is_suspect = request == identity.crashed_reset and not request & KEEPS_SEED
        was_revived = self.episodes.is_revived(local_index)
        beginning = self.episodes.reset(local_index, arguments, seed_is_suspect)
        good_slot = 1 - slot
        for row in self._rows.by_env[local_index]:
            if row.is_from_step(good_slot) and not row.is_done(good_slot) and row.info(good_slot):
                row.write_final_info(keys_so_far(row, good_slot))  # A crash before the next step needs these keys.
        self._stepper.begin_episode(local_index, slot, beginning)
        if was_revived and None in beginning:  # The other rows of this batch have still to be told of the crash.
            self._takeover.truncate(local_index, slot)

    def _keep(self, request: int, local_indices: Sequence[int]) -> None:
        if request & RENEW and not self._was_loaded:  # Only a process that was built from the checkpoint may answer.
            self._parent.retire()
        self._was_loaded = False
        self._rows.keep(slot_of(request), local_indices)
        self._delivery.deliver(request, local_indices)

    def _check(self, slot: int, local_indices: Sequence[int]) -> None:
        """Take a last look at new results."""
        if not self._watch.is_clean[slot]():
            try:
                self._watch.check(slot, local_indices)
            except NaNError as error:
                self._parent.report(error)
        if self._delivery.wants_checksums:
            self._delivery.write_checksums(slot, local_indices)
        if self._stability.unproven:
            self._stability.note_answers(local_indices)

    def _fail(self, error: BaseException, request: int) -> int:
        """Report the running environment's exception, and return its local index.

        This returns only if the exception is no crash. The environment's answer then repeats its last good result.
        """
        local_index = self._status[LOCAL_INDEX]
        self._parent.report(error)
        self._recorder.invalidate(local_index, request)
        table = self._rows.table
        env = self._build.envs[local_index]
        table.ended[env] = 0
        if table.crashed[env] == request:  # The learner will not see this step, and so not the crash that it shows.
            table.crashed[env] = 0
        self._rows.keep(slot_of(request), [local_index])
        return local_index

    def _cut_episodes(self, request: int, local_indices: Sequence[int], failed: Sequence[int]) -> None:
        """Before a recycle, leave each real step for the successor to deliver, as the last of its episode."""
        slot = slot_of(request)
        for local_index in local_indices:
            self._environments.save_statistics(local_index)
            rows = self._rows.by_env[local_index]
            is_saved = self._same_step and self._rows.table.ended[self._build.envs[local_index]] == request
            has_stepped = any(row.is_from_step(slot) or row.is_done(slot) for row in rows)
            if has_stepped and not is_saved and local_index not in failed:
                outcomes = [row.read_last_step(slot) for row in rows]
                last_step = [each._replace(truncated=each.truncated or not each.terminated) for each in outcomes]
                self._stepper.save_last_step(local_index, last_step)


class _Delivery:
    """Writes what the trainer may want beside a result: a checksum, a copy in a loan, and the time of its arrival."""

    def __init__(self, rows: OwnRows) -> None:
        table = rows.table
        self.wants_checksums = table.plan.checksums
        self._rows = rows
        self._table = table
        self._checksums = table.checksums.data
        self._arrivals = table.arrivals[rows.envs.start : rows.envs.stop].data
        self._loans = np.frombuffer(table.file.map(table.loans_end), np.uint8) if table.loans else None

    def write_checksums(self, slot: int, local_indices: Sequence[int]) -> None:
        """Write what a replay of these results will be checked against."""
        for result_row in self._rows.result_rows(slot, local_indices).tolist():
            self._checksums[result_row] = self._table.result_checksum(result_row)

    def deliver(self, request: int, local_indices: Sequence[int]) -> None:
        """Do what the request's bits ask for."""
        if self._loans is not None and loan_of(request):
            self._lend(self._loans, request, local_indices)
        if request & FIRST_READY:
            now = time.perf_counter_ns()  # Before Python 3.13, ``monotonic_ns`` ticks only every 16 ms on Windows.
            for local_index in local_indices:
                self._arrivals[local_index] = now

    def _lend(self, memory: np.ndarray, request: int, local_indices: Sequence[int]) -> None:
        """Make the copy that the user gets. Here all workers copy at once, where the trainer would be alone."""
        first = slot_of(request) * self._table.rows
        for leaf, loans in self._table.loans.items():
            source = self._table.observations[leaf][first : first + self._table.rows]
            target = memory[loans[loan_of(request) - 1]].view(source.dtype).reshape(source.shape)
            for local_index in reversed(local_indices):  # The latest are still in the cache.
                rows = self._rows.spans[local_index]
                target[rows] = source[rows]
