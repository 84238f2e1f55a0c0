"""Multi-agent and batched environments for the tests."""

import functools

import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from pettingzoo import ParallelEnv

from safevec import EnvContext
from tests.envs import Counter, Sampler


class Party(ParallelEnv):
    """``early`` leaves after two steps, ``late`` joins after one, and the rest run out of time.

    Each observes what a ``Counter`` does, plus its place, and is rewarded with its action.
    """

    metadata = {"name": "party"}  # noqa: RUF012
    possible_agents = ("stays", "early", "late")

    def __init__(self, *faults, length=4, mixed=False, placed=True):
        self.counter, self.mixed, self.level = Counter(*faults, length=length), mixed, 0
        if not placed:  # as its twin outside any worker is
            self.counter.here = EnvContext()

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (6 if self.mixed and agent == "late" else 5,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(9 if self.mixed and agent == "late" else 5)

    def observe(self, agents):
        whole = {agent: [*self.counter.observation, 1 + self.possible_agents.index(agent), 6] for agent in agents}
        return {agent: np.array(own[: self.observation_space(agent).shape[0]]) for agent, own in whole.items()}

    def reset(self, seed=None, options=None):
        self.counter.reset(seed=seed)
        self.agents = ["stays", "early"]
        return self.observe(self.agents), {agent: {"new": True} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        over, steps = self.counter.step(0)[2], self.counter.steps
        there = self.agents + ["late"] * (steps == 1)
        terminated = {agent: agent == "early" and steps == 2 for agent in there}
        self.agents = [agent for agent in there if not (terminated[agent] or over)]
        rewards = {agent: float(actions.get(agent, 0.5)) for agent in there}
        infos = {agent: {"steps": steps} for agent in there}
        return self.observe(there), rewards, terminated, dict.fromkeys(there, over), infos

    def state(self):
        return self.counter.observation.copy()

    def next_level(self):
        self.counter.visit("call")
        self.level += 1
        return self.level


class Informative(Sampler):
    """Its info has numbers, which come and go."""

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        result = observation, reward, terminated, truncated and not terminated  # SB3 cannot say both
        luck = self.np_random.random(3)
        info = {"count": 3, "flag": True, "inner": {"luck": luck}} if luck[0] < 0.6 else {"luck": luck[1]}
        return *result, info | ({"small": np.float32(2)} if luck[2] < 0.5 else {})


class Copying(Counter):
    """Gymnasium's own vectors need a final observation that the reset leaves alone."""

    def observe(self):
        return super().observe().copy()


def vector_of(makers, mode):
    if mode != "sb3":
        return SyncVectorEnv(makers, autoreset_mode=mode)
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv(makers)


def batch_of(env, rows, mode):
    return vector_of([env] * rows, mode)


def counters(*faults, rows=3, mode="NextStep"):
    """Row r has episodes of r + 2 steps. Only the last row has faults."""
    makers = [functools.partial(Copying, *faults * (row == rows - 1), length=row + 2) for row in range(rows)]
    return vector_of(makers, mode)


def pool_of(seed):
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=seed, num_threads=1)


def vector(action):
    return np.zeros(2, np.float32), np.arange(2.0) if action else 5.0, False, False, {}


class Vectors(SyncVectorEnv):
    def step(self, actions):
        observations, rewards, *rest = super().step(0 * actions)
        return observations, np.stack([rewards, actions], 1), *rest


def treasure(linear=False):
    import mo_gymnasium

    env = mo_gymnasium.make("deep-sea-treasure-v0")
    return mo_gymnasium.wrappers.LinearReward(env, np.array([1.0, 2.0])) if linear else env


def turn_based():
    from mpe2 import simple_v3

    return simple_v3.env()


def mpe():
    from mpe2.simple_spread.simple_spread import parallel_env  # whichever version this Python has

    return parallel_env(max_cycles=6)


def zombies():
    from pettingzoo.butterfly import knights_archers_zombies_v11

    return knights_archers_zombies_v11.parallel_env(spawn_delay=2, max_zombies=10)
