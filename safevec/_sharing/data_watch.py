"""Finds changes in the data that a factory or an environment holds, and that a neighbour may hold too."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import gymnasium

from safevec._inheritance.own_modules import is_own_class, own_modules
from safevec._inheritance.values import CACHE_NAME, is_unseeded_generator
from safevec._replay.recording import Path
from safevec._replay.state import generators, plain_data, snapshot
from safevec._replay.state.snapshot import ALIAS, DATA, GENERATOR, HOLDER, Found, Values
from safevec._replay.state.tracker import Remembered, Tracker
from safevec._system.imports import module_of, usual_name
from safevec._transport.code_pickler import is_generator
from safevec._worker.monitored import MonitoredFactory

_MOST_ITEMS = 1000
_MOST_SHOWN = 5
_INTO_A_MODULE = ("__globals__", "__class__", "__base__")
# The key after one of these is a variable's name, or a closure's number for it.
_VARIABLES = ("__closure__", "__globals__", "keywords")
# Seeding any other space draws from its generator, for its parts.
_SIMPLE_SPACES = (
    gymnasium.spaces.Box,
    gymnasium.spaces.Discrete,
    gymnasium.spaces.MultiDiscrete,
    gymnasium.spaces.MultiBinary,
)


class Captured:
    """Lets a snapshot walk a factory, a class or a module as if an environment held it."""

    def __init__(self, factory: Callable[[], Any] | ModuleType) -> None:
        if isinstance(factory, type):
            self.__base__ = factory  # Under this name, a snapshot looks into a class and into its module.
        elif isinstance(factory, ModuleType):
            self.__globals__ = vars(factory)  # Under this name, it looks into a module's variables and classes.
        elif isinstance(factory, MonitoredFactory):
            # It does not look into safevec's own objects. A checksum of the class ``Monitor`` would import torch.
            fields = {name: part for name, part in vars(factory).items() if not isinstance(part, type)}
            self.factory: Any = SimpleNamespace(**fields)
        else:
            self.factory = factory


class _Mark(NamedTuple):
    """What is remembered of a value, to see a change by."""

    checksum: int
    items: int | None = None  # If the checksum is only of a dict's first items, there are so many of them.
    is_unset: bool = False  # A module's or a class's None or False may be set just once, at its first use.
    known_object: Remembered | None = None  # A variable that holds a user's object changes if it gets another.


class DataWatch:
    """Finds the changes in what an environment, or a ``Captured`` factory, holds, and in the globals of its code.

    It keeps no snapshot, since that would keep alive what the environment lets go of. A dict that gains keys is taken
    for a cache, but with ``before_any_build`` not one of the script's that has keys already.
    """

    def __init__(self, holder: Any, before_any_build: bool = False) -> None:
        self._is_of_a_factory = isinstance(holder, Captured)
        self._tracker = Tracker(holder, plain_data.Checksums())
        self._shared_spaces: dict[Path, int] = {}  # Each has its id, since an environment may replace it by a copy.
        self._marks: dict[Path, _Mark] = {}
        self._shared_starts: dict[Path, tuple[int, Path]] = {}  # A shared object's id, and the keys that lead on.
        values = self._tracker.look_with_code()  # A new tracker reads all data, so this need not be thorough.
        self.modules = _held_modules(values) | _functions_modules(values)  # Their variables were looked into.
        # For each module, class and object, this has its id and the names that it is known to have.
        self._variables = {
            path: (id(found.value), set(found.keys)) for path, found in values.items() if _is_a_namespace(path, found)
        }
        for path in _worth_watching(values, values):
            mark = _mark(path, _unaliased(values[path], values))
            if before_any_build and mark.items and _homes_on_the_way(path, values) == {"__main__"}:
                mark = mark._replace(items=_MOST_ITEMS)
            self._marks[path] = mark

    def keep_only_what_is_shared_with(self, env: Any) -> None:
        """Stop watching whatever this environment cannot reach."""
        ours = self._tracker.look()
        reached = Tracker(env, plain_data.Checksums()).look_with_code().values()
        # The global generators are watched by themselves, and an object may hold one only until it is given another.
        theirs = [each for each in reached if not (is_generator(each.value) and generators.is_global(each.value))]
        their_ids = {id(each.value) for each in theirs if snapshot.may_change(each)}
        shared = {path for path, found in ours.items() if snapshot.may_change(found) and id(found.value) in their_ids}
        for path in list(self._marks):
            start = next((each for each in snapshot.paths_on_the_way(path) if each in shared), None)
            if start is not None and path in ours:
                self._shared_starts[path] = id(ours[start].value), path[len(start) :]
            else:
                del self._marks[path]
        self._variables = {path: known for path, known in self._variables.items() if path in shared}
        spaces = [path for path, found in ours.items() if isinstance(found.value, _SIMPLE_SPACES)]
        self._shared_spaces = {path: id(ours[path].value) for path in spaces if id(ours[path].value) in their_ids}

    def take_changes(self) -> list[str]:
        """Return the names of the values that have changed, and stop watching those."""
        watches_anything = self._marks or self._shared_spaces or self._variables
        values = self._tracker.look(thoroughly=True) if watches_anything else {}
        changed = [self._name_of(path, values) for path in self._take_sampled_spaces(values)]
        for path, present_path in self._present_paths(values).items():
            found = values[present_path]
            mark = self._marks[path]
            if mark.is_unset:
                self._marks[path] = _mark(path, found)
            elif _is_as_marked(path, found, mark):
                # A dict's new keys count from now on. Once a value has been set, None is a value like any other.
                self._marks[path] = _mark(path, found)._replace(is_unset=False)
            else:
                changed.append(self._name_of(present_path, values))
                del self._marks[path]
        self._watch_new_variables(values)
        return changed

    def _watch_new_variables(self, values: Values) -> None:
        """Watch the names that have appeared since the last look, as by ``global goal`` in a ``reset``."""
        new_paths = []
        for path, (holders_id, names) in self._variables.items():
            holder = values.get(path)
            if holder is not None and holder.role == HOLDER and id(holder.value) == holders_id:
                new_paths += [(*path, name) for name in holder.keys if name not in names]
                names.update(holder.keys)
        listed = [path for path in new_paths if path in values]
        if not listed:  # Most looks find none, and then need not search all modules.
            return
        for path in _worth_watching(listed, values):
            self._marks[path] = _mark(path, _unaliased(values[path], values))
            self._shared_starts[path] = id(values[path[:-1]].value), path[-1:]

    def _present_paths(self, values: Values) -> dict[Path, Path]:
        """Return where each watched value lies now.

        An environment may point its own attribute at another object, as ``self.level = LEVELS[2]`` does. That changes
        nothing that is shared, so a value is looked for from the shared object that it was in.
        """
        changeable = {path: found for path, found in values.items() if snapshot.may_change(found)}
        path_by_id = {id(found.value): path for path, found in changeable.items() if found.role != ALIAS}
        present_paths = {}
        for path in self._marks:
            if path in self._shared_starts:
                object_id, keys = self._shared_starts[path]
                present_path = _follow(path_by_id.get(object_id), keys, values)
            else:
                present_path = _follow(path[:1], path[1:], values)
            if present_path is not None:
                present_paths[path] = present_path
        return present_paths

    def _take_sampled_spaces(self, values: Values) -> list[Path]:
        """Return the shared spaces that have been sampled, and stop watching those."""
        held = [path for path in self._shared_spaces if path in values]
        still_shared = [path for path in held if id(values[path].value) == self._shared_spaces[path]]
        sampled = [path for path in still_shared if _is_sampled(values[path].value)]
        for path in sampled:
            del self._shared_spaces[path]
        return sampled

    def _name_of(self, path: Path, values: Values) -> str:
        return _name_in_factory(path, values) if self._is_of_a_factory else self._tracker.name_of(path)


def _mark(path: Path, found: Found, items: int | None = None) -> _Mark:
    """Return what to remember of a value.

    A module's or a class's dict is often a cache, which may gain keys. So only its first ``items`` keys count, with
    their single values.
    """
    if _is_a_users_object(found):
        return _Mark(0, known_object=Remembered(found._replace(value=_owner_of(found.value))))
    if set(path).isdisjoint(_INTO_A_MODULE):
        return _Mark(found.checksum)
    if not isinstance(found.value, dict):
        return _Mark(found.checksum, is_unset=found.value is None or found.value is False)
    first = list(itertools.islice(found.value.items(), _MOST_ITEMS if items is None else items))
    summary = [(hash(key), repr(part) if type(part) in plain_data.SCALARS else None) for key, part in first]
    return _Mark(hash(tuple(summary)), len(first))


def _is_as_marked(path: Path, found: Found, mark: _Mark) -> bool:
    if mark.known_object is not None:
        return mark.known_object.is_same_object(_owner_of(found.value))
    return _mark(path, found, mark.items).checksum == mark.checksum


def _unaliased(found: Found, values: Values) -> Found:
    return values[found.keys] if found.role == ALIAS else found


def _is_a_users_object(found: Found) -> bool:
    """Return whether this is an object of one of the user's classes, or a method of one. A container does not count."""
    is_container = isinstance(found.value, dict | list)
    return found.role in (HOLDER, ALIAS) and not is_container and is_own_class(type(_owner_of(found.value)))


def _owner_of(value: Any) -> Any:
    """Return a method's object, since each look at a method makes a new one. Return any other value as it is."""
    return value.__self__ if type(value) is MethodType else value


def _follow(start: Path | None, keys: Path, values: Values) -> Path | None:
    """Return the path at which a snapshot lists what these keys lead to, or None if they lead nowhere."""
    path = start
    for key in keys:
        if path is None or (found := values.get((*path, key))) is None:
            return None
        path = found.keys if found.role == ALIAS else (*path, key)
    return path


def _is_sampled(space: Any) -> bool:
    """Return whether a space was given a seed, and has been drawn from since."""
    generator = getattr(space, "_np_random", None)  # The public name would make one.
    if generator is None or is_unseeded_generator(generator):
        return False
    bits = generator.bit_generator
    just_seeded = type(bits)(bits._seed_seq)
    return str(bits.state) != str(just_seeded.state)  # Texts are compared, since a state may hold arrays.


def _is_a_namespace(path: Path, found: Found) -> bool:
    is_code = path[-1] in _INTO_A_MODULE or isinstance(found.value, ModuleType | type)
    return found.role == HOLDER and (is_code or _is_a_users_object(found))


def _worth_watching(paths: Iterable[Path], values: Values) -> Iterator[Path]:
    users_modules = {"__main__", *own_modules()}
    held_modules = _held_modules(values)
    for path in paths:
        found = values[path]
        holds_an_object = len(path) > 1 and _is_a_users_object(found)  # A root is in no variable.
        if not (_is_data(path, found) or is_generator(found.value) or holds_an_object):
            continue
        starts_at_code = type(path[0]) is str
        if starts_at_code and not _leads_into_another_module(path, values, held_modules):
            continue
        way = _on_the_way(path, values)
        if any(isinstance(each, gymnasium.Space) for each in way):  # Seeding one is harmless. See ``_is_sampled``.
            continue
        # A distribution of SciPy's is callable too, and so is a network. The one's generator counts, even while that is
        # still the global one, and so do the other's weights.
        is_in_a_function = any(_is_a_librarys_function(each, users_modules) for each in way)
        if is_in_a_function and not (is_generator(found.value) or plain_data.is_tensor(type(found.value))):
            continue
        if _homes_on_the_way(path, values) <= users_modules:
            yield path


def _leads_into_another_module(path: Path, values: Values, held_modules: set[str]) -> bool:
    """Return whether this path leads from a function to its module's variables, and that module is not held itself.

    A held module's variables have a path already. What a function keeps for itself, as in a closure, is mostly a cache.
    """
    return path[1:2] == ("__globals__",) and _home_of(values[path[:2]].value) not in held_modules


def _is_data(path: Path, found: Found) -> bool:
    is_container = found.role == HOLDER and isinstance(found.value, dict | list) and path[-1] != "__globals__"
    return is_container or found.role in (DATA, GENERATOR) or snapshot.is_table(found.value)


def _is_a_librarys_function(value: Any, users_modules: set[str]) -> bool:
    """Return whether this is a callable object such as numba's, which keeps what it has compiled inside itself."""
    is_pythons = isinstance(value, type) or module_of(type(value)) in ("builtins", "functools")
    return callable(value) and not is_pythons and module_of(type(value)) not in users_modules


def _on_the_way(path: Path, values: Values) -> list[Any]:
    """Return the value at this path, and before it those that hold it."""
    return [values[each].value for each in snapshot.paths_on_the_way(path)]


def _held_modules(values: Values) -> set[str]:
    """Return the names of the modules that a snapshot has looked into through a variable, as after ``import clock``."""
    holders = [found.value for found in values.values() if found.role == HOLDER]
    return {_home_of(vars(each)) for each in holders if type(each) is ModuleType}


def _functions_modules(values: Values) -> set[str]:
    """Return the names of the modules that a snapshot has looked into through a function's globals."""
    return {_home_of(found.value) for path, found in values.items() if path[-1] == "__globals__"}


def _homes_on_the_way(path: Path, values: Values) -> set[str]:
    """Return the modules that this path leads through."""
    steps = zip(path[1:], _on_the_way(path, values), strict=True)
    return {_home_of(value) for key, value in steps if key in _INTO_A_MODULE}


def _home_of(holder: type | dict[str, Any]) -> str:
    """Return the name of a class's module, or of the module whose globals these are."""
    return usual_name(holder.get("__name__", "")) if isinstance(holder, dict) else module_of(holder)


def _name_in_factory(path: Path, values: Values) -> str:
    """Return a path as the factory's code would write it, such as ``env_kwargs['prices']``."""
    name = values[path[:2]].value.__name__ if path[1] == "__base__" else "factory"
    for place in range(2, len(path)):
        holder = path[place - 1]
        key = path[place]
        if holder == "__closure__":
            function = values[path[: place - 1]].value
            name = function.__code__.co_freevars[key[0]]
        elif holder == "__globals__":
            module = _home_of(values[path[:place]].value)
            is_a_module = type(values[path[: place + 1]].value) is ModuleType
            name = key[0] if is_a_module or module == "__main__" else f"{module}.{key[0]}"
        elif holder in _VARIABLES:
            name = key[0]
        elif key not in (*_VARIABLES, "cell_contents", "__base__"):
            name += f".{key}" if isinstance(key, str) else f"[{key[0]!r}]"
    return name.removeprefix("factory.")


def names_to_show(names: list[str]) -> str:
    """Return the first few of these names for a warning, without those of caches. That may leave ""."""
    without_caches = [name for name in dict.fromkeys(names) if not CACHE_NAME.search(name)]
    return ", ".join(without_caches[:_MOST_SHOWN])
