"""A space as a flat list of leaves, and values taken apart and put together along it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from safevec._errors import BadValueError

_FIXED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Leaf:
    """A part of a space that is no ``Dict`` or ``Tuple``. A *fixed* leaf has a shape, and any other is pickled."""

    path: tuple[Any, ...]
    shape: tuple[int, ...] | None
    dtype: np.dtype

    def name(self, root: str) -> str:
        """Return what an error calls this leaf, such as ``observation['image']``."""
        return root + "".join(f"[{key!r}]" for key in self.path)


Tree = Leaf | dict[Any, "Tree"] | tuple["Tree", ...]


class Layout:
    """The leaves of one space, in order."""

    def __init__(self, space: spaces.Space) -> None:
        self.leaves: list[Leaf] = []
        self._tree = self._grow(space, ())
        self.nested = not isinstance(self._tree, Leaf)
        self.fixed = all(leaf.shape is not None for leaf in self.leaves)
        self.plain = self.fixed and not self.nested  # Then a value is just one array.
        self.is_dict_of_arrays = isinstance(self._tree, dict) and all(
            len(leaf.path) == 1 and leaf.shape for leaf in self.leaves
        )

    def _grow(self, space: spaces.Space, path: tuple[Any, ...]) -> Tree:
        if isinstance(space, spaces.Dict):
            return {key: self._grow(part, (*path, key)) for key, part in space.spaces.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._grow(part, (*path, key)) for key, part in enumerate(space.spaces))
        if isinstance(space, _FIXED):
            self.leaves.append(Leaf(path, tuple(map(int, space.shape or ())), np.dtype(space.dtype)))
        else:
            self.leaves.append(Leaf(path, None, np.dtype(object)))
        return self.leaves[-1]

    def shapes(self) -> dict[tuple[Any, ...], tuple[int, ...] | None]:
        """Return each leaf's shape, by its path."""
        return {leaf.path: leaf.shape for leaf in self.leaves}

    def split(self, value: Any, root: str) -> list[Any]:
        """Return a value's leaves. ``root`` is what an error calls the value."""
        if isinstance(self._tree, Leaf):
            return [value]
        parts: list[Any] = []
        _split(self._tree, value, root, parts)
        return parts

    def join(self, parts: Sequence[Any]) -> Any:
        """Return the value that has these leaves."""
        return parts[0] if isinstance(self._tree, Leaf) else _join(self._tree, iter(parts))

    def row(self, columns: Sequence[Any], row: int) -> Any:
        """Return one value, from the leaves of a batch."""
        return self.join([column[row] for column in columns])


def leaf_space(space: Any, leaf: Leaf) -> spaces.Space:
    """Return the part of a space that a leaf stands for."""
    for key in leaf.path:
        space = space[key]
    return space


def _split(tree: dict[Any, Tree] | tuple[Tree, ...], value: Any, name: str, parts: list[Any]) -> None:
    if isinstance(tree, tuple) and not (hasattr(value, "__len__") and len(value) == len(tree)):
        raise BadValueError(
            f"{name} is {_describe(value)}, but its space is a Tuple of {len(tree)}. Make the two agree."
        )
    for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
        try:
            part = value[key]
        except (LookupError, TypeError):
            raise BadValueError(
                f"{name} is {_describe(value)}, but its space has the key {key!r}. Make the two agree."
            ) from None
        if isinstance(branch, Leaf):
            parts.append(part)
        else:
            _split(branch, part, f"{name}[{key!r}]", parts)


def _join(tree: Tree, parts: Iterator[Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _join(branch, parts) for key, branch in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_join(branch, parts) for branch in tree)
    return next(parts)


def _describe(value: Any) -> str:
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return f"of type {type(value).__name__}"
