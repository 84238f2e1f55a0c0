"""Warns if the environments in one worker share data or the global generators, and change them.

Under the stock classes each environment has a process, and so a copy, of its own. Packed ones are not given copies,
since a captured model or data set would then fill the memory that packing is meant to save.
"""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium

from safevec._inheritance import global_generators
from safevec._inheritance.own_modules import own_modules
from safevec._inheritance.values import CACHE_NAME
from safevec._replay.recording import Path
from safevec._replay.state import plain_data, snapshot
from safevec._replay.state.snapshot import DATA, GENERATOR, HOLDER, Found, Values
from safevec._replay.state.tracker import Tracker
from safevec._system.imports import module_of
from safevec._worker.loop import Serve

_MOST_SHOWN = 5
_MOST_ITEMS = 1000
_INTO_A_MODULE = ("__globals__", "__class__", "__base__")
# The key after one of these is a variable's name, or a closure's number for it.
_VARIABLES = ("__closure__", "__globals__", "keywords")


class Neighbours:
    """Watches a worker's first two environments.

    It looks after each has been built, after 1, 2, 4, 8 steps and so on, and at the close, which costs a long run
    nothing. An environment that cannot be looked into must still run, so every error of a look is passed over.
    """

    def __init__(self, warn_once: Callable[[str, str], None]) -> None:
        self._warn_once = warn_once
        self._envs = range(0)
        self._second_factory: _Watch | None = None
        self._first_env: _Watch | None = None
        self._first_surroundings: dict[str, str] = {}
        self._generators: dict[str, Any] = {}  # These are the global generators' states after the build.

    def note_factories(self, envs: range, factories: Sequence[Callable[[], Any]]) -> None:
        """Look at the factories of these environments, before any has run."""
        self._envs = envs
        if len(envs) > 1:
            with suppress(Exception):
                self._second_factory = _Watch(_Captured(factories[1]))

    def note_built(self, local_index: int, env: Any) -> None:
        """Look at an environment that has just been built."""
        with suppress(Exception):
            if local_index == 0 and self._second_factory is not None:
                watch = self._second_factory
                self._second_factory = None
                self._warn_of_data([_name_in_factory(path, watch.values) for path in watch.take_changes()])
                self._first_surroundings = _surroundings()
                self._first_env = _Watch(env)
            elif local_index == 1 and self._first_env is not None:
                self._look_at_surroundings()
                self._first_env.keep_only_what_is_shared_with(env)
                self._look_at_data()

    def watching(self, step: Serve) -> Serve:
        """Return a function that serves steps as this one does, and looks now and then."""
        if len(self._envs) == 1:
            return step
        self._generators = global_generators.save()
        steps = 0
        next_look = 1

        def step_and_look(request: int, local_indices: Sequence[int]) -> None:
            nonlocal steps, next_look
            step(request, local_indices)
            steps += 1
            if steps == next_look:
                next_look *= 2
                self.look()

        return step_and_look

    def look(self) -> None:
        """Warn of what has changed while the environments ran."""
        if self._generators:
            with suppress(Exception):
                self._look_at_generators()
                self._look_at_data()

    def release(self) -> None:
        """Let go of the environments, so that the files which they hold are closed with them."""
        self._first_env = None
        self._second_factory = None

    def _look_at_surroundings(self) -> None:
        now = _surroundings()
        changed = [name for name, first in self._first_surroundings.items() if now.get(name) != first]
        if changed:
            self._warn(
                f"{', '.join(changed)}, which the second factory has changed", "Pass such a value as an argument"
            )

    def _look_at_generators(self) -> None:
        if global_generators.have_changed_since(self._generators):
            self._warn("the global random generators, such as np.random, and use them", "Draw from self.np_random")

    def _look_at_data(self) -> None:
        if self._first_env is not None:
            self._warn_of_data(list(map(self._first_env.name_of, self._first_env.take_changes())))

    def _warn_of_data(self, names: list[str]) -> None:
        shown = [name for name in dict.fromkeys(names) if not CACHE_NAME.search(name)][:_MOST_SHOWN]
        if shown:
            advice = "Give each environment a copy of its own, as with copy.deepcopy in the factory"
            self._warn(f"data that has changed: {', '.join(shown)}", advice)

    def _warn(self, shared: str, advice: str) -> None:
        self._warn_once(
            shared,
            f"environments {self._envs[0]} and {self._envs[1]} run in one worker and share {shared}. Their results may "
            f"therefore depend on n_workers. {advice}, or leave out n_workers.",
        )


def _surroundings() -> dict[str, str]:
    """Return the working directory and the environment variables, by what a warning calls them."""
    variables = {f"the variable {name}": text for name, text in os.environ.items()}
    return {"the working directory": os.getcwd(), **variables}


class _Captured:
    """Lets a snapshot walk a factory, and so all that it captures, as if an environment held it."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.factory = factory


class _Mark(NamedTuple):
    """What is remembered of a value, to see a change by."""

    checksum: int
    items: int | None = None  # If the checksum is only of a dict's first items, there are so many of them.


class _Watch:
    """Finds the changes in what one object holds. ``values`` is the first snapshot, until the watch is narrowed."""

    def __init__(self, holder: Any) -> None:
        self._tracker = Tracker(holder, plain_data.Checksums())
        self.name_of = self._tracker.name_of
        self.values = self._tracker.look(thoroughly=True)
        self._marks = {path: _mark(path, self.values[path]) for path in _worth_watching(self.values)}

    def keep_only_what_is_shared_with(self, env: Any) -> None:
        """Stop watching whatever this environment cannot reach."""
        theirs = Tracker(env, plain_data.Checksums()).look().values()
        their_ids = {id(each.value) for each in theirs if each.role != DATA or snapshot.is_mutable(each.value)}
        for path in list(self._marks):
            if their_ids.isdisjoint(map(id, _on_the_way(path, self.values))):
                del self._marks[path]
        self.values = {}  # It would keep alive what the environment lets go of.

    def take_changes(self) -> list[Path]:
        """Return the paths of the values that have changed, and stop watching those."""
        values = self._tracker.look(thoroughly=True) if self._marks else {}
        changed = []
        for path in [each for each in self._marks if each in values]:
            found = values[path]
            if _mark(path, found, self._marks[path].items).checksum != self._marks[path].checksum:
                changed.append(path)
                del self._marks[path]
            else:
                self._marks[path] = _mark(path, found)
        return changed


def _mark(path: Path, found: Found, items: int | None = None) -> _Mark:
    """A module's or a class's dict is often a cache. So there, only its earlier keys and their single values count."""
    if not isinstance(found.value, dict) or set(path).isdisjoint(_INTO_A_MODULE):
        return _Mark(found.checksum)
    first = list(itertools.islice(found.value.items(), _MOST_ITEMS if items is None else items))
    summary = [(hash(key), repr(part) if type(part) in plain_data.SCALARS else None) for key, part in first]
    return _Mark(hash(tuple(summary)), len(first))


def _worth_watching(values: Values) -> Iterator[Path]:
    users_modules = {"__main__", "__mp_main__", *own_modules()}
    for path, found in values.items():
        is_container = found.role == HOLDER and isinstance(found.value, dict | list) and path[-1] != "__globals__"
        if not (is_container or found.role in (DATA, GENERATOR) or snapshot.is_table(found.value)):
            continue
        way = _on_the_way(path, values)
        if any(isinstance(each, gymnasium.Space) for each in way):  # Many environments seed a space, and few sample it.
            continue
        if any(_is_a_librarys_function(each, users_modules) for each in way):
            continue
        modules = {_home_of(value) for key, value in zip(path[1:], way, strict=True) if key in _INTO_A_MODULE}
        is_made_on_first_use = bool(modules) and (found.value is None or found.value is False)
        if modules <= users_modules and not is_made_on_first_use:
            yield path


def _is_a_librarys_function(value: Any, users_modules: set[str]) -> bool:
    """Return whether this is a callable object such as numba's, which keeps what it has compiled inside itself."""
    is_pythons = isinstance(value, type) or module_of(type(value)) in ("builtins", "functools")
    return callable(value) and not is_pythons and module_of(type(value)) not in users_modules


def _on_the_way(path: Path, values: Values) -> list[Any]:
    """Return the value at this path, and before it those that hold it."""
    return [values[path[:length]].value for length in range(2, len(path) + 1)]


def _home_of(holder: type | dict[str, Any]) -> str:
    """Return the name of a class's module, or of the module whose globals these are."""
    return holder.get("__name__", "") if isinstance(holder, dict) else holder.__module__


def _name_in_factory(path: Path, values: Values) -> str:
    """Return a path as the factory's code would write it, such as ``env_kwargs['prices']``."""
    name = "factory"
    for place in range(2, len(path)):
        holder = path[place - 1]
        key = path[place]
        if holder == "__closure__":
            function = values[path[: place - 1]].value
            name = function.__code__.co_freevars[key[0]]
        elif holder in _VARIABLES:
            name = key[0]
        elif key not in (*_VARIABLES, "cell_contents"):
            name += f".{key}" if isinstance(key, str) else f"[{key[0]!r}]"
    return name
