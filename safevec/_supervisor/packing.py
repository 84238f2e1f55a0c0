"""How many workers there are, and which environments each holds."""

import itertools
import math

from safevec._backends.ray import cluster
from safevec._options import Options
from safevec._system.host import usable_cores
from safevec._system.interrupts import signals_held

# The busiest worker may get this much more to do, if that gives the trainer a core to itself.
_PRICE_OF_A_CORE = 1.25


def count_workers(options: Options) -> int | None:
    """Return the number that the user gave or, for ``"auto"``, as many as there is room for."""
    if options.n_workers != "auto":
        return options.n_workers
    with signals_held():
        return cluster.capacity(options) if options.backend == "ray" else usable_cores()


def pack(envs: int, options: Options) -> list[range]:
    """Return each worker's environments."""
    workers = min(count_workers(options) or envs, envs)
    if options.n_workers == "auto":
        workers = best_workers(envs, workers, shared_with_trainer=options.backend == "local")
    return partition(envs, workers)


def best_workers(envs: int, cores: int, shared_with_trainer: bool) -> int:
    """Return how many workers ``"auto"`` starts. A step of all takes as long as the busiest worker does."""
    load = math.ceil(envs / cores)
    if load <= 2:  # With 9 environments on 8 cores, seven workers would wait for the one with two, so 5 are started.
        return math.ceil(envs / load)
    if shared_with_trainer and cores > 1 and math.ceil(envs / (cores - 1)) <= _PRICE_OF_A_CORE * load:
        return cores - 1
    return cores


def partition(count: int, workers: int) -> list[range]:
    """Split ``count`` environments into runs whose lengths differ by one at most."""
    size, extra = divmod(count, workers)
    edges = [worker * size + min(worker, extra) for worker in range(workers + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]
