"""Growth with the number of environments and the size of observations: ``python -m benchmarks.scaling``."""

import functools
import time

from benchmarks import workloads
from benchmarks.measuring import interleaved, print_table, race, shown, summary

COUNTS = (8, 64, 256, 1024)
SIZES = (16, 1_000, 100_000, 1_000_000, 10_000_000)


def series(title, entries, rounds, seconds):
    figures = race(entries, rounds, seconds)
    for label, own in figures.items():
        own["batch_us"] = summary([1e6 * entries[label][2] / speed for speed in own["steps_per_s"]["values"]])
    rows = [
        [label, shown(own["batch_us"]), f"{own['parent_us']['median']:.2f}", f"{own['megabytes']:.0f}"]
        for label, own in figures.items()
    ]
    print_table(title, ["", "us for a step of all", "parent's us for each", "PSS MB"], rows)
    return figures


def method_calls(rounds):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    from safevec import SafeSubprocVecEnv

    def microseconds(venv):
        began = time.perf_counter()
        for _ in range(300):
            venv.env_method("action_masks")
        return (time.perf_counter() - began) / 300 * 1e6

    factories = [functools.partial(workloads.Frames, (4,))] * 8
    venvs = {
        "safevec": SafeSubprocVecEnv(factories),
        "safevec packed": SafeSubprocVecEnv(factories, n_workers="auto"),
        "SubprocVecEnv": SubprocVecEnv(factories, "fork"),
    }
    times = interleaved({name: functools.partial(microseconds, venv) for name, venv in venvs.items()}, rounds)
    for venv in venvs.values():
        venv.close()
    figures = {name: summary(own) for name, own in times.items()}
    print_table("env_method('action_masks') on 8", ["", "us"], [[name, shown(own)] for name, own in figures.items()])
    return figures


def measure(rounds=5, seconds=0.4):
    packed = "SafeVectorEnv packed"
    counts = {f"{count}": (packed, "cartpole", count) for count in COUNTS}
    sizes = {f"{size}": (packed, f"bytes-{size}", 8) for size in SIZES}
    return {
        "environments": series("CartPoles, packed", counts, rounds, seconds),
        "bytes": series("Bytes in an observation, x 8, packed", sizes, rounds, seconds),
        "env_method": method_calls(rounds),
    }


if __name__ == "__main__":
    measure()
