"""Values for the info of an invented step. They have the types that a learner expects, and claim nothing."""

import copy
import dataclasses
import math
from types import SimpleNamespace
from typing import Any

import numpy as np


def neutral(value: Any) -> Any:
    """Return a value of the same type that claims nothing: False, NaN, 0, or an empty one.

    A type that has no such value, such as an enum, gets None.
    """
    if isinstance(value, dict):
        return dict_like(value, {key: neutral(part) for key, part in value.items()})
    if isinstance(value, tuple) and hasattr(value, "_make"):  # It is a named tuple.
        return value._make(map(neutral, value))
    if dataclasses.is_dataclass(type(value)) or isinstance(value, SimpleNamespace):
        return _with_neutral_fields(value)
    if hasattr(value, "new_full"):  # It is a tensor.
        return value.new_full(value.shape, math.nan if value.is_floating_point() else 0)
    if isinstance(value, np.ndarray):
        return np.full_like(value, math.nan) if value.dtype.kind == "f" else np.zeros_like(value)
    if isinstance(value, float | np.floating):
        return type(value)(math.nan)
    is_simple = isinstance(value, np.generic) or type(value) in (bool, int, str, bytes, list, tuple, set)
    return type(value)() if is_simple else None


def _with_neutral_fields(record: Any) -> Any:
    """Return a copy of a dataclass or a namespace, in which every field is neutral."""
    names = vars(record) if isinstance(record, SimpleNamespace) else [each.name for each in dataclasses.fields(record)]
    emptied = copy.copy(record)
    for name in names:
        object.__setattr__(emptied, name, neutral(getattr(record, name, None)))  # This works if it is frozen, too.
    return emptied


def dict_like(model: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """Return the items in a dict of the model's type, so that a ``Counter`` still gives 0 for a missing key."""
    try:
        alike = copy.copy(model)
        alike.clear()
        for key, value in items.items():
            alike[key] = value
    except Exception:  # The type is frozen, or takes only certain items.
        return items
    attributes = getattr(alike, "__dict__", {})
    for key in attributes.keys() & model.keys():  # Some types repeat each item as an attribute.
        attributes[key] = items.get(key)
    return alike
