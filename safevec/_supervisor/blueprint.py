"""All that is needed to start a worker, fixed at construction so that every life is built alike."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from safevec._backends.interface import Placement
from safevec._errors import BadTypeError, BadValueError
from safevec._inheritance.script import encode_registry, plan_script
from safevec._options import Options
from safevec._supervisor.history import EnvHistory
from safevec._system.affinity import home_cores
from safevec._system.spawn import Surroundings, as_if_spawning, spawning_reducers
from safevec._transport.codec import encode
from safevec._transport.messages import Build, Built, Limit, Setup
from safevec._transport.spin import may_spin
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


def partition(count: int, workers: int) -> list[range]:
    size, extra = divmod(count, workers)
    edges = [worker * size + min(worker, extra) for worker in range(workers + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


class Blueprint:
    def __init__(
        self, factories: Sequence[Factory], groups: list[range], options: Options, limits: Mapping[Limit, int | None]
    ) -> None:
        refuse_if_rerunning()
        self.surroundings = Surroundings.capture()
        self.limits = {limit: most for limit, most in limits.items() if most is not None and most < len(groups)}
        self._options = options.plain()
        self._early_imports: dict[str, None] = {}
        self._source_files: dict[tuple[int, str], int] = {}
        with as_if_spawning() as fds:
            self._encoded = self._encode_factories(factories, groups)
        self.placement = Placement(groups, len(groups), fds)
        self.variables = [options.variables_for(worker) for worker in range(len(groups))]
        self.spins = options.backend == "local" and may_spin(len(groups))
        self._homes = home_cores(len(groups)) if options.backend == "local" else None
        rerun, imports = plan_script(options.rerun_main)
        self._setup = Setup(self.placement.first_envs, rerun, imports, encode_registry(), [], self.spins)

    def setup(self, for_spare: bool) -> bytes:
        """A spare imports what the factories are known to need, without running them."""
        return encode(self._setup._replace(early_imports=list(self._early_imports) if for_spare else []))

    def build(self, worker: int, envs: Sequence[EnvHistory], describe: bool) -> bytes:
        options = self._options
        build = Build(
            worker,
            self._encoded[worker],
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
            home_core=None if self._homes is None else self._homes[worker],
        )
        return encode(build)

    def learn(self, worker: int, built: Built) -> list[tuple[str, int]]:
        """Note what a worker imported. Gives the files that have changed since its first life, with their times."""
        self._early_imports.update(dict.fromkeys(built.stock_modules))
        files = built.source_files.items()
        return [(path, time) for path, time in files if self._source_files.setdefault((worker, path), time) != time]

    def _encode_factories(self, factories: Sequence[Factory], groups: list[range]) -> list[bytes]:
        """One pickle for each worker, so that neighbours share what they would share in one process."""
        known: dict[tuple[int, ...], bytes] = {}
        keys = [tuple(id(factories[index]) for index in group) for group in groups]
        for key, group in zip(keys, groups, strict=True):
            if key not in known:
                known[key] = self._encode(factories, group)
        return [known[key] for key in keys]

    def _encode(self, factories: Sequence[Factory], group: range) -> bytes:
        try:
            own = [factories[index] for index in group]
            return encode(own, refresh=True, reducers=spawning_reducers(), modules=self._early_imports)
        except Exception as error:
            for index in group if len(group) > 1 else ():
                self._encode(factories, range(index, index + 1))
            raise BadTypeError(
                f"environment {group[0]}: its factory cannot be pickled ({error}). It captures something that "
                "lives only in this process, such as a running environment. Create that inside the factory: "
                "`lambda: MyEnv()`, not `lambda: env`."
            ) from error
