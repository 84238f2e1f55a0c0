"""The values in the user's own modules, in a form that one process can compare with another's."""

import dataclasses
import enum
import itertools
import os
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from safevec._system.imports import when_imported
from safevec._transport.messages import Difference

# A number or a bool is itself. Anything else is the text of a checksum, since a string may be a secret.
Fingerprints = dict[str, bool | int | float | str]
_DEEPEST, _MOST_ITEMS, _MOST_BYTES, _MOST_VALUES = 5, 1000, 1 << 20, 20_000
_CODE = (types.FunctionType, types.BuiltinFunctionType, type)


def is_settings_object(value: Any, own: Callable[[str], bool]) -> bool:
    """An object that is there to hold its attributes."""
    kind = type(value)
    holds = issubclass(kind, types.SimpleNamespace) or kind.__module__ == "argparse" or dataclasses.is_dataclass(kind)
    return (holds or own(kind.__module__)) and not issubclass(kind, type | enum.Enum | tuple | Mapping)


def attributes(value: Any) -> dict[str, Any]:
    """Only what is stored. No property runs, and no lazy object loads."""
    found = {}
    with suppress(AttributeError):
        found = dict(object.__getattribute__(value, "__dict__") if not isinstance(value, type) else vars(value))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            with suppress(AttributeError):
                if type(slot) is types.MemberDescriptorType:
                    found[name] = slot.__get__(value)
    return {name: part for name, part in found.items() if type(name) is str and not name.startswith(("__", "_abc_"))}


def fingerprints(module: types.ModuleType, own: Callable[[str], bool]) -> Fingerprints:
    """By the expression that names each value. There is a bound on the work, the same in every process."""
    budget = iter(range(_MOST_VALUES))

    def walk(name: str, value: Any, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if issubclass(kind, types.ModuleType) or next(budget, None) is None:
            return
        parts: dict[str, Any] = {}
        if len(above) < _DEEPEST and id(value) not in above:
            if issubclass(kind, Mapping):
                with suppress(Exception):  # a config library's may fail to resolve an entry
                    items = itertools.islice(value.items(), _MOST_ITEMS)
                    parts = {f"{name}[{_key(key)}]": part for key, part in items}
            elif issubclass(kind, list | tuple) and not all(map(_is_atom, value[:_MOST_ITEMS])):
                parts = {f"{name}[{place}]": part for place, part in enumerate(value[:_MOST_ITEMS])}
            elif is_settings_object(value, own) or _is_own_class(value, module):
                parts = {f"{name}.{key}": part for key, part in attributes(value).items()}
        if not parts:
            yield name, _fingerprint(value)
        for key, part in parts.items():
            yield from walk(key, part, (*above, id(value)))

    values = sorted(attributes(module).items())
    return dict(pair for key, value in values for pair in walk(f"{module.__name__}.{key}", value, ()))


def _is_own_class(value: Any, module: types.ModuleType) -> bool:
    kind = type(value)
    return issubclass(kind, type) and not issubclass(kind, enum.EnumMeta) and value.__module__ == module.__name__


def _is_atom(value: Any) -> bool:
    return value is None or issubclass(type(value), int | float | complex | str | bytes | np.generic | enum.Enum)


def _key(key: Any) -> str:
    return repr(key)[:60] if _is_atom(key) else _text(key, 2)[:60]


def _fingerprint(value: Any) -> bool | int | float | str:
    if issubclass(type(value), np.integer | np.floating | np.bool_):
        value = value.item()
    return value if type(value) in (bool, int, float) else f"#{zlib.crc32(_text(value, 3).encode(errors='replace'))}"


def _text(value: Any, depth: int) -> str:
    kind = type(value)
    if issubclass(kind, str | bytes):
        return f"{len(value)} {value[:_MOST_BYTES]!r}"
    if _is_atom(value) or issubclass(kind, os.PathLike | range):
        return str(value) if issubclass(kind, os.PathLike) else repr(value)
    if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
        sample = np.asarray(value).flat[:: max(1, value.nbytes // _MOST_BYTES)]
        return f"{value.shape} {value.dtype} {zlib.crc32(sample.tobytes())}"
    if issubclass(kind, list | tuple) and depth:
        return f"{len(value)} {[_text(part, depth - 1) for part in value[:_MOST_ITEMS]]}"
    if issubclass(kind, set | frozenset) and depth:
        return f"{len(value)} {sorted(_text(part, depth - 1) for part in value) if len(value) <= _MOST_ITEMS else ''}"
    return value.__qualname__ if issubclass(kind, _CODE) else kind.__name__


class Comparison:
    """Finds the values that differ from the trainer's, both when their module was imported and after the build.

    So a value that the factory itself sets, to the trainer's or to any other, is no difference.
    """

    def __init__(self, trainers: Mapping[str, Fingerprints], report: Callable[[list[Difference]], None]) -> None:
        self._trainers, self._report, self._built = trainers, report, False
        self._suspects: dict[str, set[str]] = {}

    def watch(self) -> None:
        """Just before the first factory runs."""
        for name in self._trainers:
            when_imported(name, lambda module, name=name: self._imported(name))  # type: ignore[misc]

    def _imported(self, name: str) -> None:
        found = self._differences(name)
        self._suspects[name] = {difference.name for difference in found}
        if self._built and found:
            self._report(found)

    def after_build(self) -> list[Difference]:
        self._built = True
        suspects = {name: names for name, names in self._suspects.items() if names}
        return [each for name, names in suspects.items() for each in self._differences(name) if each.name in names]

    def _differences(self, name: str) -> list[Difference]:
        if not isinstance(module := sys.modules.get(name), types.ModuleType):
            return []
        theirs, ours = self._trainers[name], fingerprints(module, self._trainers.__contains__)
        # What only the worker has counts if it is an item that the trainer removed.
        names = [*theirs, *(key for key in ours if key not in theirs and key.endswith("]"))]
        pairs = ((key, theirs.get(key), ours.get(key)) for key in names)
        return [Difference(name, *each) for each in pairs if each[1] != each[2] and str(each[1]) != str(each[2])]
