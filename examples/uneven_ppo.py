"""Trains PPO on an environment with slow resets, in lockstep and at each copy's own pace, and plots both.

Usage: python examples/uneven_ppo.py [SEEDS]. It needs matplotlib, and takes about a minute for each seed.
"""

import sys
import time

import gymnasium
import numpy as np

STEPS = 40_000


class SlowResets(gymnasium.Wrapper):
    """Waits as the client of a simulator does: a little in each step, and much longer in each reset."""

    def reset(self, **arguments):
        time.sleep(0.05)
        return self.env.reset(**arguments)

    def step(self, action):
        time.sleep(0.002)
        return self.env.step(action)


def train(algorithm, seed):
    """Return the seconds and the mean return of recent episodes, after each rollout."""
    from safevec import make_vec_env

    curve = []
    with make_vec_env("CartPole-v1", n_envs=16, seed=seed, wrapper_class=SlowResets) as venv:
        model = algorithm("MlpPolicy", venv, n_steps=128, batch_size=256, learning_rate=1e-3, seed=seed, device="cpu")
        began = time.monotonic()
        while model.num_timesteps < STEPS:
            model.learn(1, reset_num_timesteps=False)  # This is one rollout and one update.
            curve.append((time.monotonic() - began, np.mean([episode["r"] for episode in model.ep_info_buffer])))
    return np.array(curve)


def main(seeds):
    import matplotlib.pyplot as plt
    import torch
    from stable_baselines3 import PPO

    from safevec import with_async_rollouts

    torch.set_num_threads(1)
    ways = {"lockstep": (PPO, "tab:gray"), "with_async_rollouts": (with_async_rollouts(PPO), "tab:blue")}
    for name, (algorithm, colour) in ways.items():
        curves = [train(algorithm, seed) for seed in range(seeds)]
        for seed, curve in enumerate(curves):
            plt.plot(*curve.T, color=colour, label=None if seed else name)
        seconds, returns = np.array([curve[-1] for curve in curves]).T
        print(f"{name}: mean return {returns.mean():.0f} (by seed: {returns.round()}) after {seconds.mean():.0f} s")
    plt.xlabel("seconds")
    plt.ylabel("mean return of the last 100 episodes")
    plt.title(f"{STEPS:,} steps of PPO on 16 CartPoles with slow resets")
    plt.legend()
    plt.savefig("uneven_ppo.png", dpi=110)
    print("The plot is in uneven_ppo.png.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
