"""The demo's environment, apart from the demo so that its workers need no torch."""

import ctypes
import faulthandler

import gymnasium
import numpy as np

from safevec import env_context


class Segfaults(gymnasium.Wrapper):
    """Segfaults in about one step in ``interval``."""

    def __init__(self, env: gymnasium.Env, interval: int, seed: int) -> None:
        super().__init__(env)
        here = env_context()
        steps = np.random.default_rng([seed, here.index, here.restarts]).geometric(1 / interval)
        # The count lies in native memory, like a real fault's cause. A plain number would be resumed with the episode.
        self._steps_left = ctypes.c_long(steps)

    def step(self, action: int) -> tuple:
        """Step the environment, unless the time for the segfault has come."""
        self._steps_left.value -= 1
        if self._steps_left.value == 0:
            faulthandler._sigsegv()  # type: ignore[attr-defined]  # This is a real one, on every system.
        return self.env.step(action)
