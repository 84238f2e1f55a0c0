"""Finds the objects of the user's modules that are told apart by their identity, as ``AUTO = object()`` is.

A factory that captures one brings a copy to the worker, and that copy is not equal to the module's own.
"""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from safevec._inheritance.own_modules import own_modules
from safevec._inheritance.source.users_modules import own_source, parse
from safevec._inheritance.values import is_settings_object

_EQUALITY = (ast.Is, ast.IsNot, ast.Eq, ast.NotEq, ast.In, ast.NotIn)


class UniqueObjects:
    """Knows such objects as the user's modules have now. It holds only their ids, and so keeps none alive."""

    def __init__(self) -> None:
        self._own = own_modules()
        self._compared_names = cache(self._find_compared_names)  # This parses every module, and is seldom needed.
        self._homes: dict[int, list[tuple[str, str]]] = {}  # For an object's id, this has its modules and its names.
        for module in self._own:
            for name, value in list(vars(sys.modules[module]).items()):
                if self._is_equal_only_to_itself(value):
                    self._homes.setdefault(id(value), []).append((module, name))

    def name_of(self, value: Any) -> str | None:
        """Return the dotted name of this value, if it is such an object and a module compares something with it."""
        homes = self._homes.get(id(value), ())
        return next((f"{module}.{name}" for module, name in homes if name in self._compared_names()), None)

    def _is_equal_only_to_itself(self, value: Any) -> bool:
        kind: Any = type(value)
        is_users = kind is object or is_settings_object(value, self._own.__contains__)
        # Plain pickling makes a new object. A class with a way of its own may hand back the module's.
        return is_users and kind.__eq__ is object.__eq__ and kind.__reduce__ is object.__reduce__

    def _find_compared_names(self) -> set[str]:
        trees = filter(None, (parse(own_source(module)) for module in self._own))
        compared = [each for tree in trees for node in ast.walk(tree) for each in _compared_in(node)]
        return {getattr(each, "id", None) or getattr(each, "attr", "") for each in compared}


def _compared_in(node: ast.AST) -> Iterator[ast.expr | None]:
    """Yield what this node compares with another object, or makes a key of a dict."""
    match node:
        case ast.Dict(keys):
            yield from keys
        case ast.Compare(left, [operator], [right]) if isinstance(operator, _EQUALITY):
            if isinstance(operator, ast.In | ast.NotIn):
                yield from getattr(right, "elts", ())
            elif not isinstance(right, ast.Constant):
                yield from (left, right)
