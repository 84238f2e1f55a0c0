"""An SB3 trainer is killed, started again, and finishes its run as if nothing had happened."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO

from safevec import make_vec_env

ROUNDS = 6


def train(folder):
    """Goes on from the checkpoint in ``folder``, if there is one."""
    torch.set_num_threads(1)
    checkpoint = Path(folder, "checkpoint.pt")
    with make_vec_env("CartPole-v1", n_envs=4, seed=0) as venv:
        model = PPO("MlpPolicy", venv, n_steps=128, seed=0, device="cpu")
        done = 0
        if checkpoint.exists():
            saved = torch.load(checkpoint)
            done = saved["rounds"]
            model = PPO.load(Path(folder, f"model-{done}"), venv, force_reset=False, device="cpu")
            venv.load_state_dict(saved["envs"])
        for number in range(done + 1, ROUNDS + 1):
            torch.manual_seed(number), np.random.seed(number)  # the learner's own generators
            model.learn(512, reset_num_timesteps=False)
            model.save(Path(folder, f"model-{number}"))
            torch.save({"rounds": number, "envs": venv.state_dict()}, checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)  # so that a kill never leaves half of one
            print(number, flush=True)
    return list(model.policy.parameters())


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as interrupted, tempfile.TemporaryDirectory() as whole:
            with subprocess.Popen([sys.executable, __file__, interrupted], stdout=subprocess.PIPE) as trainer:
                next(line for line in trainer.stdout if int(line) == 3)
                trainer.kill()
            print("The trainer was killed after round 3. Starting it again, and then a run with no kill.")
            same = all(map(torch.equal, train(interrupted), train(whole)))
        print("They end with", "the same weights." if same else "different weights.")
