"""Finds the driver for what a factory has returned."""

import inspect
import sys
import warnings
from importlib import import_module
from typing import Any

import gymnasium

from safevec._errors import BadTypeError
from safevec._transport.messages import Description
from safevec._worker.drivers.base import Driver, DriverSetup, derives_from
from safevec._worker.layers import innermost, is_wrapped


def driver_module(env: Any) -> str:
    """Return the name of the module that drives this environment. A worker imports only that one."""
    if isinstance(env, gymnasium.vector.VectorEnv) or derives_from(env, "VecEnv"):
        return "batches"
    if derives_from(env, "ParallelEnv"):
        return "agents"
    return "single"


def _module_for(env: Any) -> Any:
    return import_module(f"{__package__}.{driver_module(env)}")


def make_driver(setup: DriverSetup) -> Driver:
    """Return the driver for a worker's environments, which the trainer has seen to be of one kind."""
    return _module_for(setup.envs[0]).make_driver(setup)


def describe(env: Any, index: int) -> Description:
    """Return what the trainer must know of this environment."""
    core = innermost(env)
    name = getattr(getattr(core, "spec", None), "id", type(core).__name__)
    monitored = is_wrapped(env, "stable_baselines3.common.monitor.Monitor")
    return _module_for(env).describe(env, index)._replace(name=str(name), monitored=monitored)


def episodes_at_once(env: Any) -> int:
    """Return how many episodes run side by side in this environment."""
    return env.num_envs if driver_module(env) == "batches" else 1


def as_environment(env: Any, source: str) -> Any:
    """Return what a factory returned, in a form that a driver can step. ``source`` is what errors call the factory."""
    return as_gymnasium(env, source) if driver_module(env) == "single" else env


def as_object_for_pool(env: Any, source: str) -> Any:
    """Return what a pool's factory returned.

    It may be anything but None, and an old ``gym`` environment is converted.
    """
    return as_gymnasium(env, source) if env is None or _is_old_gym(env) else env


def describe_for_pool(env: Any, index: int) -> Description:
    """Describe a Gymnasium environment. Of any other object, the trainer needs only what to call it."""
    if isinstance(env, gymnasium.Env):
        return describe(env, index)
    return Description(None, None, {}, None, kind=f"a {type(env).__name__}", grouped=True)


def _is_old_gym(env: Any) -> bool:
    return isinstance(env, getattr(sys.modules.get("gym"), "Env", ()))


def as_gymnasium(env: Any, source: str) -> gymnasium.Env:
    """Return one Gymnasium environment, converted from the old ``gym`` if need be, or raise an error."""
    if driver_module(env) != "single":
        describe(env, 0).require_single(source)
    if derives_from(env, "AECEnv"):
        raise BadTypeError(
            f"{source} returned a turn-based (AEC) PettingZoo environment. If its module has a `parallel_env()`, "
            "return that. For a game whose players take turns, such as chess, return "
            "`pettingzoo.utils.turn_based_aec_to_parallel(env)`."
        )
    if isinstance(env, gymnasium.Env):
        return env
    if not _is_old_gym(env):
        fix = "End it with `return env`." if env is None else "It must return one gymnasium.Env."
        raise BadTypeError(f"{source} returned {type(env).__name__}, not an environment. {fix}")
    return _from_old_gym(env, source)


def _from_old_gym(env: Any, source: str) -> gymnasium.Env:
    try:
        import shimmy
    except ImportError:
        raise BadTypeError(
            f"{source} returned an old `gym` environment, which needs shimmy: pip install 'shimmy>=2.0'"
        ) from None
    warnings.warn(f"{source} returned an old `gym` environment; shimmy converts it", stacklevel=1)
    if "seed" in inspect.signature(env.unwrapped.reset).parameters:
        return shimmy.GymV26CompatibilityV0(env=env)
    return shimmy.GymV21CompatibilityV0(env=env)
