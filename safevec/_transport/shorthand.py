"""Quick forms of the records that ordinary steps produce. pickle would cost more than a small step."""

import functools
import marshal
import pickle
import struct
from typing import Any

import numpy as np

from safevec._transport.messages import Ended, Results, Values

_CODES = {
    **{bool: "?", int: "q", float: "d"},
    **{np.bool_: "?", np.uint8: "B", np.int32: "i", np.int64: "q", np.float32: "f", np.float64: "d"},
}
_SMALL = 16 * 1024
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLefd"))
_SIZE = struct.Struct("<I")
_new = tuple.__new__


def pack_infos(infos: dict[int, dict[str, Any]]) -> bytes | None:
    """Infos that hold only numbers, as MuJoCo's and Atari's do: a cached schema, then the bare values."""
    values = [value for info in infos.values() for value in info.values()]
    form = _form(tuple(infos), tuple(map(tuple, infos.values())), tuple(map(type, values)))
    try:
        return form and form[0] + form[1].pack(*values)
    except struct.error:  # an integer beyond 64 bits
        return None


@functools.lru_cache(256)
def _form(envs: tuple[int, ...], keys: tuple[tuple[Any, ...], ...], types: tuple[type, ...]) -> Any:
    if not all(kind in _CODES for kind in types) or not all(type(key) is str for own in keys for key in own):
        return None
    schema = pickle.dumps((envs, keys, types))
    return _SIZE.pack(len(schema)) + schema, _struct(types)


def unpack_infos(data: memoryview) -> Results:
    end = _SIZE.size + _SIZE.unpack_from(data)[0]
    keys_by_env, types, layout = _schema(bytes(data[_SIZE.size : end]))
    values = map(type.__call__, types, layout.unpack_from(data, end))
    return _new(Results, ({env: dict(zip(keys, values)) for env, keys in keys_by_env}, {}, {}))  # noqa: B905


@functools.lru_cache(4096)
def _schema(schema: bytes) -> tuple[Any, tuple[type, ...], struct.Struct]:
    envs, keys, types = pickle.loads(schema)
    return tuple(zip(envs, keys, strict=True)), types, _struct(types)


def _struct(types: tuple[type, ...]) -> struct.Struct:
    return struct.Struct("<" + "".join(_CODES[kind] for kind in types))


def _is_small_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.nbytes < _SMALL and value.dtype in _PLAIN_DTYPES


def pack_ended(ended: Ended) -> bytes | None:
    """With a small array as its observation."""
    env, array, reward, terminated, truncated, info = ended
    if not _is_small_array(array):
        return None
    outcome = float(reward), bool(terminated), bool(truncated), pickle.dumps(info, 5) if info else None
    return marshal.dumps((env, array.shape, array.dtype.char, array.tobytes(), *outcome))


def unpack_ended(data: memoryview) -> Ended:
    env, shape, dtype, raw, reward, terminated, truncated, info = marshal.loads(data)
    array = np.ndarray(shape, dtype, bytearray(raw))
    return _new(Ended, (env, array, reward, terminated, truncated, pickle.loads(info) if info else {}))


def pack_arrays(values: list[Any]) -> bytes | None:
    """Action masks and the like."""
    if all(map(_is_small_array, values)):
        return pickle.dumps([(array.shape, array.dtype.char, bytearray(array.tobytes())) for array in values], 5)
    return None


def unpack_arrays(data: memoryview) -> Values:
    return _new(Values, ([np.ndarray(*parts) for parts in pickle.loads(data)],))
