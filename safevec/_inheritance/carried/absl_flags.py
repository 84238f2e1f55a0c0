"""Carries the values of absl's flags to workers."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from safevec._inheritance.carried.registry import Parcel, parcel
from safevec._inheritance.carried.settings import Setting
from safevec._system.imports import when_imported
from safevec.stored import _stored

_LOGGING_FLAGS = ("verbosity", "log_dir", "logtostderr", "alsologtostderr", "stderrthreshold", "showprefixforinfo")
_FIX = "Pass the factory plain data."
_definitions: dict[str, Any] = {}  # A worker's modules have defined these flags, whose names the carried ones hold.


def absl_settings() -> Iterator[Setting]:
    """Yield the flags of absl's logging, and all that are not absl's own if the trainer has parsed any."""
    if (logging := sys.modules.get("absl.logging")) is not None:
        own = {name: logging.FLAGS[name].value for name in _LOGGING_FLAGS if name in logging.FLAGS}
        yield partial(when_imported, "absl.logging", partial(_set_logging_flags, own))
    flags = sys.modules.get("absl.flags")
    if flags is None or not flags.FLAGS.is_parsed():
        return
    values = {}
    for module, defined in flags.FLAGS.flags_by_module_dict().items():
        for flag in defined:
            if not module.startswith("absl.") and _is_in_force(flags.FLAGS, flag):
                value = parcel(flag.value, f"the flag --{flag.name}", _FIX)
                default = parcel(flag.default, f"the default of the flag --{flag.name}", _FIX)
                details = _text_of(flag), module, flag.boolean, flag.short_name, default
                values[flag.name] = value, flag.present, *details
    yield partial(when_imported, "absl.flags", partial(_set_flags, values))


def flags_in_use() -> dict[str, Any]:
    """Return the value of each of this process's flags, without those that nothing has unpickled yet."""
    all_flags = getattr(sys.modules.get("absl.flags"), "FLAGS", {})
    stored = {name: vars(all_flags[name]) for name in all_flags}  # A flag's ``value`` may load a file, or raise.
    return {name: fields.get("_value") for name, fields in stored.items() if fields.get("waiting") is None}


def _is_in_force(all_flags: Any, flag: Any) -> bool:
    """Return False for a flag that was deleted, or that another of the same name has replaced."""
    return flag.name in all_flags and all_flags[flag.name] is flag


def _text_of(flag: Any) -> str:
    """Return the flag as it would stand on a command line. Some types of flag cannot say."""
    try:
        return flag.serialize()
    except Exception:
        return f"--{flag.name}={flag.value}"


@_stored
def _set_logging_flags(values: dict[str, Any], absl_logging: Any) -> None:
    """Setting the verbosity also changes the level of a logger. That is undone, since levels are carried too."""
    logger = absl_logging.get_absl_logger()
    levels = logger.level, logger.root.level
    for name, value in values.items():
        absl_logging.FLAGS[name].value = value
    logger.setLevel(levels[0])
    logger.root.setLevel(levels[1])


@_stored
def _set_flags(values: dict[str, tuple[Any, ...]], flags: Any) -> None:
    """Define each flag with the trainer's value. A module that defines it later leaves that value as it is."""

    class Carried(flags.Flag):  # type: ignore[misc]
        """A flag whose value is unpickled only when it is read, since that may import the learner."""

        waiting: Parcel | None = None
        waiting_default: Parcel | None = None
        text: str | None = None  # This is the trainer's serialised form, until the worker sets another value.

        def serialize(self) -> str:
            """Return the flag as it would stand on a command line."""
            return super().serialize() if self.text is None else self.text

        @property
        def value(self) -> Any:
            if self.waiting is not None:
                self._value = self.waiting.open()
                self.waiting = None
            return self._value

        @value.setter
        def value(self, value: Any) -> None:
            self._value = value
            self.waiting = None
            self.text = None

        @property
        def default(self) -> Any:
            return self._default if self.waiting_default is None else self.waiting_default.open()

        @default.setter
        def default(self, default: Any) -> None:
            self._default = default
            self.waiting_default = None

        def parse(self, argument: Any) -> None:
            """Read the flag from a command line again. If no module here defines it, it keeps its value."""
            if (definition := _definitions.get(self.name)) is not None:
                definition.parse(argument)
                self.value = definition.value

    # ``flags_into_string`` goes through the flags of each module. A later definition would be listed there with its
    # default, though it has no effect.
    vars(flags.FLAGS)["register_flag_by_module"] = partial(_register_if_in_force, flags.FLAGS)
    for name, (value, present, *rest) in values.items():
        # A recording of version 1 has only the first two.
        text, module, boolean, short_name, *default = rest or (None, "__main__", False, None)
        carried = Carried(
            flags.ArgumentParser(),
            flags.ArgumentSerializer(),
            name,
            None,
            "",
            short_name=short_name,
            boolean=boolean,
            allow_override=True,
            allow_using_method_names=True,
        )
        carried.waiting = value
        carried.waiting_default = default[0] if default else None
        carried.text = text
        carried.present = present
        carried.using_default_value = False
        flags.FLAGS[name] = carried
        flags.FLAGS.register_flag_by_module(module, carried)
    flags.FLAGS.mark_as_parsed()


def _register_if_in_force(all_flags: Any, module: str, flag: Any) -> None:
    if _is_in_force(all_flags, flag):
        type(all_flags).register_flag_by_module(all_flags, module, flag)
    else:
        _definitions[flag.name] = flag
        all_flags[flag.name] = all_flags[flag.name]  # This takes back the short name, which the definition has taken.
