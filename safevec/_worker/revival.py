"""A rebuilt environment, until the learner has seen the old episode end and a new one begin."""

from typing import Any

import gymnasium

from safevec._transport.messages import Revival


class Revived:
    """Stands in for ``step`` and ``reset``, so that a crash follows each autoreset mode's ordinary rules."""

    def __init__(self, env: gymnasium.Env, seed: int | None, revival: Revival) -> None:
        self.seed, self.ever_reset = seed, revival.ever_reset
        self._env, self._owed = env, revival.owed
        self._beginning: Any = None

    def step(self, action: Any) -> tuple[Any, ...]:
        """The old episode's last step. The action was meant for that episode, and is dropped."""
        assert self._owed is not None
        return self._owed[1:]

    def begin(self) -> Any:
        """The first reset. A call such as ``render`` may need it before the learner does."""
        if self._beginning is None:
            self._beginning = self._env.reset(seed=self.seed)
        return self._beginning

    def begin_again(self) -> None:
        """A call has changed the environment, and the next episode must start from that."""
        self._beginning = None
