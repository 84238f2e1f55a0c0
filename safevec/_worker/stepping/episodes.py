"""What a worker does between two episodes: it counts, records, and gives a rebuilt environment its new seed."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any, Protocol

from safevec._system.process.status import PHASE, REQUEST
from safevec._transport import tallies
from safevec._transport.messages import CRASH_MARKER, Autoreset, Phase
from safevec._worker.drivers.base import Driver
from safevec._worker.drivers.nans import TableWatch
from safevec._worker.drivers.rows import Beginning, Outcome, OwnRows
from safevec._worker.environments import Environments
from safevec._worker.parent import Parent
from safevec._worker.progress import Recycler, Stability

# Storing an enum's member in the status page would cost more than the rest of a quick reset's bookkeeping.
_STEP, _AUTORESET = int(Phase.STEP), int(Phase.AUTORESET)


class Recorder(Protocol):
    """Records the start of each episode. ``_replay/recorder.py`` has the implementation."""

    def before_reset(self, local_index: int, arguments: dict[str, Any]) -> None:
        """Look at the environment as it is just before a reset."""

    def after_reset(self, local_index: int, beginning: Beginning) -> None:
        """Find out whether that reset began a new episode."""

    def commit(self, local_index: int, request: int) -> None:
        """Publish the start, since the episode's first result is in the table."""

    def invalidate(self, local_index: int, request: int) -> None:
        """Say that the episode cannot be replayed, since an exception has left it in an unknown state."""


class EpisodeCounter:
    """Tells all who need to know that an environment has finished episodes."""

    def __init__(
        self, environments: Environments, tally: tallies.Tally, stability: Stability, recycler: Recycler
    ) -> None:
        self._environments = environments
        self._status = environments.status
        self._tally = tally
        self._stability = stability
        self._recycler = recycler

    def count(self, local_index: int, episodes: int) -> None:
        """Count so many finished episodes of one environment."""
        self._stability.note_episode(local_index)
        new = self._tally.add_once(local_index, tallies.EPISODES, episodes, self._status[REQUEST])
        self._environments.save_after_episode(local_index)
        self._recycler.note_episodes(new)


@dataclass
class _Revived:
    """A rebuilt environment, until the learner has seen its old episode end and a new one begin."""

    seed: int | None
    was_ever_reset: bool  # This is about its predecessors.
    beginning: Beginning | None = None  # It has this if a call such as ``render`` needed the reset early.


class ServedEpisodes:
    """The ``Episodes`` of a worker that serves a learner. Every reset of its environments goes through here."""

    def __init__(
        self,
        environments: Environments,
        parent: Parent,
        driver: Driver,
        rows: OwnRows,
        autoreset: Autoreset,
        recorder: Recorder,
        watch: TableWatch,
        counter: EpisodeCounter,
        tally: tallies.Tally,
        recycler: Recycler,
    ) -> None:
        self._environments = environments
        self._status = environments.status
        self._parent = parent
        self._driver = driver
        self._crashed = rows.table.crashed[rows.envs.start : rows.envs.stop].data
        self._same_step = autoreset is Autoreset.SAME_STEP
        self._recorder = recorder
        self._watch = watch
        self._counter = counter
        self._tally = tally
        self._recycler = recycler
        self._revived: dict[int, _Revived] = {}
        # The learner may still read or render a finished episode, so a lone environment is recycled only at its reset.
        self.retires_at_reset = not self._same_step and len(rows.envs) == 1 and not driver.ends_own_episodes

    # What the stepper calls

    def finish(self, local_index: int, slot: int, last_step: list[Outcome]) -> bool:
        """See ``Episodes.finish``."""
        self._watch.check(slot, (local_index,))  # This must come before a reset overwrites the slot.
        if local_index in self._revived:  # The step was its predecessor's, or was invented.
            self._discount_step(local_index)
            if CRASH_MARKER in last_step[0].info:
                self._crashed[local_index] = self._status[REQUEST]
        else:
            self._counter.count(local_index, 1)
        return not self._recycler.is_due

    def autoreset(self, local_index: int) -> Beginning:
        """See ``Episodes.autoreset``."""
        if not self._same_step:  # Then this reset is all that the step does.
            self.retire_if_due()
            self._discount_step(local_index)
        self._status[PHASE] = _AUTORESET
        beginning = self._first_reset(local_index) if local_index in self._revived else self._reset(local_index, {})
        self._status[PHASE] = _STEP
        return beginning

    def begin(self, local_index: int) -> None:
        """See ``Episodes.begin``."""
        self._recorder.commit(local_index, self._status[REQUEST])
        self._revived.pop(local_index, None)

    # Resets that the learner asks for

    def retire_if_due(self) -> None:
        """Leave the coming reset to a fresh worker, if this one is to be recycled."""
        if self._recycler.is_due and self.retires_at_reset:
            self._parent.retire()

    def reset(self, local_index: int, arguments: dict[str, Any], seed_is_suspect: bool) -> Beginning:
        """Reset an environment. The seed is *suspect* if a predecessor crashed in this very reset."""
        if arguments["seed"] is not None and not seed_is_suspect:
            self._environments.note_seed(local_index, arguments["seed"])
        elif local_index in self._revived:
            arguments = {**arguments, "seed": self._revived[local_index].seed}
        beginning = self._reset(local_index, arguments)
        self._crashed[local_index] = 0
        return beginning

    def _reset(self, local_index: int, arguments: dict[str, Any]) -> Beginning:
        self._recorder.before_reset(local_index, arguments)
        began = perf_counter()
        beginning = self._driver.reset(local_index, **arguments)
        self._tally.add_reset(local_index, perf_counter() - began)
        self._recorder.after_reset(local_index, beginning)
        return beginning

    def _discount_step(self, local_index: int) -> None:
        """The server counts a step for every environment that it was asked of, and this one took none."""
        self._tally.add_once(local_index, tallies.STEPS, -1, self._status[REQUEST])

    # Rebuilt environments

    def revive(self, local_index: int, seed: int | None, was_ever_reset: bool) -> None:
        """Note that this environment is new, and that its first reset is to have ``seed``."""
        self._revived[local_index] = _Revived(seed, was_ever_reset)

    def is_revived(self, local_index: int) -> bool:
        """Return whether this environment has been rebuilt, and has not yet begun an episode."""
        return local_index in self._revived

    def _first_reset(self, local_index: int) -> Beginning:
        revived = self._revived[local_index]
        if revived.beginning is None:
            revived.beginning = self._reset(local_index, {"seed": revived.seed})
        return revived.beginning

    def before_read(self, local_index: int) -> None:
        """Reset a rebuilt environment early, since the learner believes it to be running, and wants to read it."""
        if local_index in self._revived and self._revived[local_index].was_ever_reset:
            self._status[PHASE] = Phase.RESET
            self._first_reset(local_index)

    def after_change(self, local_index: int) -> None:
        """Drop an early reset, since a call has changed the environment, and its episode must start from that."""
        if local_index in self._revived:
            self._revived[local_index].beginning = None
