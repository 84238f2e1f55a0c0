"""Warns if the trainer changes data that environments from SB3's ``make_vec_env`` would see, as a curriculum does.

That function builds them in the trainer's own process. safevec's builds them in workers, which keep what they started
with. ``workers_changes.py`` watches the other direction.
"""

import dis
import functools
import sys
import time
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from safevec._inheritance.needed_modules import needed_modules
from safevec._inheritance.own_modules import own_modules
from safevec._inheritance.registry import creator_of
from safevec._inheritance.users_modules import UsersModules, is_own_module
from safevec._inheritance.values import Fingerprints, attributes, fingerprints
from safevec._sharing.data_watch import names_to_show
from safevec._system.imports import module_of
from safevec._transport.code_pickler import is_importable
from safevec._worker.monitored import MonitoredFactory

_PAUSE_PER_LOOK = 500  # The looks thus take a 500th of the time, however much data there is.
_HEAD_START = 10.0  # Counting from so many seconds ago lets a short run be looked at in every step.


class TrainersChanges:
    """Watches what a factory takes to its worker, and the user's modules that it may import there."""

    def __init__(self, factory: MonitoredFactory, warn: Callable[[str], None]) -> None:
        self._is_own = {"__main__", *own_modules()}.__contains__
        self._variables = _CarriedVariables(factory)
        self._modules = sorted(filter(is_own_module, needed_modules(self._variables.modules, UsersModules())))
        self._warn = warn
        self._first = self._fingerprints()
        self._next_look = time.monotonic() - _HEAD_START
        self._has_warned = False

    def look(self) -> None:
        """Warn, once, if something has changed. This is cheap enough to be called at every step."""
        began = time.monotonic()
        if self._has_warned or began < self._next_look:
            return
        now = self._fingerprints()
        self._next_look += _PAUSE_PER_LOOK * (time.monotonic() - began)
        # Texts are compared, since a NaN differs from itself.
        names = names_to_show([name for name, first in self._first.items() if str(now.get(name)) != str(first)])
        if names:
            self._has_warned = True
            self._warn(
                f"the trainer has changed {names} since make_vec_env. SB3's function of that name would let "
                "the environments see this, but safevec's runs them in workers, which keep the values from their "
                "start. Send new values with env_method. If you do, or the environments need not see them, pass "
                "vec_env_cls=SafeSubprocVecEnv, which turns this warning off."
            )

    def _fingerprints(self) -> Fingerprints:
        script = types.ModuleType("__main__")  # Under this name, the script's classes are looked into.
        vars(script).update(self._variables.read())
        found = {name.removeprefix("__main__."): each for name, each in fingerprints(script, self._is_own).items()}
        for name in self._modules:
            if name in sys.modules:
                found.update(fingerprints(sys.modules[name], self._is_own))
        return found


class _CarriedVariables:
    """Finds the values that go to a worker by copy: a factory's arguments, and all that the script's code mentions."""

    def __init__(self, factory: MonitoredFactory) -> None:
        self.modules: set[str] = set()  # That code leads into these.
        self._readers: dict[str, Callable[[], Any]] = {}
        self._seen: set[tuple[int, bool]] = set()
        for holder in ("env_kwargs", "wrapper_kwargs"):
            for key, value in getattr(factory, holder).items():
                self._add(f"{holder}[{key!r}]", _constant(value), runs_later=True)
        creator = creator_of(factory.env_id)
        if isinstance(creator, str):
            module, _, name = creator.partition(":")
            self.modules.add(module)
            creator = getattr(sys.modules.get(module), name, None)
        self._follow(creator, runs_later=False)
        self._follow(factory.wrapper, runs_later=False)

    def read(self) -> dict[str, Any]:
        """Return the present values by name."""
        values = {}
        for name, read in self._readers.items():
            with suppress(KeyError, ValueError):  # The variable has been deleted.
                values[name] = read()
        return values

    def _add(self, name: str, read: Callable[[], Any], runs_later: bool) -> None:
        """Code that only builds an environment has read its variables by now, so for it only their objects count."""
        try:
            value = read()
        except (KeyError, ValueError):  # It is a builtin, or has no value yet.
            return
        if runs_later:
            self._readers[name] = read
        else:
            self._readers.setdefault(name, _constant(value))
        self._follow(value, runs_later)

    def _follow(self, value: Any, runs_later: bool) -> None:
        """Add the variables of the script's code that this value is or has."""
        if (id(value), runs_later) in self._seen:
            return
        self._seen.add((id(value), runs_later))
        kind = type(value)
        if kind is functools.partial:
            self._follow(value.func, runs_later)
            for key, part in [*enumerate(value.args), *value.keywords.items()]:
                self._add(f"the factory's argument {key!r}", _constant(part), runs_later=True)
        elif kind is types.ModuleType:
            self.modules.add(value.__name__)
        elif kind is types.FunctionType and is_importable(value):
            self.modules.add(value.__module__)
        elif kind is types.FunctionType:
            for name, read in _variables_of(value):
                self._add(name, read, runs_later)
        else:
            for cls in (value if issubclass(kind, type) else kind).__mro__:
                self._follow_class(cls)

    def _follow_class(self, cls: type) -> None:
        if module_of(cls) != "__main__":
            self.modules.add(module_of(cls))
            return
        self._readers[cls.__name__] = _constant(cls)
        self._follow(vars(cls).get("__init__"), runs_later=False)
        for part in attributes(cls).values():
            self._follow(part.fget if type(part) is property else part, runs_later=True)


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _variables_of(function: types.FunctionType) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yield the name of each variable that a function takes from outside, with a function that reads it."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, functools.partial(getattr, cell, "cell_contents")
    for name in _globals_read_by(function.__code__):
        yield name, functools.partial(function.__globals__.__getitem__, name)


def _globals_read_by(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals_read_by(inner)
