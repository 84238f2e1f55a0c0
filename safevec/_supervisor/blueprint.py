"""All that is needed to start a worker, fixed at construction so that every life is built alike."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from safevec._backends.interface import Placement
from safevec._errors import BadTypeError, BadValueError
from safevec._inheritance.capture import capture
from safevec._inheritance.factories import PickledFactories
from safevec._inheritance.late_binding import warn_of_late_binding
from safevec._options import Options
from safevec._supervisor.history import EnvHistory
from safevec._system.affinity import homes
from safevec._system.host import portable
from safevec._system.spawn import Surroundings
from safevec._transport.codec import encode
from safevec._transport.messages import Build, Built, Limit, Setup
from safevec._transport.spin import may_spin
from safevec._worker.monitored import MonitoredFactory
from safevec._worker.script import refuse_if_rerunning

Factory = Callable[[], Any]
_EXAMPLE = "`lambda: gymnasium.make('CartPole-v1')`"


def checked_factories(env_fns: Any) -> list[Factory]:
    if isinstance(env_fns, str) or not isinstance(env_fns, Iterable):
        raise BadTypeError(f"env_fns must be a list of factories, such as `[make_env] * 8`, not {env_fns!r:.80}.")
    factories = list(env_fns)
    if not factories:
        raise BadValueError(f"env_fns is empty. Pass at least one factory, such as {_EXAMPLE}.")
    for index, factory in enumerate(factories):
        if not callable(factory) or (not isinstance(factory, type) and hasattr(type(factory), "step")):
            what = "an environment" if hasattr(factory, "step") else f"{factory!r:.80}"
            raise BadTypeError(
                f"environment {index}: got {what} in place of a factory. Each worker builds its own, so pass "
                f"a function that returns one: {_EXAMPLE}."
            )
    return factories


def _first_seed(factory: Factory, env: int, seed: int | None) -> int | None:
    """For the global generators of the worker whose first environment this is."""
    if seed is None and isinstance(factory, MonitoredFactory) and factory.seed is not None:
        return int(factory.seed) + factory.rank
    return None if seed is None else seed + env


class Blueprint:
    def __init__(
        self, factories: Sequence[Factory], groups: list[range], options: Options, limits: Mapping[Limit, int | None]
    ) -> None:
        refuse_if_rerunning()
        self.surroundings = Surroundings.capture()
        self.limits = {limit: most for limit, most in limits.items() if most is not None and most < len(groups)}
        self._options = options.plain()
        self._source_files: dict[tuple[int, str], int] = {}
        local = options.backend == "local"
        self.factories = PickledFactories(factories, groups, passes_descriptors=local and not portable())
        warn_of_late_binding(factories)
        self.placement = Placement(groups, len(groups), self.factories.descriptors)
        self.variables = [options.variables_for(worker) for worker in range(len(groups))]
        self.spins = local and may_spin(len(groups))
        self._homes = homes(len(groups)) if local else None
        self._seeds = [_first_seed(factories[envs.start], envs.start, options.seed) for envs in groups]
        self._early_imports = self.factories.modules
        inheritance, self.lost_settings = capture(options.rerun_main, options.inherit, same_machine=local)
        self._setup = Setup(self.placement.first_envs, inheritance, [], self.spins, None, None)
        self._began = time.time()
        self._arrays = dict(self.factories.take_arrays())

    def take_arrays(self) -> list[tuple[int, memoryview]]:
        """The factories' large ones. Recordings need them again."""
        arrays, self._arrays = self._arrays, self._arrays if self._options.recordings else {}
        return list(arrays.items())

    def stored(self, worker: int, env: int) -> dict[str, Any]:
        """How this environment is built, as plain data."""
        (pickled, spans), (rerun, *rest, _) = self.factories.by_worker[worker], self._setup.inheritance
        arrays, around = [bytes(self._arrays[span.start]) for span in spans], self.surroundings
        return {
            "factories": (pickled, arrays, env - self.placement.groups[worker].start),
            "inheritance": (tuple(rerun) if isinstance(rerun, tuple) else rerun, *rest),
            "python": sys.implementation.cache_tag,
            "surroundings": (around.directory, around.sys_path, around.argv, self.variables[worker]),
        }

    def setup(self, worker: int, later: bool) -> bytes:
        """A spare, whose index is -1, imports what the factories are known to need, without running them."""
        if not later:
            return encode(self._setup._replace(seed=self._seeds[worker]))
        early_imports = list(self._early_imports) if worker < 0 else []
        return encode(self._setup._replace(early_imports=early_imports, run_began=self._began))

    def build(self, worker: int, envs: Sequence[EnvHistory], describe: bool) -> bytes:
        options = self._options
        build = Build(
            worker,
            self.factories.by_worker[worker],
            self.lost_settings.values if describe else {},
            [env.identity() for env in envs],
            first_life=not envs[0].lives,
            after_crash=envs[0].crashed,
            describe=describe,
            base_port=options.base_port,
            ports_per_env=options.ports_per_env,
            recycle_after=options.recycle_after,
            max_memory=options.max_memory,
            replay_methods=frozenset(options.replay_methods),
            limits=frozenset(self.limits),
            home=None if self._homes is None else self._homes[worker],
            on_nan=options.on_nan,
            replay_seconds=options.start_timeout or math.inf,
        )
        return encode(build)

    def learn(self, worker: int, built: Built) -> list[tuple[str, int]]:
        """Note what a worker imported. Gives the files that have changed since its first life, with their times."""
        self._early_imports.update(dict.fromkeys(built.stock_modules))
        files = built.source_files.items()
        return [(path, when) for path, when in files if self._source_files.setdefault((worker, path), when) != when]
