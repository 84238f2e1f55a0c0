"""What the recording costs a step, and what a resume takes: ``python -m benchmarks.resuming``."""

import contextlib
import functools
import logging
import os
import signal
import time

import numpy as np

from benchmarks import workloads
from benchmarks.contender import lockstep

STEPS_BEFORE_THE_KILL = (10, 100, 900)


class NoRecorder:
    def __init__(self, reset, position):
        self._reset = reset
        self._position = position

    def reset(self, arguments):
        return self._reset(self._position, **arguments), 0.0

    def commit(self, word):
        pass


def build_unrecorded(factory):
    """No option turns the recording off, so this reaches inside. The factory runs before the stepper is made."""
    from safevec._worker.stepping import stepper

    stepper.recorders = lambda own, table, reset: [NoRecorder(reset, at) for at in range(len(own.envs))]
    return factory()


def packed(work, count, learner, recorded=True, **options):
    from safevec import SafeSubprocVecEnv
    from safevec._replay.journal import Journal

    factory = workloads.factory(work)
    if not recorded:
        factory = functools.partial(build_unrecorded, factory)
        Journal.entry_of_all = lambda journal, word, operations: journal.page.clear()
    envs = SafeSubprocVecEnv([factory] * count, n_workers="auto", **options)
    return lockstep(envs, learner(envs.action_space, count), count)


CONTENDERS = {
    "unrecorded": functools.partial(packed, recorded=False),
    "recorded": packed,
    "recorded, on_nan=ignore": functools.partial(packed, on_nan="ignore"),
    "recorded, on_crash=resume": functools.partial(packed, on_crash="resume"),
}


def step_costs(rounds, seconds):
    from benchmarks.measuring import print_table, race, ratio, shown

    results = {}
    for row in ("cartpole:8", "cartpole:64", "halfcheetah:16", "pong:8"):
        figures = race({name: (name, *row.split(":")) for name in CONTENDERS}, rounds, seconds)
        results[row] = {
            name: ratio(own["steps_per_s"], figures["unrecorded"]["steps_per_s"])
            for name, own in figures.items()
            if name != "unrecorded"
        }
    lines = [[row, *(shown(each, ".3f") for each in own.values())] for row, own in results.items()]
    print_table("Packed steps per second / those with no recording", ["", *list(CONTENDERS)[1:]], lines)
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
