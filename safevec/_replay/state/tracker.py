"""Compares an environment with its baseline, and so finds what a successor must be given, and what it cannot be."""

import pickle
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium

from safevec._inheritance.carried import global_generators
from safevec._replay.recording import Path
from safevec._replay.state import generators, links, plain_data, snapshot, users_code
from safevec._replay.state.outside import has_outside_name, is_made_on_first_use, may_differ_by_process
from safevec._replay.state.plain_data import MOST_BYTES, Checksum, Checksums, NotPlainError
from safevec._replay.state.snapshot import (
    ALIAS,
    DATA,
    GENERATOR,
    HOLDER,
    LINK,
    MOST_VALUES,
    OPAQUE,
    RESOURCE,
    Found,
    Values,
)
from safevec._worker.layers import all_layers

_SMALL = 32 * 1024  # Larger data is searched for links only once it has changed, since it may be a whole data set.


class Entry(NamedTuple):
    """One value that a successor is given. Recordings keep it as a plain tuple."""

    path: Path
    role: str
    content: (
        bytes  # This is the pickle of the data, of a generator's state, of a holder's keys, or of a path or a link.
    )
    is_new_object: bool  # If not, the successor's own object is changed in place, since others may hold it too.


class Changes(NamedTuple):
    """How an environment differs from its baseline."""

    entries: list[Entry]
    doubtful: dict[Path, Any]  # These values cannot be carried. That matters only if they outlive the next reset.
    inside_new_objects: set[Path]


class Remembered:
    """What is remembered of a value. It keeps nothing alive, since that may be a whole simulator."""

    __slots__ = ("_id", "_reference", "checksum", "is_unset", "role")

    def __init__(self, found: Found) -> None:
        self.role = found.role
        self.checksum = found.checksum
        self.is_unset = found.value is None or found.value is False or (type(found.value) is str and not found.value)
        self._id = id(found.value)
        self._reference = weakref.ref(found.value) if type(found.value).__weakrefoffset__ else None

    def is_same_object(self, value: Any) -> bool:
        """Return whether the path still leads to this very object."""
        return id(value) == self._id and (self._reference is None or self._reference() is value)


class Tracker:
    """Knows one environment's baseline. Until the first reset, that is the environment as it was built."""

    def __init__(self, env: Any, checksums: Checksums) -> None:
        self.env = env
        self.origin: tuple[bytes, dict[Path, int]] | None = None  # This is set at the first reset.
        self.not_carried: dict[str, None] = {}  # These have been seen to outlive a reset, and cannot be carried.
        self._checksums = checksums
        self._baseline: dict[Path, Remembered] = {}
        self._code: dict[str, users_code.Code] = {}

    def roots(self) -> snapshot.Roots:
        """Return the environment's layers, from the innermost on, and then the user's code that it uses."""
        layers = all_layers(self.env)
        roots: dict[int | str, Any] = {depth: layers[depth] for depth in range(-1, -len(layers) - 1, -1)}
        return roots | self._code

    def look(self, thoroughly: bool = False) -> Values:
        """Take a snapshot. Unless ``thoroughly``, large data that has never changed may not be read again."""

        def checksum_of(path: Path, value: Any) -> Checksum:
            if type(value) in plain_data.SCALARS or thoroughly:
                return plain_data.checksum(value)
            known = self._baseline.get(path)
            return self._checksums.of(
                value, is_known=not self._baseline or (known is not None and known.is_same_object(value))
            )

        return snapshot.take(self.roots(), checksum_of)

    def look_with_code(self, thoroughly: bool = False) -> Values:
        """Find the user's code that the environment uses by now, and take a snapshot.

        Later snapshots start from the same code, so that their paths stay the same whatever an episode holds.
        """
        values = self.look(thoroughly)
        self._code = users_code.used_by(found.value for found in values.values())
        return self.look(thoroughly) if self._code else values

    def set_baseline(self, values: Values) -> None:
        """Measure all later changes against this snapshot."""
        self._baseline = {path: Remembered(found) for path, found in values.items()}

    def note_first_reset(self, start: bytes) -> Values:
        """Make the environment as it is now the baseline. ``start`` is that of the reset that it has just had."""
        values = self.look_with_code()
        self.set_baseline(values)
        self.origin = start, {path: found.checksum for path, found in values.items()}
        return values

    def has_changed(self, path: Path, found: Found) -> bool:
        """Return whether a value differs from the baseline's."""
        known = self._baseline.get(path)
        return known is None or known.checksum != found.checksum

    def is_new_object(self, path: Path, found: Found) -> bool:
        """Return whether the baseline had another object at this path, or none."""
        known = self._baseline.get(path)
        return known is None or not known.is_same_object(found.value)

    def is_set_on_first_use(self, path: Path, found: Found) -> bool:
        """Return whether this is a ``connected`` or a ``pid`` that was unset until, say, the first step."""
        known = self._baseline.get(path)
        is_simple = found.role == DATA and (
            type(found.value) in plain_data.SCALARS or hasattr(found.value, "__fspath__")
        )
        return is_simple and (known is None or known.is_unset) and is_made_on_first_use(path, found.value)

    def name_of(self, path: Path) -> str:
        """Return a path as a user would write it."""
        return snapshot.name_of(self.roots(), path)

    def changes(self, values: Values) -> Changes:
        """Return what a successor must be given, after its own first reset, to hold these values."""
        changes = Changes([], {}, set())
        blocked = _holders_of_the_uncarriable(values)
        rebuilt: set[Path] = set()
        left_alone: set[Path] = set()
        for path, found in values.items():
            is_inside_rebuilt = path[:-1] in rebuilt
            if is_inside_rebuilt or path[:-1] in left_alone:
                changes.inside_new_objects.add(path)
            if found.role == GENERATOR:  # It is carried even if it is unchanged, since it may be seeded from entropy.
                changes.entries.append(Entry(path, GENERATOR, snapshot.save_generator(found.value), False))
                continue
            if path[:-1] in left_alone:
                left_alone.add(path)
                continue
            is_new = is_inside_rebuilt or (len(path) > 1 and self.is_new_object(path, found))
            has_changed = is_inside_rebuilt or self.has_changed(path, found)
            if found.role == DATA and has_changed:
                self._add_data(changes, path, found, is_new, is_inside_rebuilt)
            elif found.role == ALIAS and (has_changed or is_new):
                changes.entries.append(Entry(path, ALIAS, pickle.dumps(found.keys, 5), True))
            elif found.role == HOLDER and (has_changed or is_new):
                # The items of a list that has grown or shrunk have moved, so all of them must be carried, or none.
                if path in blocked and (is_new or isinstance(found.value, Sequence)):
                    left_alone.add(path)
                    self._doubt(changes, path, found)
                    continue
                content = plain_data.dumps((type(found.value) if is_new else None, found.keys))
                changes.entries.append(Entry(path, HOLDER, content, is_new))
                if is_new:
                    rebuilt.add(path)
            elif found.role == OPAQUE:
                if _keeps_hidden_state(found.value):
                    changes.doubtful[path] = found.value
                elif has_changed or is_new:
                    self._doubt(changes, path, found)
        self._add_links(changes, values, left_alone)
        if len(values) >= MOST_VALUES:
            self.not_carried[f"whatever lies beyond the first {MOST_VALUES:,} values of {self.name_of((-1,))}"] = None
        return changes

    def _add_data(self, changes: Changes, path: Path, found: Found, is_new: bool, is_needed: bool) -> None:
        if not is_needed and self.is_set_on_first_use(path, found):
            return
        with suppress(NotPlainError):
            if found.size <= MOST_BYTES:
                changes.entries.append(Entry(path, DATA, plain_data.dumps(found.value), is_new))
                return
        changes.doubtful[path] = found.value

    def _add_links(self, changes: Changes, values: Values, left_alone: set[Path]) -> None:
        carried = {path: found for path, found in values.items() if path not in left_alone}
        data = [(path, found) for path, found in carried.items() if found.role == DATA and found.size]
        searched = [path for path, found in data if found.size <= _SMALL or self.has_changed(path, found)]
        for path, link in links.links_among(carried, searched):
            changes.entries.append(Entry(path, LINK, plain_data.dumps(link), True))

    def _doubt(self, changes: Changes, path: Path, found: Found) -> None:
        """What was unset at the baseline is made on first use, as a window is, and the successor makes its own."""
        known = self._baseline.get(path)
        was_there = known is not None and not known.is_unset and known.role != RESOURCE
        if (was_there or snapshot.is_table(found.value)) and not has_outside_name(path):
            changes.doubtful[path] = found.value

    def lost_by_a_checkpoint(self, changes: Changes, values: Values) -> list[str]:
        """Return the names of the doubtful values that a replay of the current episode would not make again.

        What a reset makes was there at the baseline too, as another object.
        """

        def is_made_by_resets(path: Path) -> bool:
            known = self._baseline.get(path)
            return known is not None and not known.is_unset and self.is_new_object(path, values[path])

        return [self.name_of(path) for path in changes.doubtful if not is_made_by_resets(path)]

    def note_survivors(self, doubtful: dict[Path, Any]) -> list[Path]:
        """Just after a reset, note which of the values that could not be carried are still there. Return the others."""
        roots = self.roots()
        replaced = []
        for path, value in doubtful.items():
            with suppress(AttributeError, LookupError, TypeError):
                if snapshot.follow(roots, path) is value:
                    self.not_carried[snapshot.name_of(roots, path)] = None
                else:
                    replaced.append(path)
        return replaced


def checksums_at(paths: Iterable[Path], values: Values) -> dict[Path, int]:
    """Return one checksum of all that each of these paths leads to.

    A reset may make a value that cannot be carried from the one before, as ``self.data = self.data[1:]`` does. These
    checksums then show that a replay has made another.
    """
    checksums = dict.fromkeys(paths, 0)
    tops: dict[Path, Path] = {path: path for path in checksums}
    for path, found in values.items():
        top = tops.get(path) or tops.get(path[:-1])
        if top is not None:
            tops[path] = top
            if found.role in (DATA, OPAQUE) and not may_differ_by_process(path, found.value):
                checksums[top] += found.checksum
    return checksums


def _keeps_hidden_state(value: Any) -> bool:
    try:
        return snapshot.keeps_hidden_state(value)
    except Exception:  # Native code may refuse the question.
        return False


def _holders_of_the_uncarriable(values: Values) -> set[Path]:
    """Return the holders that cannot be made anew from their parts."""
    blocked: set[Path] = set()
    for path, found in reversed(values.items()):
        if found.role == HOLDER and (not _can_be_made(type(found.value)) or _is_cut_off(path, values)):
            blocked.add(path)
        kind = generators.kind_of(type(found.value)) if found.role == GENERATOR else None
        if path in blocked or found.role in (OPAQUE, RESOURCE) or (kind and generators.KINDS[kind].make is None):
            blocked.add(path[:-1])
    return blocked


def _is_cut_off(path: Path, values: Values) -> bool:
    """Return whether the snapshot had reached its limit before it listed this holder's last part."""
    keys = values[path].keys
    return bool(keys) and (*path, keys[-1]) not in values


def _can_be_made(kind: type) -> bool:
    """A space is left out, since a snapshot lists only some of its parts."""
    return kind in (list, dict) or (plain_data.is_python_class(kind) and not issubclass(kind, gymnasium.Space))


class Trackers:
    """The trackers of one worker's environments, and what those environments share."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self.checksums = Checksums()
        self.each = [Tracker(env, self.checksums) for env in envs]
        holders: Counter[int] = Counter()
        for tracker in self.each:
            with suppress(Exception):  # The recorder will meet the same error, and give it as its reason.
                values = tracker.look()
                tracker.set_baseline(values)
                holders.update({id(found.value) for found in values.values() if _may_be_shared(found)})
        self._shared_ids = {identity for identity, count in holders.items() if count > 1}
        self.use_globals = False  # Saving the global generators is slow, so a cheap recording waits for this.
        self._globals_at_start = global_generators.save()

    def look_for_use_of_globals(self) -> None:
        """Update ``use_globals``."""
        self.use_globals = self.use_globals or global_generators.have_changed_since(self._globals_at_start)

    def shared_among(self, paths: Iterable[Path], values: Values) -> list[Path]:
        """Return those paths that lead into a class, a module, or an object that several environments hold."""

        def is_shared(path: Path) -> bool:
            holders = map(values.get, snapshot.paths_on_the_way(path))
            return snapshot.is_in_code(path) or any(found and id(found.value) in self._shared_ids for found in holders)

        return list(filter(is_shared, paths))


def _may_be_shared(found: Found) -> bool:
    return found.role in (HOLDER, GENERATOR) or (found.role == DATA and type(found.value).__hash__ is None)
