"""Small environments for learners. They import no torch, so that their workers start quickly."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.envs import Gated


class Pictures(gymnasium.Env):
    """Shows random images, and rewards the action that matches the first pixel."""

    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = spaces.Discrete(2)

    def observe(self):
        self.picture = self.np_random.integers(0, 256, (36, 36, 1), np.uint8)
        return self.picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = float(action == self.picture.flat[0] % 2)
        ending = self.np_random.random()
        return self.observe(), reward, ending < 0.1, ending > 0.9, {}


class Levels(gymnasium.Wrapper):
    """Adds its level to each reward. A callback raises the level."""

    level = 0

    def next_level(self):
        self.level += 1

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward + self.level / 10, terminated, truncated, info


def cartpole():
    return Levels(gymnasium.make("CartPole-v1", max_episode_steps=15))


def pendulum():
    return Levels(gymnasium.make("Pendulum-v1", max_episode_steps=11))


class WaitsForTheOther(Gated):
    """Environment 0 makes its first step only once environment 1 has made seven."""

    def step(self, action):
        if self.here.index == 1 and self.steps == 7:
            self.gate.touch()
        return super().step(int(self.here.index == 0))
