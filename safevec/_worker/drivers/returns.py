"""Checks what an environment's ``step`` and ``reset`` return."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from safevec._errors import BadTypeError, BadValueError
from safevec._transport.casting import as_numbers, as_scalar, cast, fit_shape
from safevec._transport.layout import Layout, Leaf
from safevec._transport.table import REWARDS
from safevec._worker.parent import Outbox

NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64})
_FLAGS = frozenset({bool, np.bool_})
_STEP_FIX = (
    "Gymnasium's step returns (observation, reward, terminated, truncated, info). "
    "If this is the old API, split `done` into terminated and truncated."
)


def five_values(result: Any, index: int) -> Any:
    """Return a step's result, or raise an error if it has not five parts."""
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        raise BadValueError(f"environment {index}: step returned {_count(result)}. {_STEP_FIX}")
    return result


def checked_step(
    result: Any, index: int, vector_rewards: bool = False
) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    """Return a step's result in the types that the table holds.

    With ``vector_rewards``, such a reward goes into the info.
    """
    observation, reward, terminated, truncated, info = five_values(result, index)
    if type(reward) in NUMBERS and type(terminated) in _FLAGS and type(truncated) in _FLAGS and type(info) is dict:
        return observation, reward, terminated, truncated, info
    name = f"environment {index}: the reward"
    info = checked_info(info, index)
    if vector_rewards and (rewards := as_numbers(reward, name)).size > 1:
        reward = placeholder_reward(rewards.flat)
        info = {**info, REWARDS: rewards.astype(np.float64)}
    return (
        observation,
        float(as_scalar(reward, name)),
        as_flag(terminated, f"environment {index}: terminated"),
        as_flag(truncated, f"environment {index}: truncated"),
        info,
    )


def placeholder_reward(rewards: Iterable[float]) -> float:
    """Return the number that stands in the table for a reward that crosses in the info. It only shows a NaN."""
    return math.nan if any(map(math.isnan, rewards)) else 0.0


def as_flag(value: Any, name: str) -> bool:
    """Turn ``terminated`` or ``truncated`` into a bool. ``name`` is what an error calls it."""
    return value is not False and value is not None and bool(as_scalar(value, name))


def explain_old_step(error: ValueError, index: int) -> None:
    """Raise a clearer error if a wrapper has tripped over the four values of the old ``gym`` API."""
    if "(expected 5, got 4)" in str(error):
        raise BadValueError(f"environment {index}: step returned 4 values. {_STEP_FIX}") from error


def checked_reset(result: Any, index: int) -> tuple[Any, dict[str, Any]]:
    """Return a reset's observation and info, or raise an error that says what is wrong with them."""
    if type(result) is tuple and len(result) == 2 and type(result[1]) is dict:
        return result
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], dict | None):
        raise BadValueError(
            f"environment {index}: reset returned {result!r:.80}. "
            "Gymnasium's reset returns (observation, info), where info is a dict."
        )
    return result[0], checked_info(result[1], index)


def checked_info(info: Any, index: int) -> dict[str, Any]:
    """Return the info as a dict. None counts as an empty one."""
    if not isinstance(info, dict) and info is not None:
        raise BadTypeError(f"environment {index}: info is of type {type(info).__name__}. Return a dict.")
    return {} if info is None else info


def _count(result: Any) -> str:
    return f"{len(result)} values" if isinstance(result, tuple | list) else f"{result!r:.80}"


class Conformer:
    """Brings observations to the shapes and dtypes of their space. With ``rows``, it takes a batch of so many."""

    def __init__(self, layout: Layout, outbox: Outbox, rows: int | None = None) -> None:
        self._layout = layout
        self._outbox = outbox
        self._leaves = [
            leaf if rows is None or leaf.shape is None else replace(leaf, shape=(rows, *leaf.shape))
            for leaf in layout.leaves
        ]

    def leaves(self, observation: Any, index: int) -> list[Any]:
        """Return the observation's leaves, and warn once if a cast changes a value."""
        parts = self._layout.split(observation, f"environment {index}: observation")
        return [
            part
            if leaf.shape is None
            or (type(part) is np.ndarray and part.dtype == leaf.dtype and part.shape == leaf.shape)
            else self._conform(part, leaf, index)
            for leaf, part in zip(self._leaves, parts, strict=True)
        ]

    def _conform(self, part: Any, leaf: Leaf, index: int) -> np.ndarray:
        name = leaf.name("observation")
        array, lost = cast(fit_shape(part, leaf, f"environment {index}: {name}"), leaf.dtype)
        if lost is not None:
            self._outbox.warn_once(
                name,
                f"environment {index}: {name} holds {lost!r}, which changes when it is cast to its space's "
                f"dtype, {leaf.dtype}. Give the space a dtype that can hold it, or convert the observation.",
            )
        return array
