"""Turns what an environment returned into what its space promised, or says why it cannot."""

import numbers
from typing import Any

import numpy as np

from safevec._errors import BadTypeError, BadValueError
from safevec._transport.layout import Leaf

_SCALARS = (int, float, np.floating, np.integer, np.bool_)


def untensor(value: Any) -> Any:
    """Return a torch tensor on any device as a numpy array, and anything else as it is. torch is never imported."""
    if not (hasattr(value, "detach") and hasattr(value, "cpu")):
        return value
    value = value.detach().cpu()
    dtype = str(value.dtype)
    return (value.float() if "bfloat" in dtype or "float8" in dtype else value).numpy()  # numpy lacks those types.


def as_numbers(value: Any, name: str) -> np.ndarray:
    """Return a value as an array of real numbers. ``name`` is what an error calls it."""
    try:
        array = np.asarray(untensor(value))
        if array.dtype.kind == "O":
            array = np.array(array.tolist())
        if array.dtype.kind == "O" and all(map(_is_a_real_number, array.flat)):
            array = array.astype(np.float64)
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise BadValueError(f"{name} is not a regular array of numbers ({error}). Return one.") from None
    if array.dtype.kind not in "biuf":
        raise BadTypeError(f"{name} is {value!r:.80}, which is not made of real numbers. Return numbers.")
    return array


def _is_a_real_number(value: Any) -> bool:
    """Return True for a ``Decimal`` or a ``Fraction`` too, for which numpy has no dtype."""
    return isinstance(value, numbers.Number) and not isinstance(value, complex | np.complexfloating)


def fit_shape(value: Any, leaf: Leaf, name: str) -> np.ndarray:
    """Return a value in a leaf's shape. Axes of length 1 may come and go, but nothing is broadcast or rearranged."""
    assert leaf.shape is not None
    array = as_numbers(value, name)
    if array.shape == leaf.shape:
        return array
    if [size for size in array.shape if size != 1] != [size for size in leaf.shape if size != 1]:
        raise BadValueError(
            f"{name} has shape {array.shape}, but its space has shape {leaf.shape}. Make the two agree."
        )
    return array.reshape(leaf.shape)


def cast(array: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, Any]:
    """Return the array as ``dtype``, and a value that lost more than rounding on the way, or None if none did."""
    if np.can_cast(array.dtype, dtype):
        return array.astype(dtype, copy=False), None
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    if dtype.kind != "f":
        lost = result != array
    elif np.isinf(result).any():
        lost = np.isinf(result) & np.isfinite(array)
    else:
        return result, None
    return result, array[lost].flat[0].item() if lost.any() else None


def as_scalar(value: Any, name: str) -> Any:
    """Return a reward or a flag as one number."""
    if isinstance(value, _SCALARS):
        return value
    array = as_numbers(value, name)
    if array.size != 1:
        raise BadValueError(f"{name} has shape {array.shape}, but must be one number. Put the rest in info.")
    return array.item()
