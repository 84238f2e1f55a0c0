"""Builds a worker's environments and holds them. ``safevec reproduce`` builds its environment here too."""

import copy
import dataclasses
import functools
import gc
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

from safevec._errors import BadValueError
from safevec._inheritance.carried import global_generators
from safevec._inheritance.own_modules import own_modules
from safevec._system.process.status import LOCAL_INDEX, StatusPage
from safevec._transport.messages import Build, Built, Call, Identity, Limit, WrapperState
from safevec._worker import wrapper_state
from safevec._worker.context import EnvContext, PortLease, provide_contexts
from safevec._worker.drivers.kinds import as_environment, as_object_for_pool, describe, describe_for_pool
from safevec._worker.layers import innermost, own_attribute, perform
from safevec._worker.parent import Outbox


class Recipe(NamedTuple):
    """How to build one environment. For a replay, it is how the recorded environment was built."""

    seed: int | None  # ``env_context()`` gives this while the factory runs.
    seeds_globals: bool  # If so, the global generators get that seed first.
    settings: Sequence[bytes]
    # The global generators get these states, if the factory drew from them.
    global_states: dict[str, Any] | None = None
    loaded_wrapper_state: bytes | None = None  # This is a checkpoint's.
    look: Callable[[Any], Any] | None = None  # This gets the new environment, before its settings are repeated.

    @classmethod
    def of(cls, identity: Identity, build: Build) -> "Recipe":
        """Return the recipe for an environment that starts anew. A first process was seeded when it was set up."""
        return cls(identity.seed, not build.first_life, identity.settings)


class Environments:
    """One worker's environments, by local index. It starts empty, so that those of a failed build can be closed."""

    def __init__(self, status_page: StatusPage, outbox: Outbox) -> None:
        self.status_page = status_page
        self.status = status_page.fields
        self.envs: list[Any] = []
        self.before_settings: dict[int, Any] = {}  # This has what ``Recipe.look`` returned, by local index.
        self.contexts: list[EnvContext] = []
        # This has each factory's seed, and the global generators' states before it ran if it drew from them.
        self.builds: list[tuple[int | None, dict[str, Any] | None]] = []
        self._outbox = outbox
        self._has_statistics: list[bool] = []
        self._episode_counters: list[Any] = []
        self._first_action_space: Any = None

    # Building

    def provide_contexts(self, build: Build) -> None:
        """Make ``env_context()`` answer for whichever environment is running."""
        for local_index, identity in enumerate(build.identities):
            announce = functools.partial(self.status_page.ports.__setitem__, local_index)
            lease = PortLease(
                build.base_port, identity.port_search_start, build.ports_per_env, identity.previous_port, announce
            )
            self.contexts.append(EnvContext(identity.env, identity.seed, identity.restarts, lease))
        provide_contexts(lambda: self.contexts[self.status[LOCAL_INDEX]])

    def build(
        self,
        factories: Sequence[Callable[[], Any]],
        recipes: Sequence[Recipe],
        build: Build,
        note_built: Callable[[int, Any], None] = lambda local_index, env: None,
    ) -> None:
        """Run the factories, and give each environment what a restart keeps."""
        wrapper_state.follow_videos(lambda: self._save_wrapper_state(self.status[LOCAL_INDEX]))
        cores: set[int] = set()
        for local_index, (factory, recipe, identity) in enumerate(
            zip(factories, recipes, build.identities, strict=True)
        ):
            self.status[LOCAL_INDEX] = local_index
            self._build_with_generators(factory, recipe, identity, build.for_pool)
            env = self.envs[-1]
            if Limit.STARTING in build.limits:
                _take_turns_at_first(env, functools.partial(self._outbox.turn, Limit.STARTING))
            if id(innermost(env)) in cores:
                raise BadValueError(
                    f"the factory of environment {identity.env} returned the same object as another factory. "
                    "Create the environment inside the factory: `lambda: MyEnv()`, not `lambda: env`."
                )
            cores.add(id(innermost(env)))
            if identity.env == 0 and len(factories) > 1 and build.describe and not build.for_pool:
                with suppress(Exception):  # A space that cannot be copied is reported when it is sent.
                    self._first_action_space = copy.deepcopy(describe(env, 0).action_space)
            note_built(local_index, env)
        self._outbox.encoder.refresh()

    def _build_with_generators(self, factory: Any, recipe: Recipe, identity: Identity, for_pool: bool) -> None:
        """A factory may draw its level from the seed or the global generators, so a replay needs both as they were."""
        local_index = len(self.envs)
        if recipe.seeds_globals and recipe.seed is not None:
            global_generators.seed_now_and_torch_later(recipe.seed)
        if recipe.global_states is not None:
            global_generators.restore(recipe.global_states)
        self.note_seed(local_index, recipe.seed)
        before = global_generators.save()
        self._build_one(factory, recipe, identity, for_pool)
        self.builds.append((recipe.seed, before if global_generators.have_changed_since(before) else None))
        self.note_seed(local_index, identity.seed)

    def _build_one(self, factory: Any, recipe: Recipe, identity: Identity, for_pool: bool) -> None:
        state = wrapper_state.State.read(identity.wrapper_state)
        with wrapper_state.appending_to_monitor_files(state):
            convert = as_object_for_pool if for_pool else as_environment
            env = convert(factory(), f"the factory of environment {identity.env}")
        self.envs.append(env)
        self._has_statistics.append(wrapper_state.has_statistics(env))
        self._episode_counters.append(wrapper_state.continue_count(env, identity.episode_count))
        if recipe.look is not None and recipe.settings:
            self.before_settings[len(self.envs) - 1] = recipe.look(env)
        for encoded in recipe.settings:
            self._repeat_setting(env, Call.read(encoded), identity)
        wrapper_state.restore(env, state)  # This comes after the settings, since it is newer than any of them.
        wrapper_state.restore(env, wrapper_state.State.read(recipe.loaded_wrapper_state), of_another_run=True)
        self._save_wrapper_state(len(self.envs) - 1)

    def _repeat_setting(self, env: Any, call: Call, identity: Identity) -> None:
        try:
            perform(env, call)
        except Exception as error:
            if not identity.was_loaded:
                raise
            # The code may have changed since the checkpoint, and then no restart would ever succeed.
            self._outbox.warn_once(
                f"setting {call.name}",
                f"environment {identity.env}: the checkpoint's call of {call.name!r} fails now ({error!r}), and is "
                "left out. Make that setting again.",
            )

    def built(self, build: Build) -> Built:
        """Return the message that tells the trainer of the build."""
        descriptions = []
        if build.describe:
            descriptions = list(map(describe_for_pool if build.for_pool else describe, self.envs, build.envs))
            # The trainer samples from this space. A neighbour that shares it may have seeded it again since.
            if self._first_action_space is not None and self._first_action_space == descriptions[0].action_space:
                descriptions[0] = descriptions[0]._replace(action_space=self._first_action_space)
        stock_modules = [name for name in sys.modules if name.startswith(("gymnasium.envs.", "numpy.random"))]
        return Built(descriptions, _source_files(), stock_modules)

    # Closing

    def close(self, local_index: int) -> None:
        """Close one environment."""
        self.status[LOCAL_INDEX] = local_index
        env = self.envs[local_index]
        if hasattr(env, "close"):  # A pool's factory may return any object.
            env.close()

    def release(self) -> None:
        """Let go of the closed environments, so that the files that they have left open are finished.

        The cycle collector, and the interpreter's exit, finalise objects in any order. They may close a file before
        the ``gzip`` or ``zipfile`` object around it has written its end. So all cycles of ours must go first.
        """
        self.before_settings.clear()
        self._episode_counters.clear()
        gc.collect()
        while self.envs:
            self.status[LOCAL_INDEX] = len(self.envs) - 1
            _remove_stand_ins(self.envs.pop())
        gc.collect()  # An environment may be in a cycle of its own, and its ``__del__`` is part of its close.

    # What a successor will need

    def note_seed(self, local_index: int, seed: int | None) -> None:
        """Change the seed that ``env_context()`` gives."""
        self.contexts[local_index] = dataclasses.replace(self.contexts[local_index], seed=seed)

    def save_after_episode(self, local_index: int) -> None:
        """Keep the wrappers' statistics and their count of episodes."""
        self.save_statistics(local_index)
        if (counter := self._episode_counters[local_index]) is not None:
            self.status_page.episodes[local_index] = counter.episode_count

    def save_statistics(self, local_index: int) -> None:
        """Send the trainer the wrappers' statistics, if there are any."""
        if self._has_statistics[local_index]:
            self._save_wrapper_state(local_index)

    def _save_wrapper_state(self, local_index: int) -> None:
        if local_index < len(self.envs) and (state := wrapper_state.save(self.envs[local_index])) is not None:
            encoded = b"".join(self._outbox.encoder.encode(tuple(state), "a wrapper's state"))
            self._outbox.send(WrapperState(self.contexts[local_index].index, encoded))


def _source_files() -> dict[str, int]:
    """Return when each of the user's modules last changed, so that the trainer can warn of an edit in mid-run."""
    times = {}
    for path in own_modules().values():
        with suppress(OSError):
            times[path] = os.stat(path).st_mtime_ns
    return times


# ``start_concurrency`` also covers each environment's first ``reset`` and ``render``, where graphics drivers make their
# contexts. The turn is kept in a global, so that an environment that holds a ``_FirstInTurn`` can still be pickled.
_turn: Callable[[], AbstractContextManager[None]] = nullcontext


class StandIn:
    """Replaces a method on one environment, and refers back to that. It is removed before the environment is freed."""


class _FirstInTurn(StandIn):
    """Waits for the worker's turn before the method's first call."""

    def __init__(self, method: Any) -> None:
        self._method = method
        self._was_called = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._was_called:
            return self._method(*args, **kwargs)
        self._was_called = True
        with _turn():
            return self._method(*args, **kwargs)


def _take_turns_at_first(env: Any, turn: Callable[[], AbstractContextManager[None]]) -> None:
    global _turn
    _turn = turn
    if not hasattr(env, "__dict__"):  # A pool's factory may return any object.
        return
    if hasattr(env, "reset"):
        vars(env)["reset"] = _FirstInTurn(env.reset)
    core = innermost(env)  # Wrappers such as ``RecordVideo`` call the innermost ``render`` by themselves.
    if hasattr(core, "render"):
        vars(core)["render"] = _FirstInTurn(core.render)


def _remove_stand_ins(env: Any) -> None:
    """Take the environment out of the reference cycles that safevec has put it in."""
    for layer, name in itertools.product((env, innermost(env)), ("reset", "step", "render")):
        if isinstance(own_attribute(layer, name), StandIn):
            del vars(layer)[name]
