"""Apart from the tests, whose imports would slow each worker's start."""

import numpy as np
from gymnasium import spaces

from tests.envs import Scripted

SPACE = spaces.Dict({"few": spaces.Box(-1, 1, (2,)), "many": spaces.Box(-1, 1, (600,)), "int": spaces.Discrete(2)})


def diverging(where, ends=False, in_reset=False):
    """The action 1 gives a NaN."""

    def observe(bad):
        leaves = {"few": np.full(2, np.inf, np.float32), "many": np.zeros(600, np.float32), "int": 0}
        if bad and where in leaves:
            leaves[where][-1] = np.nan
        return leaves

    def step(action):
        rewards = {"reward": np.nan, "vector": np.array([0, np.nan])}
        return observe(action), rewards.get(where, 0.0) if action else 0.0, bool(ends and action), False, {}

    return Scripted(step, lambda: (observe(in_reset), {}), SPACE)
