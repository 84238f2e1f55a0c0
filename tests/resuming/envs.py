"""Environments that repeat, and ways to crash them that leave no trace in what they return."""

import os
import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces

from safevec import env_context
from tests.envs import strike


class Walk(gymnasium.Env):
    """Observes its place, its step and its level. ``source`` says where its noise comes from."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(10)

    def __init__(self, source="np_random", length=7, pause=0.0):
        self.source, self.length, self.pause, self.level = source, length, pause, 0
        self.engine = {"parts": [np.random.RandomState(env_context().index), random.Random(1)]}

    def noise(self):
        sources = {
            "np_random": lambda: self.np_random.random(),
            "own": lambda: sum(part.random() for part in self.engine["parts"]),
            "global": lambda: np.random.random() + random.random(),
            "entropy": lambda: os.urandom(4)[0] + time.perf_counter(),
        }
        return sources[self.source]()

    def observe(self):
        return np.array([self.place, self.steps, self.level])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.noise() + (options or {}).get("offset", 0), 0
        return self.observe(), {}

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        self.place, self.steps = self.place + action * self.noise() + self.level, self.steps + 1
        return self.observe(), self.place, self.steps == self.length, False, {"steps": self.steps}

    def next_level(self, but_not_in=None):
        assert env_context().index != but_not_in
        self.level += 1
        return self.level


class Strikes(gymnasium.Wrapper):
    """``plan`` has, for each life, the place and the visit at which it strikes, after the environment's own call."""

    def __init__(self, env, plan, kind="segfault", envs=(0,)):
        super().__init__(env)
        here = env_context()
        self.due = plan[here.restarts] if here.index in envs and here.restarts < len(plan) else None
        self.kind, self.visits = kind, {"step": 0, "reset": 0}

    def visit(self, place, result):
        self.visits[place] += 1
        if self.due == (place, self.visits[place]):
            strike(self.kind)
        return result

    def reset(self, **arguments):
        return self.visit("reset", self.env.reset(**arguments))

    def step(self, action):
        return self.visit("step", self.env.step(action))


class Fragile(Walk):
    """The action 9 strikes, in every life, if the place is past 2."""

    def __init__(self, kind="segfault", **settings):
        super().__init__(**settings)
        self.kind = kind

    def step(self, action):
        if action == 9 and self.place > 2:
            strike(self.kind)
        return super().step(action)


class Lives(gymnasium.Wrapper):
    """Ends an episode at every third step, and then goes on with no real reset."""

    over = True

    def reset(self, **arguments):
        return self.env.reset(**arguments) if self.over else (self.env.step(0)[0], {})

    def step(self, action):
        observation, reward, self.over, truncated, info = self.env.step(action)
        return observation, reward, self.over or info["steps"] % 3 == 0, truncated, info


class Crowd(Walk):
    """Its factory draws its level, and each reset brings another number of generators."""

    def __init__(self):
        super().__init__()
        self.level = np.random.random() if env_context().seed is None else random.random()

    def reset(self, **arguments):
        result = super().reset(**arguments)
        self.crowd = [np.random.default_rng(at) for at in range(self.np_random.integers(1, 6))]
        return result


class Aliasing(gymnasium.Wrapper):
    def reset(self, **arguments):
        result, self.luck = self.env.reset(**arguments), self.np_random
        return result


class Rebuilding(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        self.luck = self.luck if seed is None else np.random.default_rng(seed)
        self.env = Walk()
        return self.env.reset(seed=int(self.luck.integers(999)))


class Filmed(Walk):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"

    def render(self):
        return np.full((16, 16, 3), self.steps, np.uint8)


def normalised(name):
    wrappers = gymnasium.wrappers
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(gymnasium.make(name, max_episode_steps=9)))


def atari():
    import ale_py
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return AtariWrapper(gymnasium.make("ALE/Breakout-v5", frameskip=2))
