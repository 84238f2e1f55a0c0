"""Rollouts at each environment's own pace, beside lockstep: ``python -m benchmarks.own_pace``.

Every contender has a small policy in the loop, and a turn is made of whole rollouts.
"""

import argparse
import functools
import multiprocessing

from benchmarks import workloads
from benchmarks.contender import repeat

STEPS = 256


def by_rollouts(run_one, count):
    """The first, short turns of a race only warm a contender up, and a whole rollout would take long."""

    def run(seconds):
        steps = STEPS if seconds >= 0.5 else 2

        def rollout():
            run_one(steps)
            return steps * count

        return repeat(rollout)(seconds)

    return run


def gymnasium_loop(kind, work, count, learner, at_own_pace=False, **options):
    import gymnasium

    import safevec

    envs = getattr(safevec if kind.startswith("Safe") else gymnasium.vector, kind)(
        workloads.factories(work, count), **options
    )
    act = learner(envs.single_action_space, count)
    observations, _ = envs.reset()

    def in_lockstep(steps):
        nonlocal observations
        for _ in range(steps):
            observations = envs.step(act(observations))[0]

    own_pace = functools.partial(getattr(envs, "rollout", print), lambda observations, index: act(observations))
    return by_rollouts(own_pace if at_own_pace else in_lockstep, count)


def step_alone(work, learner, pipe):
    env = workloads.factory(work)()
    act = learner(env.action_space, 1)
    observation, _ = env.reset()
    has_ended = False
    while True:
        for _ in range(pipe.recv()):
            action = act(observation[None])[0]
            if has_ended:  # As in Gymnasium's default mode, a reset takes the place of a step.
                observation, _ = env.reset()
                has_ended = False
            else:
                observation, _, terminated, truncated, _ = env.step(action)
                has_ended = terminated or truncated
        pipe.send(None)


def independent(work, count, learner):
    """Each process has one environment and its own policy, and they wait for each other only after a rollout."""
    import torch  # noqa: F401  (The forks then share it.)

    pipes = [multiprocessing.Pipe() for _ in range(count)]
    for _, theirs in pipes:
        multiprocessing.Process(target=step_alone, args=(work, learner, theirs), daemon=True).start()

    def rollout(steps):
        for ours, _ in pipes:
            ours.send(steps)
        for ours, _ in pipes:
            ours.recv()

    return by_rollouts(rollout, count)


def sb3_collection(kind, work, count, learner, at_own_pace=False, **options):
    from stable_baselines3 import PPO
    from stable_baselines3.common import vec_env

    import safevec

    venv = getattr(safevec if kind.startswith("Safe") else vec_env, kind)(workloads.factories(work, count), **options)
    model = (safevec.with_async_rollouts(PPO) if at_own_pace else PPO)("MlpPolicy", venv, n_steps=STEPS, device="cpu")
    _, callback = model._setup_learn(10**9)
    return by_rollouts(functools.partial(model.collect_rollouts, venv, callback, model.rollout_buffer), count)


_ours = functools.partial(gymnasium_loop, "SafeVectorEnv")
_ours_in_sb3 = functools.partial(sb3_collection, "SafeSubprocVecEnv")
CONTENDERS = {
    "rollout": functools.partial(_ours, at_own_pace=True),
    "rollout, packed": functools.partial(_ours, at_own_pace=True, n_workers="auto"),
    "lockstep, packed": functools.partial(_ours, n_workers="auto"),
    "AsyncVectorEnv's loop": functools.partial(gymnasium_loop, "AsyncVectorEnv"),
    "independent processes": independent,
    "with_async_rollouts": functools.partial(_ours_in_sb3, at_own_pace=True),
    "with_async_rollouts, packed": functools.partial(_ours_in_sb3, at_own_pace=True, n_workers="auto"),
    "PPO, packed": functools.partial(_ours_in_sb3, n_workers="auto"),
    "PPO on SubprocVecEnv": functools.partial(sb3_collection, "SubprocVecEnv", start_method="fork"),
}
# Each row has its number of rounds, and the pairs that are compared.
ROWS = {
    "slow-resets:16": (
        3,
        [
            ("rollout", "AsyncVectorEnv's loop"),
            ("rollout", "independent processes"),
            ("with_async_rollouts", "PPO on SubprocVecEnv"),
        ],
    ),
    "halfcheetah:16": (31, [("rollout, packed", "lockstep, packed"), ("with_async_rollouts, packed", "PPO, packed")]),
    "sumo:8": (3, [("rollout", "AsyncVectorEnv's loop")]),
}


def measure(rows=tuple(ROWS)):
    from benchmarks.measuring import print_table, race, ratio, shown  # The peers' environment lacks what that needs.

    results = {}
    for row in rows:
        rounds, pairs = ROWS[row]
        work, count = row.split(":")
        figures = race({name: (name, f"{work}+policy", count) for pair in pairs for name in pair}, rounds, 0.5)
        speeds = {name: own["steps_per_s"] for name, own in figures.items()}
        lines = [
            [
                ours,
                shown(speeds[ours]),
                theirs,
                shown(speeds[theirs]),
                shown(ratio(speeds[ours], speeds[theirs]), ".2f"),
            ]
            for ours, theirs in pairs
            if {ours, theirs} <= speeds.keys()
        ]
        print_table(f"{work} x {count}, {STEPS} steps", ["ours", "steps/s", "beside", "steps/s", "ratio"], lines)
        results[row] = speeds
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    measure(parser.parse_args().rows)
