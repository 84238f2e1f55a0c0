"""Plays a recording on a new environment, and says where that differs from what the learner saw."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from safevec._system.shared_file import SharedFile
from safevec._system.status import POSITION
from safevec._transport.codec import decode
from safevec._transport.messages import Autoreset, Call, Kind, StepPlan
from safevec._transport.recording import CALL, RESET, Action, Event, Shown, Start
from safevec._transport.records import RecordWriter
from safevec._transport.table import Table
from safevec._worker import generators, wrapper_state
from safevec._worker.access import perform
from safevec._worker.drivers import make_driver
from safevec._worker.kinds import kind_of
from safevec._worker.layers import all_layers
from safevec._worker.nans import Nans, TableWatch
from safevec._worker.returns import Conformer
from safevec._worker.rows import Outcome, OwnRows, begin_episode


class Player:
    """Results go to a table of its own, through the same driver as ever. ``plan`` is for this environment alone."""

    def __init__(
        self, env: Any, index: int, plan: StepPlan, parent: Any, note_seed: Callable[[int | None], None], nans: Nans
    ) -> None:
        self._env, self._index, self._plan, self._note_seed = env, index, plan, note_seed
        self._file = SharedFile.create("replay")
        table = self._table = Table(self._file, plan.table)
        writer = RecordWriter(table.records, parent.encoder.encode)
        self._own = OwnRows(table, range(1), writer, Conformer(plan.table.observations, parent))
        self._driver = make_driver([env], index, self._own, [0] * (POSITION + 1), plan, parent, nans)
        self._watch = TableWatch(nans, table, slice(0, table.rows))
        self._slot, self._ended = 0, False

    def close(self) -> None:
        self._file.close()

    def begin(self, start: Start) -> None:
        layers = all_layers(self._env)
        generators.restore(layers, start.generators)
        wrapper_state.set_attributes(layers, start.attributes)
        if start.global_generators is not None:
            generators.restore_globals(start.global_generators)
        self._note_seed(start.seed)
        self.reset(decode(start.arguments)[0] if isinstance(start.arguments, bytes) else start.arguments)

    def reset(self, arguments: dict[str, Any]) -> None:
        self._slot ^= 1
        if kind_of(self._env) is Kind.BATCH:  # it may leave some rows as they are
            self._table.copy_in(self._places(self._slot), self._table.copy_out(self._places(1 - self._slot)))
        self._begin_episode(arguments)

    def play(self, event: Event) -> str | None:
        """Gives what differs, if anything does."""
        kind, given, shown = event
        if kind == CALL:
            with suppress(Exception):  # the learner had it too
                self.call(given)
        elif kind == RESET:
            self.reset(decode(given)[0])
        else:
            self._step(given)
        return None if shown is None else self._difference(shown)

    def call(self, encoded: bytes) -> None:
        perform(self._env, Call.read(encoded))

    def shows(self, digests: bytes, of_rewards_too: bool = False) -> bool:
        places = self._places(self._slot).tolist()
        return digests == (self._table.result_digests if of_rewards_too else self._table.observation_digests)(places)

    def _step(self, action: Action) -> None:
        slot = self._slot = self._slot ^ 1
        if self._ended and self._plan.autoreset is Autoreset.NEXT_STEP:
            return self._begin_episode({})
        self._own.clear(slot, range(1))
        last_step = self._driver.step(iter([(0, self._unpack(action))]), slot, {})
        self._ended = last_step is not None
        self._look_for_nans()
        if last_step is not None and self._plan.autoreset is Autoreset.SAME_STEP:
            self._begin_episode({}, last_step)

    def _begin_episode(self, arguments: dict[str, Any], last_step: list[Outcome] | tuple[()] = ()) -> None:
        if arguments.get("seed") is not None:
            self._note_seed(arguments["seed"])
        begin_episode(self._own.by_env[0], self._slot, self._driver.reset(0, **arguments), last_step)
        self._ended = False
        self._look_for_nans()

    def _look_for_nans(self) -> None:
        if not self._watch.clean[self._slot]():
            self._watch.inspect(self._slot, self._index, slice(0, self._table.rows))

    def _unpack(self, action: Action) -> Any:
        plan, parts = self._plan.table, []
        for leaf, (dtype, content) in zip(plan.actions.leaves, action, strict=True):
            if dtype is None:
                parts.append(decode(content)[0])
            else:
                batch = np.frombuffer(content, dtype).reshape(plan.rows[0], *(leaf.shape or ())).copy()
                parts.append(batch if plan.grouped else batch[0])
        return plan.actions.join(parts)

    def _places(self, slot: int) -> np.ndarray:
        return self._own.places(slot, [0])

    def _difference(self, shown: Shown) -> str | None:
        (rewards, flags, digests), table = shown, self._table
        block = slice(self._slot * table.rows, (self._slot + 1) * table.rows)
        if table.rewards[block].tobytes() != rewards:
            for own, theirs in zip(table.rewards[block].tolist(), np.frombuffer(rewards).tolist(), strict=True):
                if own != theirs and not (math.isnan(own) and math.isnan(theirs)):
                    return f"the reward is {own!r}, and was {theirs!r}"
        if table.flags[block].tobytes() != flags:
            return "the episode ends otherwise"
        return None if not digests or self.shows(digests, of_rewards_too=True) else "the observation differs"
