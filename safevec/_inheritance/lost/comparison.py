"""Compares the values in a worker's modules with those in the trainer's, by the fingerprints of ``values.py``."""

import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import gymnasium

from safevec._inheritance.values import Fingerprints, attributes, fingerprints
from safevec._system.imports import module_of, when_imported

SUBCLASSES = ".__subclasses__()"  # This follows a class's name.


class Scope(NamedTuple):
    """What is compared."""

    own: frozenset[str] = frozenset()  # These modules are the user's, and are compared whole.
    patched: Mapping[str, list[str]] = {}  # In each of these installed modules, only some dotted names are.
    searching: frozenset[str] = frozenset()  # These of the user's modules may look for their classes' subclasses.

    def modules(self) -> Iterable[str]:
        """Return the names of all these modules."""
        return sorted({*self.own, *self.patched})

    def fingerprints(self, module: str, stand_in: types.ModuleType | None = None) -> Fingerprints:
        """Return those of one module in this process, or of an object that stands for it."""
        # The script is the user's too, though only some of its variables are compared.
        own = self.own | {"__main__"} if module == "__main__" else self.own
        values = fingerprints(stand_in or sys.modules[module], own.__contains__, self.patched.get(module))
        return values | _subclasses_in(sys.modules[module]) if module in self.searching else values

    def librarys_values(self) -> Fingerprints:
        """Return those of the installed modules that this process has imported."""
        imported = [module for module in self.patched if module in sys.modules]
        return {name: value for module in imported for name, value in self.fingerprints(module).items()}


def _subclasses_in(module: types.ModuleType) -> Fingerprints:
    """Return the names of the subclasses of each of a module's classes. Importing a plug-in adds one.

    The script's are left out, since ``lost_effects.py`` finds those. So are environments, which fail loudly if missing.
    """
    found: Fingerprints = {}
    for name, cls in attributes(module).items():
        if not issubclass(type(cls), type) or module_of(cls) != module.__name__ or gymnasium.Env in cls.__mro__:
            continue
        subclasses: list[type] = type.__subclasses__(cls)
        names = {each.__qualname__ for each in subclasses if module_of(each) != "__main__"}
        found[f"{module.__name__}.{name}{SUBCLASSES}"] = " ".join(sorted(names))
    return found


class TrainersValues(NamedTuple):
    """The trainer's side of the comparison."""

    scope: Scope = Scope()
    by_module: Mapping[str, Fingerprints] = {}

    @classmethod
    def take(cls, scope: Scope, scripts_variables: dict[str, Any]) -> "TrainersValues":
        """Look at the trainer's modules. Under a profiler, for one, ``__main__`` lacks the script's variables."""
        script = types.ModuleType("__main__")
        vars(script).update(scripts_variables)
        stand_ins = {"__main__": script}
        return cls(scope, {name: scope.fingerprints(name, stand_ins.get(name)) for name in scope.modules()})


class Difference(NamedTuple):
    """A value that is not the trainer's.

    A string stands for a value that is no number, and None for no value at all.
    """

    module: str
    name: str
    trainers: Any
    workers: Any


class Differences(NamedTuple):
    """A worker's message with what it has found."""

    found: list[Difference]


class Comparison:
    """Finds the values that differ from the trainer's, both when their module was imported and after the build.

    So a value that the factory itself sets is no difference. This is made just before the first factory runs.
    """

    def __init__(self, trainers: TrainersValues, send: Callable[[Differences], None]) -> None:
        self._scope = trainers.scope
        self._trainers = trainers.by_module
        self._send = send
        self._built = False
        self._suspects: dict[str, set[str]] = {}
        self._unfilled: dict[str, set[str]] = {}  # Only the trainer has these values so far.
        for name in self._trainers:
            when_imported(name, lambda module, name=name: self._imported(name))  # type: ignore[misc]

    def _imported(self, name: str) -> None:
        found = self._differences(name)
        self._suspects[name] = {difference.name for difference in found}
        if self._built:
            self._report(found)

    def report_after_build(self) -> None:
        """Send what still differs. From now on, a module's differences are sent as soon as it is imported."""
        self._built = True
        suspects = {name: names for name, names in self._suspects.items() if names}
        found = [each for name, names in suspects.items() for each in self._differences(name) if each.name in names]
        self._report(found)

    def report_what_was_filled(self) -> None:
        """Compare the values that have appeared since, such as a configuration that is loaded at its first use."""
        for module, unfilled in self._unfilled.items():
            if not unfilled:
                continue
            differences = [each for each in self._differences(module) if each.name in unfilled]
            self._unfilled[module] = {each.name for each in differences if each.workers is None}
            filled = [each for each in differences if each.workers is not None]
            self._report(sorted(filled, key=lambda each: each.name))

    def _report(self, found: list[Difference]) -> None:
        for each in found:
            if each.workers is None:
                self._unfilled.setdefault(each.module, set()).add(each.name)
        if found:
            self._send(Differences(found))

    def _differences(self, name: str) -> list[Difference]:
        if not isinstance(sys.modules.get(name), types.ModuleType):
            return []
        theirs = self._trainers[name]
        ours = self._scope.fingerprints(name)
        # What only the worker has counts if it is an item that the trainer removed.
        names = [*theirs, *(key for key in ours if key not in theirs and key.endswith("]"))]
        if name == "__main__":  # The main block's own variables are missing here, and using one is a plain error.
            names = [key for key in names if key in ours]
        pairs = ((key, theirs.get(key), ours.get(key)) for key in names)
        return [Difference(name, *each) for each in pairs if each[1] != each[2] and str(each[1]) != str(each[2])]
