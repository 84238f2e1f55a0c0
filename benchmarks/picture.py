"""Draws the README's picture of PPO through segfaults: ``python -m benchmarks.picture docs/through-crashes.png``."""

import contextlib
import faulthandler
import logging
import sys

import gymnasium
import numpy as np

from safevec import env_context

STEPS = 60_000
STEPS_BETWEEN_SEGFAULTS = (3000, 12_000)  # These are the fewest and the most, for one environment.


class Segfaults(gymnasium.Wrapper):
    """Its first segfault comes at the same step whichever class runs it."""

    def __init__(self, env, index):
        super().__init__(env)
        luck = np.random.default_rng([index, env_context().restarts])
        self.steps_left = luck.integers(*STEPS_BETWEEN_SEGFAULTS)

    def step(self, action):
        self.steps_left -= 1
        if self.steps_left == 0:
            faulthandler._sigsegv()
        return self.env.step(action)


def train(vec_env_cls):
    """Return the steps and the mean return after each rollout, and the steps at which a worker had crashed."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.monitor import Monitor

    def make_env(index):
        return Segfaults(Monitor(gymnasium.make("CartPole-v1")), index)

    venv = vec_env_cls([lambda index=index: make_env(index) for index in range(4)])
    model = PPO("MlpPolicy", venv, n_steps=256, batch_size=256, learning_rate=1e-3, seed=1, device="cpu")
    curve = []
    crashes = []
    with contextlib.suppress(EOFError, ConnectionError):
        while model.num_timesteps < STEPS:
            model.learn(1, reset_num_timesteps=False)
            curve.append((model.num_timesteps, np.mean([episode["r"] for episode in model.ep_info_buffer])))
            crashes += [curve[-1]] * (len(getattr(venv, "crashes", ())) - len(crashes))
        venv.close()
    return np.array(curve), np.array(crashes)


def draw(path):
    import matplotlib.pyplot as plt
    import torch
    from stable_baselines3.common.vec_env import SubprocVecEnv

    from safevec import SafeSubprocVecEnv

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    ours, crashes = train(SafeSubprocVecEnv)
    stock, _ = train(SubprocVecEnv)
    _, axes = plt.subplots(figsize=(7, 2.9), layout="constrained")
    axes.plot(*ours.T, color="#2a6fb0", linewidth=2, label="SafeSubprocVecEnv")
    axes.plot(*crashes.T, "x", color="#2a6fb0", markersize=8, label="a segfault that it survives")
    axes.plot(*stock.T, color="#c8452c", linewidth=3, label="SubprocVecEnv")
    axes.plot(*stock[-1], "X", color="#c8452c", markersize=12)
    axes.annotate("EOFError: the run is over", stock[-1], (12, -14), textcoords="offset points", color="#c8452c")
    axes.set(
        xlabel="steps", ylabel="mean return", title="PPO on CartPoles that segfault now and then", ylim=(-10, None)
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    plt.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(sys.argv[1])
