"""Makes a fresh process resemble the user's script: its imports and its registrations."""

import dataclasses
import importlib
import sys
import warnings
from contextlib import suppress
from functools import cached_property
from typing import Any

import gymnasium

from safevec._errors import BadTypeError, MisuseError
from safevec._transport.codec import decode
from safevec._transport.messages import Setup

_rerunning = False


def set_up(setup: Setup) -> None:
    # Importing a module registers once more the ids that came along from the trainer.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    if setup.rerun is not None:
        _rerun(setup.rerun)
    for name in setup.imports:
        importlib.import_module(name)
    for name in setup.early_imports:
        with suppress(Exception):  # the build will meet the same error, and report it
            importlib.import_module(name)
    _install_registry(*decode(setup.registry)[0])


def refuse_if_rerunning() -> None:
    if _rerunning:
        raise MisuseError(
            "the script starts environments at its top level, so running it again in a worker would start "
            "more without end. Put that code under `if __name__ == '__main__':`, or pass rerun_main=False."
        )


def _rerun(main: dict[str, str]) -> None:
    from multiprocess.spawn import prepare

    global _rerunning
    _rerunning = True
    try:
        prepare(main)
    finally:
        _rerunning = False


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


def _install_registry(specs: dict[str, Any], script_objects: dict[str, Parcel]) -> None:
    for spec in specs.values():
        for name in ("entry_point", "vector_entry_point"):
            if isinstance(getattr(spec, name), Parcel):
                setattr(spec, name, _LazyEntryPoint(getattr(spec, name)))
    gymnasium.registry.update(specs)
    main = vars(sys.modules["__main__"])

    def load_script_object(name: str) -> Any:
        if name not in script_objects:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return main.setdefault(name, script_objects[name].open())

    main.setdefault("__getattr__", load_script_object)
