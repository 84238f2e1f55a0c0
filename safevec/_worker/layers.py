"""Reaches through an environment's wrappers, whichever library's they are.

An environment's *layers* are its wrappers and the innermost environment itself.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium

from safevec._system.imports import module_of
from safevec._transport.messages import Access, Call

_INNER = ("env", "aec_env", "venv")  # Gymnasium, PettingZoo and SB3 keep what they wrap under these names.
_DEFAULTS = {"render_mode": None}  # Learners read this of any environment, though only Gymnasium's must have it.


def own_attribute(layer: Any, name: str) -> Any:
    """Return a layer's own attribute, or None if it would only pass the question on to what it wraps."""
    try:
        return object.__getattribute__(layer, name)
    except Exception:
        return None


def innermost(env: Any) -> Any:
    """Return the environment without its wrappers."""
    return getattr(env, "unwrapped", env)


def wrappers_of(env: Any) -> Iterator[Any]:
    """Yield the wrappers, from the outside in."""
    core = innermost(env)
    while env is not core and (names := [name for name in _INNER if own_attribute(env, name) is not None]):
        yield env
        env = getattr(env, names[0])


def layers_of(env: Any) -> list[Any]:
    """Return the wrappers from the outside in, and then the innermost environment."""
    return [*wrappers_of(env), innermost(env)]


def all_layers(env: Any) -> list[Any]:
    """Return the layers of the environments inside a batch, if it is one, and then its own."""
    inside = own_attribute(innermost(env), "envs")
    members = [each for each in inside if isinstance(each, gymnasium.Env)] if type(inside) is list else []
    return [layer for each in (*members, env) for layer in layers_of(each)]


def _holder(env: Any, name: str) -> Any:
    """Return the outermost layer that has this attribute itself."""
    return next((layer for layer in layers_of(env) if name in vars(layer) or hasattr(type(layer), name)), env)


def find(env: Any, name: str) -> Any:
    """Return an attribute of whichever layer has it."""
    if isinstance(env, gymnasium.Env):
        return env.get_wrapper_attr(name)
    holder = _holder(env, name)
    return getattr(holder, name, _DEFAULTS[name]) if name in _DEFAULTS else getattr(holder, name)


def has(env: Any, name: str) -> bool:
    """Return whether any layer has this attribute."""
    try:
        find(env, name)
    except AttributeError:
        return False
    return True


def _set_where_found(env: Any, name: str, value: Any) -> None:
    if isinstance(env, gymnasium.Env):
        env.set_wrapper_attr(name, value)
    else:
        setattr(_holder(env, name), name, value)


def class_name(cls: type) -> str:
    """Return the name by which a wrapper class is asked for. Sending the class could import torch in each worker."""
    return f"{module_of(cls)}.{cls.__name__}"


def is_wrapped(env: Any, name: str) -> bool:
    """Return whether one of the wrappers is of the class that has this ``class_name``."""
    classes = (cls for wrapper in wrappers_of(env) for cls in type(wrapper).__mro__)
    return name in map(class_name, classes)


def perform(env: Any, call: Call) -> Any:
    """Make one call on an environment, and return its result."""
    match call.access:
        case Access.METHOD:
            return find(env, call.name)(*call.args, **call.kwargs)
        case Access.GET:
            return find(env, call.name)
        case Access.METHOD_OR_GET:
            found = find(env, call.name)
            return found(*call.args, **call.kwargs) if callable(found) else found
        case Access.GET_UNLESS_METHOD:
            found = find(env, call.name)
            return () if inspect.isroutine(found) or isinstance(found, partial) else (found,)
        case Access.HAS:
            return has(env, call.name)
        case Access.SET_OUTERMOST:
            setattr(env, call.name, *call.args)
        case Access.SET_WHERE_FOUND:
            _set_where_found(env, call.name, *call.args)
        case Access.IS_WRAPPED:
            return is_wrapped(env, call.name)
    return None
