"""Keeps a value a part of the data that it lies in, as ``self.level = self.levels[2]`` makes it.

Each piece of plain data is pickled by itself. So a successor would get two objects where there was one, and a change to
the one would no longer reach the other. A *link* says how to join them again. It is made for an item of a container,
for an attribute of such an item, and for a view of an array.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from safevec._replay.recording import Path
from safevec._replay.state.plain_data import SCALARS, is_python_class
from safevec._replay.state.snapshot import DATA, Values, attributes_of, is_mutable

Keys = tuple[Any, ...]  # These lead from a container to an item, at any depth. An object's keys are attributes.
Layout = tuple[int, tuple[int, ...], tuple[int, ...], np.dtype]  # A view has an offset, a shape, strides and a dtype.
# A link has the keys to a value, the path and the keys of its other place, and its layout if it is a view.
Link = tuple[Keys, Path, Keys, Layout | None]
_CONTAINERS = (list, tuple, dict, deque)


class _Place(NamedTuple):
    """Where a value lies: at a path, or ``keys`` further inside the data at that path."""

    path: Path
    keys: Keys
    value: Any


def links_among(values: Values, searched: Collection[Path]) -> Iterator[tuple[Path, Link]]:
    """Yield each link with the path that it belongs to, in the order in which they must be made.

    Items are looked for only in the containers at the ``searched`` paths.
    """
    items: list[_Place] = []
    for path in searched:
        inside = _changeable_items(values[path].value, keys=(), seen_objects=set())
        items += [_Place(path, keys, item) for keys, item in inside]
    homes: dict[int, _Place] = {}  # These go by the item's id.
    for item in items:
        home = homes.setdefault(id(item.value), item)
        if home.path != item.path:
            yield item.path, (item.keys, home.path, home.keys, None)
    linked: set[Path] = set()
    for path, found in values.items() if homes else ():
        if path[:-1] in linked:  # It comes with its holder.
            linked.add(path)
        elif id(found.value) in homes and len(path) > 1:
            linked.add(path)
            home = homes[id(found.value)]
            yield path, ((), home.path, home.keys, None)
    data = [_Place(path, (), found.value) for path, found in values.items() if found.role == DATA]
    yield from _views_among([*data, *items])


def joined(value: Any, link: Link, objects: Mapping[Path, Any]) -> Any:
    """Return the value with this link made. ``objects`` has what each path leads to."""
    keys, home, home_keys, layout = link
    target = objects[home]
    for key in home_keys:
        target = _part_of(target, key)
    if layout is not None:
        offset, shape, strides, dtype = layout
        target = np.ndarray(shape, dtype, target, offset, strides)
    return _with_item(value, keys, target)


def _with_item(container: Any, keys: Keys, item: Any) -> Any:
    """Put an item in place, and return the container. A tuple has to be made anew for that."""
    if not keys:
        return item
    key = keys[0]
    part = _with_item(_part_of(container, key), keys[1:], item)
    if part is _part_of(container, key):
        return container
    if isinstance(container, tuple):
        return tuple.__new__(type(container), (*container[:key], part, *container[key + 1 :]))
    if isinstance(container, list | dict | deque):
        container[key] = part
    else:
        object.__setattr__(container, key, part)  # A dataclass may be frozen.
    return container


def _part_of(container: Any, key: Any) -> Any:
    return container[key] if isinstance(container, _CONTAINERS) else getattr(container, key)


def _changeable_items(container: Any, keys: Keys, seen_objects: set[int]) -> Iterator[tuple[Keys, Any]]:
    """Yield all that lies in a container or an object, and can be changed in place. Each object is entered once."""
    if is_python_class(type(container)) and id(container) not in seen_objects:
        seen_objects.add(id(container))
        container = attributes_of(container)
    if not isinstance(container, _CONTAINERS):
        return
    items = container.values() if isinstance(container, dict) else container
    if SCALARS.issuperset(map(type, items)):  # This is far quicker than the loop, and is true of most containers.
        return
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if is_mutable(item) or is_python_class(type(item)):
            yield (*keys, key), item
        yield from _changeable_items(item, (*keys, key), seen_objects)


def _views_among(places: Iterable[_Place]) -> Iterator[tuple[Path, Link]]:
    """Link each array to the largest contiguous one that has all of its memory."""
    by_owner: dict[int, list[_Place]] = {}
    for place in places:
        if type(place.value) is np.ndarray and not place.value.dtype.hasobject:
            owner = place.value
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
            by_owner.setdefault(id(owner), []).append(place)
    for arrays in by_owner.values():
        whole = max(arrays, key=lambda each: (each.value.flags.forc, each.value.nbytes))
        for view in arrays:
            if view.value is not whole.value and (layout := _layout_in(whole.value, view.value)) is not None:
                yield view.path, (view.keys, whole.path, whole.keys, layout)


def _layout_in(whole: np.ndarray, view: np.ndarray) -> Layout | None:
    offset = view.ctypes.data - whole.ctypes.data
    try:
        np.ndarray(view.shape, view.dtype, whole, offset, view.strides)
    except (TypeError, ValueError, BufferError):  # The view reaches beyond the other array, or that one has gaps.
        return None
    return offset, view.shape, view.strides, view.dtype
