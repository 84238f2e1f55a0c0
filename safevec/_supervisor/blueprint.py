"""All that is needed to start a worker.

It is fixed at construction, so that a restart builds what the first start did.
"""

import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from safevec._backends.interface import Placement
from safevec._errors import BadTypeError, BadValueError
from safevec._inheritance.capture import capture
from safevec._inheritance.factories import PickledFactories
from safevec._inheritance.lost.edited_files import edited_module_warnings
from safevec._inheritance.lost.late_binding import warn_of_late_binding
from safevec._inheritance.plan import in_import_order
from safevec._inheritance.rerun.confinement import refuse_if_rerunning
from safevec._options import Options
from safevec._supervisor.policy import derive_seed
from safevec._supervisor.worker import SPARE
from safevec._system.affinity import homes
from safevec._system.host import portable
from safevec._system.process.as_child import next_child_identity
from safevec._system.process.spawn import Surroundings
from safevec._transport.codec import encode
from safevec._transport.messages import Build, Built, Identity, Limit, Setup
from safevec._transport.spin import may_spin
from safevec._worker.monitored import MonitoredFactory

Factory = Callable[[], Any]
_EXAMPLE = "`lambda: gymnasium.make('CartPole-v1')`"
_HASH_SEED = "PYTHONHASHSEED"


def checked_factories(env_fns: Any) -> list[Factory]:
    """Return the factories as a list, or raise an error for the usual mistakes."""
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
    """Return the seed for the global generators of the worker whose first environment this is."""
    if seed is None and isinstance(factory, MonitoredFactory) and factory.seed is not None:
        return int(factory.seed) + factory.rank
    return None if seed is None else seed + env


class Blueprint:
    """Makes the messages that a new process gets. ``groups`` has each worker's environments."""

    def __init__(
        self,
        factories: Sequence[Factory],
        groups: list[range],
        options: Options,
        limits: Mapping[Limit, int | None],
        for_pool: bool,
    ) -> None:
        refuse_if_rerunning()
        is_local = options.backend == "local"
        self.groups = groups
        self.surroundings = Surroundings.capture()
        self.limits = {limit: most for limit, most in limits.items() if most is not None and most < len(groups)}
        self.variables = [options.variables_for(worker) for worker in range(len(groups))]
        self.spins = is_local and may_spin(len(groups))
        self._factories = PickledFactories(factories, groups, passes_descriptors=is_local and not portable())
        captured = capture(options.rerun_main, options.inherit, self._factories, same_machine=is_local)
        self._factories.add_imports(captured.imports, captured.import_order)
        self._inheritance = captured.inheritance
        self.lost_settings = captured.lost_settings
        self.seed_check = captured.seed_check
        warn_of_late_binding(factories)
        self.placement = Placement(groups, len(groups), self._factories.descriptors)
        self._options = options.plain()
        self._for_pool = for_pool
        self._process_identities = [next_child_identity() for _ in groups]
        self._homes = homes(len(groups)) if is_local else None
        self._seeds = [_first_seed(factories[envs.start], envs.start, options.seed) for envs in groups]
        # Python hashes strings differently in each interpreter, and so a set of strings has another order. Workers
        # share one seed for that, or else they would differ from each other, and from the process that they replay.
        self.hash_seed = self.surroundings.environ.get(_HASH_SEED) or str(derive_seed(self._seeds[0] or 0, 0, 0))
        self._early_imports = dict.fromkeys(in_import_order(self._factories.imports(), captured.import_order))
        self._source_files: dict[tuple[int, str], int] = {}
        self._arrays = dict(self._factories.take_arrays())
        self._began = time.time()

    def with_hash_seed(self, variables: dict[str, str]) -> dict[str, str]:
        """Add the hash seed to a worker's environment variables, unless they have one."""
        return {_HASH_SEED: self.hash_seed, **variables}

    def adopt_hash_seed(self, hash_seed: str) -> bool:
        """Take on a checkpoint's hash seed, unless the user has set one. Return whether it has changed."""
        if self.surroundings.environ.get(_HASH_SEED) or hash_seed == self.hash_seed:
            return False
        self.hash_seed = hash_seed
        return True

    def take_arrays(self) -> list[tuple[int, memoryview]]:
        """Return the factories' large arrays by offset, and forget them unless recordings will need them."""
        arrays = list(self._arrays.items())
        if not self._options.recordings:
            self._arrays = {}
        return arrays

    def for_recording(self, worker: int, env: int) -> dict[str, Any]:
        """Return how this environment is built, as fields of a recording's file."""
        factories = self._factories.by_worker[worker]
        arrays = [bytes(self._arrays[span.start]) for span in factories.arrays]
        around = self.surroundings
        return {
            "factories": (factories.pickled, arrays, env - self.groups[worker].start),
            "imports": factories.imports,
            "inheritance": self._inheritance.plain(),
            "python": sys.implementation.cache_tag,
            "surroundings": (
                around.directory,
                around.sys_path,
                around.argv,
                self.with_hash_seed(self.variables[worker]),
            ),
        }

    def setup(self, worker: int, is_first: bool) -> bytes:
        """Return the encoded ``Setup``. A spare imports what the factories are known to need, but runs none."""
        setup = Setup(
            self.placement.first_envs,
            self._inheritance,
            early_imports=list(self._early_imports) if worker == SPARE else [],
            spin=self.spins,
            seed=self._seeds[worker] if is_first else None,
            run_began=None if is_first else self._began,
        )
        return encode(setup)

    def build(
        self, worker: int, identities: list[Identity], is_restart: bool, after_crash: bool, describe: bool
    ) -> bytes:
        """Return the encoded ``Build``."""
        options = self._options
        build = Build(
            worker=worker,
            factories=self._factories.by_worker[worker],
            identities=identities,
            base_port=options.base_port,
            ports_per_env=options.ports_per_env,
            on_nan=options.on_nan,
            first_life=not is_restart,
            after_crash=after_crash,
            for_pool=self._for_pool,
            describe=describe,
            trainers_values=self.lost_settings.values if describe else None,
            recycle_after=options.recycle_after,
            max_memory=options.max_memory,
            replay_methods=options.replay_methods,
            limits=frozenset(self.limits),
            home=None if self._homes is None else self._homes[worker],
            replay_seconds=options.start_timeout or math.inf,
            process_identity=self._process_identities[worker],
        )
        return encode(build)

    def warnings_of_edited_modules(self, built: Built) -> list[str]:
        """Compare the modules of a worker that has had its first start with those of the trainer."""
        return list(edited_module_warnings(self._inheritance.module_files, built.source_files))

    def note_imports(self, worker: int, built: Built) -> list[tuple[str, int]]:
        """Remember what a worker imported.

        Return the files that have changed since its first start, with their times.
        """
        self._early_imports.update(dict.fromkeys(built.stock_modules))
        files = built.source_files.items()
        return [(path, when) for path, when in files if self._source_files.setdefault((worker, path), when) != when]
