"""cloudpickle, with what it lacks for a script that is not run again on the other side."""

import functools
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Mapping
from typing import IO, Any

import cloudpickle

from safevec._system.imports import module_of
from safevec._transport.class_copies import came_by_value, reduce_class, reduce_received_class
from safevec.stored import _stored

# These modules need no torch themselves, but lie in packages whose ``__init__`` imports it.
_STANDALONE_MODULES = frozenset({"stable_baselines3.common.monitor"})
# For the name of its class, each has its module and its name there.
_GLOBAL_GENERATORS = {"Random": ("random", "_inst"), "RandomState": ("numpy.random.mtrand", "_rand")}
_GENERATORS = ("numpy.random._generator.Generator", "numpy.random.mtrand.RandomState", "random.Random")
CACHED_FUNCTION: Any = type(functools.lru_cache(len))


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler for values that may hold the script's own functions and classes.

    cloudpickle overwrites a class each time that an instance of it arrives. Here a class is filled in once, unless
    ``refresh`` is set, and a worker that is ``replying`` names the trainer's classes by a token. ``modules`` collects
    the names of the modules that the pickle will import, and ``functions`` the functions that it copies.

    A worker that has run the script again has a class of its own for each of the script's. With ``fills_rerun``, that
    one is filled in. A second class would fail ``isinstance``, and would be registered twice by its base.
    """

    def __init__(
        self,
        file: IO[bytes],
        buffer_callback: Callable[[Any], bool],
        *,
        replying: bool = False,
        refresh: bool = False,
        fills_rerun: bool = False,
        reducers: Mapping[type, Callable[[Any], Any]] | None = None,
        modules: dict[str, None] | None = None,
        functions: list[types.FunctionType] | None = None,
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._replying = replying
        self._refresh = refresh
        self._fills_rerun = fills_rerun
        self._reducers = reducers or {}
        self._modules = {} if modules is None else modules
        self.copied_functions = [] if functions is None else functions

    def reducer_override(self, value: Any) -> Any:
        """Return how to pickle a value for which cloudpickle's way will not do."""
        # cloudpickle knows only plain modules, and not a lazy one such as ``pygame.surfarray``.
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            self._modules[value.__name__] = None
            return self.dispatch_table[types.ModuleType](value)
        if isinstance(value, type):
            return self._reduce_class(value)
        if type(value) in self._reducers:
            return self._reducers[type(value)](value)
        if _is_its_own_attributes(value):
            return _attribute_dict, (type(value),), None, None, iter(dict.items(value))
        if isinstance(value, types.CodeType):  # cloudpickle drops the file's name, which every stack needs.
            return _code, (*self.dispatch_table[types.CodeType](value), value.co_filename)
        if isinstance(value, CACHED_FUNCTION) and not is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if _is_single_dispatch(value) and not is_importable(value):  # Its cache holds weak references.
            return functools.singledispatch, (value.__wrapped__,), dict(value.registry), None, None, _register_each
        if type(value).__name__ == "FlagValues" and value is getattr(sys.modules.get("absl.flags"), "FLAGS", None):
            return _from_module, ("absl.flags", "FLAGS")  # It refuses to be pickled, and the worker has its values.
        if not self._replying and (home := _home_of_global_generator(value)):
            return _from_module, home
        reduced = super().reducer_override(value)
        if isinstance(value, types.FunctionType) and reduced is not NotImplemented:
            self.copied_functions.append(value)
            return _with_own_globals(value, reduced)
        if isinstance(value, types.FunctionType):
            self._modules[value.__module__] = None
        return reduced

    def _reduce_class(self, cls: type) -> Any:
        if self._replying and came_by_value(cls):
            return reduce_received_class(cls)
        if cls.__module__ in _STANDALONE_MODULES:
            return _from_standalone_module, (cls.__module__, cls.__qualname__)
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented:
            self._modules[cls.__module__] = None
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        return reduce_class(cls, reduced, self._refresh, self._fills_rerun)


def copy_the_script_by_value() -> None:
    """In a trainer that ``multiprocessing`` has spawned, have cloudpickle treat the script as it does in any other.

    The script has another name there, so cloudpickle takes it for a module that a worker can import.
    """
    script = sys.modules["__main__"]
    if script.__name__ == "__mp_main__":
        cloudpickle.register_pickle_by_value(script)


def _is_its_own_attributes(value: Any) -> bool:
    """Return whether this is a dict with ``self.__dict__ = self``, which a pickle would make two of."""
    kind: Any = type(value)
    is_pickled_plainly = issubclass(kind, dict) and kind.__reduce__ is object.__reduce__ and kind.__dictoffset__ != 0
    return is_pickled_plainly and object.__getattribute__(value, "__dict__") is value


@_stored
def _attribute_dict(kind: Any) -> Any:
    empty = dict.__new__(kind)
    object.__setattr__(empty, "__dict__", empty)
    return empty


def _home_of_global_generator(value: Any) -> tuple[str, str] | None:
    """``from random import uniform`` gives a method of the global generator. No later seed would reach a copy of it."""
    home = _GLOBAL_GENERATORS.get(type(value).__name__)
    return home if home and value is getattr(sys.modules.get(home[0]), home[1], None) else None


def is_generator(value: Any) -> bool:
    """Return whether this is one of numpy's or Python's random generators."""
    return f"{type(value).__module__}.{type(value).__name__}" in _GENERATORS


def _is_single_dispatch(value: Any) -> bool:
    return type(value) is types.FunctionType and value.__globals__ is vars(functools) and hasattr(value, "dispatch")


@_stored
def _register_each(function: Any, registry: dict[type, Callable[..., Any]]) -> None:
    for kind, implementation in registry.items():
        function.register(kind, implementation)


def _with_own_globals(function: types.FunctionType, reduced: Any) -> Any:
    """Make a wrapper that gin has put around the script's function see the worker's gin, and not a copy."""
    if function.__globals__.get("__name__") != "gin.config":
        return reduced
    make, (code, _, *rest), (attributes, slots), *end = reduced
    return _in_module, (make, code, "gin.config", *rest), (attributes, {**slots, "__globals__": {}}), *end


@_stored
def _in_module(make: Callable[..., Any], code: types.CodeType, module: str, *rest: Any) -> Any:
    return make(code, vars(importlib.import_module(module)), *rest)


@_stored
def _from_module(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def is_importable(thing: Any) -> bool:
    """Return whether another process can find this function or class by its name."""
    found = sys.modules.get(getattr(thing, "__module__", ""))
    for name in getattr(thing, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is thing and module_of(thing) != "__main__"


@_stored
def _code(make: Callable[..., types.CodeType], arguments: tuple[Any, ...], filename: str) -> types.CodeType:
    return make(*arguments).replace(co_filename=filename)


@_stored
def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


@_stored
def _from_standalone_module(module: str, name: str) -> Any:
    """Return a name from a module, which is loaded without its package if that is not imported yet."""
    package, *rest = module.split(".")
    found = None if package in sys.modules or module in sys.modules else importlib.util.find_spec(package)
    if found is not None and found.submodule_search_locations:
        path = os.path.join(found.submodule_search_locations[0], *rest) + ".py"
        spec = importlib.util.spec_from_file_location(module, path)
        if spec is not None and spec.loader is not None and os.path.exists(path):
            loaded = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(loaded)
            sys.modules.setdefault(module, loaded)  # A later import of the package then finds these classes.
    return _from_module(module, name)
