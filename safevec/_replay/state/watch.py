"""Saves a short list of values at each reset, where a whole snapshot would cost more than the episode.

The list is drawn up from a snapshot now and then. Reading it takes one call into C for all that lies in attributes.
"""

import operator
import pickle
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from safevec._replay.recording import Path
from safevec._replay.state import generators, links, plain_data, snapshot
from safevec._replay.state.outside import is_made_on_first_use
from safevec._replay.state.plain_data import SCALARS, NotPlainError
from safevec._replay.state.snapshot import DATA, GENERATOR, LINK, Found, Roots, Values
from safevec._replay.state.tracker import Changes, Entry, Tracker

MOST_WATCHED_BYTES = 32 * 1024  # This is the limit for one value, unless every change is to be watched.
_UNSET = [plain_data.checksum(value).value for value in (None, False, "")]
# What is watched has a path, the kind of its generator or None for data, and ``Entry.is_new_object``.
Watched = tuple[Path, str | None, bool]


class WatchList:
    """The generators of one environment, and the data that may outlive its resets.

    With ``all_changes``, that is all data that has been seen to change. Otherwise it is single values, and small data
    of the user's own classes. A checkpoint's snapshot makes up for the rest.
    """

    def __init__(self, tracker: Tracker, values: Values, changes: Changes, all_changes: bool) -> None:
        roots = tracker.roots()
        chosen = {
            path: found
            for path, found in values.items()
            if found.role == GENERATOR or _is_worth_watching(roots, tracker, path, found, changes, all_changes)
        }
        in_attributes = {path: found for path, found in chosen.items() if found.role == DATA and _dotted(path)}
        others = {path: found for path, found in chosen.items() if path not in in_attributes}
        self.watched: list[Watched] = [
            (path, generators.kind_of(type(found.value)), tracker.is_new_object(path, found))
            for path, found in (in_attributes | others).items()
        ]
        holder = types.SimpleNamespace(**{f"layer{-key}": root for key, root in roots.items() if type(key) is int})
        names = [_dotted(path) for path in in_attributes]
        # With two names more, the getter returns a tuple even for a single value. They are cut off again.
        self._read_attributes = partial(operator.attrgetter(*names, "__class__", "__class__"), holder)
        self._read_others = [_reader(roots, holder, path, found) for path, found in others.items()]

    def read(self) -> list[Any]:
        """Return the values, in the order of ``watched``. Raise an error if one is no longer there."""
        return [*self._read_attributes()[:-2], *[read() for read in self._read_others]]


def _is_worth_watching(
    roots: Roots, tracker: Tracker, path: Path, found: Found, changes: Changes, all_changes: bool
) -> bool:
    if found.role != DATA or path in changes.inside_new_objects or tracker.is_set_on_first_use(path, found):
        return False
    is_single = type(found.value) in SCALARS or isinstance(found.value, np.generic)
    is_users = not snapshot.is_stock(roots[path[0]])
    if not tracker.has_changed(path, found):
        is_on_a_layer = len(path) == 2 and type(path[0]) is int
        return is_single and is_users and is_on_a_layer and not found.size  # A method may set it at any time.
    if not _pickles(found.value):
        return False
    return all_changes or is_single or (is_users and found.size <= MOST_WATCHED_BYTES)


def _pickles(value: Any) -> bool:
    """Each reset uses the plain pickler, which is the quickest, but knows no class of the script."""
    with suppress(Exception):
        return bool(pickle.dumps(value, 5))
    return False


def _dotted(path: Path) -> str:
    """Return the name by which ``attrgetter`` reaches a path from a layer, or "" if an item lies on the way."""
    root, *keys = path
    if type(root) is int and all(type(key) is str and key.isidentifier() for key in keys):
        return ".".join((f"layer{-root}", *keys))
    return ""


def _reader(roots: Roots, holder: Any, path: Path, found: Found) -> Callable[[], Any]:
    if found.role == DATA:
        return partial(snapshot.follow, roots, path)
    kind = generators.kind_of(type(found.value)) or ""
    if kind == "numpy.Generator" and _dotted(path) and found.value.bit_generator._seed_seq is not None:
        return partial(operator.attrgetter(*(f"{_dotted(path)}.{name}" for name in generators.NUMPY_STATE)), holder)
    return lambda: generators.KINDS[kind].save(snapshot.follow(roots, path))


def entries_of(watched: Sequence[tuple[Path, str | None, bool, Any]], baseline: dict[Path, int]) -> Iterator[Entry]:
    """Turn saved values into entries for a successor. Data that is as in the predecessor's ``baseline`` is left out."""
    for path, kind, is_new_object, value in watched:
        if kind is not None:
            yield Entry(path, GENERATOR, pickle.dumps((kind, value), 5), False)
            continue
        with suppress(NotPlainError):  # Since the list was drawn up, something else has taken its place.
            is_own = baseline.get(path) in _UNSET and is_made_on_first_use(path, value)
            if plain_data.checksum(value).value != baseline.get(path) and not is_own:
                yield Entry(path, DATA, plain_data.dumps(value), is_new_object)
    # The values were pickled together, so what was one object still is.
    data = {path: Found(DATA, 0, value) for path, kind, _, value in watched if kind is None}
    for path, link in links.links_among(data, searched=data):
        yield Entry(path, LINK, plain_data.dumps(link), True)
