"""The environments that are measured. Only numpy and Gymnasium are imported, as in a user's env module."""

import functools
import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Frames(gymnasium.Env):
    """Costs nothing itself, so that moving its observation is all that is measured."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(480, 640, 3)):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.frame = np.ones(shape, np.uint8)
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.frame, {}

    def step(self, action):
        self.steps += 1
        self.frame.flat[0] = self.steps
        return self.frame, 0.0, False, self.steps == 200, {}

    def action_masks(self):
        return np.ones(2, bool)


class Free(gymnasium.Env):
    """Costs next to nothing, with an observation and an info like HalfCheetah's."""

    observation_space = spaces.Box(-1, 1, (17,), np.float32)
    action_space = spaces.Box(-1, 1, (6,), np.float32)

    def __init__(self, chance_to_end=0.0):
        self.observation = np.zeros(17, np.float32)
        self.chance_to_end = chance_to_end

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        info = {"x": 1.0, "velocity": 2.0, "forward": 3.0, "control": 4.0}
        return self.observation, 0.0, random.random() < self.chance_to_end, False, info


class FreeWithText(Free):
    """Has a string in its info as well."""

    def step(self, action):
        info = {"x": 1.0, "velocity": 2.0, "forward": 3.0, "control": 4.0, "phase": "walking"}
        return self.observation, 0.0, random.random() < self.chance_to_end, False, info


class FreeWithDict(Free):
    """Observes a dict of three arrays."""

    observation_space = spaces.Dict({key: spaces.Box(-1, 1, (6,), np.float32) for key in ("arm", "goal", "object")})

    def __init__(self):
        super().__init__()
        self.observation = {key: np.zeros(6, np.float32) for key in self.observation_space}


class FreeWithChoice(Free):
    """Takes one of two actions."""

    action_space = spaces.Discrete(2)


class Uneven(gymnasium.Wrapper):
    """Waits 4 ms in each step and 300 ms in each reset. An episode ends with a chance of 1 in 64 at each step."""

    def __init__(self):
        super().__init__(Free(chance_to_end=1 / 64))

    def reset(self, **arguments):
        time.sleep(0.3)
        return self.env.reset(**arguments)

    def step(self, action):
        time.sleep(0.004)
        return self.env.step(action)


class Computing(gymnasium.Wrapper):
    """Keeps its core busy for a millisecond in each step."""

    def step(self, action):
        end = time.thread_time() + 0.001
        while time.thread_time() < end:
            pass
        return self.env.step(action)


class Stamped(gymnasium.Env):
    """Fills its frame with one number, which follows from the last, so that a torn or stale frame shows."""

    observation_space = spaces.Box(0, 2**31 - 1, (256, 256), np.int32)
    action_space = spaces.Discrete(2)
    LENGTH = 7

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frame = np.full((256, 256), 100 * self.np_random.integers(1, 10**7), np.int32)
        return self.frame, {}

    def step(self, action):
        self.frame += 1
        return self.frame, 1.0, bool(self.frame[0, 0] % 100 == self.LENGTH), False, {}


class Waiting(gymnasium.Wrapper):
    """Waits in some of its steps, as a simulator in another process makes its client do."""

    def __init__(self, env, seconds, chance):
        super().__init__(env)
        self.seconds = seconds
        self.chance = chance
        self.luck = np.random.default_rng()

    def step(self, action):
        if self.luck.random() < self.chance:
            time.sleep(self.seconds)
        return self.env.step(action)


def cartpole():
    return gymnasium.make("CartPole-v1")


def halfcheetah():
    return gymnasium.make("HalfCheetah-v5")


def pong():
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def mpe():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


def cartpole_pool(count):
    import envpool

    from safevec import env_context

    return envpool.make_gymnasium("CartPole-v1", num_envs=count, num_threads=1, seed=count * env_context().index)


def sumo():
    """Return a real traffic simulator, which starts a new SUMO process at each reset."""
    import os

    import sumo

    os.environ.setdefault("SUMO_HOME", sumo.SUMO_HOME)
    import sumo_rl

    files = os.path.join(os.path.dirname(sumo_rl.__file__), "nets", "single-intersection", "single-intersection")
    env = sumo_rl.SumoEnvironment(
        f"{files}.net.xml", f"{files}.rou.xml", single_agent=True, num_seconds=10**5, sumo_warnings=False
    )
    return EndsAtRandom(env)


class EndsAtRandom(gymnasium.Wrapper):
    """Ends an episode with a chance of 1 in 64 at each step, as a failed task would."""

    def step(self, action):
        observation, reward, _, truncated, _ = self.env.step(action)
        return observation, reward, random.random() < 1 / 64, truncated, {}


def straggler():
    return Waiting(cartpole(), 0.05, 1 / 50)


def waiting():
    return Waiting(cartpole(), 0.02, 1)


def brief():
    return Free(chance_to_end=0.1)


def computing():
    return Computing(cartpole())


ENVPOOL_IDS = {"cartpole": "CartPole-v1", "halfcheetah": "HalfCheetah-v5", "pong": "Pong-v5"}


def factory(name):
    if name.startswith("bytes-"):
        return functools.partial(Frames, (int(name.removeprefix("bytes-")),))
    functions = (cartpole, halfcheetah, pong, straggler, waiting, brief, sumo)
    classes = {"frames": Frames, "free": Free, "text": FreeWithText, "dict": FreeWithDict, "choice": FreeWithChoice}
    return {**classes, "slow-resets": Uneven, **{each.__name__: each for each in functions}}[name]


def factories(name, count):
    if name == "uneven":  # two slow ones, which an even spread of workers puts on one core
        return [computing if index in (0, 2) else cartpole for index in range(count)]
    return [factory(name)] * count
