"""Seeds, saves and restores the global random generators of ``random``, numpy and torch."""

import random
import sys
from typing import Any

import numpy as np

from safevec._system.imports import when_imported

_END_OF_BLOCK = 624  # A seed leaves the Mersenne Twister at this position, and its first draw makes a new block.
_torch_seed: int | None = None  # torch gets this seed when it is imported.


def seed(value: int) -> None:
    """Seed all that are imported."""
    random.seed(value)
    np.random.seed(value % 2**32)
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(value % 2**64)
        # Until CUDA starts, this call queues the seed, and formats a stack trace for it. That is too slow to do for
        # each episode of a pool on a machine with no GPU.
        if torch.cuda.is_initialized() or torch.cuda.device_count():
            torch.cuda.manual_seed_all(value % 2**64)


def seed_now_and_torch_later(value: int) -> None:
    """Seed all generators. If torch is imported only later, it is seeded then, before the importing code goes on."""
    global _torch_seed
    seed(value)
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(value % 2**64)  # This seeds every kind of device.
    elif _torch_seed is None:
        when_imported("torch", lambda torch: torch.manual_seed((_torch_seed or 0) % 2**64))
    _torch_seed = value


def save() -> dict[str, Any]:
    """Return their states as plain data, which can be compared. Recordings keep this form."""
    numpy_state: Any = np.random.get_state(legacy=False)
    inner = numpy_state["state"]
    arrays = {name: (part.dtype.str, part.tobytes()) for name, part in inner.items() if hasattr(part, "dtype")}
    states = {"random": random.getstate(), "numpy": ({**numpy_state, "state": {**inner, **arrays}}, list(arrays))}
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def have_changed_since(states: dict[str, Any]) -> bool:
    """Return whether any generator in ``states`` has been drawn from or seeded since they were saved."""
    now = save()
    return any(now.get(name, state) != state for name, state in states.items())


def drawn_from_since(states: dict[str, Any]) -> list[str]:
    """Return which generators in ``states`` have changed since, apart from those that have only just been seeded."""
    now = save()
    return [name for name, state in states.items() if now[name] != state and not _is_just_seeded(name, now[name])]


def _is_just_seeded(name: str, state: Any) -> bool:
    if name == "torch":
        torch = sys.modules["torch"]
        return state == torch.Generator().manual_seed(torch.initial_seed()).get_state().numpy().tobytes()
    position = state[1][-1] if name == "random" else state[0]["state"].get("pos")
    return position == _END_OF_BLOCK


def restore(states: dict[str, Any]) -> None:
    """Put back what ``save`` returned."""
    random.setstate(states["random"])
    numpy_state, array_names = states["numpy"]
    inner = dict(numpy_state["state"])
    for name in array_names:
        dtype, content = inner[name]
        inner[name] = np.frombuffer(content, dtype)
    np.random.set_state({**numpy_state, "state": inner})
    if "torch" in states and (torch := sys.modules.get("torch")) is not None:
        torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))
