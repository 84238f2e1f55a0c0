"""Carries gin's bindings to workers.

gin's text form cannot name a configurable that is not imported yet, so this uses its private tables.
"""

import copy
import importlib
import sys
from collections.abc import Callable, Iterator, MutableMapping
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


def remember_bindings() -> Callable[[], None]:
    """Return a function that puts back the present bindings, or the trainer's if gin is yet to be imported."""
    earlier: dict[tuple[str, str], Any] = {}

    def remember(config: Any) -> None:
        earlier.update({key: copy.copy(bindings) for key, bindings in config._CONFIG.items()})

    def put_back() -> None:
        if earlier:
            sys.modules["gin.config"]._CONFIG.update(earlier)

    when_imported("gin.config", remember)
    return put_back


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

    def __copy__(self) -> Any:
        is_unpickled = "_values" in vars(self)
        return dict(self._values) if is_unpickled else _Bindings(self._waiting)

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
