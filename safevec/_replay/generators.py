"""Finds the random generators that an environment holds, and saves and restores them and the global ones."""

import gc
import itertools
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from safevec._worker.layers import own_attribute

Path = tuple[Any, ...]  # a layer, counted from the innermost at -1, and then attributes and keys
_CONTAINERS = (dict, list, tuple)
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, types.MethodType)
_ATOMS = frozenset({int, float, str, bool, type(None), np.ndarray})
_USUAL_NAMES = ("_np_random", "action_space", "observation_space")
_MOST_OBJECTS = 5000
_MOST_ATTRIBUTES = 1024
_MOST_ITEMS = 128


class _Kind(NamedTuple):
    save: Callable[[Any], Any]
    restore: Callable[[Any, Any], object]
    make: Callable[[Any], Any]  # a new one that can take this state


def _bits(state: dict[str, Any]) -> Any:
    return getattr(np.random, state["bit_generator"])()


_KINDS = {  # by the type's name, so that no simulator is imported
    "numpy.Generator": _Kind(
        operator.attrgetter("bit_generator.state"),
        lambda own, state: setattr(own.bit_generator, "state", state),
        lambda state: np.random.Generator(_bits(state)),
    ),
    "numpy.RandomState": _Kind(
        operator.methodcaller("get_state", legacy=False),
        lambda own, state: own.set_state(state),
        lambda state: np.random.RandomState(_bits(state)),
    ),
    "random.Random": _Kind(random.Random.getstate, random.Random.setstate, lambda state: random.Random()),
    "ale_py.ALEInterface": _Kind(
        lambda ale: ale.cloneState(include_rng=True), lambda ale, state: ale.restoreState(state), lambda state: None
    ),
}


def _kind_of(value: Any) -> str:
    return f"{str(type(value).__module__).partition('.')[0]}.{type(value).__name__}"


def _follow(holder: Any, keys: Sequence[Any]) -> Any:
    for key in keys:
        holder = holder[key] if isinstance(holder, _CONTAINERS) else getattr(holder, key)
    return holder


def find(layers: Sequence[Any]) -> dict[tuple[tuple[Path, ...], str], Callable[[], Any]]:
    """For each generator's paths and kind, a function that gives the state of whichever is there then."""
    # Not through ``vars``, after which Python reaches an object's attributes more slowly: CartPole lost a tenth.
    queue: deque[tuple[int, list[Any]]] = deque((at, [layers[at]]) for at in range(-1, -len(layers) - 1, -1))
    seen = set(map(id, layers))
    paths: dict[tuple[int, str], list[Path]] = {}
    while queue and len(seen) < _MOST_OBJECTS + len(layers):
        depth, chain = queue.popleft()
        for value in gc.get_referents(chain[-1]):
            if type(value) in _ATOMS or id(value) in seen:
                continue
            if (kind := _kind_of(value)) in _KINDS:
                with suppress(StopIteration, TypeError):  # no plain key leads there
                    keys = [key for pair in itertools.pairwise([*chain, value]) for key in _keys(*pair)]
                    paths.setdefault((id(value), kind), []).append((depth, *keys))
            elif _may_hold_one(value):
                seen.add(id(value))
                queue.append((depth, [*chain, value]))
    return {(tuple(own), kind): _saver(layers[own[0][0]], list(own[0][1:]), kind) for (_, kind), own in paths.items()}


def _saver(layer: Any, keys: list[Any], kind: str) -> Callable[[], Any]:
    if keys == ["_np_random"] and kind == "numpy.Generator":  # Gymnasium's own is saved with no Python code
        return partial(operator.attrgetter("_np_random.bit_generator.state"), layer)
    return lambda: _KINDS[kind].save(_follow(layer, keys))


def _may_hold_one(value: Any) -> bool:
    kind = type(value)
    if kind in _CONTAINERS:
        return len(value) <= (_MOST_ATTRIBUTES if kind is dict else _MOST_ITEMS)
    return bool(kind.__dictoffset__) and not issubclass(kind, _NOT_ENTERED)


def _keys(holder: Any, part: Any) -> list[Any]:
    """The one that leads from the holder to its part, or none if that is its own ``__dict__``."""
    if not isinstance(holder, _CONTAINERS):
        if usual := [name for name in _USUAL_NAMES if own_attribute(holder, name) is part]:
            return usual[:1]
        if (holder := vars(holder)) is part:
            return []
    items = holder.items() if isinstance(holder, dict) else enumerate(holder)
    return [next(key for key, value in items if value is part and isinstance(key, str | int))]


def restore(layers: Sequence[Any], states: dict[tuple[Path, ...], tuple[str, Any]]) -> None:
    """In place where it can be, since other objects may share a generator. The replay shows if one was missed."""
    for paths, (kind, state) in states.items():
        found = {}
        for path in paths:
            with suppress(AttributeError, LookupError, TypeError):
                found[path] = _follow(layers, path)
        found = {path: own for path, own in found.items() if _kind_of(own) == kind}
        shared = next(iter(found.values()), None) or _KINDS[kind].make(state)
        for path in paths:
            with suppress(AttributeError, LookupError, TypeError):
                _KINDS[kind].restore(found.get(path, shared), state)
                if path not in found:
                    holder = _follow(layers, path[:-1])
                    put: Any = operator.setitem if isinstance(holder, _CONTAINERS) else setattr
                    put(holder, path[-1], shared)


def save_globals() -> dict[str, Any]:
    """Plain data, which can be compared."""
    numpys: Any = np.random.get_state(legacy=False)
    parts = {name: (part.dtype.str, part.tobytes()) for name, part in numpys["state"].items() if hasattr(part, "dtype")}
    states = {"random": random.getstate(), "numpy": ({**numpys, "state": {**numpys["state"], **parts}}, list(parts))}
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def restore_globals(states: dict[str, Any]) -> None:
    random.setstate(states["random"])
    numpys, arrays = states["numpy"]
    parts = {name: np.frombuffer(numpys["state"][name][1], numpys["state"][name][0]) for name in arrays}
    np.random.set_state({**numpys, "state": {**numpys["state"], **parts}})
    if "torch" in states and (torch := sys.modules.get("torch")) is not None:
        torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))
