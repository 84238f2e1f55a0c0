"""Walks an environment, and lists every value that it holds.

A *path* starts with a *root*. That is a layer, counted from the innermost at -1, or the name of a function or a class
that ``users_code.py`` has found. Each further key is a string for an attribute, or a tuple of one for an item, so
``(-1, "levels", (0,))`` stands for ``env.unwrapped.levels[0]``. Closures, bound methods, classes and modules are
reached by their own attributes, such as ``__closure__``.

Only what is stored is read. No property runs, so nothing lazy is loaded.
"""

import functools
import inspect
import io
import itertools
import os
import pickle
import queue
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from safevec._inheritance.own_modules import is_own
from safevec._replay.recording import Path
from safevec._replay.state import generators, plain_data
from safevec._replay.state.plain_data import SCALARS, NotPlainError
from safevec._system.imports import module_of, once_per_class

# These are the roles that a value can have. Recordings keep the strings.
DATA = "data"  # It is plain data, as a whole.
GENERATOR = "generator"
HOLDER = "holder"  # It is an object or a container whose parts are listed one by one.
ALIAS = "alias"  # It is the very object that an earlier path leads to.
LINK = "link"  # Only an entry has this role. See ``links.py``.
OPAQUE = "opaque"  # It cannot be looked into, as is the case with a native simulator.
RESOURCE = "resource"  # It is a connection, a window or the like, of which each process has its own.

MOST_VALUES = 20_000
_FEW_KEYS = 16  # A dict with few names is walked, since it may hold a port beside a counter.
_STOCK = ("gymnasium.", "stable_baselines3.common.monitor", "builtins", "collections", "typing", "abc")
# Objects from modules whose names begin like this are resources.
_RESOURCES = tuple(
    """
    safevec. _thread threading multiprocess subprocess socket ssl select asyncio _asyncio concurrent.
    logging tempfile weakref _weakref zipfile sqlite3 mmap csv typing re. psutil http urllib requests grpc zmq websocket
    h5py numpy.lib tqdm pygame pyglet matplotlib PIL glfw OpenGL gymnasium.envs.mujoco.mujoco_rendering
    """.split()  # noqa: SIM905
)
_TABLES = ("pandas", "scipy.sparse")
_OPAQUE = (*_TABLES, "Box2D", "ctypes", "_ctypes", "queue.", "_queue.")  # Their attributes are caches and handles.
_SAMPLED_ROWS = 1000
_SAMPLED_LABELS = 10  # Each takes several microseconds.
_OWN_SPACES = frozenset({"observation_space", "action_space", "_observation_space", "_action_space"})
# These attributes of a layer describe how it was made, and cost time at every look.
_DESCRIPTIONS = frozenset(
    {"spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata", "_ezpickle_args", "_ezpickle_kwargs"}
)
_INSIDE_A_FUNCTION = ("__closure__", "__defaults__", "__kwdefaults__")
_CODE = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType, property, staticmethod, classmethod)


class Found(NamedTuple):
    """One value in a snapshot."""

    role: str
    checksum: int
    value: Any
    size: int = 0  # Data has about so many bytes.
    keys: tuple[Any, ...] = ()  # A holder has these parts. An alias has the earlier path here.


Values = dict[Path, Found]  # A holder comes before its parts.
Roots = Mapping[int | str, Any]


def take(roots: Roots, checksum_of: Callable[[Path, Any], plain_data.Checksum]) -> Values:
    """List all that these roots hold, nearest first.

    Classes and modules have ``MOST_VALUES`` of their own, so that a large grid of objects hides no global counter.
    """
    values: Values = {}
    room = {"layers": MOST_VALUES, "code": MOST_VALUES}
    waiting: deque[tuple[Path, Any]] = deque(((key,), root) for key, root in roots.items() if type(key) is int)
    first_paths: dict[int, Path] = {id(layer): path for path, layer in waiting}
    # Code comes last, and only if nothing has led to it. So all that a layer reaches has a path from a layer.
    code = (((key,), root) for key, root in roots.items() if type(key) is str and id(root) not in first_paths)
    while True:
        following = waiting.popleft() if waiting else next(code, None)
        if following is None:
            break
        path, value = following
        place = "code" if is_in_code(path) else "layers"
        if not room[place]:
            continue
        room[place] -= 1
        if len(path) > 1 and id(value) in first_paths:
            earlier = first_paths[id(value)]
            values[path] = Found(ALIAS, _checksum_of_text(earlier), value, keys=earlier)
            continue
        try:
            found, parts = _look_at(path, value, checksum_of)
        except Exception:  # A native or a proxy object may refuse the plainest question.
            found, parts = Found(OPAQUE, 0, value), {}
        values[path] = found
        if may_change(found):
            first_paths[id(value)] = path
        waiting.extend(((*path, key), part) for key, part in parts.items())
    return values


def is_in_code(path: Path) -> bool:
    """Return whether this path leads through a layer's class, or starts at a function or a class of the user's."""
    return type(path[0]) is str or "__class__" in path


def paths_on_the_way(path: Path) -> list[Path]:
    """Return this path, and before it those of the values that hold its value, without the root."""
    return [path[:length] for length in range(2, len(path) + 1)]


def may_change(found: Found) -> bool:
    """Return False for data that cannot be changed in place, such as a number, or a function that is only held."""
    return found.role != DATA or is_mutable(found.value)


def is_mutable(data: Any) -> bool:
    """Return whether this plain data can be changed in place."""
    return type(data).__hash__ is None or isinstance(data, Iterator) or plain_data.is_tensor(type(data))


def _checksum_of_text(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())


def _look_at(
    path: Path, value: Any, checksum_of: Callable[[Path, Any], plain_data.Checksum]
) -> tuple[Found, dict[Any, Any]]:
    """Return what a value is, and its parts."""
    is_on_the_way_to_a_module = len(path) == 1 or path[-1] in ("__class__", "__base__", "__globals__")
    role = HOLDER if is_on_the_way_to_a_module or _holds_settings(path, value) else _role_of(type(value))
    if role == DATA and not _is_better_walked(path, value):
        with suppress(NotPlainError):
            checksum, size = checksum_of(path, value)
            return Found(DATA, checksum, value, size), {}
    if role == RESOURCE or (role == GENERATOR and generators.is_global(value)):
        return Found(RESOURCE, 0, value), {}
    if role == GENERATOR:
        return Found(GENERATOR, zlib.crc32(save_generator(value)), value), {}
    parts = None if role == OPAQUE else _parts_of(path, value)
    if parts is None:
        return Found(OPAQUE, _checksum_of_text((type(value).__name__, _outward_state(value))), value), {}
    keys = tuple(parts)
    return Found(HOLDER, _checksum_of_text((type(value).__name__, keys)), value, keys=keys), parts


def _holds_settings(path: Path, value: Any) -> bool:
    """Return whether this is one of the user's own modules, or a class of theirs that a module names."""
    if type(value) is type and len(path) > 2 and path[-2] == "__globals__":
        return value.__module__.endswith("_main__") or _holds_settings(path, sys.modules.get(value.__module__))
    return type(value) is types.ModuleType and is_own(vars(value).get("__file__") or os.__file__)


def _settings_in(path: Path, names: Any) -> dict[str, Any]:
    """Return what a module or a class holds, without its code."""
    return {
        name: part
        for name, part in list(names.items())
        if name[:2] != "__" and (not isinstance(part, _CODE) or _holds_settings((*path, name), part))
    }


def is_table(value: Any) -> bool:
    """Return whether this is a data frame or a sparse matrix."""
    return module_of(type(value)).startswith(_TABLES)


def save_generator(generator: Any) -> bytes:
    """Return a generator's kind and state, pickled."""
    kind = generators.kind_of(type(generator))
    return pickle.dumps((kind, generators.KINDS[kind or ""].save(generator)), 5)


@once_per_class
def _role_of(kind: type) -> str:
    """Return the role that a value of this type has, unless it turns out to be no plain data, or to have no parts."""
    module = f"{module_of(kind)}."
    if generators.kind_of(kind):
        return GENERATOR
    if plain_data.may_be_plain(kind) or issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
        return DATA
    if module.startswith(_RESOURCES) or issubclass(kind, types.ModuleType):
        return RESOURCE
    return OPAQUE if module.startswith(_OPAQUE) or issubclass(kind, io.IOBase) else HOLDER


def _is_better_walked(path: Path, value: Any) -> bool:
    if type(value) is types.FunctionType:  # A layer's method is the way to its module.
        return len(path) > 2 and path[-2] in ("__class__", "__base__")
    return type(value) is dict and 0 < len(value) <= _FEW_KEYS and all(type(key) is str for key in value)


def is_stock(value: Any) -> bool:
    """Return whether this object, class or function is Gymnasium's or Python's own, whose ways are known."""
    while isinstance(value, types.MethodType | functools.partial):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    owner = value if isinstance(value, type | types.FunctionType) else type(value)
    return module_of(owner).startswith(_STOCK)


def _parts_of(path: Path, value: Any) -> dict[Any, Any] | None:
    """Return a holder's parts by key, or None if it cannot be looked into."""
    if len(path) == 1 and type(path[0]) is int:
        return _parts_of_layer(value)
    if path[-1] == "__globals__":
        return {(name,): part for name, part in _settings_in(path, value).items()}
    if isinstance(value, type) and path[-1] in ("__class__", "__base__"):
        return _parts_of_class(value)
    if isinstance(value, type | types.ModuleType):
        return _settings_in(path, vars(value)) if len(path) == 1 or _holds_settings(path, value) else None
    if isinstance(value, gymnasium.Space):
        # The bounds of the environment's own spaces are fixed, and can be large. Another may be a range of goals.
        names = ["_np_random", "spaces", "feature_space", *(("low", "high") if _OWN_SPACES.isdisjoint(path) else ())]
        return {name: part for name, part in vars(value).items() if name in names}
    if isinstance(value, types.FunctionType):
        names = [*_INSIDE_A_FUNCTION, *([] if is_stock(value) else ["__globals__"])]
        parts = {name: getattr(value, name) for name in names if getattr(value, name)}
        return parts | _settings_in(path, vars(value))
    if isinstance(value, types.CellType):
        with suppress(ValueError):  # It may be empty.
            return {"cell_contents": value.cell_contents}
        return {}
    if isinstance(value, types.MethodType | types.BuiltinFunctionType | types.MethodWrapperType):
        return {"__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    return _items_and_attributes(value)


def _items_and_attributes(value: Any) -> dict[Any, Any] | None:
    parts = attributes_of(value)
    if isinstance(value, dict):
        items = [
            (key.item() if isinstance(key, np.integer | np.str_) else key, part) for key, part in dict.items(value)
        ]
        if not all(_is_plain_key(key) for key, _ in items):
            return None
        return {**(parts or {}), **{(key,): part for key, part in items}}
    if isinstance(value, list | tuple | deque):
        return {**(parts or {}), **{(index,): part for index, part in enumerate(value)}}
    return parts


def _is_plain_key(key: Any) -> bool:
    """Paths go into recordings and to the trainer, so their keys must be Python's own."""
    return type(key) in SCALARS or (type(key) is tuple and all(map(_is_plain_key, key)))


def _parts_of_layer(layer: Any) -> dict[Any, Any]:
    parts = {name: part for name, part in (attributes_of(layer) or {}).items() if name not in _DESCRIPTIONS}
    if isinstance(layer, gymnasium.wrappers.RecordVideo):  # ``outputs.py`` looks after the video under way.
        return {}
    if not is_stock(layer):
        parts["__class__"] = type(layer)
    return parts


def _parts_of_class(cls: type) -> dict[Any, Any]:
    parts: dict[Any, Any] = {}
    has_method = False
    for name, part in vars(cls).items():
        if isinstance(part, types.FunctionType):
            # One method leads to the class's module. Others are of interest only for what they enclose.
            if not has_method or set(part.__code__.co_freevars) - {"__class__"}:
                parts[name] = part
            has_method = True
        elif not (name.startswith(("__", "_abc_")) or name in _DESCRIPTIONS or hasattr(type(part), "__get__")):
            parts[name] = part
    if cls.__base__ is not None and not is_stock(cls.__base__):
        parts["__base__"] = cls.__base__
    return parts


def attributes_of(value: Any) -> dict[Any, Any] | None:
    """Return an object's stored attributes, with its slots, or None if it has no place for any."""
    slots = _slots_of(type(value))
    try:
        stored = object.__getattribute__(value, "__dict__")
    except AttributeError:
        if not slots:
            return None
        stored = {}
    attributes = {name: part for name, part in list(stored.items()) if type(name) is str}
    _keep_attributes_quick(stored)
    for slot in slots:
        with suppress(AttributeError):
            attributes[slot.__name__] = slot.__get__(value)
    return attributes


@once_per_class
def _slots_of(kind: type) -> list[Any]:
    slotted = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [each for base in slotted for each in vars(base).values() if type(each) is types.MemberDescriptorType]


def _keep_attributes_quick(stored: Any) -> None:
    """Undo what asking for ``__dict__`` does to Python 3.11 and 3.12, where it cost CartPole a tenth of its speed.

    The dict shares its keys with the class then, and the interpreter has no quick way to read such a dict. ``popitem``
    gives it keys of its own.
    """
    if (3, 11) <= sys.version_info < (3, 13) and type(stored) is dict:
        stored["safevec"] = None
        name, part = stored.popitem()
        if name != "safevec":  # Another thread has just added an attribute.
            stored[name] = part
            del stored["safevec"]


def _outward_state(value: Any) -> Any:
    """Return whatever can be seen from outside of an opaque value's changes."""
    with suppress(Exception):
        if isinstance(value, io.StringIO | io.BytesIO):
            return value.tell(), plain_data.checksum(value.getvalue()).value
        if isinstance(value, io.IOBase):
            return value.tell() if value.readable() and not value.writable() else None
        if isinstance(value, set | frozenset | dict) and not is_table(value):
            members = itertools.islice(value.values() if isinstance(value, dict) else value, _SAMPLED_ROWS)
            return len(value), sum(map(_checksum_of_numbers, members))
        if isinstance(value, queue.Queue | queue.SimpleQueue):
            return value.qsize()
        if hasattr(type(value), "iloc"):
            return value.shape, plain_data.checksum(value.iloc[:: 1 + len(value) // _SAMPLED_ROWS].to_numpy()).value
        if module_of(type(value)).startswith("pandas"):  # This is an index, a date or the like.
            return list(map(str, value[:: 1 + len(value) // _SAMPLED_LABELS])) if np.ndim(value) else str(value)
        if is_table(value):
            return value.shape, value.sum()
    return None


def _checksum_of_numbers(member: Any) -> int:
    """Return a checksum of a single value, or of an object's attributes that are single values."""
    parts = [member] if type(member) in SCALARS else (attributes_of(member) or {}).values()
    return _checksum_of_text([part for part in parts if type(part) in SCALARS])


def keeps_hidden_state(value: Any) -> bool:
    """Return whether an opaque value is known to carry something from one use to the next."""
    if isinstance(value, types.GeneratorType):
        return inspect.getgeneratorstate(value) != inspect.GEN_CREATED
    if isinstance(value, io.IOBase):
        is_input = not value.closed and value.readable() and not value.writable() and value.seekable()
        return is_input and _outward_state(value) is None  # A text file does not tell where it is while it is iterated.
    if type(value).__name__ == "b2World":
        # Box2D solves solid contacts in an order that depends on every body that the world has ever had.
        return any(not fixture.sensor for body in value.bodies if body.type == 0 for fixture in body.fixtures)
    return isinstance(value, Iterator)


def follow(roots: Roots, path: Path) -> Any:
    """Return the value at a path. Raise ``AttributeError``, ``LookupError`` or ``TypeError`` if there is none."""
    value = roots[path[0]]
    for key in path[1:]:
        if type(key) is str:
            value = getattr(value, key)
        elif isinstance(value, dict) and key[0] not in value:  # A defaultdict would make one up.
            raise KeyError(key[0])
        else:
            value = value[key[0]]
    return value


def name_of(roots: Roots, path: Path) -> str:
    """Return a path as a user would write it, such as ``Maze.levels[0]``."""
    if path[-1] == "__globals__":
        return f"the module of {name_of(roots, path[:-1])}"
    if "__globals__" in path:
        start = len(path) - path[::-1].index("__globals__")
        name = f"the global {path[start][0]}"
        keys = path[start + 1 :]
    elif type(path[0]) is str:
        name = path[0].removeprefix("__main__.")
        keys = path[1:]
    else:
        name = type(roots[path[0]]).__name__ if path[0] in roots else "a wrapper"
        keys = path[1:]
    for key in keys:
        if key in ("__class__", "__base__"):
            continue
        if key in ("__self__", *_INSIDE_A_FUNCTION):
            break
        name += f".{key}" if type(key) is str else f"[{key[0]!r}]"
    return name
