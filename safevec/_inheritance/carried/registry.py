"""Carries Gymnasium's registry to workers, which do not run the script that filled it."""

import copy
import dataclasses
import sys
from collections.abc import Collection
from functools import cached_property
from typing import Any

import gymnasium

from safevec._errors import BadTypeError
from safevec._inheritance.values import is_unseeded_generator
from safevec._system.imports import module_of
from safevec._transport.codec import decode, encode
from safevec._warnings import warn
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


def encode_registry(per_process: Collection[str] | None) -> bytes:
    """Encode Gymnasium's registry, and the script's objects that it names as ``__main__:name``.

    If workers run the script again, ``per_process`` has its variables that differ by process.
    """
    specs = {}
    main = sys.modules["__main__"]
    script_objects = {name: parcel(getattr(main, name), f"'__main__:{name}'") for name in registered_from_script()}
    for env_id, original in gymnasium.registry.items():
        spec = copy.copy(original)
        specs[env_id] = spec
        for field in _ENTRY_POINTS:
            entry = getattr(spec, field)
            if callable(entry):
                variables: dict[str, Any] = {}
                setattr(spec, field, parcel(entry, f"the entry point of {env_id!r}", variables=variables))
                if per_process is not None:
                    _warn_of_the_trainers_own(env_id, variables, per_process)
    try:
        return encode((specs, script_objects))
    except Exception:
        # Some spec's arguments cannot be pickled. Only an environment that is really made may fail for it.
        for env_id, spec in specs.items():
            if (whole := parcel(spec, f"the registration of {env_id!r}")).encoded is None:
                specs[env_id] = type(spec)(env_id, entry_point=whole)  # type: ignore[arg-type]
        return encode((specs, script_objects))


def _warn_of_the_trainers_own(env_id: str, variables: dict[str, Any], per_process: Collection[str]) -> None:
    """Warn of copied variables that each of ``SubprocVecEnv``'s workers would make anew, as it registers the class."""
    for name, value in sorted(variables.items()):
        if name in per_process or is_unseeded_generator(value):
            warn(
                f"the entry point of {env_id!r} uses the script's `{name}`, of which every worker gets the trainer's "
                "copy. So they draw the same numbers from it, or use the same name. Make it in the environment's "
                "constructor, or register the class by its name, as in entry_point='__main__:Env'."
            )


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


# In either


def entry_point_of(env_id: str) -> Any:
    """Return the class or the function that is registered under this id, a text such as ``"module:Class"``, or None."""
    entry_point = getattr(gymnasium.registry.get(env_id), "entry_point", None)
    return entry_point._target if isinstance(entry_point, _LazyEntryPoint) else entry_point
