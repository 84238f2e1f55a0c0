"""Steps per second: ``python -m benchmarks.throughput``."""

import argparse
import contextlib
import subprocess
import sys

from benchmarks.contender import CONTENDERS, CORES, ON_DEVICE, STEPPERS
from benchmarks.measuring import (
    PEERS,
    PEERS_PYTHON,
    add_baseline_option,
    baseline,
    print_against_baseline,
    print_table,
    race,
    ratio,
    shown,
)
from benchmarks.workloads import ENVPOOL_IDS

ROWS = ("cartpole:8", "cartpole:64", "halfcheetah:16", "pong:8", "frames:8", "straggler:16", "uneven:8")
BUSY_ROWS = ("cartpole:8", "halfcheetah:8", "frames:8")
BUSY_CONTENDERS = ("safevec", "safevec packed", "SubprocVecEnv")
# Each observation goes to the learner's device, and a policy may run there.
_LARGE, _FRAMES = (64, 16) if CORES >= 16 else (16, 8)
ROLLOUT_ROWS = tuple(
    f"{work}+{learner}:{count}"
    for work, count in (("halfcheetah", _LARGE), ("pong", _LARGE), ("frames", _FRAMES))
    for learner in ("delivery", "policy")
)


def contenders_for(work):
    work, _, learner = work.partition("+")
    if work == "straggler":
        return ["SafeVectorEnv first-ready", "SafeVectorEnv", "AsyncVectorEnv"]
    if work == "uneven":
        return ["safevec", "SubprocVecEnv"]
    if learner:
        packed = ["SafeVectorEnv packed", "SafeVectorEnv packed, first-ready"]
        names = [*packed, *ON_DEVICE, "AsyncVectorEnv", *PEERS, "ceiling"]
    else:
        names = [name for name in STEPPERS if "first-ready" not in name and "asynchronous" not in name]
    left_out = [name for name in PEERS if not PEERS_PYTHON.exists() or ("EnvPool" in name and work not in ENVPOOL_IDS)]
    return [name for name in names if name not in left_out]


@contextlib.contextmanager
def busy_cores():
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(CORES)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def measure(rows=ROWS, only=None, rounds=15, seconds=0.25, busy=False):
    results = {}
    for row in rows:
        work, count = row.split(":")
        with busy_cores() if busy else contextlib.nullcontext():
            figures = race({name: (name, work, count) for name in only or contenders_for(work)}, rounds, seconds)
        results[row] = figures
        report(f"{work} x {count}{', with a busy process on every core' if busy else ''}", figures)
    return results


def report(title, figures):
    references = ("SubprocVecEnv", "AsyncVectorEnv", "DummyVecEnv", "EnvPool", "EnvPool, asynchronous", "ceiling")
    peers = [name for name in references if name in figures]
    rows = [
        [
            name,
            shown(own["steps_per_s"]),
            *(f"{ratio(own['steps_per_s'], figures[peer]['steps_per_s'])['median']:.2f}" for peer in peers),
            f"{own['cpu_us']['median']:.1f}",
            f"{own['parent_us']['median']:.1f}",
            f"{own['megabytes']:.0f}",
        ]
        for name, own in figures.items()
    ]
    over = [f"/ {peer.removesuffix('VecEnv').removesuffix('VectorEnv')}" for peer in peers]
    print_table(title, ["", "steps/s (quartiles)", *over, "CPU us/step", "parent's", "PSS MB"], rows)
    print_against_baseline(title, {name: own["steps_per_s"] for name, own in figures.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help="such as cartpole:8 or halfcheetah+policy:16")
    parser.add_argument("--only", nargs="+", choices=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.25)
    parser.add_argument("--busy", action="store_true", help="with a busy process on every core")
    add_baseline_option(parser)
    arguments = vars(parser.parse_args())
    with baseline(arguments.pop("baseline")):
        measure(**arguments)
