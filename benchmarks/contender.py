"""One library on one workload, in a process of its own. It runs when told to, and reports its steps."""

import functools
import itertools
import json
import multiprocessing
import os
import sys
import time

import numpy as np

from benchmarks import workloads

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def sample_actions(space, count):
    space.seed(0)
    return itertools.cycle([np.array([space.sample() for _ in range(count)]) for _ in range(61)])


def repeat(step):
    def run(seconds):
        steps, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            steps += step()
        return steps, elapsed

    return run


def lockstep(envs, space, count):
    actions = sample_actions(space, count)
    envs.reset()

    def step():
        envs.step(next(actions))
        return count

    return repeat(step)


def method_calls(envs, space, count):
    return repeat(lambda: len(envs.env_method("action_masks")))


def sb3(kind, work, count, drive=lockstep, **options):
    from stable_baselines3.common import vec_env

    import safevec

    cls = getattr(safevec if kind.startswith("Safe") else vec_env, kind)
    envs = cls([workloads.factory(work)] * count, **options)
    return drive(envs, envs.action_space, count)


def gym(kind, work, count, **options):
    import gymnasium

    import safevec

    cls = getattr(safevec if kind.startswith("Safe") else gymnasium.vector, kind)
    envs = cls([workloads.factory(work)] * count, **options)
    return lockstep(envs, envs.single_action_space, count)


def first_ready(work, count):
    import safevec

    envs = safevec.SafeVectorEnv([workloads.factory(work)] * count, batch_size=count // 2)
    actions = sample_actions(envs.single_action_space, count // 2)
    envs.async_reset()

    def step():
        envs.send(next(actions), envs.recv()[4]["env_id"])
        return count // 2

    return repeat(step)


def envpool(work, count):
    import envpool

    envs = envpool.make_gymnasium(workloads.ENVPOOL_IDS[work], num_envs=count, num_threads=CORES)
    return lockstep(envs, workloads.factory(work)().action_space, count)


def pufferlib(work, count):
    import pufferlib.emulation
    import pufferlib.vector

    make = functools.partial(pufferlib.emulation.GymnasiumPufferEnv, env_creator=workloads.factory(work))
    envs = pufferlib.vector.make(make, backend=pufferlib.vector.Multiprocessing, num_envs=count, num_workers=CORES)
    return lockstep(envs, envs.single_action_space, count)


def own_steps(work, count):
    envs = [workloads.factory(work)() for _ in range(count)]
    actions = sample_actions(envs[0].action_space, count)
    for env in envs:
        env.reset()

    def step():
        for env, action in zip(envs, next(actions), strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return count

    return step


def run_freely(work, count, pipe):
    step = own_steps(work, count)
    while True:
        pipe.send(repeat(step)(pipe.recv()))


def ceiling(work, count):
    """The same environments, stepping freely in one process for each core, with nothing sent."""
    workloads.factory(work)()  # a missing simulator fails here, and not where nobody would hear of it
    pipes = [multiprocessing.Pipe() for _ in range(CORES)]
    for _, theirs in pipes:
        multiprocessing.Process(target=run_freely, args=(work, count // CORES, theirs), daemon=True).start()

    def run(seconds):
        for ours, _ in pipes:
            ours.send(seconds)
        results = [ours.recv() for ours, _ in pipes]
        return sum(steps for steps, _ in results), max(elapsed for _, elapsed in results)

    return run


def follow(work, count, shared, core):
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[core]])
    step, turns = own_steps(work, count), memoryview(shared).cast("B").cast("q")
    while True:
        while turns[core] == turns[-1]:
            os.sched_yield()
        step()
        turns[core] += 1


def bare_lockstep(work, count):
    """The ceiling's processes, but a parent starts each step and waits for all. Still nothing is sent."""
    workloads.factory(work)()  # a missing simulator fails here, and not where nobody would hear of it
    shared = multiprocessing.RawArray("q", CORES + 1)
    for core in range(CORES):
        multiprocessing.Process(target=follow, args=(work, count // CORES, shared, core), daemon=True).start()
    turns = memoryview(shared).cast("B").cast("q")

    def step():
        turns[-1] += 1
        while min(turns) < turns[-1]:
            os.sched_yield()
        return count

    return repeat(step)


STEPPERS = {
    "safevec": functools.partial(sb3, "SafeSubprocVecEnv"),
    "safevec packed": functools.partial(sb3, "SafeSubprocVecEnv", n_workers="auto"),
    "safevec packed, copy=False": functools.partial(sb3, "SafeSubprocVecEnv", n_workers="auto", copy=False),
    "SafeVectorEnv": functools.partial(gym, "SafeVectorEnv"),
    "SafeVectorEnv packed": functools.partial(gym, "SafeVectorEnv", n_workers="auto"),
    "SafeVectorEnv first-ready": first_ready,
    "DummyVecEnv": functools.partial(sb3, "DummyVecEnv"),
    # fork steps as fast as the default, and lets 64 workers start in seconds.
    "SubprocVecEnv": functools.partial(sb3, "SubprocVecEnv", start_method="fork"),
    "AsyncVectorEnv": functools.partial(gym, "AsyncVectorEnv"),
    "EnvPool": envpool,
    "PufferLib": pufferlib,
    "bare lockstep": bare_lockstep,
    "ceiling": ceiling,
}
CALLERS = {
    f"{name}, env_method": functools.partial(STEPPERS[name], drive=method_calls)
    for name in ("safevec", "safevec packed", "SubprocVecEnv")
}
CONTENDERS = {**STEPPERS, **CALLERS}


def serve(name, work, count):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print banners
    run = CONTENDERS[name](work, int(count))
    for line in sys.stdin:
        cpu = time.process_time()
        steps, elapsed = run(float(line))
        print(json.dumps([steps, elapsed, time.process_time() - cpu]), file=answers)


if __name__ == "__main__":
    serve(*sys.argv[1:])
