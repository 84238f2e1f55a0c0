"""How many workers there are, and which environments each holds."""

import itertools
import math

from safevec._backends import ray_cluster
from safevec._options import Options
from safevec._system.host import usable_cores
from safevec._system.interrupts import signals_held

_PRICE_OF_A_CORE = 1.25  # how much more the busiest worker may have to do, so that the trainer has a core to itself


def count_workers(options: Options) -> int | None:
    """For ``"auto"``, as many as there is room for."""
    if options.n_workers != "auto":
        return options.n_workers
    with signals_held():
        return ray_cluster.capacity(options) if options.backend == "ray" else usable_cores()


def pack(envs: int, options: Options) -> list[range]:
    workers = min(count_workers(options) or envs, envs)
    if options.n_workers == "auto":
        workers = best_workers(envs, workers, shared_with_trainer=options.backend == "local")
    return partition(envs, workers)


def best_workers(envs: int, cores: int, shared_with_trainer: bool) -> int:
    """A step of all takes as long as the busiest worker does."""
    load = math.ceil(envs / cores)
    if load <= 2:  # a worker with one environment would only wait for those with two
        return math.ceil(envs / load)
    if shared_with_trainer and cores > 1 and math.ceil(envs / (cores - 1)) <= _PRICE_OF_A_CORE * load:
        return cores - 1
    return cores


def partition(count: int, workers: int) -> list[range]:
    size, extra = divmod(count, workers)
    edges = [worker * size + min(worker, extra) for worker in range(workers + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]
