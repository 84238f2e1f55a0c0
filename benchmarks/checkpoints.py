"""What saving takes: ``python -m benchmarks.checkpoints``."""

import contextlib
import functools
import os
import tempfile
import time
import tracemalloc

import numpy as np

from benchmarks import workloads
from benchmarks.measuring import interleaved, print_table, ratio, shown, summary

FRAME = (84, 84, 4)
BUFFER_BYTES = 10**9


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def saving_a_run(rounds):
    from stable_baselines3 import DQN

    from safevec import RunCheckpoint, SafeSubprocVecEnv

    with tempfile.TemporaryDirectory() as folder, SafeSubprocVecEnv([lambda: workloads.Frames(FRAME)]) as venv:
        model = DQN("CnnPolicy", venv, buffer_size=BUFFER_BYTES // (2 * int(np.prod(FRAME))), learning_starts=10**9)
        buffer = model.replay_buffer
        buffer.observations[:] = buffer.next_observations[:] = 1
        buffer.full = True
        plain_files = []

        def write_the_buffer():
            """Write a new file, and keep the one before, as a checkpoint does."""
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                file.write(buffer.observations.data)
                file.write(buffer.next_observations.data)
                os.fsync(file.fileno())
            plain_files.append(file.name)
            if len(plain_files) > 2:
                os.remove(plain_files.pop(0))

        def save_the_run():
            model.learn(1, RunCheckpoint(os.path.join(folder, "run")), reset_num_timesteps=False)

        measures = {"a plain write of the buffer": write_the_buffer, "RunCheckpoint": save_the_run}
        times = interleaved({name: functools.partial(timed, each) for name, each in measures.items()}, rounds)
        tracemalloc.start()
        save_the_run()
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    seconds = {name: summary(own) for name, own in times.items()}
    plain = seconds["a plain write of the buffer"]
    lines = [[name, shown(own, ".2f"), shown(ratio(own, plain), ".2f")] for name, own in seconds.items()]
    print_table(f"DQN with a 1 GB buffer. A save allocates {megabytes:.0f} MB.", ["", "s", "ratio"], lines)
    return {**seconds, "megabytes": megabytes}


def state_times(rounds):
    from safevec import SafeVectorEnv

    with contextlib.ExitStack() as stack:
        measures = {}
        for count in (16, 64, 256):
            envs = stack.enter_context(SafeVectorEnv([workloads.cartpole] * count, n_workers=2))
            envs.reset(seed=0)
            for _ in range(500):
                envs.step(envs.action_space.sample())
            measures[count] = functools.partial(timed, envs.state_dict)
        times = {count: summary([1e3 * each for each in own]) for count, own in interleaved(measures, rounds).items()}
    print_table("state_dict() of CartPoles", ["environments", "ms"], [[n, shown(own)] for n, own in times.items()])
    return times


def measure(rounds=9):
    return {"run": saving_a_run(rounds), "state_dict_ms": state_times(rounds)}


if __name__ == "__main__":
    measure()
