"""One whole episode."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from safevec._public import Stored, public


@public
@dataclass(frozen=True, eq=False)
class Episode(Stored):
    """T steps. For Dict and Tuple spaces, ``observations`` and ``actions`` are dicts and tuples of arrays."""

    observations: Any
    """T + 1 of them: the reset's comes first."""
    actions: Any
    rewards: np.ndarray
    terminated: bool
    truncated: bool
    """By the environment, or by ``horizon``."""
    seed: int
    """The seed that was used. After a crash it is a derived one."""
    restarts: int
    """How many attempts at this episode crashed."""

    def __len__(self) -> int:
        return len(self.rewards)

    def returns(self, gamma: float) -> np.ndarray:
        """The discounted return from each step on."""
        returns, total = [], 0.0
        for reward in reversed(self.rewards.tolist()):
            total = reward + gamma * total
            returns.append(total)
        return np.array(returns[::-1], dtype=np.float64)
