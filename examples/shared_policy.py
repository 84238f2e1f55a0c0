"""One PPO policy steers every agent of MPE's simple_spread, while its workers are killed now and then.

It needs `pip install 'mpe2>=1.2'`.
"""

import os
import signal

import numpy as np
import torch
from mpe2 import simple_spread_v4
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize

from safevec import SafeSubprocVecEnv


def make_env():
    return simple_spread_v4.parallel_env(N=2)


class Kills(BaseCallback):
    def _on_step(self):
        if self.n_calls % 900 == 0:
            os.kill(venv.pids[0], signal.SIGTERM)
        return True


def mean_return(act, episodes=12):
    venv.seed(1000)
    observations = venv.reset()
    total = 0.0
    for _ in range(25 * episodes):
        observations, rewards, _, _ = venv.step(act(observations))
        total += rewards.mean()
    return total / episodes


torch.set_num_threads(1)
with SafeSubprocVecEnv([make_env] * 8, n_workers="auto") as venv:
    model = PPO("MlpPolicy", VecNormalize(venv, norm_obs=False), 1e-3, 100, 200, gamma=0.9, seed=0, device="cpu")
    model.learn(64_000, Kills())
    learned = mean_return(lambda observations: model.predict(observations, deterministic=True)[0])
    random = mean_return(lambda observations: np.random.randint(5, size=len(observations)))
    print(f"{len(venv.crashes)} crashes. An agent's return is {learned:.1f}, and {random:.1f} with random actions.")
