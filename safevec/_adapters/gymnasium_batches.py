"""Gymnasium's conventions for batches of spaces, observations and seeds.

Messages about misuse keep Gymnasium's key phrases, which users' code and tests match on.
"""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space, concatenate, create_empty_array

from safevec._errors import BadTypeError, BadValueError
from safevec._transport.casting import untensor
from safevec._transport.layout import Leaf, leaf_space
from safevec._vector.rows import Rows, equal_spaces
from safevec._vector.steps import ResetArguments


class _SpaceMismatchError(BadValueError, RuntimeError):
    """The environments' spaces cannot be batched. Gymnasium raises a ``RuntimeError`` for that."""

    pass


def choose_spaces(mode: Any, rows: Rows) -> tuple[Space, Space]:
    """Return the batched and the single observation space, or raise an error if the environments do not fit."""
    descriptions = rows.descriptions
    spaces = list(rows.spread([description.observation_space for description in descriptions]))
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
        if mode == "same" and not equal_spaces(own, single):
            raise _SpaceMismatchError(
                f"the sub-environments observation spaces are not equivalent. Environment {env} has {own}, but "
                f"environment 0 has {single}. If this is intentional, use `observation_mode='different'` instead."
            )
        if mode != "same" and not is_space_dtype_shape_equiv(own, single):
            raise _SpaceMismatchError(
                f"environment {env} has the observation space {own}, which does not share a common shape and "
                f"dtype with {single}. To be batched, they must."
            )
        if not equal_spaces(description.action_space, descriptions[0].action_space):
            raise _SpaceMismatchError(
                f"environment {env} has the action space {description.action_space}, but environment 0 has "
                f"{descriptions[0].action_space}. To be batched, they must be equal."
            )
    if given:
        return mode[0], single
    return batch_space(single, len(spaces)) if mode == "same" else batch_differing_spaces(spaces), single


def stack_leaf(space: Space, leaf: Leaf, values: list[Any]) -> Any:
    """Batch values that have no fixed shape, as Gymnasium would."""
    part = leaf_space(space, leaf)
    if concatenate.dispatch(type(part)) is concatenate.dispatch(Space):
        return tuple(values)
    empty: Any = create_empty_array(part, len(values))
    return concatenate(part, values, empty)  # The user has registered this rule for a space of their own.


def reset_arguments(rows: Rows, seed: Any, options: Any) -> tuple[ResetArguments, np.ndarray]:
    """Return the arguments of each environment that is to be reset, and the mask of the rows that are reset."""
    count = rows.count
    if seed is None or isinstance(seed, numbers.Integral):
        seed = [None] * count if seed is None else rows.seeds(int(seed))
    if not hasattr(seed, "__len__"):
        raise BadTypeError(f"seed must be an integer, a list of them, or None, not {seed!r}.")
    if len(seed) not in (count, len(rows.envs)):
        raise BadValueError(
            f"If seeds are passed as a list the length must match num_envs={count} but got length={len(seed)}."
        )
    seeds = rows.gather_seeds(seed) if len(seed) == count else seed
    mask = np.ones(count, bool)
    if _is_one_dict_each(options, len(rows.envs)) or _is_one_dict_each(options, count):
        each = options if len(options) == len(rows.envs) else rows.gather(options, "options")
        return {env: {"seed": seeds[env], "options": each[env]} for env in rows.envs}, mask
    if isinstance(options, Mapping) and "reset_mask" in options:
        options = dict(options)  # The caller's dict is not ours to change.
        mask = _checked_mask(untensor(options.pop("reset_mask")), count)
    arguments = {env: {"seed": seeds[env], "options": options} for env in rows.owners[mask].tolist()}
    for env in arguments.keys() & set(rows.owners[~mask].tolist()):
        first, stop = rows.firsts[env : env + 2]
        if not rows.descriptions[env].resets_some:
            raise BadValueError(
                f"reset_mask has only some of the rows {first} to {stop - 1}, but environment {env} resets them "
                "together. Mask all or none of them."
            )
        arguments[env]["options"] = {**(options or {}), "reset_mask": mask[first:stop]}
    return arguments, mask


def reset_arguments_of(rows: Rows, envs: list[int], seed: Any, options: Any) -> ResetArguments:
    """Return the arguments for a reset of these environments.

    A list has an entry for each of them, or of their rows.
    """
    row_count = sum(rows.counts[env] for env in envs)
    first_positions = np.cumsum([0, *(rows.counts[env] for env in envs)])[:-1].tolist()

    def for_each(values: Any) -> list[Any]:
        return list(values) if len(values) == len(envs) else [values[position] for position in first_positions]

    if seed is None or isinstance(seed, numbers.Integral):
        seeds = [None if seed is None else int(seed) + rows.seed_offsets[env] for env in envs]
    elif hasattr(seed, "__len__") and len(seed) in (len(envs), row_count):
        seeds = for_each(seed)
    else:
        raise BadValueError(
            f"seed must be an integer, or a list with one for each of the {row_count} env_ids, not {seed!r:.80}."
        )
    is_listed = _is_one_dict_each(options, len(envs)) or _is_one_dict_each(options, row_count)
    all_options = for_each(options) if is_listed else [options] * len(envs)
    return {env: {"seed": own, "options": given} for env, own, given in zip(envs, seeds, all_options, strict=True)}


def _is_one_dict_each(options: Any, count: int) -> bool:
    return (
        isinstance(options, list | tuple)
        and len(options) == count
        and all(isinstance(each, Mapping) for each in options)
    )


def _checked_mask(mask: Any, count: int) -> np.ndarray:
    name = "`options['reset_mask']`"
    if not isinstance(mask, np.ndarray):
        raise BadTypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (count,):
        raise BadValueError(f"{name} must have shape `({count},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise BadTypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise BadValueError(f"{name} must contain a boolean array with at least one True value, got reset_mask={mask}")
    return mask.copy()
