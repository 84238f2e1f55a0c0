"""An environment's wrappers, whichever library's they are."""

from collections.abc import Iterator
from typing import Any

import gymnasium

_INNER = ("env", "aec_env", "venv")  # where Gymnasium, PettingZoo and SB3 keep what they wrap
_DEFAULTS = {"render_mode": None}  # that a Gymnasium environment has, and learners read


def own_attribute(layer: Any, name: str) -> Any:
    """None if it would only pass the question on. ``vars`` would slow every later use of its attributes."""
    try:
        return object.__getattribute__(layer, name)
    except Exception:
        return None


def innermost(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def wrappers_of(env: Any) -> Iterator[Any]:
    """From the outside in."""
    core = innermost(env)
    while env is not core and (names := [name for name in _INNER if own_attribute(env, name) is not None]):
        yield env
        env = getattr(env, names[0])


def layers_of(env: Any) -> list[Any]:
    return [*wrappers_of(env), innermost(env)]


def all_layers(env: Any) -> list[Any]:
    """With those of the environments inside a batch, which come first."""
    inside = own_attribute(innermost(env), "envs")
    members = [each for each in inside if isinstance(each, gymnasium.Env)] if type(inside) is list else []
    return [layer for each in (*members, env) for layer in layers_of(each)]


def _holder(env: Any, name: str) -> Any:
    """The outermost layer that has this attribute itself, and does not just pass it on."""
    return next((layer for layer in layers_of(env) if name in vars(layer) or hasattr(type(layer), name)), env)


def find(env: Any, name: str) -> Any:
    if isinstance(env, gymnasium.Env):
        return env.get_wrapper_attr(name)
    holder = _holder(env, name)
    return getattr(holder, name, _DEFAULTS[name]) if name in _DEFAULTS else getattr(holder, name)


def set_where_found(env: Any, name: str, value: Any) -> None:
    if isinstance(env, gymnasium.Env):
        env.set_wrapper_attr(name, value)
    else:
        setattr(_holder(env, name), name, value)
