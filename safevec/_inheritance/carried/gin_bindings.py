"""Carries gin's bindings to workers.

gin's text form cannot name a configurable that is not imported yet, so this uses its private tables.
"""

import copy
import importlib
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from safevec._inheritance.carried.registry import Parcel, parcel
from safevec._inheritance.carried.settings import Setting
from safevec._system.imports import when_imported
from safevec.stored import _stored

_FIX = "Bind it inside the factory."


def gin_settings() -> Iterator[Setting]:
    """Yield a setting with every binding, if the trainer has any."""
    if (config := sys.modules.get("gin.config")) is not None and config._CONFIG:
        reducers = {config.ConfigurableReference: partial(_reduce_reference, config)}
        bindings = {
            key: parcel(own, f"gin's binding of {key[1]}", _FIX, reducers=reducers)
            for key, own in config._CONFIG.items()
        }
        yield partial(when_imported, "gin.config", partial(_bind, bindings))
        if scope := config.current_scope():  # The environments are made inside ``gin.config_scope``.
            yield partial(when_imported, "gin.config", partial(_enter_scope, scope))


def bindings_in_use() -> dict[tuple[str, str], dict[str, Any]]:
    """Return this process's bindings by scope and configurable, without those that nothing has unpickled yet."""
    everything = getattr(sys.modules.get("gin.config"), "_CONFIG", {})
    return {key: dict(each) for key, each in everything.items() if type(each) is not _Bindings or each.is_unpickled}


class BindingsWatch:
    """Remembers the bindings as they are now, or as the trainer's will be once gin is imported."""

    def __init__(self) -> None:
        self._earlier: dict[tuple[str, str], Any] = {}
        when_imported("gin.config", self._remember)

    def _remember(self, config: Any) -> None:
        self._earlier = {key: copy.copy(bindings) for key, bindings in config._CONFIG.items()}

    def replaced(self) -> Iterator[tuple[str, Any, Any]]:
        """Yield each one that may have been made anew: what to call it, its earlier value, and its present one."""
        for key, bindings in bindings_in_use().items():
            with suppress(Exception):  # The trainer's could not be pickled.
                for name, earlier in self._earlier.get(key, {}).items():
                    yield f"gin binding {key[1]}.{name}", earlier, bindings.get(name)


def _reduce_reference(config: Any, reference: Any) -> Any:
    target = reference.configurable
    scope = "/".join(reference.scopes)
    if target.selector == "gin.constant" and scope != "gin.REQUIRED":
        return _itself, (config._CONSTANTS[scope],)
    wrapped = parcel(target.wrapped, f"the configurable {target.selector}", _FIX)
    return _reference, (scope, reference.evaluate, target.module, target.name, target.wrapped.__module__, wrapped)


@_stored
def _itself(value: Any) -> Any:
    return value


@_stored
def _reference(scope: str, evaluate: bool, module: str, name: str, home: str, wrapped: Parcel) -> Any:
    config = sys.modules["gin.config"]
    selector = f"{module}.{name}" if module else name
    importlib.import_module(home)
    if selector not in config._REGISTRY:  # The script has registered it.
        config.external_configurable(wrapped.open(), name, module)
    return config.ConfigurableReference(f"{scope}/{selector}" if scope else selector, evaluate)


@_stored
def _bind(bindings: dict[tuple[str, str], Parcel], config: Any) -> None:
    config._CONFIG.update({key: _Bindings(own) for key, own in bindings.items()})
    if not isinstance(config._config_str, partial):
        config._config_str = partial(_config_str_with_stand_ins, config, config._config_str)


@_stored
def _enter_scope(scope: list[str], config: Any) -> None:
    config._SCOPE_MANAGER.enter_scope(scope)


def _config_str_with_stand_ins(config: Any, config_str: Any, bindings: Any, *args: Any, **kwargs: Any) -> str:
    """gin can print only the bindings of what is registered, and the learner's configurables are not, in a worker."""
    for values in bindings.values():
        dict(values)  # Unpickling a binding registers what it refers to.
    missing = {selector for _, selector in bindings if selector not in config._REGISTRY}
    with config.unlock_config():
        for selector in missing:
            module, _, name = selector.rpartition(".")
            config.external_configurable(lambda **kwargs: None, name, module or None)
    try:
        return config_str(bindings, *args, **kwargs)
    finally:
        for selector in missing:
            config._REGISTRY.pop(selector)


class _Bindings(MutableMapping):
    """The bindings of one configurable.

    They are unpickled when it is called, since the learner's would import torch.
    """

    def __init__(self, waiting: Parcel) -> None:
        self._waiting = waiting

    @cached_property
    def _values(self) -> dict[str, Any]:
        return self._waiting.open()

    @property
    def is_unpickled(self) -> bool:
        """Whether anything has read or set these bindings."""
        return "_values" in vars(self)

    def __copy__(self) -> Any:
        """Return a copy that later bindings do not change, and unpickle nothing for it."""
        return dict(self._values) if self.is_unpickled else _Bindings(self._waiting)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._values[name] = value

    def __delitem__(self, name: str) -> None:
        del self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
