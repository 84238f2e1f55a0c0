"""Gymnasium's conventions for batches of spaces, seeds and infos.

Messages about misuse keep Gymnasium's key phrases, which users' code and tests match on.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_differing_spaces, batch_space, concatenate, create_empty_array

from safevec._errors import BadTypeError, BadValueError
from safevec._transport.casting import untensor
from safevec._transport.layout import Leaf, leaf_space
from safevec._transport.messages import CRASH_MARKER, Description, Ended

Infos = dict[int, dict[str, Any]]


class _SpaceMismatchError(BadValueError, RuntimeError):
    pass


def choose_spaces(mode: Any, descriptions: list[Description]) -> tuple[Space, Space]:
    """The batched and the single observation space, once all environments are seen to fit."""
    spaces = [description.observation_space for description in descriptions]
    given = isinstance(mode, tuple) and len(mode) == 2
    if given and not all(isinstance(space, Space) for space in mode):
        raise BadTypeError(f"Expected both elements of observation_mode to be Spaces, got {mode!r}")
    if not given and mode not in ("same", "different"):
        raise BadValueError(
            "Invalid `observation_mode`, expected: 'same' or 'different' or tuple of single and batch "
            f"observation space, actual got {mode}. A tuple's order is (batched, single)."
        )
    single = mode[1] if given else spaces[0]
    for env, description in enumerate(descriptions):
        own = description.observation_space
        if mode == "same" and not _equal(own, single):
            raise _SpaceMismatchError(
                f"the sub-environments observation spaces are not equivalent. Environment {env} has {own}, but "
                f"environment 0 has {single}. If this is intentional, use `observation_mode='different'` instead."
            )
        if mode != "same" and not is_space_dtype_shape_equiv(own, single):
            raise _SpaceMismatchError(
                f"environment {env} has the observation space {own}, which does not share a common shape and "
                f"dtype with {single}. To be batched, they must."
            )
        if not _equal(description.action_space, descriptions[0].action_space):
            raise _SpaceMismatchError(
                f"environment {env} has the action space {description.action_space}, but environment 0 has "
                f"{descriptions[0].action_space}. To be batched, they must be equal."
            )
    if given:
        return mode[0], single
    return batch_space(single, len(spaces)) if mode == "same" else batch_differing_spaces(spaces), single


def _equal(one: Space, other: Space) -> bool:
    """Each space here is a copy from a worker, so one that compares by identity is compared by type."""
    return one is other or one == other or (type(one) is type(other) and type(one).__eq__ is object.__eq__)


def batch_loose(space: Space, leaf: Leaf, values: list[Any]) -> Any:
    part = leaf_space(space, leaf)
    if concatenate.dispatch(type(part)) is concatenate.dispatch(Space):
        return tuple(values)
    empty: Any = create_empty_array(part, len(values))
    return concatenate(part, values, empty)  # the user's own rule


def reset_arguments(count: int, seed: Any, options: dict[str, Any] | None) -> dict[int, dict[str, Any]]:
    if seed is None or isinstance(seed, numbers.Integral):
        seed = [None if seed is None else int(seed) + env for env in range(count)]
    if not hasattr(seed, "__len__"):
        raise BadTypeError(f"seed must be an integer, a list of them, or None, not {seed!r}.")
    if len(seed) != count:
        raise BadValueError(
            f"If seeds are passed as a list the length must match num_envs={count} but got length={len(seed)}."
        )
    envs: Sequence[int] = range(count)
    if options is not None and "reset_mask" in options:
        options = dict(options)  # the caller's dict is not ours to change
        envs = _masked(untensor(options.pop("reset_mask")), count)
    return {env: {"seed": seed[env], "options": options} for env in envs}


def _masked(mask: Any, count: int) -> list[int]:
    name = "`options['reset_mask']`"
    if not isinstance(mask, np.ndarray):
        raise BadTypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (count,):
        raise BadValueError(f"{name} must have shape `({count},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise BadTypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise BadValueError(f"{name} must contain a boolean array with at least one True value, got reset_mask={mask}")
    return np.flatnonzero(mask).tolist()


class _InfoBatcher:
    """Borrows Gymnasium's own rule, for a batch of any size."""

    _add_info = VectorEnv._add_info

    def __init__(self, count: int) -> None:
        self.num_envs = count


def batch_infos(count: int, infos: Infos, reset_infos: Infos, ended: Sequence[Ended]) -> dict[str, Any]:
    if not reset_infos and not ended:
        if not infos:
            return {}
        if len(infos) == count and (uniform := _batch_uniform([infos[env] for env in range(count)])):
            return uniform
    finals = {last.env: {"final_obs": last.observation, "final_info": last.info} for last in ended}
    for last in ended:
        if CRASH_MARKER in last.info:  # where the other modes have it, too
            finals[last.env][CRASH_MARKER] = True
    batcher: Any = _InfoBatcher(count)
    batch: dict[str, Any] = {}
    for env in sorted({*infos, *reset_infos, *finals}):
        for table in (finals, infos, reset_infos):
            if env in table:
                batch = batcher._add_info(batch, table[env], env)
    return batch


def _batch_uniform(infos: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The usual case, a column at a time: every environment sends the same keys, and only numbers."""
    batch = {}
    everyone = np.ones(len(infos), dtype=np.bool_)
    if len(set(map(len, infos))) > 1:
        return None
    for key, first in infos[0].items():
        kind = type(first)
        column = [info.get(key) for info in infos]
        numeric = kind in (int, float, bool) or issubclass(kind, np.number)
        if not numeric or key == "final_obs" or len(set(map(type, column))) > 1:
            return None
        batch[key], batch[f"_{key}"] = np.array(column, dtype=kind), everyone.copy()
    return batch
