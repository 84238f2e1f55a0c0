"""*Plain data* is numbers, strings, arrays and containers of them. It means the same in any process."""

import collections
import enum
import io
import pickle
import sys
import time
import types
import zlib
from typing import Any, NamedTuple

import numpy as np

from safevec._system.imports import module_of, once_per_class
from safevec._transport.class_copies import received_class
from safevec._transport.code_pickler import is_importable
from safevec.stored import _stored

SCALARS = frozenset({type(None), bool, int, float, str, bytes, complex})
_PLAIN_MODULES = frozenset(
    {"collections", "_collections", "datetime", "decimal", "fractions", "pathlib", "itertools", "array"}
    | {"zoneinfo", "pytz", "dateutil"}
)
_PANDAS_SCALARS = ("pandas._libs.tslibs", "pandas._libs.interval")  # These are dates, periods, offsets and intervals.
_PLAIN_BUILTINS = frozenset(
    {"range", "slice", "ellipsis", "list_iterator", "tuple_iterator", "range_iterator", "enumerate"}
)
_MANY = 256  # A longer container is pickled whole, even if it holds objects, since walking it would be slow.
_LARGE = 256 * 1024  # Data of more bytes is looked at only now and then, for as long as it has never changed.
_PAUSE_PER_LOOK = 50
MOST_BYTES = 64 * 2**20  # More is neither read through nor carried.


class NotPlainError(Exception):
    """A value is no plain data, or holds something that is not."""


@once_per_class
def may_be_plain(kind: type) -> bool:
    """Return whether a value of this type is plain data if its parts are."""
    if kind in SCALARS or kind in (list, tuple, dict, set, frozenset, bytearray, np.ndarray):
        return True
    if issubclass(kind, np.generic | np.dtype | enum.Enum) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return True
    package = module_of(kind).partition(".")[0]
    if package == "pandas":  # Since pandas 3, the best known of them give the package as their module.
        return any(module_of(base).startswith(_PANDAS_SCALARS) for base in kind.__mro__)
    if package == "pygame":
        return kind.__name__ in ("Vector2", "Vector3", "Rect", "FRect", "Color")
    return package in _PLAIN_MODULES or (package == "builtins" and kind.__name__ in _PLAIN_BUILTINS) or is_tensor(kind)


def is_tensor(kind: type) -> bool:
    """Return whether this is one of torch's tensor types, without importing torch."""
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


@once_per_class
def is_python_class(kind: type) -> bool:
    """Return whether an instance is nothing but its attributes, and owns nothing that must be closed."""
    constructor: Any = kind.__new__
    made_plainly = constructor is object.__new__ or kind is types.SimpleNamespace
    return made_plainly and kind is not object and not hasattr(kind, "__del__") and not hasattr(kind, "close")


@_stored
def _script_class(name: str) -> type:
    """Find a class of the user's script, which a worker has though it cannot import it."""
    return received_class(name)


class _PlainPickler(pickle.Pickler):
    """Refuses whatever is not plain. Python's own numbers and containers never reach its slow ``reducer_override``."""

    takes_objects = False
    root: Any = None  # This is the value that is being pickled.

    def reducer_override(self, value: Any) -> Any:
        """Let plain values through."""
        kind = type(value)
        if isinstance(value, type):
            return NotImplemented if is_importable(value) else (_script_class, (value.__qualname__,))
        if kind is types.FunctionType and value.__module__ not in sys.modules:
            raise NotPlainError  # It has come by value, and pickle would import its module to look for it.
        is_compiled = kind.__name__ == "cython_function_or_method"
        is_built_in = issubclass(kind, types.BuiltinFunctionType) and not _is_bound(value)
        if kind is types.FunctionType or is_compiled or is_built_in:
            return NotImplemented  # It goes by its name, and pickle raises an error if it has none.
        if is_tensor(kind):
            if value.requires_grad and value is not self.root:  # An optimiser holds it too, so it must not be copied.
                raise NotPlainError
            return _tensor, (value.detach().cpu().numpy(),)
        if may_be_plain(kind) or (self.takes_objects and is_python_class(kind)):
            return NotImplemented
        raise NotPlainError


def _is_bound(function: types.BuiltinFunctionType) -> bool:
    return not isinstance(function.__self__, types.ModuleType | type | None)


@_stored
def _tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array.copy())


def _dump(pickler: _PlainPickler, value: Any) -> None:
    if type(value) is collections.defaultdict and not is_importable(value.default_factory):
        value = collections.defaultdict(None, value)  # Its factory is a lambda. The successor has its own.
    pickler.root = value
    pickler.takes_objects = isinstance(value, list | tuple | dict | collections.deque) and len(value) > _MANY
    try:
        pickler.dump(value)
    except Exception as error:
        raise NotPlainError from error


def dumps(value: Any) -> bytes:
    """Pickle plain data, or raise ``NotPlainError``."""
    if type(value) in SCALARS:
        return pickle.dumps(value, 5)
    file = io.BytesIO()
    _dump(_PlainPickler(file, 5), value)
    return file.getvalue()


class Checksum(NamedTuple):
    """A checksum of plain data, and about how many bytes that has."""

    value: int
    size: int


class _Sum:
    """A file that keeps only the checksum of what is written to it."""

    def __init__(self) -> None:
        self.value = 0
        self.size = 0

    def write(self, data: Any) -> None:
        """Add the pickle's own bytes."""
        self.size += len(data)
        if len(data) > MOST_BYTES or self.size > 2 * MOST_BYTES:
            raise NotPlainError
        self.value = zlib.crc32(data, self.value)

    def add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        """Add an array's bytes, without copying them. Of a huge one, only the first are read."""
        raw = buffer.raw()
        self.value = zlib.crc32(raw if self.size + len(raw) <= MOST_BYTES else raw[:4096], self.value)
        self.size += len(raw)


def checksum(value: Any) -> Checksum:
    """Return a checksum that is the same in every process, or raise ``NotPlainError``."""
    if type(value) in SCALARS and sys.getsizeof(value) < 1024:
        return Checksum(zlib.crc32(ascii(value).encode()), 0)
    if type(value) is np.ndarray and value.nbytes < _LARGE and not value.dtype.hasobject:
        return Checksum(
            zlib.crc32(value.tobytes(), zlib.crc32(f"{value.dtype.str}{value.shape}".encode())), value.nbytes
        )
    total = _Sum()
    pickler = _PlainPickler(total, 5, buffer_callback=total.add_buffer)  # type: ignore[arg-type]
    pickler.fast = True  # Without its memo, a pickle does not depend on which equal objects are the same object.
    _dump(pickler, value)
    return Checksum(total.value, total.size)


class _Settled(NamedTuple):
    """Large data that has never been seen to change."""

    length: int
    checksum: Checksum
    next_look: float


class Checksums:
    """Gives checksums, and spares a data set from being read again at every reset."""

    def __init__(self) -> None:
        self._settled: dict[int, _Settled] = {}  # These go by the object's id.
        self._changing: set[int] = set()

    def distrust(self) -> None:
        """Read everything again at the next look, since a method call may have changed any of it."""
        self._settled.clear()

    def of(self, value: Any, is_known: bool) -> Checksum:
        """Return the value's checksum. ``is_known`` allows a recent one, and says that the id has not been reused."""
        settled = self._settled.get(id(value))
        if settled and is_known and time.monotonic() < settled.next_look and settled.length == sys.getsizeof(value):
            return settled.checksum
        began = time.monotonic()
        found = checksum(value)
        if found.size >= _LARGE and is_known and id(value) not in self._changing:
            if settled and settled.checksum != found:
                del self._settled[id(value)]
                self._changing.add(id(value))
            else:
                next_look = began + _PAUSE_PER_LOOK * (time.monotonic() - began)
                self._settled[id(value)] = _Settled(sys.getsizeof(value), found, next_look)
        return found
