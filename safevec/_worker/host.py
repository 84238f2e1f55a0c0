"""Builds a worker's environments and holds them."""

import dataclasses
import functools
import inspect
import os
import sys
import sysconfig
import warnings
from operator import attrgetter
from typing import Any

import gymnasium

from safevec._errors import BadTypeError, BadValueError
from safevec._system.blackbox import PHASE, POSITION
from safevec._system.process import Endpoints
from safevec._transport.codec import decode
from safevec._transport.messages import Build, Built, Description, Identity, Keepsakes, Phase
from safevec._worker import calls, keepsakes
from safevec._worker.context import EnvContext, PortLease, provide_contexts
from safevec._worker.outbox import Outbox
from safevec._worker.recycling import Recycler
from safevec._worker.seeding import seed_globals


class Host:
    """An environment's *position* counts within this worker; its *index* is the one that users know."""

    def __init__(self, endpoints: Endpoints, outbox: Outbox) -> None:
        self.words = endpoints.box.words
        self.envs: list[gymnasium.Env] = []
        self.contexts: list[EnvContext] = []
        self.first_index = 0
        self.recycler = Recycler(None, None, endpoints.tree_root)
        self._endpoints, self._outbox = endpoints, outbox

    def build(self, build: Build) -> Built:
        self.words[PHASE] = Phase.BUILD
        self.first_index = build.identities[0].env
        self.contexts = [self._context(identity, build) for identity in build.identities]
        provide_contexts(lambda: self.contexts[self.words[POSITION]])
        episodes = build.recycle_after and build.recycle_after * len(build.identities)
        self.recycler = Recycler(episodes, build.max_memory, self._endpoints.tree_root)
        (factories,) = decode(build.factories)
        built: set[int] = set()
        for position, (factory, identity) in enumerate(zip(factories, build.identities, strict=True)):
            self.words[POSITION] = position
            self._build_one(factory, identity, None if build.first_life else identity.seed)
            if id(self.envs[-1].unwrapped) in built:
                raise BadValueError(
                    f"the factory of environment {identity.env} returned the same object as another factory. "
                    "Create the environment inside the factory: `lambda: MyEnv()`, not `lambda: env`."
                )
            built.add(id(self.envs[-1].unwrapped))
        self._outbox.refresh()
        described = enumerate(self.envs if build.describe else (), self.first_index)
        stock = [name for name in sys.modules if name.startswith(("gymnasium.envs.", "numpy.random"))]
        return Built([_describe(env, index) for index, env in described], _source_files(), stock)

    def note_seed(self, position: int, seed: int) -> None:
        self.contexts[position] = dataclasses.replace(self.contexts[position], seed=seed)

    def _context(self, identity: Identity, build: Build) -> EnvContext:
        announce = functools.partial(self._endpoints.box.ports.__setitem__, identity.env - self.first_index)
        lease = PortLease(
            build.base_port, identity.port_search_start, build.ports_per_env, identity.previous_port, announce
        )
        return EnvContext(identity.env, identity.seed, identity.restarts, lease)

    def _build_one(self, factory: Any, identity: Identity, global_seed: int | None) -> None:
        had_torch = "torch" in sys.modules
        if global_seed is not None:
            seed_globals(global_seed)
        with keepsakes.resuming_monitor_files(identity.keepsakes):
            env = as_gymnasium(factory(), f"the factory of environment {identity.env}")
        self.envs.append(env)
        if global_seed is not None and not had_torch and "torch" in sys.modules:
            sys.modules["torch"].manual_seed(global_seed)
        for encoded in identity.replays:
            calls.perform(env, decode(encoded)[0])
        keepsakes.restore(env, identity.keepsakes)  # last, since they are newer than any that were set
        if (state := keepsakes.save(env)) is not None:
            self._outbox.post(Keepsakes(identity.env, state))


def as_gymnasium(env: Any, source: str) -> gymnasium.Env:
    if isinstance(env, gymnasium.Env):
        return env
    if not isinstance(env, getattr(sys.modules.get("gym"), "Env", ())):
        fix = "End it with `return env`." if env is None else "It must return one gymnasium.Env."
        raise BadTypeError(f"{source} returned {type(env).__name__}, not an environment. {fix}")
    try:
        import shimmy
    except ImportError:
        raise BadTypeError(
            f"{source} returned an old `gym` environment, which needs shimmy: pip install 'shimmy>=2.0'"
        ) from None
    warnings.warn(f"{source} returned an old `gym` environment; shimmy converts it", stacklevel=1)
    if "seed" in inspect.signature(attrgetter("unwrapped.reset")(env)).parameters:
        return shimmy.GymV26CompatibilityV0(env=env)
    return shimmy.GymV21CompatibilityV0(env=env)


def _describe(env: gymnasium.Env, index: int) -> Description:
    for name in ("observation_space", "action_space"):
        if not isinstance(space := getattr(env, name, None), gymnasium.Space):
            raise BadTypeError(f"environment {index}: its {name} is {space!r:.80}. Set it to one of gymnasium.spaces.")
    return Description(env.observation_space, env.action_space, dict(env.metadata), env.render_mode)


def _source_files() -> dict[str, int]:
    installed = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)) + os.sep)
    times = {}
    for module in list(sys.modules.values()):
        # Only plain modules are asked: a lazy one would load itself.
        path = vars(module).get("__file__") if type(module) is type(sys) else None
        if isinstance(path, str) and not path.startswith(installed) and "-packages" not in path:
            try:
                times[path] = os.stat(path).st_mtime_ns
            except OSError:
                continue
    return times
