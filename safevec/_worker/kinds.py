"""What kind of environment a factory has returned, and what the trainer must know of it."""

import inspect
import sys
import warnings
from operator import attrgetter
from typing import Any

import gymnasium

from safevec._errors import BadTypeError, BadValueError
from safevec._transport.messages import Autoreset, Description, Kind
from safevec._worker.layers import find, innermost


def _derives_from(env: Any, name: str) -> bool:
    """By name, so that no worker imports a library just to ask."""
    return any(cls.__name__ == name for cls in type(env).__mro__)


def is_sb3s(env: Any) -> bool:
    return _derives_from(env, "VecEnv")


def is_envpool(env: Any) -> bool:
    return _derives_from(env, "EnvPoolMixin")


def kind_of(env: Any) -> Kind:
    if isinstance(env, gymnasium.vector.VectorEnv) or is_sb3s(env):
        return Kind.BATCH
    return Kind.AGENTS if _derives_from(env, "ParallelEnv") else Kind.SINGLE


def episodes_at_once(env: Any) -> int:
    return env.num_envs if kind_of(env) is Kind.BATCH else 1


def as_environment(env: Any, source: str) -> Any:
    return as_gymnasium(env, source) if kind_of(env) is Kind.SINGLE else env


def as_gymnasium(env: Any, source: str) -> gymnasium.Env:
    if (kind := kind_of(env)) is not Kind.SINGLE:
        raise kind.refusal(source)
    if _derives_from(env, "AECEnv"):
        raise BadTypeError(
            f"{source} returned a turn-based (AEC) PettingZoo environment. Return its module's `parallel_env()`, or "
            "convert it with `pettingzoo.utils.aec_to_parallel(env)`."
        )
    if isinstance(env, gymnasium.Env):
        return env
    if not isinstance(env, getattr(sys.modules.get("gym"), "Env", ())):
        fix = "End it with `return env`." if env is None else "It must return one gymnasium.Env."
        raise BadTypeError(f"{source} returned {type(env).__name__}, not an environment. {fix}")
    try:
        import shimmy
    except ImportError:
        raise BadTypeError(
            f"{source} returned an old `gym` environment, which needs shimmy: pip install 'shimmy>=2.0'"
        ) from None
    warnings.warn(f"{source} returned an old `gym` environment; shimmy converts it", stacklevel=1)
    if "seed" in inspect.signature(attrgetter("unwrapped.reset")(env)).parameters:
        return shimmy.GymV26CompatibilityV0(env=env)
    return shimmy.GymV21CompatibilityV0(env=env)


def own_autoreset(batch: Any) -> Autoreset:
    if is_sb3s(batch):
        return Autoreset.SAME_STEP
    # Not the metadata first: Gymnasium's own classes write the mode into a dict that all their instances share.
    mode = getattr(batch.unwrapped, "autoreset_mode", None) or batch.metadata.get("autoreset_mode")
    return Autoreset(getattr(mode, "value", mode) or Autoreset.NEXT_STEP)


def _resets_some(batch: Any) -> bool:
    """Others may take a ``reset_mask`` and reset every row, or still reset those rows again at their next step."""
    if own_autoreset(batch) is Autoreset.DISABLED:
        return True
    return is_envpool(batch) or type(batch) is gymnasium.vector.SyncVectorEnv


def describe(env: Any, index: int) -> Description:
    core = innermost(env)
    return _describe(env, index)._replace(name=str(getattr(getattr(core, "spec", None), "id", type(core).__name__)))


def _describe(env: Any, index: int) -> Description:
    kind, names = kind_of(env), ("observation_space", "action_space")
    common = dict(getattr(env, "metadata", {})), find(env, "render_mode"), kind
    if kind is Kind.AGENTS:
        agents = list(getattr(env, "possible_agents", ()))
        if not agents:
            raise BadValueError(f"environment {index} has no possible_agents. List every agent that can appear.")
        observations, actions = (
            {agent: _space(getattr(env, name)(agent), f"{name}({agent!r})", index) for agent in agents}
            for name in names
        )
        return Description(observations, actions, *common, len(agents))
    prefix = "single_" if kind is Kind.BATCH and not is_sb3s(env) else ""
    observation, action = (_space(getattr(env, prefix + name, None), prefix + name, index) for name in names)
    if kind is Kind.SINGLE:
        return Description(observation, action, *common)
    return Description(observation, action, *common, int(env.num_envs), own_autoreset(env), _resets_some(env))


def _space(space: Any, name: str, index: int) -> gymnasium.Space:
    if not isinstance(space, gymnasium.Space):
        raise BadTypeError(f"environment {index}: its {name} is {space!r:.80}. Set it to one of gymnasium.spaces.")
    return space
