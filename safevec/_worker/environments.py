"""Builds a worker's environments and holds them."""

import dataclasses
import functools
import os
import pickle
import sys
from contextlib import suppress
from typing import Any

from safevec._errors import BadValueError
from safevec._system.modules import own_modules
from safevec._system.process import Endpoints
from safevec._system.status import PHASE, POSITION
from safevec._transport.messages import (
    Build,
    Built,
    Call,
    Differences,
    Factories,
    Identity,
    Limit,
    Phase,
    WrapperState,
)
from safevec._transport.recording import Start
from safevec._worker import generators, wrapper_state
from safevec._worker.access import perform
from safevec._worker.context import EnvContext, PortLease, provide_contexts
from safevec._worker.first_uses import take_turns_at_first
from safevec._worker.kinds import as_environment, describe, episodes_at_once
from safevec._worker.layers import innermost
from safevec._worker.parent import Parent
from safevec._worker.recycling import Recycler
from safevec._worker.seeding import seed_globals_and_later_torch
from safevec._worker.setup import apply_settings, sparing_files
from safevec._worker.values import Comparison


class Environments:
    """An environment's *position* counts within this worker; its *index* is the one that users know."""

    def __init__(self, endpoints: Endpoints, parent: Parent) -> None:
        self.status_page, self.status = endpoints.status, endpoints.status.words
        self.envs: list[Any] = []
        self.indices, self.due_for_recycling = range(0), False
        self.contexts: list[EnvContext] = []
        self.builds: list[tuple[Any, Any]] = []  # for each ``Start``
        self._has_state: list[bool] = []  # that changes from one episode to the next
        self._counters: list[Any] = []
        self._recycler = Recycler(None, None, endpoints.tree_root)
        self._tree_root, self._parent, self._arrays = endpoints.tree_root, parent, endpoints.files[2]

    def build(self, build: Build) -> Built:
        self.status[PHASE] = Phase.BUILD
        self.indices = range(build.identities[0].env, build.identities[-1].env + 1)
        self.contexts = [self._context(identity, build) for identity in build.identities]
        provide_contexts(lambda: self.contexts[self.status[POSITION]])
        with sparing_files(self._parent.setup):
            factories = self._load(build.factories)
            apply_settings(self._parent.setup)
        comparison = Comparison(build.values, lambda found: self._parent.send(Differences(found)))
        comparison.watch()
        wrapper_state.follow_videos(lambda: self._save_wrapper_state(self.status[POSITION]))
        built: set[int] = set()
        for position, (factory, identity) in enumerate(zip(factories, build.identities, strict=True)):
            self.status[POSITION] = position
            self._build_as_before(position, factory, identity, build.first_life)
            if Limit.STARTING in build.limits:
                take_turns_at_first(self.envs[-1], functools.partial(self._parent.turn, Limit.STARTING))
            if id(innermost(self.envs[-1])) in built:
                raise BadValueError(
                    f"the factory of environment {identity.env} returned the same object as another factory. "
                    "Create the environment inside the factory: `lambda: MyEnv()`, not `lambda: env`."
                )
            built.add(id(innermost(self.envs[-1])))
        episodes = build.recycle_after and build.recycle_after * sum(map(episodes_at_once, self.envs))
        episodes = episodes and episodes - sum(identity.episodes_of_life for identity in build.identities)
        self.due_for_recycling = episodes is not None and episodes <= 0
        self._recycler = Recycler(episodes, build.max_memory, self._tree_root)
        self._parent.encoder.refresh()
        described = enumerate(self.envs if build.describe else (), self.indices.start)
        stock = [name for name in sys.modules if name.startswith(("gymnasium.envs.", "numpy.random"))]
        descriptions = [describe(env, index) for index, env in described]
        return Built(descriptions, _source_files(), stock, comparison.after_build())

    def _build_as_before(self, position: int, factory: Any, identity: Identity, first_life: bool) -> None:
        """A factory may draw its level from the seed or the global generators, and a replay needs the same."""
        recording, seed, states = identity.recording, identity.seed, None
        if recording is not None and recording.start is not None:
            seed, states = Start.read(recording.start).build
        if seed is not None and not first_life and (recording is None or not position):
            seed_globals_and_later_torch(seed)
        if states is not None:
            generators.restore_globals(states)
        self.note_seed(position, seed)
        states = generators.save_globals()
        self._build_one(factory, identity)
        after = generators.save_globals()
        self.builds.append((seed, None if all(after[name] == own for name, own in states.items()) else states))
        self.note_seed(position, identity.seed)

    def _load(self, factories: Factories) -> list[Any]:
        """Large arrays stay in a file that all workers share, until one writes to them."""
        memory = memoryview(
            self._arrays.map_private(max(span.stop for span in factories.arrays)) if factories.arrays else b""
        )
        return pickle.loads(factories.pickled, buffers=[memory[span] for span in factories.arrays])

    def note_seed(self, position: int, seed: int | None) -> None:
        self.contexts[position] = dataclasses.replace(self.contexts[position], seed=seed)

    def finish_episodes(self, position: int, count: int = 1) -> bool:
        """True if the worker is now due for recycling."""
        self.save_statistics(position)
        if (counter := self._counters[position]) is not None:
            self.status_page.episodes[position] = counter.episode_count
        return self._recycler.due_after(count)

    def save_statistics(self, position: int) -> None:
        if self._has_state[position]:
            self._save_wrapper_state(position)

    def _save_wrapper_state(self, position: int) -> None:
        if position < len(self.envs) and (state := wrapper_state.save(self.envs[position])) is not None:
            encoded = b"".join(self._parent.encoder.encode(tuple(state), "a wrapper's state"))
            self._parent.send(WrapperState(self.indices[position], encoded))

    def _context(self, identity: Identity, build: Build) -> EnvContext:
        announce = functools.partial(self.status_page.ports.__setitem__, identity.env - self.indices.start)
        lease = PortLease(
            build.base_port, identity.port_search_start, build.ports_per_env, identity.previous_port, announce
        )
        return EnvContext(identity.env, identity.seed, identity.restarts, lease)

    def _build_one(self, factory: Any, identity: Identity) -> None:
        state = wrapper_state.State.read(identity.wrapper_state)
        with wrapper_state.resuming_monitor_files(state):
            env = as_environment(factory(), f"the factory of environment {identity.env}")
        self.envs.append(env)
        self._has_state.append(wrapper_state.changes(env))
        self._counters.append(wrapper_state.count_on(env, identity.episodes))
        for encoded in identity.replays if identity.recording is None else identity.recording.settings:
            perform(env, Call.read(encoded))
        wrapper_state.restore(env, state)  # last, since it is newer than any that was set
        if identity.loaded is not None:
            wrapper_state.restore(env, wrapper_state.State.read(identity.loaded.wrapper_state), of_another_run=True)
        self._save_wrapper_state(len(self.envs) - 1)


def _source_files() -> dict[str, int]:
    times = {}
    for path in own_modules().values():
        with suppress(OSError):
            times[path] = os.stat(path).st_mtime_ns
    return times
