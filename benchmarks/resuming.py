"""What ``on_crash="resume"`` costs a step, and what a resume takes: ``python -m benchmarks.resuming``."""

import contextlib
import functools
import logging
import os
import signal
import time

import numpy as np

from benchmarks import workloads
from benchmarks.contender import STEPPERS

STEPS_BEFORE_THE_KILL = (10, 100, 900)
RESUMING = "packed, on_crash=resume"
CONTENDERS = {RESUMING: functools.partial(STEPPERS["safevec packed"], on_crash="resume")}


def step_costs(rounds, seconds):
    from benchmarks.measuring import print_table, race, ratio, shown  # The peers' environment lacks what that needs.

    results = {}
    for row in ("cartpole:8", "cartpole:64", "halfcheetah:16", "pong:8"):
        figures = race({name: (name, *row.split(":")) for name in ("safevec packed", RESUMING)}, rounds, seconds)
        results[row] = ratio(figures[RESUMING]["steps_per_s"], figures["safevec packed"]["steps_per_s"])
    lines = [[row, shown(own, ".3f")] for row, own in results.items()]
    print_table("Packed steps per second with on_crash='resume' / those of the default", ["", "ratio"], lines)
    return results


def resume_times(rounds):
    from benchmarks.measuring import interleaved, print_table, shown, summary
    from safevec import SafeEnv

    def recovery(env, steps):
        for _ in range(100):  # for a spare to start and get warm
            env.reset(), time.sleep(0.01)
        for _ in range(steps):
            env.step(action)
        began = time.perf_counter()
        os.kill(env.pids[0], signal.SIGKILL)
        truncated = env.step(action)[3]
        seconds = time.perf_counter() - began
        assert truncated != env.crashes[-1].resumed
        return 1e3 * seconds

    action = np.zeros(6, np.float32)
    with contextlib.ExitStack() as stack:
        resumed, truncated = (
            stack.enter_context(SafeEnv(workloads.halfcheetah, on_crash=way, spares=1, max_consecutive_restarts=99))
            for way in ("resume", "truncate")
        )
        measures = {f"resumed after {n} steps": functools.partial(recovery, resumed, n) for n in STEPS_BEFORE_THE_KILL}
        measures["truncated"] = functools.partial(recovery, truncated, 10)
        times = {name: summary(own) for name, own in interleaved(measures, rounds).items()}
        assert all(report.resumed for report in resumed.crashes)
    lines = [[name, shown(own)] for name, own in times.items()]
    print_table("One HalfCheetah with a warm spare, from a kill to the next result", ["", "ms"], lines)
    return times


def measure(rounds=31, seconds=0.15):
    logging.disable(logging.WARNING)
    return {"speed": step_costs(rounds, seconds), "resume_ms": resume_times(7)}


if __name__ == "__main__":
    measure()
