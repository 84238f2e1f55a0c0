"""Carries Gymnasium's registry to workers, which do not run the script that filled it."""

import copy
import dataclasses
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

import gymnasium

from safevec._errors import BadTypeError
from safevec._system.imports import module_of
from safevec._transport.codec import decode, encode
from safevec.stored import _stored

_ENTRY_POINTS = ("entry_point", "vector_entry_point")


@_stored
@dataclasses.dataclass
class Parcel:
    """An object that is unpickled only if it is used, since that may import a heavy module."""

    encoded: bytes | None
    problem: str = ""

    def open(self) -> Any:
        """Return the object, or raise the error that pickling it met."""
        if self.encoded is None:
            raise BadTypeError(self.problem)
        return decode(self.encoded)[0]


def parcel(value: Any, name: str, fix: str = "Register it inside the factory.", **settings: Any) -> Parcel:
    """Wrap a value. If it cannot be pickled, only a worker that uses it gets an error, with ``name`` and ``fix``."""
    try:
        return Parcel(encode(value, **settings))
    except Exception as error:
        return Parcel(None, f"{name} cannot be pickled ({error}). {fix}")


# In the trainer


def _entry_points() -> list[Any]:
    entries = []
    for spec in gymnasium.registry.values():
        entries += [getattr(spec, field) for field in _ENTRY_POINTS]
        entries += [wrapper.entry_point for wrapper in spec.additional_wrappers]
    return entries


def registered_from_script() -> set[str]:
    """Return the names of the script's objects that the registry has as ``__main__:name``."""
    names = {entry.removeprefix("__main__:") for entry in _entry_points() if str(entry).startswith("__main__:")}
    return {name for name in names if hasattr(sys.modules["__main__"], name)}


def registered_modules() -> set[str]:
    """Return the modules that ``gymnasium.make`` may import."""
    return {entry.partition(":")[0] if isinstance(entry, str) else module_of(entry) for entry in _entry_points()}


class EncodedRegistry(NamedTuple):
    """Gymnasium's registry, with the functions that it has copies of."""

    encoded: bytes
    by_value: list[FunctionType]  # These belong to entry points that are classes or functions.
    by_name: list[FunctionType]  # These belong to those such as ``"__main__:Env"``, and a rerun has its own of them.


def encode_registry() -> EncodedRegistry:
    """Encode Gymnasium's registry, and the script's objects that it names as ``__main__:name``."""
    by_value: list[FunctionType] = []
    by_name: list[FunctionType] = []
    script_objects = {
        name: parcel(getattr(sys.modules["__main__"], name), f"'__main__:{name}'", functions=by_name)
        for name in registered_from_script()
    }
    specs = {env_id: copy.copy(spec) for env_id, spec in gymnasium.registry.items()}
    for env_id, spec in specs.items():
        for field in _ENTRY_POINTS:
            entry = getattr(spec, field)
            if callable(entry):
                name = f"the entry point of {env_id!r}"
                setattr(spec, field, parcel(entry, name, functions=by_value, fills_rerun=True))
    return EncodedRegistry(_encode_specs(specs, script_objects), by_value, by_name)


def _encode_specs(specs: dict[str, Any], script_objects: dict[str, Parcel]) -> bytes:
    try:
        return encode((specs, script_objects))
    except Exception:
        # Some spec's arguments cannot be pickled. Only an environment that is really made may fail for it.
        for env_id, spec in specs.items():
            if (whole := parcel(spec, f"the registration of {env_id!r}")).encoded is None:
                specs[env_id] = type(spec)(env_id, entry_point=whole)  # type: ignore[arg-type]
        return encode((specs, script_objects))


# In a worker


class _LazyEntryPoint:
    """Stands for an environment's class or function, until it is called."""

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel

    @cached_property
    def _target(self) -> Any:
        return self._parcel.open()

    def __call__(self, **kwargs: Any) -> Any:
        return self._target(**kwargs)

    @property
    def metadata(self) -> Any:
        """The class's metadata, from which ``gymnasium.make`` reads the render modes."""
        return self._target.metadata

    def __deepcopy__(self, memo: dict) -> "_LazyEntryPoint":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel.open, (self._parcel,)


def install_registry(encoded: bytes) -> dict[str, Parcel]:
    """Add what ``encode_registry`` returned to this process's registry. Return the script's objects that it names."""
    specs, script_objects = decode(encoded)[0]
    for spec in specs.values():
        for name in _ENTRY_POINTS:
            if isinstance(getattr(spec, name), Parcel):
                setattr(spec, name, _LazyEntryPoint(getattr(spec, name)))
    gymnasium.registry.update(specs)
    return script_objects


class SpecsWatch:
    """Remembers the registrations as they are now."""

    def __init__(self) -> None:
        self._earlier = dict(gymnasium.registry)

    def replaced(self) -> Iterator[tuple[str, Any, Any]]:
        """Yield each one that has been made anew: what to call it, its earlier fields, and its present ones."""
        for env_id, earlier in self._earlier.items():
            present = gymnasium.registry.get(env_id, earlier)
            if present is not earlier:
                with suppress(Exception):  # The trainer's could not be pickled, so the new one is the only one.
                    yield f"registration of {env_id!r}", _fields_of(earlier), _fields_of(present)


def _fields_of(spec: Any) -> dict[str, Any]:
    return {name: _opened(value) for name, value in vars(spec).items()}


# In either


def _opened(entry_point: Any) -> Any:
    return entry_point._target if isinstance(entry_point, _LazyEntryPoint) else entry_point


def entry_point_of(env_id: str) -> Any:
    """Return the class or the function that is registered under this id, a text such as ``"module:Class"``, or None."""
    return _opened(getattr(gymnasium.registry.get(env_id), "entry_point", None))
