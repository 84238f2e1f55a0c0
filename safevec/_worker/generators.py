"""Finds the random generators that an environment holds, and saves and restores them and the global ones."""

import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

Path = tuple[Any, ...]  # a layer, counted from the innermost at -1, and then attributes and keys
_CONTAINERS = (dict, list, tuple)
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, types.MethodType)
_MOST_OBJECTS, _MOST_ITEMS = 3000, 128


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


class Generators:
    """Those that the layers held when this was made. A reset may put new ones in their places."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._found: list[tuple[Path, str, type, Callable[[Any], Any]]] = []
        self._layers = layers
        queue: deque[tuple[Path, Any]] = deque(((depth,), layer) for depth, layer in enumerate(layers, -len(layers)))
        seen = set(map(id, layers))
        while queue and len(seen) < _MOST_OBJECTS:
            path, holder = queue.popleft()
            for key, value in _parts(holder):
                if id(value) in seen or not isinstance(key, str | int):
                    continue
                if (kind := _kind_of(value)) in _KINDS:
                    self._found.append(((*path, key), kind, type(value), _KINDS[kind].save))
                elif _parts(value):
                    queue.append(((*path, key), value))
                else:
                    continue
                seen.add(id(value))

    def save(self) -> dict[Path, tuple[str, Any]]:
        states = {}
        for path, kind, cls, save in self._found:
            try:
                own = _follow(self._layers, path)
            except (AttributeError, LookupError):
                continue
            if type(own) is cls:
                states[path] = kind, save(own)
        return states


def _parts(holder: Any) -> Any:
    kind = type(holder)
    if kind in _CONTAINERS:
        return () if len(holder) > _MOST_ITEMS else list(holder.items() if kind is dict else enumerate(holder))
    return list(vars(holder).items()) if kind.__dictoffset__ and not issubclass(kind, _NOT_ENTERED) else ()


def restore(layers: Sequence[Any], states: dict[Path, tuple[str, Any]]) -> None:
    """In place where it can be, since other objects may share a generator. The replay shows if one was missed."""
    for (*keys, last), (kind, state) in states.items():
        with suppress(AttributeError, LookupError, TypeError):
            holder = _follow(layers, keys)
            own = None
            with suppress(AttributeError, LookupError):
                own = _follow(holder, [last])
            if _kind_of(own) != kind:
                own = _KINDS[kind].make(state)
                put: Any = operator.setitem if isinstance(holder, _CONTAINERS) else setattr
                put(holder, last, own)
            _KINDS[kind].restore(own, state)


def save_globals() -> dict[str, Any]:
    """Plain data, which can be compared."""
    numpys: Any = np.random.get_state(legacy=False)
    numpys["state"] = {name: np.asarray(part).tolist() for name, part in numpys["state"].items()}
    states = {"random": random.getstate(), "numpy": numpys}
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def restore_globals(states: dict[str, Any]) -> None:
    random.setstate(states["random"])
    np.random.set_state(states["numpy"])
    if "torch" in states and (torch := sys.modules.get("torch")) is not None:
        torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))
