"""``inherit=``: copies the plain data of whole modules to the workers."""

import datetime
import decimal
import enum
import fractions
import importlib
import os
import sys
import types
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from safevec._errors import BadValueError
from safevec._inheritance.settings import Setting
from safevec._inheritance.values import attributes, is_settings_object
from safevec._transport.codec import decode, encode
from safevec.stored import _stored

_ATOMS = (type(None), int, float, complex, str, bytes, range, np.generic, enum.Enum, os.PathLike)
_ATOMS += (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction)  # type: ignore[assignment]
_CONFIG_LIBRARIES = ("omegaconf", "ml_collections", "yacs", "easydict", "pydantic", "gymnasium.spaces")
_DEEPEST = 8


@_stored
class _Parts(NamedTuple):
    """The plain parts of something that is not plain as a whole, such as a class."""

    parts: dict[Any, Any]


def checked_modules(given: Collection[str | types.ModuleType]) -> list[str]:
    """Return the names of the modules in ``inherit``, which are imported if they are not yet."""
    names = [each if isinstance(each, str) else each.__name__ for each in given]
    for name in names:
        if name == "__main__":
            raise BadValueError("inherit: leave out '__main__'. What a factory uses of the script travels with it.")
        try:
            importlib.import_module(name)
        except (ImportError, TypeError, ValueError) as error:
            raise BadValueError(
                f"inherit: the module {name!r} cannot be imported ({error}). Check its name."
            ) from error
    return names


def module_setting(name: str, own: Collection[str]) -> Setting:
    """Return a setting that gives a worker's module the plain data that it has here. ``own`` are the user's modules."""

    def is_plain(value: Any, depth: int) -> bool:
        kind = type(value)
        if issubclass(kind, _ATOMS) or kind.__module__.startswith(_CONFIG_LIBRARIES):
            return True
        if issubclass(kind, np.ndarray):
            return not value.dtype.hasobject
        if issubclass(kind, dict):
            parts = [*value, *value.values()]
        elif issubclass(kind, list | tuple | set | frozenset):
            parts = list(value)
        elif is_settings_object(value, lambda module: module in own or module in (name, "__main__")):
            parts = list(attributes(value).values())
        else:
            return False
        return depth > 0 and all(is_plain(part, depth - 1) for part in parts)

    def plain_parts(holder: Any, above: tuple[int, ...]) -> _Parts:
        found = {}
        for key, value in (holder if type(holder) is dict else attributes(holder)).items():
            if is_plain(value, _DEEPEST) and _pickles(value):
                found[key] = value
            elif has_parts(value) and len(above) < _DEEPEST and id(value) not in above and is_plain(key, 1):
                found[key] = plain_parts(value, (*above, id(value)))
        return _Parts(found)

    def has_parts(value: Any) -> bool:
        if isinstance(value, type):
            return value.__module__ == name and not isinstance(value, enum.EnumMeta)
        return type(value) is dict or is_settings_object(value, lambda module: module in own or module == name)

    return partial(_fill_module, name, encode(plain_parts(sys.modules[name], ())))


def _pickles(value: Any) -> bool:
    try:
        return issubclass(type(value), int | float | str) or bool(encode(value))
    except Exception:
        return False


@_stored
def _fill_module(name: str, parts: bytes) -> None:
    _fill(importlib.import_module(name), decode(parts)[0].parts)


def _fill(holder: Any, parts: dict[Any, Any]) -> None:
    """Set each part, in place where that can be done, since other modules may have imported the very object."""
    current = holder if isinstance(holder, dict) else attributes(holder)
    for key, value in parts.items():
        old = current.get(key)
        if type(value) is _Parts:
            if type(old) is dict or hasattr(old, "__dict__"):
                _fill(old, value.parts)
        elif type(old) is not type(value) or not _refill(old, value):
            _set(holder, key, value)


def _refill(old: Any, value: Any) -> bool:
    """Give an object the content of another of its type. Return False if it cannot be changed in place."""
    if isinstance(old, dict):
        for key in old.keys() - value.keys():
            del old[key]
        _fill(old, value)
    elif isinstance(old, list):
        old[:] = value
    elif isinstance(old, set):
        old.clear()
        old.update(value)
    elif isinstance(old, np.ndarray) and old.flags.writeable and (old.shape, old.dtype) == (value.shape, value.dtype):
        old[...] = value
    elif hasattr(old, "__dict__") and not isinstance(old, (*_ATOMS, tuple, np.ndarray)):
        _refill(vars(old), vars(value))
    else:
        return False
    return True


def _set(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict):
        holder[key] = value
    elif isinstance(holder, type):
        setattr(holder, key, value)
    else:
        object.__setattr__(holder, key, value)  # A dataclass may be frozen.
