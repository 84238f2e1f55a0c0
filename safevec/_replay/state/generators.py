"""Saves and restores the random generators that an environment holds.

Atari's emulator and torch's optimisers count as generators here, since they too have their own way to give their state.
"""

import operator
import pickle
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from safevec._replay.state import plain_data
from safevec._system.imports import module_of, once_per_class

# With these attributes a ``Generator`` gives the same numbers, and also spawns the same children.
NUMPY_STATE = tuple(
    f"bit_generator.{name}"
    for name in ("state", "_seed_seq.entropy", "_seed_seq.spawn_key", "_seed_seq.n_children_spawned")
)


class Kind(NamedTuple):
    """How to handle one type of generator."""

    save: Callable[[Any], Any]
    restore: Callable[[Any, Any], object]
    make: Callable[[Any], Any] | None  # This returns a new generator that can take the given state.


def _save_generator(generator: np.random.Generator) -> tuple[Any, ...]:
    try:
        return operator.attrgetter(*NUMPY_STATE)(generator)
    except AttributeError:  # It was not seeded through a ``SeedSequence``.
        return generator.bit_generator.state, None, None, None


def _restore_generator(generator: Any, saved: tuple[Any, ...]) -> None:
    state, entropy, spawn_key, children = saved
    generator.bit_generator.state = state
    if entropy is not None and isinstance(sequence := generator.bit_generator._seed_seq, np.random.SeedSequence):
        _restore_sequence(sequence, {"entropy": entropy, "spawn_key": spawn_key, "n_children_spawned": children})


def _restore_sequence(sequence: Any, state: dict[str, Any]) -> None:
    sequence.__init__(**state)  # Its attributes are read-only, and others may hold this very object.


def _bits(state: dict[str, Any]) -> Any:
    return getattr(np.random, state["bit_generator"])()


def _restore_torch(generator: Any, state: bytes) -> None:
    import torch

    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _make_torch(state: bytes) -> Any:
    import torch

    return torch.Generator()


# The types go by name, so that no simulator is imported. Recordings keep these names.
KINDS = {
    "numpy.Generator": Kind(_save_generator, _restore_generator, lambda saved: np.random.Generator(_bits(saved[0]))),
    "numpy.RandomState": Kind(
        operator.methodcaller("get_state", legacy=False),
        lambda own, state: own.set_state(state),
        lambda state: np.random.RandomState(_bits(state)),
    ),
    "numpy.BitGenerator": Kind(operator.attrgetter("state"), lambda own, state: setattr(own, "state", state), _bits),
    "numpy.SeedSequence": Kind(
        operator.attrgetter("state"), _restore_sequence, lambda state: np.random.SeedSequence(0)
    ),
    "random.Random": Kind(random.Random.getstate, random.Random.setstate, lambda state: random.Random()),
    "torch.Generator": Kind(lambda own: own.get_state().numpy().tobytes(), _restore_torch, _make_torch),
    "torch.Optimizer": Kind(
        lambda own: plain_data.dumps(own.state_dict()),
        lambda own, state: own.load_state_dict(pickle.loads(state)),
        None,
    ),
    "ale_py.ALEInterface": Kind(
        lambda ale: ale.cloneState(include_rng=True), lambda ale, state: ale.restoreState(state), None
    ),
}


@once_per_class
def kind_of(cls: type) -> str | None:
    """Return the key in ``KINDS`` for a type of generator, or None for any other type."""
    if issubclass(cls, random.SystemRandom):  # It has no state.
        return None
    names = (f"{module_of(base).partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next((name for name in names if name in KINDS), None)


def is_global(generator: Any) -> bool:
    """Return whether this is the generator behind ``random.random`` or ``np.random.rand``, which is saved elsewhere."""
    return generator is random.random.__self__ or generator is np.random.rand.__self__  # type: ignore[attr-defined]


def restore_version_1(layers: Sequence[Any], saved: dict[tuple[tuple[Any, ...], ...], tuple[str, Any]]) -> None:
    """Restore the generators of a recording of version 1, which lists every path to each of them."""

    def follow(path: Sequence[Any]) -> Any:
        value: Any = layers
        for key in path:
            value = value[key] if isinstance(value, dict | list | tuple) else getattr(value, key)
        return value

    for paths, (name, state) in saved.items():
        kind = KINDS[name]
        state = (state, None, None, None) if name == "numpy.Generator" else state
        found = {}
        for path in paths:
            with suppress(AttributeError, LookupError, TypeError):
                if kind_of(type(follow(path))) == name:
                    found[path] = follow(path)
        shared = next(iter(found.values()), None) or (kind.make and kind.make(state))
        for path in paths:
            with suppress(AttributeError, LookupError, TypeError):
                kind.restore(found.get(path, shared), state)
                if path not in found:
                    holder = follow(path[:-1])
                    put: Any = operator.setitem if isinstance(holder, dict | list) else setattr
                    put(holder, path[-1], shared)
