"""What an SB3 user runs: imports SB3, makes 8 CartPoles, perhaps trains. Prints its figures as JSON."""

import json
import os
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common import env_util, vec_env

import safevec
from benchmarks.measuring import family, pss_megabytes

MAKERS = {
    "safevec": lambda: safevec.make_vec_env("CartPole-v1", 8, seed=0),
    "safevec packed": lambda: safevec.make_vec_env("CartPole-v1", 8, seed=0, vec_env_kwargs={"n_workers": "auto"}),
    "SubprocVecEnv": lambda: env_util.make_vec_env("CartPole-v1", 8, seed=0, vec_env_cls=vec_env.SubprocVecEnv),
    "DummyVecEnv": lambda: env_util.make_vec_env("CartPole-v1", 8, seed=0),
}

if __name__ == "__main__":
    name = sys.argv[1]
    steps = int(sys.argv[2])
    torch.set_num_threads(1)
    began = time.perf_counter()
    venv = MAKERS[name]()
    venv.reset()
    figures = {"start_s": time.perf_counter() - began}
    if steps:
        model = PPO("MlpPolicy", venv, n_steps=128, batch_size=256, learning_rate=1e-3, seed=0).learn(steps)
        figures.update(learn_s=time.perf_counter() - began, returns=[each["r"] for each in model.ep_info_buffer])
    figures["workers_mb"] = pss_megabytes(family(os.getpid())[1:])
    venv.close()
    print(json.dumps(figures))
