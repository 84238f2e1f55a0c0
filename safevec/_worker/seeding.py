"""The global random generators, for environments and policies that draw from them."""

import random
import sys

import numpy as np

from safevec._system.imports import when_imported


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


_torch_seed: list[int] = []


def seed_globals_and_later_torch(seed: int) -> None:
    """If torch is imported only later, it is seeded then, before the code that imports it can do so."""
    seed_globals(seed)
    if not _torch_seed and "torch" not in sys.modules:
        when_imported("torch", lambda torch: torch.manual_seed(_torch_seed[0] % 2**64))
    _torch_seed[:] = [seed]
