"""Steps and resets a worker's environments, and keeps the rules of episodes: autoreset, recycling and revival."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from safevec._system.status import PHASE, POSITION, REQUEST
from safevec._transport import tallies
from safevec._transport.codec import decode
from safevec._transport.messages import CRASH_MARKER, Autoreset, Build, Kind, Limit, Milestone, Phase, Stable, StepPlan
from safevec._transport.records import RecordWriter
from safevec._transport.requests import FIRST_READY, LOAN, LOAN_SHIFT, RENEW, SLOT, Operation
from safevec._transport.table import Table
from safevec._worker.actions import action_reader
from safevec._worker.drivers import StandIn, make_driver
from safevec._worker.environments import Environments
from safevec._worker.kinds import kind_of
from safevec._worker.loop import Serve
from safevec._worker.nans import NaNError, Nans, TableWatch
from safevec._worker.parent import Leaving, Parent
from safevec._worker.recorder import recorders
from safevec._worker.returns import Conformer
from safevec._worker.revival import Revived, invented_last_step, keys_so_far, real_last_step
from safevec._worker.rows import Beginning, Outcome, OwnRows, begin_episode
from safevec._worker.tally import Tally

STABLE_STEPS = 10_000
_STEP, _AUTORESET = int(Phase.STEP), int(Phase.AUTORESET)
_EXTRAS = LOAN | FIRST_READY


class Stepper:
    def __init__(self, environments: Environments, parent: Parent, build: Build, plan: StepPlan, table: Table) -> None:
        self._environments, self._parent, self._table, self._status = environments, parent, table, environments.status
        self._envs, self._identities = environments.indices, build.identities
        self._kind = kind_of(environments.envs[0])
        self._same_step = plan.autoreset is Autoreset.SAME_STEP
        self._next_step = plan.autoreset is Autoreset.NEXT_STEP
        self.operations: dict[Operation, Serve] = {
            operation: partial(self._in_turn, serve) if Limit.STEPPING in build.limits else serve
            for operation, serve in [
                (Operation.STEP, self._step),
                (Operation.RESET, self._reset),
                (Operation.KEEP, self._keep_or_renew),
            ]
        }
        writer, conformer = (
            RecordWriter(table.records, parent.encoder.encode),
            Conformer(plan.table.observations, parent),
        )
        self._own = OwnRows(table, self._envs, writer, conformer)
        self._rows, self._clear = self._own.by_env, self._own.clear
        nans, resumed = Nans(build.on_nan, parent.warn_once), [bool(each.recording) for each in build.identities]
        under_way = [at for at, each in enumerate(build.identities) if each.recording and each.recording.start]
        common = environments.envs, self._envs.start, self._own, self._status
        self._driver = make_driver(*common, plan, parent, nans, self._count_episodes, under_way)
        self._nans = TableWatch(nans, table, slice(self._own.spans[0].start, self._own.spans[-1].stop))
        self._recorders, self._tally = (
            recorders(environments, table, self._driver.reset),
            Tally(parent.requests.tallies, self._envs),
        )
        self._clean, self._digests = self._nans.clean, table.digests.data if table.plan.digests else None
        self._read_actions = action_reader(table, self._envs)
        self._ended, self._crashed = table.ended.data, table.crashed.data
        self._arrivals = table.arrivals[self._envs.start : self._envs.stop].data
        self._lent = np.frombuffer(table.file.map(table.loans_end), np.uint8) if table.loans else np.empty(0)
        # For environments whose next step is a reset, or the end of a predecessor's episode.
        self._stand_ins: dict[int, StandIn] = {}
        self._crash_reward = plan.crash_reward if build.after_crash else 0.0
        self.revived: dict[int, Revived] = {}
        for position in () if build.first_life else range(len(self._envs)):
            self._take_over(position, resumed[position], build.after_crash)
        self._loaded = any(identity.loaded for identity in build.identities)
        self._unstable = {position for position, identity in enumerate(build.identities) if identity.restarts}
        self._resumed = {position for position in self._unstable if resumed[position]}
        self._looks_closely = bool(self._resumed) or self._digests is not None
        self._steps_until_stable = STABLE_STEPS * len(self._envs)
        self._failed: dict[int, int] = {}  # by position, the latest request that did
        self._retiring = environments.due_for_recycling
        # Until its reset, the learner may still read or render a finished episode.
        self._retires_at_reset = not self._same_step and len(self._envs) == 1 and self._kind is not Kind.BATCH

    def _in_turn(self, serve: Serve, word: int, positions: Sequence[int]) -> None:
        with self._parent.turn(Limit.STEPPING):
            serve(word, positions)

    def _check(self, word: int, positions: Sequence[int]) -> None:
        """The last look at new results."""
        if not self._clean[word & SLOT]():
            self._look_for_nans(word, positions)
        if self._digests is not None:
            for place in self._own.places(word & SLOT, positions).tolist():
                self._digests[place] = self._table.result_digest(place)
        for position in self._resumed.intersection(positions) if self._resumed else ():
            self._call_stable(position)  # it has got past the step that crashed

    def _look_for_nans(self, word: int, positions: Sequence[int]) -> None:
        try:
            for position in positions:
                self._status[POSITION] = position
                self._nans.inspect(word & SLOT, self._envs[position], self._own.spans[position])
        except NaNError as error:
            self._parent.report(error)

    def _hand_over(self, word: int, positions: Sequence[int]) -> None:
        """What a request may want beside its results."""
        if word & LOAN:
            self._lend(word, positions)
        if word & FIRST_READY:
            now = time.monotonic_ns()
            for position in positions:
                self._arrivals[position] = now

    def _fail(self, error: BaseException, word: int) -> None:
        """After a bug of the running environment, its answer repeats its last good result."""
        position = self._status[POSITION]
        self._parent.report(error)
        env, self._failed[position] = self._envs[position], word
        self._recorders[position].spoil(word)
        self._ended[env] = 0
        if self._crashed[env] == word:
            self._crashed[env] = 0
        self._keep(word, [position])

    # Steps

    def _step(self, word: int, positions: Sequence[int]) -> None:
        status, slot, tally = self._status, word & SLOT, self._tally
        status[PHASE] = _STEP
        try:
            actions: Any = zip(positions, self._read_actions(positions))  # noqa: B905
        except BaseException as error:  # they cannot be unpickled
            for status[POSITION] in positions:
                self._fail(error, word)
            return
        self._clear(slot, positions)
        tally.until_timed -= 1
        if tally.until_timed <= 0:
            actions = tally.timed(actions, self._stand_ins)
        while True:
            try:
                if (last_step := self._driver.step(actions, slot, self._stand_ins)) is None:
                    break
                self._end_episode(status[POSITION], word, last_step)
            except BaseException as error:
                self._fail(error, word)
                status[PHASE] = _STEP
        if self._looks_closely or not self._clean[slot]():
            self._check(word, positions)
        if self._unstable:
            self._steps_until_stable -= len(positions)
            for position in list(self._unstable) if self._steps_until_stable <= 0 else ():
                self._call_stable(position)
        if self._retiring and not self._retires_at_reset:
            self._cut_episodes(word, positions)
            self._retire()
        if type(positions) is range:
            tally.common[0] += 1
        else:
            tally.add_step_of(positions)
        if word & _EXTRAS:
            self._hand_over(word, positions)

    def _end_episode(self, position: int, word: int, last_step: list[Outcome]) -> None:
        shows_crash = False
        if not self._clean[word & SLOT]():
            self._look_for_nans(word, [position])
        if position in self.revived:
            shows_crash = CRASH_MARKER in last_step[0].info
            self._tally.add(position, tallies.STEPS, -1, word)
        else:
            self._count_episodes(position, 1)
        if self._same_step:
            self._save_last_step(position, word, last_step)  # before the reset, which may crash or reuse the arrays
            if not self._retiring:
                self._begin_episode(position, word & SLOT, self._autoreset(position), last_step)
        else:
            for row, outcome in zip(self._rows[position], last_step, strict=True):
                row.write_final_info(outcome.info)
            if self._next_step:
                self._stand_ins[position] = partial(self._step_by_reset, position)
        if shows_crash:
            self._crashed[self._envs[position]] = word

    def _count_episodes(self, position: int, count: int) -> None:
        if position in self._unstable:
            self._call_stable(position)
        count = self._tally.add(position, tallies.EPISODES, count, self._status[REQUEST])
        self._retiring |= self._environments.finish_episodes(position, count)

    def _save_last_step(self, position: int, word: int, last_step: list[Outcome]) -> None:
        self._ended[self._envs[position]] = 0
        for row, outcome in zip(self._rows[position], last_step, strict=True):
            row.write_final(outcome)
        self._ended[self._envs[position]] = word

    def _step_by_reset(self, position: int, slot: int) -> None:
        if self._retiring and self._retires_at_reset:
            self._retire()
        self._tally.add(position, tallies.STEPS, -1, self._status[REQUEST])
        self._begin_episode(position, slot, self._autoreset(position))

    def _autoreset(self, position: int) -> Beginning:
        self._status[PHASE] = _AUTORESET
        revived = self.revived.get(position)
        beginning = self._reset_env(position) if revived is None else revived.begin()
        self._status[PHASE] = _STEP
        return beginning

    def _reset_env(self, position: int, **arguments: Any) -> Beginning:
        beginning, seconds = self._recorders[position].reset(arguments)
        self._tally.add_reset(position, seconds)
        return beginning

    def _begin_episode(self, position: int, slot: int, beginning: Beginning, last_step: Sequence[Outcome] = ()) -> None:
        begin_episode(self._rows[position], slot, beginning, last_step)
        self._recorders[position].commit(self._status[REQUEST])
        self._stand_ins.pop(position, None)
        self.revived.pop(position, None)

    def _call_stable(self, position: int) -> None:
        self._unstable.remove(position)
        self._resumed.discard(position)
        self._parent.send(Stable(self._envs[position]))

    # Resets and copies

    def _reset(self, word: int, positions: Sequence[int]) -> None:
        if self._retiring and self._retires_at_reset:
            self._retire()
        self._status[PHASE] = Phase.RESET
        for position in positions:
            self._status[POSITION] = position
            try:
                self._reset_one(position, word)
            except BaseException as error:
                self._fail(error, word)
        self._check(word, positions)
        self._hand_over(word, positions)

    def _reset_one(self, position: int, word: int) -> None:
        env, good_slot = self._envs[position], 1 - (word & SLOT)
        (arguments,) = decode(self._table.mailboxes.read(self._table.request_box(0, env)))
        if arguments["seed"] is not None and word != self._identities[position].crashed_reset:
            self._environments.note_seed(position, arguments["seed"])
        elif position in self.revived:
            arguments["seed"] = self.revived[position].seed
        beginning = self._reset_env(position, **arguments)
        for row in self._rows[position]:
            if row.is_from_step(good_slot) and not row.is_done(good_slot) and row.info(good_slot):
                row.write_final_info(keys_so_far(row, good_slot))  # for a crash before the next step
        some, was_revived = any(first is None for first in beginning), position in self.revived
        if some:
            self._keep(word, [position])
        self._begin_episode(position, word & SLOT, beginning)
        self._crashed[env] = 0
        if some and was_revived:  # the other rows of this batch still have to be told of the crash
            self._stand_in_for(position, self._invent(position, word & SLOT), ever_reset=True)

    def _keep_or_renew(self, word: int, positions: Sequence[int]) -> None:
        if word & RENEW and not self._loaded:
            self._retire()
        self._loaded = False
        self._keep(word, positions)

    def _keep(self, word: int, positions: Sequence[int]) -> None:
        source, target = (self._own.places(slot & SLOT, positions) for slot in (~word, word))
        self._table.copy_in(target, self._table.copy_out(source))
        self._hand_over(word, positions)

    def _lend(self, word: int, positions: Sequence[int]) -> None:
        """A second copy, for the user to keep. Here all workers make it at once, where the trainer would be alone."""
        table, first = self._table, (word & SLOT) * self._table.rows
        for leaf, loans in table.loans.items():
            source = table.observations[leaf][first : first + table.rows]
            target = self._lent[loans[((word & LOAN) >> LOAN_SHIFT) - 1]].view(source.dtype).reshape(source.shape)
            for position in reversed(positions):  # the latest are still in the cache
                rows = slice(*table.first_rows[self._envs[position] : self._envs[position] + 2])
                target[rows] = source[rows]

    # From one life to the next

    def _cut_episodes(self, word: int, positions: Sequence[int]) -> None:
        """Leave each environment's real step for the successor to deliver, as the last of its episode."""
        slot = word & SLOT
        for position in positions:
            self._environments.save_statistics(position)
            rows = self._rows[position]
            saved = self._ended[self._envs[position]] == word and self._same_step
            stepped = any(row.is_from_step(slot) or row.is_done(slot) for row in rows)
            if stepped and not saved and self._failed.get(position) != word:
                outcomes = [row.read_last_step(slot) for row in rows]
                last_step = [each._replace(truncated=each.truncated or not each.terminated) for each in outcomes]
                self._save_last_step(position, word, last_step)

    def _retire(self) -> NoReturn:
        self._parent.send(Milestone.RETIRING)
        raise Leaving

    def _take_over(self, position: int, resumed: bool, crashed: bool) -> None:
        env, rows, loaded = self._envs[position], self._rows[position], self._identities[position].loaded
        good_slot = self._parent.requests.steps.answered.item(env) & SLOT
        if loaded is not None:
            for row, result in zip(rows, decode(loaded.results)[0], strict=True):
                row.write(good_slot, *result)
            self._crashed[env] = 0
        if not resumed:
            self._revive(position, crashed)
        elif self._next_step and self._kind is not Kind.BATCH and rows[0].is_done(good_slot):
            self._stand_ins[position] = partial(self._step_by_reset, position)

    def _revive(self, position: int, crashed: bool) -> None:
        env, counters = self._envs[position], self._parent.requests.steps
        asked, answered = counters.asked.item(env), counters.answered.item(env)
        good_slot, rows = answered & SLOT, self._rows[position]
        ever_reset = rows[0].was_written(good_slot)
        last_step = []
        if self._ended[env] == asked != answered:
            last_step = [real_last_step(row, crashed) for row in rows]
        elif ever_reset and not (self._next_step and all(row.is_done(good_slot) for row in rows)):
            last_step = self._invent(position, good_slot)
        self._stand_in_for(position, last_step, ever_reset)

    def _invent(self, position: int, good_slot: int) -> list[Outcome]:
        rows = self._rows[position]
        return [invented_last_step(row, good_slot, self._crash_reward, alone=len(rows) == 1) for row in rows]

    def _stand_in_for(self, position: int, last_step: list[Outcome], ever_reset: bool) -> None:
        reset, seed = partial(self._reset_env, position), self._identities[position].seed
        revived = self.revived[position] = Revived(reset, self._rows[position], seed, last_step, ever_reset)
        self._stand_ins[position] = revived.step if last_step else partial(self._step_by_reset, position)
