"""The global random generators, for environments and policies that draw from them."""

import random
import sys

import numpy as np


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch = sys.modules.get("torch")
    if torch is None:
        return
    if torch.cuda.is_initialized():
        torch.manual_seed(seed % 2**64)
    else:  # far quicker, which matters once an episode
        torch.default_generator.manual_seed(seed % 2**64)
