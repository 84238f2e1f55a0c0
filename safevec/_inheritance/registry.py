"""Gymnasium's registry, for workers that do not run the script that filled it."""

import copy
import sys
from typing import Any

import gymnasium

from safevec._transport.codec import encode
from safevec._worker.registry import Parcel


def encode_registry() -> bytes:
    """Gymnasium's registry, and the script's objects that it names."""
    specs, script_objects = {}, {}
    for env_id, original in gymnasium.registry.items():
        spec = specs[env_id] = copy.copy(original)
        for field in ("entry_point", "vector_entry_point"):
            entry = getattr(spec, field)
            if callable(entry):
                setattr(spec, field, parcel(entry, f"the entry point of {env_id!r}"))
            elif entry and entry.startswith("__main__:") and hasattr(sys.modules["__main__"], entry[9:]):
                script_objects[entry[9:]] = parcel(getattr(sys.modules["__main__"], entry[9:]), repr(entry))
    try:
        return encode((specs, script_objects))
    except Exception:  # only an environment that is really made may fail for this
        for env_id, spec in specs.items():
            if (whole := parcel(spec, f"the registration of {env_id!r}")).encoded is None:
                specs[env_id] = type(spec)(env_id, entry_point=whole)  # type: ignore[arg-type]
        return encode((specs, script_objects))


def parcel(value: Any, name: str, fix: str = "Register it inside the factory.", **settings: Any) -> Parcel:
    try:
        return Parcel(encode(value, **settings))
    except Exception as error:
        return Parcel(None, f"{name} cannot be pickled ({error}). {fix}")
