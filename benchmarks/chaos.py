"""Kills workers at random moments and checks every frame: ``python -m benchmarks.chaos``."""

import argparse
import contextlib
import gc
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.measuring import interleaved, print_table, ratio, shown, summary
from safevec import SafeVectorEnv

SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT, signal.SIGTERM)


def bad_frames(before, result):
    """A frame is whole, and follows the last one, or repeats it as the final frame of a crash."""
    frames, rewards, terminated, truncated, info = result
    bad = 0
    for env, frame in enumerate(frames):
        ended = terminated[env] or truncated[env]
        crashed = "safevec.crash" in info and info["safevec.crash"][env]
        stamp = before[env, 0, 0] + (not truncated[env])
        good = ((info["final_obs"][env] if ended else frame) == stamp).all()
        good &= terminated[env] == (stamp % 100 == workloads.Stamped.LENGTH) and (crashed or not truncated[env])
        good &= rewards[env] == (not truncated[env])
        good &= not ended or ((frame == frame[0, 0]).all() and frame[0, 0] % 100 == 0)
        bad += not good
    return bad


def footprint(envs):
    """The reports are kept on purpose, so they are dropped here before memory is read."""
    envs._supervisor.reporter.crashes[:] = [None] * len(envs.crashes)
    gc.collect()
    return np.array([psutil.Process().num_fds(), psutil.Process().memory_info().rss / 1e6])


def files():
    return {f"{folder}/{name}" for folder in ("/dev/shm", tempfile.gettempdir()) for name in os.listdir(folder)}


def survive(kills):
    luck = random.Random(0)
    files_before = files()
    seen = set()
    totals = {"frames": 0, "bad frames": 0}
    options = {"n_workers": 3, "spares": 2, "max_consecutive_restarts": 50, "autoreset_mode": "SameStep"}
    with SafeVectorEnv([workloads.Stamped] * 4, **options) as envs:
        frames = envs.reset(seed=0)[0]

        def step():
            nonlocal frames
            result = envs.step(np.zeros(4, int))
            totals["frames"] += 4
            totals["bad frames"] += bad_frames(frames, result)
            frames = result[0]

        def settled_footprint():
            while len(psutil.Process().children()) != 5:  # the workers and the spares
                step()
            return footprint(envs)

        for number in range(kills):
            if number == kills // 10:
                warm = settled_footprint()
            victim = luck.choice([pid for pid in envs.pids if pid])  # one that is still starting has none
            seen.update(filter(None, envs.pids))
            killer = threading.Timer(luck.uniform(0, 0.02), os.kill, (victim, luck.choice(SIGNALS)))
            killer.start()
            while victim in envs.pids:
                step()
            killer.join()
        growth = settled_footprint() - warm
        totals["kills survived"] = len(envs.crashes)
    return {
        **totals,
        "processes left": sum(map(psutil.pid_exists, seen)) + len(psutil.Process().children(recursive=True)),
        "files left": len(files() - files_before),
        "growth in descriptors": int(growth[0]),
        "growth in memory, MB": round(growth[1], 2),
    }


def recovery_times(rounds):
    def cold_start():
        began = time.perf_counter()
        with SafeVectorEnv([workloads.cartpole]) as envs:
            envs.reset()
            return 1e3 * (time.perf_counter() - began)

    def recovery(envs):
        """From the kill to the return of the step that holds the new episode's first observation."""
        until = time.monotonic() + 1  # for the spare to get warm
        while time.monotonic() < until:
            envs.step([0])
            time.sleep(0.01)
        began = time.perf_counter()
        os.kill(envs.pids[0], signal.SIGKILL)
        while "safevec.crash" not in envs.step([0])[4]:
            pass
        return 1e3 * (time.perf_counter() - began)

    with contextlib.ExitStack() as stack:
        warm, cold = (
            stack.enter_context(SafeVectorEnv([workloads.cartpole], spares=spares, autoreset_mode="SameStep"))
            for spares in (1, 0)
        )
        warm.reset(), cold.reset()
        measures = {
            "cold start": cold_start,
            "recovery, no spare": lambda: recovery(cold),
            "recovery, warm spare": lambda: recovery(warm),
        }
        return {name: summary(times) for name, times in interleaved(measures, rounds).items()}


def measure(kills=1000, rounds=9):
    logging.disable(logging.WARNING)
    outcome = survive(kills)
    times = recovery_times(rounds)
    print_table("Random kills", ["", ""], outcome.items())
    rows = [
        [name, shown(own, ".1f"), f"{ratio(own, times['cold start'])['median']:.3f}"] for name, own in times.items()
    ]
    print_table("One CartPole", ["", "ms", "/ cold start"], rows)
    return {"kills": outcome, "recovery_ms": times}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    outcome = measure(parser.parse_args().kills)["kills"]
    sys.exit(any(outcome[key] for key in ("bad frames", "processes left", "files left")))
