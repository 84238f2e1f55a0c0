"""Plays the events of a recording on a new environment, and says where a result differs from what the learner saw."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from safevec._replay.recording import CALL, RESET, Action, Event, ExpectedResult
from safevec._system.memory.shared_file import SharedFile
from safevec._system.process.status import FIELD_COUNT
from safevec._transport.codec import decode
from safevec._transport.messages import Access, Call, StepPlan
from safevec._transport.table import Table
from safevec._worker.drivers.base import Driver, DriverSetup
from safevec._worker.drivers.kinds import make_driver
from safevec._worker.drivers.nans import Nans, TableWatch
from safevec._worker.drivers.rows import Beginning, Outcome, OwnRows
from safevec._worker.layers import has, perform
from safevec._worker.parent import Outbox
from safevec._worker.stepping.stepper import Stepper

_ONLY = range(1)  # The local indices of the one environment.


class _PlayedEpisodes:
    """The ``Episodes`` of a replay, which counts and records nothing."""

    def __init__(self, driver: Driver, watch: TableWatch) -> None:
        self._driver = driver
        self._watch = watch

    def finish(self, local_index: int, slot: int, last_step: list[Outcome]) -> bool:
        """See ``Episodes.finish``."""
        self._watch.check(slot, _ONLY)
        return True

    def autoreset(self, local_index: int) -> Beginning:
        """See ``Episodes.autoreset``."""
        return self._driver.reset(local_index)

    def begin(self, local_index: int) -> None:
        """See ``Episodes.begin``."""


class Player:
    """Steps one environment through the usual driver and stepper, into a private table.

    ``plan`` is for this environment alone. ``note_seed`` is told the seed of each reset that has one.
    """

    def __init__(
        self, env: Any, index: int, plan: StepPlan, outbox: Outbox, nans: Nans, note_seed: Callable[[int | None], None]
    ) -> None:
        self._env = env
        self._plan = plan.table
        self._note_seed = note_seed
        self._outbox = outbox
        self._file = SharedFile.create("replay")
        self._table = Table(self._file, plan.table)
        self._rows = OwnRows(self._table, _ONLY, outbox)
        status = [0] * FIELD_COUNT  # The real status page goes on saying that this is a replay.
        self._driver = make_driver(DriverSetup([env], index, self._rows, status, plan, outbox, nans))
        self._watch = TableWatch(nans, self._rows, index, status)
        self._stepper = Stepper(
            self._driver, self._rows, status, plan.autoreset, _PlayedEpisodes(self._driver, self._watch)
        )
        self._slot = 0

    def close(self) -> None:
        """Let go of the private table."""
        self._file.close()

    def play(self, event: Event) -> str | None:
        """Play one event. Return what differs from the expected result, if anything does."""
        kind, given, expected = event
        if kind == CALL:
            self._repeat_call(Call.read(given))
        elif kind == RESET:
            self.reset(decode(given)[0])
        else:
            self._step(given)
        return None if expected is None else self._difference(ExpectedResult(*expected))

    def _repeat_call(self, call: Call) -> None:
        try:
            perform(self._env, call)
        except Exception:  # The learner had this exception too, unless the code has changed since a checkpoint.
            if call.access in (Access.METHOD, Access.METHOD_OR_GET) and not has(self._env, call.name):
                self._outbox.warn_once(
                    f"setting {call.name}",
                    f"the recorded episode has a call of {call.name!r}, which the environment does not have. It is "
                    "left out, so later numbers may differ.",
                )

    def call(self, encoded: bytes) -> None:
        """Make a method call."""
        perform(self._env, Call.read(encoded))

    def reset(self, arguments: dict[str, Any]) -> None:
        """Reset the environment."""
        self._slot = 1 - self._slot
        if arguments.get("seed") is not None:
            self._note_seed(arguments["seed"])
        self._stepper.begin_episode(0, self._slot, self._driver.reset(0, **arguments))
        self._watch.check(self._slot, _ONLY)

    def _step(self, action: Action) -> None:
        self._slot = 1 - self._slot
        self._rows.clear(self._slot, _ONLY)
        self._stepper.step(iter([(0, self._unpack(action))]), self._slot)
        self._watch.check(self._slot, _ONLY)

    def _unpack(self, action: Action) -> Any:
        parts = []
        for leaf, (dtype, content) in zip(self._plan.actions.leaves, action, strict=True):
            if dtype is None:
                parts.append(decode(content)[0])
            else:
                batch = np.frombuffer(content, dtype).reshape(self._table.rows, *(leaf.shape or ())).copy()
                parts.append(batch if self._plan.grouped else batch[0])
        return self._plan.actions.join(parts)

    def has_result(self, checksums: bytes) -> bool:
        """Return whether the latest observations and vector rewards have these checksums."""
        return checksums == self._table.result_checksums(self._rows.result_rows(self._slot, _ONLY).tolist())

    def has_observation(self, checksums: bytes) -> bool:
        """Return whether the latest observations have these checksums."""
        return checksums == self._table.observation_checksums(self._rows.result_rows(self._slot, _ONLY).tolist())

    def _difference(self, expected: ExpectedResult) -> str | None:
        block = slice(self._slot * self._table.rows, (self._slot + 1) * self._table.rows)
        rewards = self._table.rewards[block]
        if rewards.tobytes() != expected.rewards:
            for own, theirs in zip(rewards.tolist(), np.frombuffer(expected.rewards).tolist(), strict=True):
                if own != theirs and not (math.isnan(own) and math.isnan(theirs)):
                    return f"the reward is {own!r}, and was {theirs!r}"
        if self._table.flags[block].tobytes() != expected.flags:
            return "the episode ends otherwise"
        if expected.checksums and not self.has_result(expected.checksums):
            return "the observation differs"
        return None
