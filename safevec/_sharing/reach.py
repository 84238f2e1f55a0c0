"""Finds the variables, classes and modules that the code behind one of ``make_vec_env``'s factories can reach."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium

from safevec._inheritance.carried.registry import entry_point_of
from safevec._inheritance.functions import cells_of, inner_functions, instructions_of, read_globals, uses_of_variable
from safevec._inheritance.values import attributes, stored_at
from safevec._system.imports import module_of
from safevec._transport.code_pickler import is_importable
from safevec._worker.layers import layers_of
from safevec._worker.monitored import MonitoredFactory

Reader = Callable[[], Any]  # It returns a variable's present value.


class Reach:
    """Follows the factory's arguments and the script's code. It stops at a module, and only notes the name.

    Code that ``runs_later``, such as ``step`` or a lambda that the factory makes, sees a variable that is given another
    value. Code that only builds the environment has read its variables by now, so for it only changes inside their
    objects count.
    """

    def __init__(self, factory: MonitoredFactory) -> None:
        self.modules: set[str] = set()
        self.env_classes: list[type] = []  # These are the classes of environments and of wrappers.
        self.entry_points: list[tuple[str, str]] = []  # Each is a module that is not imported yet, and a name in it.
        self._readers: dict[str, Reader] = {}
        self._seen: set[tuple[Any, ...]] = set()
        for holder in ("env_kwargs", "wrapper_kwargs"):
            for key, value in getattr(factory, holder).items():
                self._add(f"{holder}[{key!r}]", _constant(value), runs_later=True)
        self._follow(factory.env_id, runs_later=False)
        self._follow(factory.wrapper, runs_later=False)

    def read(self) -> dict[str, Any]:
        """Return the variables' present values by name."""
        values = {}
        for name, read in self._readers.items():
            with suppress(KeyError, ValueError):  # The variable has been deleted.
                values[name] = read()
        return values

    def _add(self, name: str, read: Reader, runs_later: bool) -> None:
        try:
            value = read()
        except (KeyError, ValueError):  # It is a builtin, or has no value yet.
            return
        if issubclass(type(value), gymnasium.Env):  # The trainer has built it, and may change any of its layers.
            for layer in layers_of(value):
                self._readers[f"{name}'s {type(layer).__name__}"] = functools.partial(_as_namespace, layer)
        elif runs_later:
            self._readers[name] = read
        else:
            self._readers.setdefault(name, _constant(value))
        self._follow(value, runs_later)

    def _follow(self, value: Any, runs_later: bool) -> None:
        """Add all that this value's code can reach."""
        if (id(value), runs_later) in self._seen:
            return
        self._seen.add((id(value), runs_later))
        kind = type(value)
        if kind is str:
            self._follow_id(value)
        elif kind is functools.partial:
            self._follow(value.func, runs_later)
            for key, part in [*enumerate(value.args), *value.keywords.items()]:
                self._add(f"the factory's argument {key!r}", _constant(part), runs_later=True)
        elif kind is types.MethodType:
            self._follow_method(value.__func__, value.__self__, runs_later)
        elif kind is types.FunctionType:
            self._follow_function(value, runs_later)
        elif kind is types.ModuleType:
            self.modules.add(value.__name__)
        else:
            for cls in (value if issubclass(kind, type) else kind).__mro__:
                self._follow_class(cls)

    def _follow_id(self, text: str) -> None:
        """Follow a string if it is an environment's id, which may begin with the module that registers it."""
        module, _, env_id = text.rpartition(":")
        entry_point = entry_point_of(env_id)
        if entry_point is None and module.replace(".", "_").isidentifier():
            self.modules.add(module)
        if isinstance(entry_point, str):
            module, _, name = entry_point.partition(":")
            self.modules.add(module)
            entry_point = getattr(sys.modules.get(module), name, None)
            if entry_point is None:
                self.entry_points.append((module, name))
        self._follow(entry_point, runs_later=False)

    def _follow_method(self, function: Any, owner: Any, runs_later: bool) -> None:
        """Take only the attributes that the method names, since its object may be the whole trainer."""
        self._follow(function, runs_later)
        code = getattr(function, "__code__", None)
        if code is None or not code.co_argcount or (code, id(owner), runs_later) in self._seen:
            return
        self._seen.add((code, id(owner), runs_later))
        own_name = code.co_varnames[0]
        used_later = {name for inner in inner_functions(code) for name in uses_of_variable(inner, own_name)}
        for name in uses_of_variable(code, own_name):
            is_later = runs_later or name in used_later
            if not name:
                self._add("self", _constant(owner), runs_later=True)
            elif name in attributes(owner):
                self._add(f"self.{name}", functools.partial(stored_at, owner, name), is_later)
            elif type(in_class := inspect.getattr_static(type(owner), name, None)) is property:
                self._follow_method(in_class.fget, owner, is_later)
            else:  # A method may be handed to the environment, to be called there.
                self._follow_method(in_class, owner, runs_later=True)

    def _follow_function(self, function: types.FunctionType, runs_later: bool) -> None:
        if is_importable(function):
            self.modules.add(function.__module__)
            return
        inner_code = inner_functions(function.__code__)
        used_later = {name for inner in inner_code for name in (*inner.co_freevars, *read_globals(inner))}
        for name, cell in cells_of(function).items():
            self._add(name, functools.partial(getattr, cell, "cell_contents"), runs_later or name in used_later)
        for instruction in instructions_of(function.__code__):
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL":
                read = functools.partial(function.__globals__.__getitem__, name)
                self._add(name, read, runs_later or name in used_later)
            elif instruction.opname == "LOAD_CONST" and isinstance(name, str):
                self._follow(name, runs_later)

    def _follow_class(self, cls: type) -> None:
        if issubclass(cls, gymnasium.Env):
            self.env_classes.append(cls)
        if module_of(cls) != "__main__":
            self.modules.add(module_of(cls))
            return
        self._readers[cls.__name__] = _constant(cls)
        self._follow(vars(cls).get("__init__"), runs_later=False)
        for part in attributes(cls).values():
            self._follow(part.fget if type(part) is property else part, runs_later=True)


def _constant(value: Any) -> Reader:
    return lambda: value


def _as_namespace(layer: gymnasium.Env) -> types.SimpleNamespace:
    """Return a layer's attributes in an object that ``fingerprints`` looks into, even if its class is a library's."""
    return types.SimpleNamespace(**{name: part for name, part in attributes(layer).items() if name != "env"})
