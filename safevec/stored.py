"""The names by which recordings and checkpoints refer to our own code. They belong to those formats, and are no API."""

from importlib import import_module
from typing import Any, TypeVar

_T = TypeVar("_T")
_HOMES = {
    "_inheritance.carried.absl_flags": ("set_flags", "set_logging_flags"),
    "_inheritance.carried.gin_bindings": ("bind", "enter_scope", "itself", "reference"),
    "_inheritance.carried.modules": ("Parts", "fill_module"),
    "_inheritance.carried.settings": ("set_numpy_errors", "set_start_method"),
    "_inheritance.logs.levels": ("name_levels", "set_levels"),
    "_system.imports": ("when_imported",),
    "_transport.class_copies": ("class_to_fill", "fill_class", "fill_enum"),
    "_transport.code_pickler": (
        *("attribute_dict", "cached", "code", "from_module", "from_standalone_module", "in_module", "register_each"),
    ),
    "_worker.monitored": ("MonitoredFactory",),
    "_inheritance.carried.registry": ("Parcel",),
    "_replay.state.plain_data": ("script_class", "tensor"),
}


def _stored(thing: _T) -> _T:
    """Make a function or a class pickle under a name in this module, wherever it lives."""
    named: Any = thing
    named.__module__ = __name__
    named.__qualname__ = named.__name__.lstrip("_")
    globals()[named.__qualname__] = thing
    return thing


def __getattr__(name: str) -> object:
    """Import the module in which a stored name lives now."""
    for home, names in _HOMES.items():
        if name in names:
            import_module(f"safevec.{home}")
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
