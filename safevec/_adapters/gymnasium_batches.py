"""Gymnasium's conventions for batches of spaces, observations and seeds.

Messages about misuse keep Gymnasium's key phrases, which users' code and tests match on.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space, concatenate, create_empty_array

from safevec._errors import BadTypeError, BadValueError
from safevec._transport.casting import untensor
from safevec._transport.layout import Leaf, leaf_space
from safevec._transport.messages import Description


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


def stack_leaf(space: Space, leaf: Leaf, values: list[Any]) -> Any:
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
