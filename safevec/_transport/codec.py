"""Objects to bytes and back. Large arrays stay out of the pickle, so they are copied only once each way.

Encoded objects can be laid end to end, and ``decode`` gives them all.
"""

import copyreg
import io
import pickle
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from safevec._system.shared_file import Bytes
from safevec._transport import shorthand
from safevec._transport.code_pickler import CodePickler
from safevec._transport.messages import Ended, Results, Values

_HEADER = struct.Struct("<QQ")  # size of the pickle, number of buffers after it
_INFOS, _ENDED, _ARRAYS = range(2**28, 2**28 + 3)  # in place of that number: the shorthand forms
_UNPACKERS = {_INFOS: shorthand.unpack_infos, _ENDED: shorthand.unpack_ended, _ARRAYS: shorthand.unpack_arrays}
_ALIGNMENT = 16
_LARGE = 16 * 1024


def _reduce_array(array: np.ndarray) -> Any:
    if array.nbytes < _LARGE and array.dtype.kind in "biuf" and array.flags.c_contiguous:
        return np.ndarray, (array.shape, array.dtype.str, bytearray(array.data))
    return array.__reduce_ex__(5)


# numpy's own way of pickling small things is several times slower, and infos are full of them.
_QUICK_REDUCERS: dict[type, Callable[[Any], Any]] = {
    np.ndarray: _reduce_array,
    np.float64: lambda value: (np.float64, (float(value),)),
    np.float32: lambda value: (np.float32, (float(value),)),
    np.int64: lambda value: (np.int64, (int(value),)),
    np.int32: lambda value: (np.int32, (int(value),)),
    np.bool_: lambda value: (np.bool_, (bool(value),)),
}


class Encoder:
    """Collects what a pickler makes of one object."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self._buffers: list[memoryview] = []

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _LARGE:
            self._buffers.append(raw)
        return raw.nbytes < _LARGE

    def encode(self, pickler: pickle.Pickler, value: Any) -> list[Bytes]:
        try:
            pickler.dump(value)
            data, buffers = self.file.getvalue(), self._buffers
        finally:
            pickler.clear_memo()
            self.file.seek(0)
            self.file.truncate()
            self._buffers = []
        head = _HEADER.pack(len(data), len(buffers)) + data
        if buffers:
            head += struct.pack(f"<{len(buffers)}Q", *map(len, buffers))
        chunks: list[Bytes] = [head + bytes(-len(head) % _ALIGNMENT)]
        for buffer in buffers:
            chunks += [buffer, bytes(-len(buffer) % _ALIGNMENT)]
        return chunks


class ReplyEncoder:
    """For a worker's replies: plain pickle where that works, since it is the quickest."""

    def __init__(self) -> None:
        self._encoder = Encoder()
        self._pickler = pickle.Pickler(self._encoder.file, 5, buffer_callback=self._encoder.keep_in_band)
        self.refresh()

    def refresh(self) -> None:
        """Pick up what newly imported modules have registered with ``copyreg``."""
        self._pickler.dispatch_table = {**copyreg.dispatch_table, **_QUICK_REDUCERS}

    def encode(self, value: Any) -> list[Bytes]:
        kind = type(value)
        try:
            if kind is Results and not value.reset_infos and not value.loose:
                if data := shorthand.pack_infos(value.infos):
                    return _frame(data, _INFOS)
            elif kind is Ended and (data := shorthand.pack_ended(value)):
                return _frame(data, _ENDED)
            elif kind is Values and (data := shorthand.pack_arrays(value.values)):
                return _frame(data, _ARRAYS)
            return self._encoder.encode(self._pickler, value)
        except Exception:
            return encode_chunks(value, replying=True)


def _frame(data: bytes, form: int) -> list[Bytes]:
    return [_HEADER.pack(len(data), form) + data + bytes(-len(data) % _ALIGNMENT)]


def encode_chunks(value: Any, pickler: type[CodePickler] = CodePickler, **settings: Any) -> list[Bytes]:
    encoder = Encoder()
    return encoder.encode(pickler(encoder.file, encoder.keep_in_band, **settings), value)


def encode(value: Any, **settings: Any) -> bytes:
    """For a request, which may hold the script's functions and classes."""
    return b"".join(encode_chunks(value, **settings))


def decode(payload: Bytes) -> list[Any]:
    """Large arrays in the result use ``payload``'s memory, unless that is read-only."""
    view = memoryview(payload)
    values, offset, end = [], 0, len(view)
    while offset < end:
        size, count = _HEADER.unpack_from(view, offset)
        offset += _HEADER.size + size
        data = view[offset - size : offset]
        if count in _UNPACKERS:
            values.append(_UNPACKERS[count](data))
        else:
            buffers, sizes = [], struct.unpack_from(f"<{count}Q", view, offset)
            offset += 8 * count
            for size in sizes:
                offset += -offset % _ALIGNMENT + size
                buffer = view[offset - size : offset]
                buffers.append(bytearray(buffer) if view.readonly else buffer)
            values.append(pickle.loads(data, buffers=buffers))
        offset += -offset % _ALIGNMENT
    return values
