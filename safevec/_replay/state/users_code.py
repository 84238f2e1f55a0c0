"""Finds the user's functions and classes that an environment uses, and that may lead to state.

After ``from levels import next_level``, an environment holds nothing of the module ``levels``, though each call may
move a cursor there. A snapshot reaches that cursor only if it starts from the function too.
"""

import enum
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from safevec._inheritance.own_modules import is_script_or_own_module
from safevec._replay.state.plain_data import SCALARS
from safevec._system.imports import usual_name

Code = types.FunctionType | type


def used_by(values: Iterable[Any]) -> dict[str, Code]:
    """Return the code that these values use, by names that are the same in every process.

    That is each class, each function that keeps data, and one function of each module, which leads to its variables.
    """
    chosen: dict[str, Code] = {}
    namespaces: set[int] = set()
    for code in _all_reached_from(values):
        if isinstance(code, type):
            chosen[_free_name(code, chosen)] = code
        elif _keeps_data(code) or id(code.__globals__) not in namespaces:
            chosen[_free_name(code, chosen)] = code
            namespaces.add(id(code.__globals__))
    return chosen


def _all_reached_from(values: Iterable[Any]) -> Iterator[Code]:
    """Yield the user's code that these values are, or are made of, and all that it names in turn."""
    waiting = deque(values)
    seen: set[int] = set()

    def look_into(namespace: dict[str, Any]) -> None:
        if id(namespace) not in seen:
            seen.add(id(namespace))
            waiting.extend(namespace.values())

    while waiting:
        value = waiting.popleft()
        kind = type(value)  # ``isinstance`` would ask a proxy for its ``__class__``.
        if id(value) in seen:
            continue
        seen.add(id(value))
        if kind is types.FunctionType:
            waiting.append(vars(value).get("__wrapped__"))
            if is_script_or_own_module(value.__globals__.get("__name__")):
                yield value
                look_into(value.__globals__)
        elif kind is types.ModuleType:
            if is_script_or_own_module(vars(value).get("__name__")):
                look_into(vars(value))
        elif kind in (staticmethod, classmethod, types.MethodType):
            waiting.append(value.__func__)
        elif not issubclass(kind, type):
            waiting.append(kind)
        elif is_script_or_own_module(vars(value).get("__module__")) and not issubclass(kind, enum.EnumMeta):
            yield value
            waiting.extend([*vars(value).values(), *value.__bases__])


def _keeps_data(function: types.FunctionType) -> bool:
    """Return whether a function may keep data in its closure, its default arguments or its attributes."""
    has_closure = any(name != "__class__" for name in function.__code__.co_freevars)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    has_changeable_default = any(type(default) not in SCALARS for default in defaults)
    may_set_its_own_attribute = function.__name__ in function.__code__.co_names and "." not in function.__qualname__
    return has_closure or has_changeable_default or may_set_its_own_attribute or bool(vars(function))


def _free_name(code: Code, taken: dict[str, Code]) -> str:
    """Return a name that is not taken. Two closures from one function have one name, so later ones get a prime."""
    name = f"{usual_name(str(code.__module__))}.{code.__qualname__}"
    while name in taken:
        name += "'"
    return name
