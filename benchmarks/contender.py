"""The libraries that are compared.

Each contender takes a workload, a count and a learner. It returns a function that runs for some seconds, and then gives
the number of steps and the time that they took.
"""

import functools
import multiprocessing
import os
import time

import numpy as np

from benchmarks import learners, workloads

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_TIME_TO_FINISH = 0.02


def repeat(step):
    def run(seconds):
        steps = 0
        began = time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            steps += step()
        return steps, elapsed

    return run


def lockstep(envs, act, count):
    observations = envs.reset()
    observations = observations[0] if isinstance(observations, tuple) else observations

    def step():
        nonlocal observations
        observations = envs.step(act(observations))[0]
        return count

    return repeat(step)


def first_ready(envs, act, count):
    envs.async_reset()

    def step():
        observations, *_, info = envs.recv()
        envs.send(act(observations), info["env_id"])
        return len(observations)

    return repeat(step)


def method_calls(envs, act, count):
    return repeat(lambda: len(envs.env_method("action_masks")))


def own_time(envs, act, count, streaming=False):
    """Begin a step, let it finish, and collect it. Only the time of this thread counts, and not its sleep."""
    actions = act(None)
    ids = np.arange(count)
    if streaming:
        envs.async_reset()
        begin = functools.partial(envs.send, actions, ids)
        collect = envs.recv
        collect()
    else:
        envs.reset()
        begin = functools.partial(envs.step_async, actions)
        collect = envs.step_wait

    def run(seconds):
        spent = 0.0
        steps = max(1, int(seconds / _TIME_TO_FINISH))
        for _ in range(steps):
            spent -= time.thread_time()
            begin()
            spent += time.thread_time()
            time.sleep(_TIME_TO_FINISH)
            spent -= time.thread_time()
            collect()
            spent += time.thread_time()
        return steps, spent

    return run


def sb3(kind, work, count, learner, drive=lockstep, **options):
    from stable_baselines3.common import vec_env

    import safevec

    cls = getattr(safevec if kind.startswith("Safe") else vec_env, kind)
    envs = cls(workloads.factories(work, count), **options)
    return drive(envs, learner(envs.action_space, count), count)


def gym(kind, work, count, learner, drive=lockstep, on_device=False, **options):
    import gymnasium

    import safevec

    cls = getattr(safevec if kind.startswith("Safe") else gymnasium.vector, kind)
    options |= {"batch_size": count // 2} if drive is first_ready else {}
    options |= {"device": learners.device()} if on_device else {}
    envs = cls(workloads.factories(work, count), **options)
    return drive(envs, learner(envs.single_action_space, options.get("batch_size", count)), count)


def envpool(work, count, learner, drive=lockstep):
    import envpool

    size = count // 2 if drive is first_ready else count
    envs = envpool.make_gymnasium(workloads.ENVPOOL_IDS[work], num_envs=count, batch_size=size, num_threads=CORES)
    return drive(envs, learner(workloads.factory(work)().action_space, size), count)


def pufferlib(work, count, learner):
    """It waits by spinning, and starves unless the trainer has a core of its own."""
    import pufferlib.emulation
    import pufferlib.vector

    workers = max(each for each in range(1, max(2, CORES)) if count % each == 0)
    make = functools.partial(pufferlib.emulation.GymnasiumPufferEnv, env_creator=workloads.factory(work))
    envs = pufferlib.vector.make(make, backend=pufferlib.vector.Multiprocessing, num_envs=count, num_workers=workers)
    return lockstep(envs, learner(envs.single_action_space, count), count)


def own_steps(work, count):
    envs = [workloads.factory(work)() for _ in range(count)]
    act = learners.ready_made(envs[0].action_space, count)
    for env in envs:
        env.reset()

    def step():
        for env, action in zip(envs, act(None), strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return count

    return step


def run_freely(work, count, pipe):
    step = own_steps(work, count)
    while True:
        pipe.send(repeat(step)(pipe.recv()))


def ceiling(work, count, learner):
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
    step = own_steps(work, count)
    turns = memoryview(shared).cast("B").cast("q")
    while True:
        while turns[core] == turns[-1]:
            os.sched_yield()
        step()
        turns[core] += 1


def bare_lockstep(work, count, learner):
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
    "SafeVectorEnv first-ready": functools.partial(gym, "SafeVectorEnv", drive=first_ready),
    "SafeVectorEnv packed, first-ready": functools.partial(gym, "SafeVectorEnv", n_workers="auto", drive=first_ready),
    "DummyVecEnv": functools.partial(sb3, "DummyVecEnv"),
    # fork steps as fast as the default, and lets 64 workers start in seconds.
    "SubprocVecEnv": functools.partial(sb3, "SubprocVecEnv", start_method="fork"),
    "AsyncVectorEnv": functools.partial(gym, "AsyncVectorEnv"),
    "EnvPool": envpool,
    "EnvPool, asynchronous": functools.partial(envpool, drive=first_ready),
    "PufferLib": pufferlib,
    "bare lockstep": bare_lockstep,
    "ceiling": ceiling,
}
CALLERS = {
    f"{name}, env_method": functools.partial(STEPPERS[name], drive=method_calls)
    for name in ("safevec", "safevec packed", "SubprocVecEnv")
}
ON_DEVICE = {
    f"{name}, device=": functools.partial(STEPPERS[name], on_device=True)
    for name in ("SafeVectorEnv packed", "SafeVectorEnv packed, first-ready")
}
_timed = functools.partial(gym, "SafeVectorEnv", drive=own_time, n_workers=2)
TIMED = {
    "SafeVectorEnv's own time": _timed,
    "SafeVectorEnv's own time, first-ready": functools.partial(
        _timed, drive=functools.partial(own_time, streaming=True)
    ),
    "SafeVectorEnv's own time, 32 workers": functools.partial(_timed, n_workers=32),
    "SafeSubprocVecEnv's own time": functools.partial(sb3, "SafeSubprocVecEnv", drive=own_time, n_workers=2),
}
CONTENDERS = {**STEPPERS, **CALLERS, **ON_DEVICE, **TIMED}
