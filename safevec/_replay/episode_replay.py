"""Brings one new environment to where a recorded one was. A successor and ``safevec reproduce`` both do it so."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from safevec._inheritance.carried import global_generators
from safevec._replay import outputs
from safevec._replay.player import Player
from safevec._replay.recording import CALL, Origin, Recording, Snapshot, Start
from safevec._replay.state import generators, watch
from safevec._replay.state.plain_data import Checksums
from safevec._replay.state.restoring import Restorer
from safevec._replay.state.snapshot import GENERATOR, LINK, Values
from safevec._replay.state.tracker import Entry, Tracker
from safevec._transport.codec import decode
from safevec._transport.messages import Build, Identity, StepPlan
from safevec._worker import wrapper_state
from safevec._worker.drivers.nans import Nans
from safevec._worker.environments import Environments, Recipe
from safevec._worker.layers import all_layers
from safevec._worker.parent import Outbox


class Next(NamedTuple):
    """The replay is about to play this."""

    steps: int  # So many steps will then have been played.
    is_call: bool


class Difference(NamedTuple):
    """The replay has given something other than what the learner saw."""

    text: str


def _checksums_of(env: Any) -> dict[Any, int]:
    return {path: found.checksum for path, found in Tracker(env, Checksums()).look(thoroughly=True).items()}


def recipe_for(identity: Identity, build: Build) -> Recipe:
    """Return how to build an environment: as the recorded one was built, if there is a recording."""
    recipe = Recipe.of(identity, build)
    if identity.handover is None:
        return recipe
    recording, loaded = identity.handover
    if loaded is not None:
        recipe = recipe._replace(loaded_wrapper_state=loaded.wrapper_state)
    if recording is None:
        return recipe
    # In a first process, only the worker's first environment was built straight after the seeding.
    recipe = recipe._replace(
        settings=recording.settings, look=_checksums_of, seeds_globals=identity.env == build.envs.start
    )
    if recording.start is None:
        return recipe
    seed, global_states = Start.read(recording.start).build
    return recipe._replace(seed=seed, global_states=global_states)


class EpisodeReplay:
    """Call ``begin``, and then go through ``events``. ``plan`` is for this environment alone."""

    def __init__(
        self, environments: Environments, local_index: int, tracker: Tracker, plan: StepPlan, outbox: Outbox, nans: Nans
    ) -> None:
        context = environments.contexts[local_index]
        self._env = environments.envs[local_index]
        self._tracker = tracker
        self._note_seed = partial(environments.note_seed, local_index)
        self.restorer = Restorer(tracker, environments.status_page.ports[: len(environments.envs)], context.restarts)
        if (before := environments.before_settings.get(local_index)) is not None:
            after = _checksums_of(self._env)
            self.restorer.set_by_the_user.update(path for path in after if after[path] != before.get(path))
        self.player = Player(self._env, context.index, plan, outbox, nans, self._note_seed)

    def close(self) -> None:
        """Let go of the player's table."""
        self.player.close()

    def repeat_first_reset(self, origin: Origin) -> None:
        """Make the predecessor's first reset, unseen, so that all that it sets up is this process's own."""
        with outputs.recording_no_video(self._env):
            self._reset_from(Start.read(origin.start), {})
        self.restorer.compare_baselines(self._tracker.note_first_reset(origin.start), origin.checksums)

    def begin(self, recording: Recording, start: Start, snapshot: Snapshot | None = None) -> Values:
        """Make the episode's reset, and return what the environment then holds. A checkpoint has a ``snapshot``."""
        origin = None if recording.origin is None else Origin(*recording.origin)
        if origin is None or start.is_first:
            self._reset_from(start, {})
            values = self._tracker.note_first_reset(recording.start or b"")
            self.restorer.compare_baselines(values, {} if origin is None else origin.checksums)
        else:
            self.repeat_first_reset(origin)
            if snapshot is not None and start.entries is None:
                self._put_best_guess(snapshot, start)
            self._reset_from(start, origin.checksums)
            values = self._tracker.look()
        self.restorer.name_unexplained(values)
        self.restorer.name_unrepeated(start.remade or {}, values)
        self.restorer.not_carried.update(dict.fromkeys(start.not_carried))
        return values

    def _put_best_guess(self, snapshot: Snapshot, start: Start) -> None:
        """What was not watched at the start has most likely been as it was at the checkpoint. The replay will show."""
        watched = {path for path, *_ in start.watched}
        entries = [entry for entry in map(Entry._make, snapshot.entries) if entry.role not in (GENERATOR, LINK)]
        self.restorer.put(entry for entry in entries if entry.path not in watched)

    def _reset_from(self, start: Start, baseline: dict[Any, int]) -> None:
        self.restorer.put(watch.entries_of(start.watched, baseline) if start.entries is None else start.entries)
        layers = all_layers(self._env)
        if start.generators_of_version_1 is not None:
            generators.restore_version_1(layers, start.generators_of_version_1)
        wrapper_state.set_attributes(layers, start.wrapper_attributes)
        if start.global_generators is not None:
            global_generators.restore(start.global_generators)
        self._note_seed(start.seed)
        self.player.reset(decode(start.arguments)[0] if isinstance(start.arguments, bytes) else start.arguments)

    def events(self, recording: Recording) -> Iterator[Next | Difference]:
        """Play all that followed the reset. The caller may stop at any item."""
        if recording.first_checksums and not self.player.has_result(recording.first_checksums):
            yield Difference("at the reset: the observation differs")
        steps = 0
        for event in recording.events:
            is_call = event[0] == CALL
            if not is_call:
                steps += 1
            yield Next(steps, is_call)
            if difference := self.player.play(event):
                yield Difference(f"at step {steps}: {difference}")
        if not self.player.has_observation(recording.last_checksums):
            yield Difference(f"by step {steps}: the observation differs")
