"""Trainers on real simulators are killed at random moments, and end with the weights of one that never was."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

from tests.processes import wait_until
from tests.support import environ, run_python, write_script

pytestmark = [pytest.mark.simulators, pytest.mark.timeout(600)]

SCRIPT = """
import sys, zlib
import ale_py, torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from safevec import RunCheckpoint, make_vec_env

torch.set_num_threads(1)
kind, folder = sys.argv[1:]
options = {"seed": 0, "monitor_dir": folder, "vec_env_kwargs": {"n_workers": 1}}
if kind == "MuJoCo":
    venv = VecNormalize(make_vec_env("Hopper-v5", 4, **options))
    judge = VecNormalize(make_vec_env("Hopper-v5", 1, seed=9), training=False)
    callbacks = [EvalCallback(judge, eval_freq=300, n_eval_episodes=2, verbose=0)]
    model, steps = PPO("MlpPolicy", venv, n_steps=64, seed=0), 12000
else:
    venv = VecFrameStack(make_vec_env("ALE/Breakout-v5", 2, wrapper_class=AtariWrapper, **options), 4)
    callbacks = []
    model, steps = DQN("CnnPolicy", venv, buffer_size=400, learning_starts=50, batch_size=8, seed=0), 1200
if folder != "calm":
    callbacks.append(RunCheckpoint(folder + "/run", every_steps=steps // 30))
model.learn(steps, callbacks)
weights = b"".join(each.detach().numpy().tobytes() for each in model.policy.parameters())
print(zlib.crc32(weights), sorted(load_results(folder)["r"]), kind == "MuJoCo" and callbacks[0].last_mean_reward)
"""


@pytest.mark.parametrize("kind", ["MuJoCo", "Atari"])
def test_kills_between_saves_inside_one_and_by_a_scheduler(kind, tmp_path):
    script = write_script(tmp_path, SCRIPT)
    run = tmp_path / "killed" / "run"
    luck = random.Random(0)
    for way in ("at random", "inside a save", "by a scheduler", "at random"):
        before = set(run.glob("*.zip"))
        command = [sys.executable, script, kind, "killed"]
        with subprocess.Popen(command, cwd=tmp_path, env=environ(), start_new_session=True) as trainer:
            wait_until(lambda: set(run.glob("*.zip")) - before, 100)  # noqa: B023
            if way == "inside a save":
                deadline = time.monotonic() + 60
                while not (run / "unfinished.tmp").exists():  # A save is too short to be found by slower polling.
                    assert time.monotonic() < deadline
            else:
                time.sleep(luck.uniform(0, 0.5))  # This chooses the moment, and waits for nothing.
            os.killpg(trainer.pid, signal.SIGTERM if way == "by a scheduler" else signal.SIGKILL)
            assert trainer.wait(60) == (143 if way == "by a scheduler" else -9)
    continued = run_python(tmp_path, script, kind, "killed", timeout=250)
    assert continued.stdout == run_python(tmp_path, script, kind, "calm", timeout=250).stdout
    assert "going on from step" in continued.stderr
    assert "could not be" not in continued.stderr
