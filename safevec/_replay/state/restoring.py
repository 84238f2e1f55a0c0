"""Puts the values that a predecessor had into its successor."""

import collections
import pickle
import types
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from safevec._replay.recording import Path
from safevec._replay.state import generators, links, plain_data
from safevec._replay.state.outside import names_something_outside
from safevec._replay.state.snapshot import ALIAS, DATA, GENERATOR, HOLDER, LINK, Values
from safevec._replay.state.tracker import Entry, Tracker, checksums_at


class Restorer:
    """Restores one environment, and collects the names of what it could not.

    ``ports`` are those that the worker has leased, and ``restarts`` is what ``env_context()`` gives.
    """

    def __init__(self, tracker: Tracker, ports: Collection[int], restarts: int) -> None:
        self.not_carried: dict[str, None] = {}
        self.set_by_the_user: set[Path] = set()  # Repeated settings explain why these differ from the predecessor's.
        self._tracker = tracker
        self._ports = ports
        self._restarts = restarts
        self._their_baseline: dict[Path, int] = {}
        self._own_values: dict[Path, Any] = {}  # The two processes differed in these after the same first reset.

    def compare_baselines(self, own: Values, theirs: dict[Path, int]) -> None:
        """Find the data that this process has drawn or been given for itself."""
        self._their_baseline = theirs
        for path, checksum in theirs.items():
            found = None if path in self.set_by_the_user else own.get(path)
            if found is not None and found.role == DATA and found.checksum != checksum:
                self._own_values[path] = found.value

    def name_unexplained(self, values: Values) -> None:
        """After the episode's reset, name the data that differs from the predecessor's and is still as it was."""
        for path, own in self._own_values.items():
            found = values.get(path)
            if found is not None and not self._tracker.has_changed(path, found):
                self._name_unless_outside(path, own)

    def name_unrepeated(self, theirs: dict[Path, int], values: Values) -> None:
        """Name the values that were left to the replay to make again, and that do not have their checksums."""
        for path, checksum in checksums_at(theirs, values).items():
            if checksum != theirs[path]:
                self.not_carried[self._tracker.name_of(path)] = None

    def _name_unless_outside(self, path: Path, own: Any) -> None:
        earlier_counts = [plain_data.checksum(count).value for count in range(self._restarts)]
        counts_restarts = type(own) is int and own == self._restarts and self._their_baseline[path] in earlier_counts
        if not counts_restarts and not names_something_outside(path, own, self._ports):
            self.not_carried[self._tracker.name_of(path)] = None

    def put(self, entries: Iterable[Entry], keeps_equal_objects: bool = False) -> None:
        """Give the environment these values.

        With ``keeps_equal_objects``, a holder that looks right is not made anew.
        """
        present = self._tracker.look(thoroughly=keeps_equal_objects)
        change = _Change(present, keeps_equal_objects)
        # A link may refer to an object that is made later in the list, and an alias to one that a link replaces.
        for entry in sorted(map(Entry._make, entries), key=lambda entry: (entry.role == ALIAS, entry.role == LINK)):
            if entry.path[:-1] not in change.objects and len(entry.path) > 1:
                if entry.role != GENERATOR:  # A generator is listed even inside an object that is not carried.
                    self.not_carried[self._tracker.name_of(entry.path[:-1])] = None
                continue
            try:
                self._put_one(change, entry)
            except Exception:
                self.not_carried[self._tracker.name_of(entry.path)] = None
        change.finish()

    def _put_one(self, change: "_Change", entry: Entry) -> None:
        if entry.role == GENERATOR:
            change.put_generator(entry.path, *pickle.loads(entry.content))
        elif entry.role == ALIAS:
            change.assign(entry.path, change.objects[pickle.loads(entry.content)])
        elif entry.role == LINK:
            link = pickle.loads(entry.content)
            change.assign(entry.path, links.joined(change.objects.get(entry.path), link, change.objects))
        elif entry.role == HOLDER:
            kind, keys = pickle.loads(entry.content)
            change.put_holder(entry.path, kind, keys, removable=self._their_baseline)
        elif self._is_this_process_own(entry.path) and plain_data.dumps(self._own_values[entry.path]) != entry.content:
            own = self._own_values[entry.path]
            self._name_unless_outside(entry.path, own)
            change.keep(entry.path, own)
        else:
            if entry.path in self._own_values:  # It may have been named before this entry came to explain it.
                del self._own_values[entry.path]
                self.not_carried.pop(self._tracker.name_of(entry.path), None)
            change.put_data(entry.path, pickle.loads(entry.content), entry.is_new_object)

    def _is_this_process_own(self, path: Path) -> bool:
        """A single value that the two processes never agreed on may be a session. A shuffled list of levels is not."""
        if path not in self._own_values:
            return False
        own = self._own_values[path]
        is_single = type(own) in plain_data.SCALARS or isinstance(own, np.generic)
        return is_single or (not isinstance(own, np.ndarray) and names_something_outside(path, own, self._ports))


class _Change:
    """One pass of changes to an environment. ``objects`` has what each path leads to by now."""

    def __init__(self, present: Values, keeps_equal_objects: bool) -> None:
        self.objects = {path: found.value for path, found in present.items()}
        self._present = present
        self._keeps_equal_objects = keeps_equal_objects
        self._made: set[Path] = set()
        self._orders: list[tuple[dict[Any, Any], tuple[Any, ...]]] = []

    def _own(self, path: Path, role: str) -> bool:
        """Return whether the successor has a value of this role here, which may be changed in place."""
        return path in self._present and self._present[path].role == role and path[:-1] not in self._made

    def assign(self, path: Path, value: Any) -> None:
        """Make a path lead to this object."""
        if path[:-1] in self._made or path not in self.objects or self.objects[path] is not value:
            _set(self.objects[path[:-1]], path[-1], value)
        self.objects[path] = value

    def keep(self, path: Path, own: Any) -> None:
        """Leave the successor its own value, also inside an object that is made anew."""
        if path[:-1] in self._made:
            self.assign(path, own)

    def put_data(self, path: Path, value: Any, is_new_object: bool) -> None:
        """Put plain data at a path."""
        old = self.objects.get(path)
        if (
            self._own(path, DATA)
            and self._keeps_equal_objects
            and self._present[path].checksum == plain_data.checksum(value).value
        ):
            return
        if type(value) is collections.defaultdict and value.default_factory is None:
            value.default_factory = old.default_factory  # type: ignore[union-attr]
        is_same_holder = not is_new_object and path[:-1] not in self._made
        if not (is_same_holder and _refill(old, value)):
            if old is not None and plain_data.is_tensor(type(old)) and plain_data.is_tensor(type(value)):
                value = value.to(old.device)
            self.assign(path, value)

    def put_generator(self, path: Path, kind_name: str, state: Any) -> None:
        """Restore a generator in place if there is one, since closures and bound methods may hold it too."""
        kind = generators.KINDS[kind_name]
        found = self._present.get(path)
        if found is not None and found.role == GENERATOR and generators.kind_of(type(found.value)) == kind_name:
            generator = found.value
        elif kind.make is not None:
            generator = kind.make(state)
        else:
            raise LookupError(path)
        kind.restore(generator, state)
        self.assign(path, generator)

    def put_holder(self, path: Path, kind: Any, keys: tuple[Any, ...], removable: Collection[Path]) -> None:
        """Make a holder anew if ``kind`` is given, or else take from it the parts that the predecessor had removed."""
        old = self.objects.get(path)
        looks_right = self._own(path, HOLDER) and type(old) is kind and self._present[path].keys == keys
        if kind is not None and not (self._keeps_equal_objects and looks_right):
            self.assign(path, kind.__new__(kind))
            self._made.add(path)
        elif isinstance(old, list | collections.deque):
            while len(old) > len(keys):
                old.pop()
        elif isinstance(old, dict) and path[-1] != "__globals__":
            for key in [key for key in old if (key,) not in keys]:
                del old[key]
        elif not isinstance(old, dict):
            for name in self._present[path].keys:
                if name not in keys and (*path, name) in removable:
                    delattr(old, name)
        if isinstance(self.objects[path], dict) and path[-1] != "__globals__":
            self._orders.append((self.objects[path], keys))

    def finish(self) -> None:
        """Put the keys of each changed dict in their order."""
        for holder, keys in self._orders:
            for key in [key[0] for key in keys if type(key) is tuple and key[0] in holder]:
                holder[key] = holder.pop(key)


def _set(holder: Any, key: Any, value: Any) -> None:
    if type(key) is str:
        # ``object.__setattr__`` passes by a frozen dataclass, and by a wrapper that would hand the value on.
        set_attribute: Any = setattr if isinstance(holder, type | types.CellType) else object.__setattr__
        set_attribute(holder, key, value)
    elif isinstance(holder, list | collections.deque):
        holder.extend([None] * (key[0] + 1 - len(holder)))  # Aliases fill their places last.
        holder[key[0]] = value
    else:
        holder[key[0]] = value


def _refill(old: Any, value: Any) -> bool:
    """Give an object the content of another, if it can be changed in place."""
    if plain_data.is_tensor(type(old)) and plain_data.is_tensor(type(value)):
        old.data = value.to(old.device)
        return True
    if type(old) is not type(value):
        return False
    if isinstance(old, np.ndarray):
        with suppress(ValueError):  # It may be read-only.
            if (old.shape, old.dtype) == (value.shape, value.dtype):
                old[...] = value
                return True
    elif isinstance(old, list | bytearray | collections.deque):
        old.clear()
        old.extend(value)
        return True
    elif isinstance(old, dict | set):
        old.clear()
        old.update(value)
        return True
    return False
