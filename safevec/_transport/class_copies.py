"""Copies a class of the script to another process, so that it exists there once and acts as the original does.

cloudpickle makes an empty class, and then fills it in. ``_class_to_fill`` and ``_fill_class`` go around those steps.
Each class has a token, by which a process knows that it has the class already.
"""

import enum
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import cloudpickle
import gymnasium

from safevec._system.imports import module_of
from safevec.stored import _stored

_Outline = tuple[str, list[str]]  # This is a class's qualified name, and the names of its attributes.

_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_received: weakref.WeakSet[type] = weakref.WeakSet()


# In the process that sends


def reduce_class(cls: type, reduced: Any, refresh: bool, fills_rerun: bool) -> Any:
    """Return how to pickle a class. ``reduced`` is cloudpickle's way, and ``CodePickler`` explains the settings."""
    make, arguments, state, _, _, set_state = reduced
    if isinstance(cls, enum.EnumMeta):
        arguments = _with_aliases(cls, arguments)
        state = set_state, _without_members(cls, state), _attributes_of_members(cls)
        set_state = _fill_enum
    token = _tokens.setdefault(cls, uuid.uuid4().hex)
    _classes[token] = cls
    may_be_in_rerun = fills_rerun and _in_main(cls.__qualname__) is cls
    outline = (cls.__qualname__, _attribute_names(cls)) if may_be_in_rerun else None
    to_make = token, type(cls), cls.__bases__, outline, make, arguments
    to_fill = token, refresh, set_state, state
    # This is pickle's protocol: it calls ``_class_to_fill(*to_make)``, and then ``_fill_class(cls, to_fill)``.
    return _class_to_fill, to_make, to_fill, None, None, _fill_class


def reduce_received_class(cls: type) -> Any:
    """Return how to name a class to the process that it came from."""
    return _known_class, (_tokens[cls],)


def _with_aliases(cls: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments that make an enum with all of its members. cloudpickle leaves out second names."""
    bases, name, qualified_name, _, *rest = arguments
    values = {key: member._value_ for key, member in cls.__members__.items()}
    return bases, name, qualified_name, values, *rest


def _without_members(cls: Any, state: tuple[dict[str, Any], Any]) -> tuple[dict[str, Any], Any]:
    attributes, slots = state
    return {name: value for name, value in attributes.items() if name not in cls.__members__}, slots


def _attributes_of_members(cls: Any) -> dict[str, dict[str, Any]]:
    """Return what an enum's ``__init__`` has given each member."""
    return {key: dict(_users_attributes(member)) for key, member in cls.__members__.items()}


def _users_attributes(member: enum.Enum) -> Iterator[tuple[str, Any]]:
    """Yield the attributes that the user has given this member.

    One that cannot be pickled, such as a sprite, is left out. Only an environment that uses it may fail for it.
    """
    for name, value in vars(member).items():
        is_pythons = name.startswith("_") and name.endswith("_")
        if not is_pythons and _can_be_pickled(value):
            yield name, value


def _can_be_pickled(value: Any) -> bool:
    with suppress(Exception):
        cloudpickle.dumps(value)
        return True
    return False


# In the process that receives


@_stored
def _class_to_fill(
    token: str,
    metaclass: type,
    bases: tuple[type, ...],
    outline: _Outline | None,
    make: Callable[..., type],
    arguments: tuple[Any, ...],
) -> type:
    """Make an empty class only if this process has none yet, since a base may count or list each one that is made."""
    found = _classes.get(token)
    if found is None and outline is not None:
        found = _class_of_the_rerun(bases, *outline)
    if found is not None:
        return found
    # Python has no way to make a class without these hooks, so they are taken off for that moment.
    with ExitStack() as removed:
        for owner, name in list(_hooks_that_have_run(metaclass, bases)):
            removed.callback(setattr, owner, name, vars(owner)[name])
            delattr(owner, name)
        return make(*arguments)


def _class_of_the_rerun(bases: tuple[type, ...], qualified_name: str, attributes: list[str]) -> type | None:
    """Return None if there is no such class, or if the trainer's main block has defined another of that name."""
    found = _in_main(qualified_name)
    if not isinstance(found, type) or found.__module__ != "__mp_main__":
        return None
    is_alike = found.__bases__ == bases and set(_attribute_names(found)).issubset(attributes)
    return found if is_alike else None


def _hooks_that_have_run(metaclass: type, bases: tuple[type, ...]) -> Iterator[tuple[type, str]]:
    """Yield the script's methods that run for each new class, if all that they have done has come along as data.

    One that lists the classes would otherwise list this one twice.
    """
    hooks = {(owner, "__init_subclass__") for base in bases for owner in base.__mro__}
    hooks |= {(owner, name) for owner in metaclass.__mro__ for name in ("__new__", "__init__")}
    for owner, name in hooks:
        if owner in _received and name in vars(owner):
            function = getattr(vars(owner)[name], "__func__", vars(owner)[name])
            if isinstance(function, types.FunctionType) and not _may_reach_a_module(function, owner):
                yield owner, name


def _may_reach_a_module(function: types.FunctionType, owner: type) -> bool:
    """Return whether this method may change a module, such as by registering a class there."""
    mentioned = variables_copied_with([function]).values()
    homes = {each.__name__ for each in mentioned if isinstance(each, types.ModuleType)}
    homes |= {module_of(each) for each in (*mentioned, *owner.__mro__) if callable(each) and not _is_a_copy(each)}
    return not all(home.partition(".")[0] in {*sys.stdlib_module_names, "gymnasium"} for home in homes)


def _is_a_copy(value: Any) -> bool:
    return isinstance(value, type) and module_of(value) == "__main__"


@_stored
def _fill_class(cls: type, delivery: tuple[str, bool, Callable[[type, Any], Any], Any]) -> None:
    token, refresh, set_state, state = delivery
    # An environment is alive here, and new methods would part it from the globals that it has set.
    if cls not in _tokens or (refresh and cls in _received and not issubclass(cls, gymnasium.Env)):
        set_state(cls, state)
        _tokens[cls] = token
        _classes[token] = cls
        _received.add(cls)


@_stored
def _fill_enum(cls: Any, state: tuple[Callable[[type, Any], Any], Any, dict[str, dict[str, Any]]]) -> None:
    set_state, of_the_class, of_the_members = state
    set_state(cls, of_the_class)
    for name, attributes in of_the_members.items():
        vars(cls[name]).update(attributes)


def _known_class(token: str) -> type:
    return _classes[token]


def came_by_value(cls: type) -> bool:
    """Return whether this class was sent here in a pickle, and was not imported."""
    return cls in _received


def find_received_class(qualified_name: str) -> type | None:
    """Return the class of this name that came here by value, if there is one."""
    return next((cls for cls in _received if cls.__qualname__ == qualified_name), None)


def received_class(qualified_name: str) -> type:
    """Return the class of this name that came here by value, or else the script's own."""
    return find_received_class(qualified_name) or getattr(sys.modules["__main__"], qualified_name)


# In either


def variables_copied_with(functions: Iterable[types.FunctionType]) -> dict[str, Any]:
    """Return the global variables that these functions bring along when they are pickled by value."""
    variables = {}
    for function in functions:
        mentioned = function.__globals__.keys() & function.__code__.co_names
        variables.update({name: function.__globals__[name] for name in mentioned})
    return variables


def _in_main(qualified_name: str) -> Any:
    """Return what ``__main__`` has under this name, or None. A worker's ``__main__.__getattr__`` is not asked."""
    found: Any = sys.modules["__main__"]
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def _attribute_names(cls: type) -> list[str]:
    return [name for name in vars(cls) if not name.startswith("__")]  # Python adds some of those at their first use.
