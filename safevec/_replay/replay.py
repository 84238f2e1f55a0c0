"""Brings all of a successor's environments back to where the learner left them, before it serves any request."""

import pickle
import time
from contextlib import closing
from typing import Any

from safevec._inheritance.carried import global_generators
from safevec._replay import outputs
from safevec._replay.episode_replay import Difference, EpisodeReplay
from safevec._replay.recorder import GLOBALS
from safevec._replay.recording import (
    FirstReset,
    Handover,
    Origin,
    Path,
    Recording,
    Replayed,
    ReplayFailed,
    Snapshot,
    Start,
)
from safevec._replay.state.restoring import Restorer
from safevec._replay.state.snapshot import Values
from safevec._replay.state.tracker import Entry, Trackers
from safevec._system.process.status import CLOSING, LOCAL_INDEX, PHASE, TICKS
from safevec._transport.codec import decode
from safevec._transport.messages import Build, Phase, StepPlan
from safevec._worker.drivers.nans import Nans
from safevec._worker.environments import Environments
from safevec._worker.layers import all_layers
from safevec._worker.parent import Leaving, Parent
from safevec._worker.stepping.takeover import Succession

_SHARE_BEFORE_FORECAST = 0.2  # After this share of its time limit, a replay that is too slow is given up early.


def replay_all(
    environments: Environments, trackers: Trackers, parent: Parent, build: Build, plan: StepPlan
) -> Succession:
    """Play every handed-over episode. If one fails, retire: the next process then builds that environment afresh."""
    handovers = {local_index: each.handover for local_index, each in enumerate(build.identities) if each.handover}
    replays = _Replays(environments, trackers, parent, build, plan)
    # The oldest episode goes first, so that what neighbours share ends as the latest reset left it.
    order = sorted(handovers, key=lambda each: handovers[each].recording.began_at if handovers[each].recording else 0)
    failures = [failure for local_index in order if (failure := replays.play(local_index, handovers[local_index]))]
    if failures:
        for failure in failures:
            parent.send(failure)
        parent.retire()
    replays.finish()
    recordings = {local_index: each.recording for local_index, each in handovers.items() if each.recording}
    return Succession(
        resumed=set(recordings),
        already_reset={local_index for local_index, recording in recordings.items() if recording.start is not None},
        loaded_results={
            local_index: decode(each.loaded.results)[0] for local_index, each in handovers.items() if each.loaded
        },
    )


class _Replays:
    """Plays one environment after another, and then settles what they share.

    Neighbours took their steps in turn, and are replayed one by one. So if an earlier one changes something shared in
    its steps, such as the global generators, nobody can vouch for the outcome, and the user is told.
    """

    def __init__(
        self, environments: Environments, trackers: Trackers, parent: Parent, build: Build, plan: StepPlan
    ) -> None:
        self._environments = environments
        self._status = environments.status
        self._trackers = trackers
        self._parent = parent
        self._build = build
        self._plan = plan
        self._restorers: dict[int, Restorer] = {}
        self._snapshots: dict[int, Snapshot] = {}
        self._final_globals = global_generators.save()
        self._drew_in_steps: list[int] = []  # These environments drew from the global generators.
        self._shared_changes: dict[int, list[Entry]] = {}  # Their steps left these in shared objects.

    def play(self, local_index: int, handover: Handover) -> ReplayFailed | None:
        """Replay one environment, and return why that failed, if it did."""
        recording, loaded = handover
        env = self._environments.envs[local_index]
        index = self._build.envs[local_index]
        self._status[LOCAL_INDEX] = local_index
        self._status[TICKS] = 0
        self._status[PHASE] = Phase.REPLAY
        snapshot = None
        if loaded is not None and loaded.snapshot is not None:
            snapshot = Snapshot(*pickle.loads(loaded.snapshot))
            self._snapshots[local_index] = snapshot
            outputs.restore_files_of(all_layers(env), snapshot.monitor_files)
        tracker = self._trackers.each[local_index]
        nans = Nans("ignore", self._parent.warn_once)  # The learner has had these results already.
        replay = EpisodeReplay(self._environments, local_index, tracker, self._plan.for_one(index), self._parent, nans)
        self._restorers[local_index] = replay.restorer
        failure = None
        with closing(replay):
            if recording is not None and recording.start is not None:
                start = Start.read(recording.start)
                with outputs.counting_nothing_twice(env, start.monitor_sizes), outputs.sparing_videos(env):
                    failure = self._play_episode(replay, local_index, recording, start, snapshot)
            elif snapshot is not None and snapshot.origin is not None:
                # The episode is lost, but its counters need not be.
                replay.repeat_first_reset(Origin(*snapshot.origin))
        if failure is not None:
            outputs.silence(env)
        return failure

    def _play_episode(
        self, replay: EpisodeReplay, local_index: int, recording: Recording, start: Start, snapshot: Snapshot | None
    ) -> ReplayFailed | None:
        index = self._build.envs[local_index]
        # An exception in here counts as a crash. The replay is tried again, since a new simulator may not be up yet.
        values_at_start = replay.begin(recording, start, snapshot)
        globals_at_start = global_generators.save()
        failure = self._play_events(replay, index, recording)
        if failure is None and snapshot is not None and snapshot.remade:
            replay.restorer.name_unrepeated(snapshot.remade, self._trackers.each[local_index].look(thoroughly=True))
        self._trackers.use_globals |= start.uses_globals
        self._note_globals(local_index, start, globals_at_start)
        if len(self._build.envs) > 1 and snapshot is None:
            self._note_shared_changes(local_index, values_at_start)
        return failure

    def _play_events(self, replay: EpisodeReplay, index: int, recording: Recording) -> ReplayFailed | None:
        began = time.monotonic()
        limit = self._build.replay_seconds
        steps = recording.steps
        for item in replay.events(recording):
            if isinstance(item, Difference):
                return ReplayFailed(index, f"its replay differs {item.text}", differed=True)
            if self._status[CLOSING]:
                raise Leaving
            done = self._status[TICKS]
            spent = time.monotonic() - began
            is_too_slow = spent > _SHARE_BEFORE_FORECAST * limit and done > 2 and spent * steps > limit * done
            if spent > limit or is_too_slow:
                why = f"its replay of {steps} steps would take longer than start_timeout, {limit:g} s"
                return ReplayFailed(index, why, differed=False)
            self._status[TICKS] = item.steps
        return None

    def _note_globals(self, local_index: int, start: Start, after_reset: dict[str, Any]) -> None:
        if start.global_generators is None:
            return
        if global_generators.have_changed_since(start.global_generators) or not self._drew_in_steps:
            self._final_globals = global_generators.save()
        if global_generators.have_changed_since(after_reset):
            self._drew_in_steps.append(local_index)

    def _note_shared_changes(self, local_index: int, at_start: Values) -> None:
        tracker = self._trackers.each[local_index]
        values = tracker.look()
        moved = [
            path for path, found in values.items() if path not in at_start or at_start[path].checksum != found.checksum
        ]
        if shared := set[Path](self._trackers.shared_among(moved, values)):
            self._shared_changes[local_index] = [
                each for each in tracker.changes(values).entries if each.path in shared
            ]

    def finish(self) -> None:
        """Settle what is shared, and tell the trainer of each environment."""
        if self._snapshots:
            self._put_snapshots()
        else:
            self._settle_shared()
        for local_index, restorer in self._restorers.items():
            index = self._build.envs[local_index]
            tracker = self._trackers.each[local_index]
            tracker.not_carried.update(restorer.not_carried)  # What is lost stays lost, also for the next successor.
            if tracker.origin is not None:
                self._parent.send(FirstReset(index, tracker.origin))
            self._parent.send(Replayed(index, tuple(restorer.not_carried)))

    def _settle_shared(self) -> None:
        global_generators.restore(self._final_globals)
        *earlier, _ = self._restorers
        for local_index, restorer in self._restorers.items():
            entries = self._shared_changes.get(local_index, [])
            if entries:
                restorer.put(entries, keeps_equal_objects=True)
            names = [self._trackers.each[local_index].name_of(entry.path) for entry in entries]
            if local_index in self._drew_in_steps:
                names.append(GLOBALS)
            if local_index in earlier:
                restorer.not_carried.update({f"{name}, which neighbours in a worker share": None for name in names})

    def _put_snapshots(self) -> None:
        """Make each environment what it was at the checkpoint, also in all that its recording did not have."""
        for local_index, snapshot in self._snapshots.items():
            self._status[LOCAL_INDEX] = local_index
            restorer = self._restorers[local_index]
            restorer.put(snapshot.entries, keeps_equal_objects=True)
            restorer.not_carried.update(dict.fromkeys(snapshot.not_carried))
            self._trackers.use_globals |= GLOBALS in snapshot.shared
            if range(*snapshot.neighbours) != self._build.envs:
                changed = ", which neighbours in a worker share, and n_workers has changed"
                restorer.not_carried.update({f"{name}{changed}": None for name in snapshot.shared})
        global_generators.restore(self._snapshots[min(self._snapshots)].global_generators)
