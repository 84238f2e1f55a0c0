"""Takes fingerprints of the values in a module, so that two processes can compare theirs.

It reads only what is stored. No property runs, and no lazy object, such as an ``.npz`` file or a memory map, is read.
"""

import argparse
import array
import contextvars
import dataclasses
import enum
import functools
import inspect
import itertools
import mmap
import os
import re
import threading
import types
import zlib
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np

from safevec._inheritance.functions import enclosed_values, operations_of
from safevec._system.imports import module_of, usual_name
from safevec._transport.code_pickler import CACHED_FUNCTION

# A number or a bool is itself. Anything else is the text of a checksum, since a string may be a secret.
Fingerprints = dict[str, bool | int | float | str]
CACHE_NAME = re.compile(r"cache|memo(?!ry)", re.IGNORECASE)
# In a value's name, these lead into a function.
CLOSURE = ".<closure>"
CACHED = ".<cached>"
ATTRIBUTES = ".<attributes>"
# The mappings of these libraries are no dicts, but hold only settings.
_CONFIG_LIBRARIES = ("omegaconf", "ml_collections", "configparser")
# These keep what they were fitted to in plain attributes.
_FITTED = ("sklearn.BaseEstimator", "stable_baselines3.RunningMeanStd", "gymnasium.RunningMeanStd")
# The ``repr`` of each of these is its value, and is the same in every process.
_SHOWN_WHOLE = (
    *("datetime.date", "datetime.time", "datetime.timedelta", "decimal.Decimal", "fractions.Fraction"),
    *("builtins.slice", "itertools.count", "re.Pattern", "numpy.dtype", "torch.dtype", "numpy.poly1d"),
    *("pandas.Period", "pandas.BaseOffset", "pandas.Interval", "datetime.timezone", "zoneinfo.ZoneInfo"),
)
# Each of these is told by a few of its attributes.
_TOLD_BY = {
    "gymnasium.Space": ("low", "high", "n", "nvec"),
    "scipy.rv_frozen": ("dist", "args", "kwds"),
    "string.Template": ("template",),
    "scipy._data_matrix": ("data", "indices", "indptr", "coords", "offsets"),  # This is a sparse matrix.
}
_DEEPEST = 5
_MOST_ITEMS = 1000
_MOST_ROWS = 100
_MOST_BYTES = 1 << 20
_LARGEST_READ_WHOLE = 32 << 20  # Reading so many bytes takes about 20 ms. Of more, ``_MOST_BYTES`` are sampled.
_MOST_VALUES = 20_000  # Each variable has this limit to itself, so that a large one hides no other.
_CODE = (types.FunctionType, types.BuiltinFunctionType, type)


def stands_for_nothing(fingerprint: Any) -> bool:
    """Return whether this side of a ``Difference`` has no value, or has None."""
    return fingerprint is None or fingerprint == _fingerprint(None)


def is_settings_object(value: Any, own: Callable[[str], bool]) -> bool:
    """Return whether an object is there only to hold its attributes. ``own`` tells the user's modules by name."""
    kind = type(value)
    holds = issubclass(kind, types.SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(kind)
    return (holds or own(module_of(kind))) and not issubclass(kind, type | enum.Enum | tuple | Mapping)


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's stored attributes, with its slots."""
    found = {}
    with suppress(AttributeError):
        found = dict(object.__getattribute__(value, "__dict__") if not isinstance(value, type) else vars(value))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            with suppress(AttributeError):
                if type(slot) is types.MemberDescriptorType:
                    found[name] = slot.__get__(value)
    if type(extra_fields := found.get("__pydantic_extra__")) is dict:
        found = {**extra_fields, **found}
    return {name: part for name, part in found.items() if type(name) is str and not name.startswith(("__", "_abc_"))}


def stored_at(value: Any, dotted: str) -> Any:
    """Return what is stored at a dotted name inside this value, or None."""
    for name in dotted.split("."):
        value = attributes(value).get(name)
    return value


def fingerprints(module: types.ModuleType, own: Callable[[str], bool], only: list[str] | None = None) -> Fingerprints:
    """Return a fingerprint of each value, or ``only`` of those at some dotted names, by the expression naming it."""
    values = sorted(attributes(module).items()) if only is None else [(each, stored_at(module, each)) for each in only]
    found: Fingerprints = {}
    for name, value in values:
        found.update(_walk(f"{usual_name(module.__name__)}.{name}", value, module, own))
    return found


def summary_of(value: Any, own: Callable[[str], bool]) -> str:
    """Return all fingerprints of one value as a text, by which it can be compared with another value."""
    parts = _walk("", value, types.ModuleType(""), own)
    return str(sorted(parts.items()))


def _walk(variable: str, whole: Any, module: types.ModuleType, own: Callable[[str], bool]) -> Fingerprints:
    """Return the fingerprints of one variable's parts.

    The work is bounded alike in every process. The nearest parts come first, so that a large table of levels does not
    use up the limit before the settings beside it are reached.
    """
    found: Fingerprints = {}
    waiting: deque[tuple[str, Any, tuple[int, ...]]] = deque([(variable, whole, ())])  # Each has its holders' ids.
    listed = 1
    while waiting:
        name, value, above = waiting.popleft()
        kind = type(value)
        is_carried = value is gymnasium.registry
        if issubclass(kind, types.ModuleType) or is_carried:
            continue
        is_looked_into = listed < _MOST_VALUES and len(above) < _DEEPEST and id(value) not in above
        parts = {**_items_of(value), **_other_parts_of(value, module, own)} if is_looked_into else {}
        # A function is compared beside what it holds, since it may have been replaced by another.
        if not parts or kind in (types.FunctionType, CACHED_FUNCTION):
            found[name] = _fingerprint(value)
        waiting.extend((name + key, part, (*above, id(value))) for key, part in parts.items())
        listed += len(parts)
    return found


def _items_of(value: Any) -> dict[str, Any]:
    """Return a container's first items, each by its subscript. A sequence of single values is compared whole."""
    kind = type(value)
    if issubclass(kind, dict) or (issubclass(kind, Mapping) and kind.__module__.startswith(_CONFIG_LIBRARIES)):
        with suppress(Exception):  # A config library may fail to resolve an entry.
            items = dict.items(value) if issubclass(kind, dict) else value.items()
            return {f"[{_key(key)}]": part for key, part in itertools.islice(items, _MOST_ITEMS)}
    if issubclass(kind, list | tuple | deque):
        first = list(itertools.islice(value, _MOST_ITEMS))
        if not all(map(_is_atom, first)):
            return {f"[{place}]": part for place, part in enumerate(first)}
    return {}


def _other_parts_of(value: Any, module: types.ModuleType, own: Callable[[str], bool]) -> dict[str, Any]:
    """Return what an object, a class or a function holds, each by the text that follows its holder's name."""
    kind = type(value)
    if issubclass(kind, enum.EnumMeta) and value.__module__ == module.__name__:
        return {f".{name}": types.SimpleNamespace(**_data_of(each)) for name, each in value.__members__.items()}
    if issubclass(kind, argparse.ArgumentParser):  # An environment's ``parse_args`` would give these defaults.
        defaults = value._defaults | {action.dest: action.default for action in value._actions}
        return {f".get_default({name!r})": default for name, default in defaults.items()}
    if _keeps_data_in_attributes(value, own) or _is_own_class(value, module):
        is_its_own_dict = issubclass(kind, dict) and attributes(value).keys() <= dict.keys(value)
        return {} if is_its_own_dict else {f".{key}": part for key, part in attributes(value).items()}
    if kind is defaultdict:
        return {".default_factory": value.default_factory}
    if kind is threading.local:
        return {f".{key}": part for key, part in vars(value).items()}
    if kind is types.FunctionType and own(value.__globals__.get("__name__", "")):
        enclosed = {f"{CLOSURE}.{key}": part for key, part in _data_in_closure(value).items()}
        return enclosed | {f"{ATTRIBUTES}.{key}": part for key, part in attributes(value).items()}
    if kind is CACHED_FUNCTION and own(value.__module__) and _has_its_only_result(value):
        return {CACHED: value()}
    if kind is types.MethodType and is_settings_object(value.__self__, own):
        return {".__func__": value.__func__, ".__self__": value.__self__}
    return {}


def _keeps_data_in_attributes(value: Any, own: Callable[[str], bool]) -> bool:
    kind = type(value)
    is_users_mapping = issubclass(kind, Mapping) and own(module_of(kind))
    return is_users_mapping or kind in (ChainMap, UserDict, UserList) or is_settings_object(value, own)


def _data_of(member: enum.Enum) -> dict[str, Any]:
    """Return the value of an enum's member, and the attributes that the user has given it."""
    public = {name: part for name, part in attributes(member).items() if not name.startswith("_")}
    return {**public, "value": member._value_}


def _has_its_only_result(cached: Any) -> bool:
    """Return whether this is like a cached ``get_config()`` that has been called, so that a call runs no code."""
    function = cached.__wrapped__
    if type(function) is not types.FunctionType:
        return False
    has_arguments = bool(inspect.signature(function, follow_wrapped=False).parameters)
    return not has_arguments and cached.cache_info().currsize == 1


def _data_in_closure(function: types.FunctionType) -> dict[str, Any]:
    """Return the data that a function was made with. A decorator may keep a singleton in a dict there."""
    enclosed = enclosed_values(function).items()
    return {
        name: value for name, value in enclosed if type(value) in (dict, list, tuple, np.ndarray) or _is_atom(value)
    }


def _is_own_class(value: Any, module: types.ModuleType) -> bool:
    return issubclass(type(value), type) and value.__module__ == module.__name__


def _is_atom(value: Any) -> bool:
    return value is None or issubclass(type(value), int | float | complex | str | bytes | np.generic | enum.Enum)


def _key(key: Any) -> str:
    return repr(key)[:60] if _is_atom(key) else _text(key, 2)[:60]


def _fingerprint(value: Any) -> bool | int | float | str:
    if issubclass(type(value), np.integer | np.floating | np.bool_):
        value = value.item()
    return value if type(value) in (bool, int, float) else f"#{zlib.crc32(_text(value, 3).encode(errors='replace'))}"


def _without_safevecs_wrappers(value: Any) -> Any:
    """Return the function that one of safevec's wrappers stands for, or else the value itself.

    After ``from os.path import exists``, a module keeps the wrapper that has protected files in a rerun.
    """
    function = value.func if type(value) is functools.partial else value
    module = function.__globals__.get("__name__") if type(function) is types.FunctionType else None
    is_our_wrapper = str(module).startswith("safevec.") and "__wrapped__" in vars(value)
    return _without_safevecs_wrappers(value.__wrapped__) if is_our_wrapper else value


def _text(value: Any, depth: int) -> str:
    value = _without_safevecs_wrappers(value)
    kind = type(value)
    if issubclass(kind, str | bytes | bytearray | array.array):
        return f"{len(value)} {value[:_MOST_BYTES]!r}"
    if _is_atom(value) or issubclass(kind, os.PathLike | range):
        return str(value) if issubclass(kind, os.PathLike) else repr(value)
    if issubclass(kind, np.ndarray) and is_mapped(value):
        return f"{value.shape} {value.dtype}"
    if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
        sample = np.asarray(value)
        if value.nbytes > _LARGEST_READ_WHOLE:
            sample = sample.flat[:: value.nbytes // _MOST_BYTES]
        return f"{value.shape} {value.dtype} {zlib.crc32(sample.tobytes())}"
    if issubclass(kind, np.ndarray) and depth:
        return f"{value.shape} {_text(np.asarray(value).flat[:_MOST_ITEMS].tolist(), depth)}"
    if issubclass(kind, list | tuple | deque) and depth:
        return f"{len(value)} {[_text(part, depth - 1) for part in itertools.islice(value, _MOST_ITEMS)]}"
    if issubclass(kind, set | frozenset) and depth:
        return f"{len(value)} {sorted(_text(part, depth - 1) for part in value) if len(value) <= _MOST_ITEMS else ''}"
    if kind is types.FunctionType and value.__name__ == "<lambda>":  # All of them have that name.
        return _text([value.__defaults__, *operations_of(value.__code__)], 3)
    if kind is types.MethodType:
        return _text(value.__func__, depth)
    if kind is functools.partial and depth:
        return _text([value.func, *value.args, *sorted(value.keywords.items())], depth)
    return value.__qualname__ if issubclass(kind, _CODE) else f"{kind.__name__} {_library_objects_state(value)}"


def _library_objects_state(value: Any) -> str:
    """Describe a date, a space, a table, a network and the like by what a script may change. Anything else gets ""."""
    classes = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(value).__mro__}
    with suppress(Exception):  # Such as a tensor that counts no changes, or a numpy that keeps no seed.
        if not classes.isdisjoint(_SHOWN_WHOLE):
            return repr(value)
        if type(value) is contextvars.ContextVar:
            return _text(contextvars.copy_context().get(value), 2)
        for known in classes & _TOLD_BY.keys():
            parts = [vars(value).get(name) for name in _TOLD_BY[known]]
            return _text([sorted(part.items()) if type(part) is dict else part for part in parts], 3)
        if "pandas.NDFrame" in classes:
            return _tables_state(value)
        if not classes.isdisjoint(("pandas.Index", "pandas.ExtensionArray")):
            return f"{len(value)} {_text(list(value[:: max(1, len(value) // _MOST_ROWS)]), 2)}"
        if "stable_baselines3.BaseAlgorithm" in classes:
            return _library_objects_state(value.policy)
        # A network's first weights are random, so its changes are counted instead.
        if "torch.Module" in classes:
            changes = [(each.shape, each._version) for each in (*value.parameters(), *value.buffers())]
            return f"{changes} {[each.training for each in value.modules()]}"
        if "torch.Tensor" in classes:
            return f"{value.shape} {value._version}"
        if not classes.isdisjoint(_FITTED):
            return _text(sorted(attributes(value).items()), 2)
        if is_unseeded_generator(value):
            return "unseeded"
        if "numpy.RandomState" in classes:
            return _text(value.get_state()[1], 0)
        if "numpy.Generator" in classes:
            return f"{value.bit_generator.state} {_library_objects_state(value.bit_generator._seed_seq)}"
        if "numpy.SeedSequence" in classes:  # Its entropy may be the system's, so only its spawning counts.
            return str(value.n_children_spawned)
        if callable(value):  # numpy's functions are objects, and so are those that a library has wrapped or compiled.
            is_ufunc = type(value) is np.ufunc
            return value.__name__ if is_ufunc else str(object.__getattribute__(value, "__dict__").get("__name__", ""))
    return ""


def is_unseeded_generator(value: Any) -> bool:
    """Return whether this is a generator of numpy's that has taken its seed from the system's entropy."""
    if issubclass(type(value), np.random.RandomState):  # It keeps a sequence of entropy only if it was given no seed.
        return value._bit_generator._seed_seq is not None
    if issubclass(type(value), np.random.Generator):
        entropy = getattr(value.bit_generator._seed_seq, "entropy", None)
        return isinstance(entropy, int) and entropy >= 2**64
    return False


def _tables_state(table: Any) -> str:
    """Describe a pandas table's numbers, or a sample if it is large, and a few of its slow labels and cells."""
    frame = table.to_frame() if table.ndim == 1 else table
    size_as_floats = 8 * frame.size
    many_rows = frame.iloc[:: size_as_floats // _MOST_BYTES] if size_as_floats > _LARGEST_READ_WHOLE else frame
    numbers = many_rows.select_dtypes("number").to_numpy(float, na_value=np.nan)
    few_rows = frame.iloc[:: max(1, len(frame) // _MOST_ROWS)]
    labels = [list(frame.columns), list(few_rows.index)]
    return f"{table.shape} {_text(numbers, 0)} {_text([*labels, *few_rows.to_numpy().tolist()], 3)}"


def is_mapped(data: Any) -> bool:
    """Return whether this array's memory is a file's, or a block of shared memory."""
    while isinstance(data, np.ndarray | memoryview):
        data = data.obj if isinstance(data, memoryview) else data.base
    return isinstance(data, mmap.mmap)
