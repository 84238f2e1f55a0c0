"""``inherit=``: copies the plain data of whole modules to the workers."""

import datetime
import decimal
import enum
import fractions
import importlib
import logging
import os
import sys
import types
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from safevec._errors import BadValueError
from safevec._inheritance.carried.settings import Setting
from safevec._inheritance.functions import rebound_globals
from safevec._inheritance.source.script_analysis import LEARNERS_AND_TOOLS
from safevec._inheritance.source.syntax import lies_in
from safevec._inheritance.values import attributes, is_settings_object
from safevec._transport.codec import decode, encode
from safevec.stored import _stored

_ATOMS = (type(None), int, float, complex, str, bytes, range, np.generic, enum.Enum, os.PathLike)
_ATOMS += (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction)  # type: ignore[assignment]
_CONFIG_LIBRARIES = ("omegaconf", "ml_collections", "yacs", "easydict", "pydantic", "gymnasium.spaces")
# A function uses these, and keeps no setting in them.
_TOOLS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type, logging.Logger)
_DEEPEST = 8
# By its id, this has each of a worker's objects that has been filled, and the trainer's that it was filled from.
_Filled = dict[int, tuple[Any, Any]]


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
        if name == "sys":
            raise BadValueError("inherit: leave out 'sys', which is each process's own. Set it up in the factory.")
        try:
            importlib.import_module(name)
        except (ImportError, TypeError, ValueError) as error:
            raise BadValueError(
                f"inherit: the module {name!r} cannot be imported ({error}). Check its name."
            ) from error
    return names


def module_setting(name: str, own: Collection[str]) -> Setting:
    """Return a setting that gives a worker's module the plain data that it has here. ``own`` are the user's modules."""
    return partial(_fill_module, name, encode(_PlainData(name, own).parts_of(sys.modules[name], ())))


def can_inherit(module: str, path: str, is_call: bool, own: Collection[str]) -> bool:
    """Return whether ``inherit=[module]`` would carry what is assigned at this dotted path, or set by calling it."""
    if is_call and lies_in(module, LEARNERS_AND_TOOLS):  # torch keeps its settings in native code.
        return False
    if module == "sys":  # ``checked_modules`` refuses it.
        return False
    if module not in sys.modules or path == module:  # The line does not show what it sets, as with ``setattr``.
        return True
    data = _PlainData(module, own)
    value: Any = sys.modules[module]
    for name in path.removeprefix(f"{module}.").split("."):
        value = attributes(value).get(name)
        if not data.has_parts(value):
            break
    # A function keeps its setting in its own module. That of a native one, or of another module's, is out of reach.
    if is_call and callable(value):
        is_its_own = isinstance(value, types.FunctionType) and value.__module__ == module
        return is_its_own and _reaches_only_plain_data(value, data)
    return data.is_plain(value) or data.has_parts(value)


def _reaches_only_plain_data(function: types.FunctionType, data: "_PlainData") -> bool:
    """Return whether all variables that a setter mentions would be copied. A generator or a function would not."""
    rebound = rebound_globals(function)
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        is_a_tool = name not in rebound and issubclass(type(value), _TOOLS)
        if not (is_a_tool or data.is_plain(value) or data.has_parts(value)):
            return False
    return True


class _PlainData:
    """Picks out the plain data of one module."""

    def __init__(self, module: str, own: Collection[str]) -> None:
        self._module = module
        self._own = own

    def is_plain(self, value: Any, depth: int = _DEEPEST) -> bool:
        """Return whether this can be copied whole."""
        kind = type(value)
        if issubclass(kind, _ATOMS) or kind.__module__.startswith(_CONFIG_LIBRARIES):
            return True
        if issubclass(kind, np.ndarray):
            return not value.dtype.hasobject
        if issubclass(kind, dict):
            parts = [*value, *value.values()]
        elif issubclass(kind, list | tuple | set | frozenset):
            parts = list(value)
        elif is_settings_object(value, lambda module: self._is_users(module) or module == "__main__"):
            parts = list(attributes(value).values())
        else:
            return False
        return depth > 0 and all(self.is_plain(part, depth - 1) for part in parts)

    def has_parts(self, value: Any) -> bool:
        """Return whether this is a class, a dict or a settings object, whose parts can be copied one by one."""
        if isinstance(value, type):
            return value.__module__ == self._module and not isinstance(value, enum.EnumMeta)
        return type(value) is dict or is_settings_object(value, self._is_users)

    def parts_of(self, holder: Any, above: tuple[int, ...]) -> _Parts:
        """Return the plain parts of this. ``above`` has the ids of what holds it."""
        found = {}
        for key, value in (holder if type(holder) is dict else attributes(holder)).items():
            if self.is_plain(value) and _pickles(value):
                found[key] = value
            elif self.has_parts(value) and len(above) < _DEEPEST and id(value) not in above and self.is_plain(key, 1):
                found[key] = self.parts_of(value, (*above, id(value)))
        return _Parts(found)

    def _is_users(self, module: str) -> bool:
        return module in self._own or module == self._module


def _pickles(value: Any) -> bool:
    try:
        return issubclass(type(value), int | float | str) or bool(encode(value))
    except Exception:
        return False


@_stored
def _fill_module(name: str, parts: bytes) -> None:
    _fill(importlib.import_module(name), decode(parts)[0].parts, {})


def _fill(holder: Any, parts: dict[Any, Any], filled: _Filled) -> None:
    """Set each part, in place where that can be done, since other modules may have imported the very object."""
    current = holder if isinstance(holder, dict) else attributes(holder)
    for key, value in parts.items():
        old = current.get(key)
        if type(value) is _Parts:
            if type(old) is dict or hasattr(old, "__dict__"):
                _fill(old, value.parts, filled)
        elif id(old) in filled:
            # It has two names here, as after `CONFIG = EASY`. The trainer may have given this one to another object.
            counterparts = (own for own, trainers in filled.values() if trainers is value)
            _set(holder, key, next(counterparts, value))
        elif type(old) is type(value) and _refill(old, value, filled):
            filled[id(old)] = old, value
        else:
            _set(holder, key, value)
    if isinstance(holder, dict):
        _put_in_order(holder, [key for key in parts if key in holder])


def _put_in_order(holder: dict[Any, Any], keys: list[Any]) -> None:
    """Give these keys this order, which a seeded choice among them depends on. Any other key keeps its place."""
    wanted = set(keys)
    in_turn = iter(keys)
    order = [next(in_turn) if key in wanted else key for key in holder]
    if order == list(holder):
        return
    for key in order:
        value = holder[key]
        del holder[key]
        holder[key] = value


def _refill(old: Any, value: Any, filled: _Filled) -> bool:
    """Give an object the content of another of its type. Return False if it cannot be changed in place."""
    if isinstance(old, dict):
        for key in old.keys() - value.keys():
            del old[key]
        _fill(old, value, filled)
    elif isinstance(old, list):
        old[:] = value
    elif isinstance(old, set):
        old.clear()
        old.update(value)
    elif isinstance(old, np.ndarray) and old.flags.writeable and (old.shape, old.dtype) == (value.shape, value.dtype):
        old[...] = value
    elif hasattr(old, "__dict__") and not isinstance(old, (*_ATOMS, tuple, np.ndarray)):
        _refill(vars(old), vars(value), filled)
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
