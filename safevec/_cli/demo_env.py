"""The demo's environment, apart from the demo so that its workers need no torch."""

import faulthandler

import gymnasium
import numpy as np

from safevec import env_context


class Segfaults(gymnasium.Wrapper):
    """Segfaults in about one step in ``interval``."""

    def __init__(self, env: gymnasium.Env, interval: int, seed: int) -> None:
        super().__init__(env)
        here = env_context()
        self._steps_left = np.random.default_rng([seed, here.index, here.restarts]).geometric(1 / interval)

    def step(self, action: int) -> tuple:
        self._steps_left -= 1
        if self._steps_left == 0:
            faulthandler._sigsegv()  # type: ignore[attr-defined]  # a real one, on every system
        return self.env.step(action)
