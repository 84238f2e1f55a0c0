"""Gymnasium's registry, as the trainer had it."""

import dataclasses
import sys
from functools import cached_property
from typing import Any

import gymnasium

from safevec._errors import BadTypeError
from safevec._transport.codec import decode
from safevec.stored import _stored


@_stored
@dataclasses.dataclass
class Parcel:
    """An object that is unpickled only if it is used, since that may import a heavy module."""

    encoded: bytes | None
    problem: str = ""

    def open(self) -> Any:
        if self.encoded is None:
            raise BadTypeError(self.problem)
        return decode(self.encoded)[0]


class _LazyEntryPoint:
    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel

    @cached_property
    def _target(self) -> Any:
        return self._parcel.open()

    def __call__(self, **kwargs: Any) -> Any:
        return self._target(**kwargs)

    @property
    def metadata(self) -> Any:
        return self._target.metadata

    def __deepcopy__(self, memo: dict) -> "_LazyEntryPoint":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel.open, (self._parcel,)


def install_registry(specs: dict[str, Any], script_objects: dict[str, Parcel]) -> None:
    for spec in specs.values():
        for name in ("entry_point", "vector_entry_point"):
            if isinstance(getattr(spec, name), Parcel):
                setattr(spec, name, _LazyEntryPoint(getattr(spec, name)))
    gymnasium.registry.update(specs)
    main = vars(sys.modules["__main__"])

    define = main.get("__getattr__")

    def load_script_object(name: str) -> Any:
        if name in script_objects:
            return main.setdefault(name, script_objects[name].open())
        if define is None:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return define(name)

    main["__getattr__"] = load_script_object
