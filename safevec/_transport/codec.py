"""Objects to bytes and back. Large arrays stay out of the pickle, so they are copied only once each way.

Encoded objects can be laid end to end, and ``decode`` gives them all.
"""

import copyreg
import io
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from safevec._errors import BadTypeError, SafeVecError
from safevec._system.interrupts import signals_held
from safevec._system.memory.shared_file import Bytes
from safevec._transport.class_copies import variables_copied_with
from safevec._transport.code_pickler import CodePickler, is_generator
from safevec._warnings import warn

_HEADER = struct.Struct("<QQ")  # This has the size of the pickle, and the number of buffers after it.
USE_A_MANAGER = (
    "Use a multiprocessing.Manager's in its place: `manager = multiprocessing.Manager()`, and then `manager.Queue()`, "
    "`.Value()`, `.Event()` or `.Lock()`. Those also survive a worker that dies while it uses them."
)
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
    """Collects what a pickler makes of one object: a header, the pickle, the sizes of its buffers, and the buffers."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self._buffers: list[memoryview] = []

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        """Keep a large buffer out of the pickle. This is the pickler's ``buffer_callback``."""
        raw = buffer.raw()
        if raw.nbytes >= _LARGE:
            self._buffers.append(raw)
        return raw.nbytes < _LARGE

    def encode(self, pickler: pickle.Pickler, value: Any) -> list[Bytes]:
        """Return the chunks of one value. ``pickler`` must write to this encoder's file."""
        try:
            pickler.dump(value)
            data = self.file.getvalue()
            buffers = self._buffers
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
    """Encodes what a worker sends. It uses plain pickle where that works, since that is the quickest."""

    def __init__(self) -> None:
        self._encoder = Encoder()
        self._pickler = pickle.Pickler(self._encoder.file, 5, buffer_callback=self._encoder.keep_in_band)
        self.refresh()

    def refresh(self) -> None:
        """Pick up what newly imported modules have registered with ``copyreg``."""
        self._pickler.dispatch_table = {**copyreg.dispatch_table, **_QUICK_REDUCERS}

    def encode(self, value: Any, name: str) -> list[Bytes]:
        """Return the chunks of one value. An error names the part that is to blame, starting from ``name``."""
        try:
            return self._encoder.encode(self._pickler, value)
        except Exception:
            pass
        try:
            return encode_chunks(value, replying=True)
        except Exception as error:
            if isinstance(value, dict):
                for key, part in value.items():
                    if part is not value:
                        self.encode(part, f"{name}[{key!r}]")
            raise BadTypeError(
                f"{name} cannot be pickled ({error}), so it cannot leave the worker. "
                "Leave it out, or return plain data in its place."
            ) from error


def encode_chunks(value: Any, pickler: type[CodePickler] = CodePickler, **settings: Any) -> list[Bytes]:
    """Return the chunks of one value, which may hold the script's functions and classes."""
    encoder = Encoder()
    return encoder.encode(pickler(encoder.file, encoder.keep_in_band, **settings), value)


def encode(value: Any, **settings: Any) -> bytes:
    """Return those chunks joined."""
    return b"".join(encode_chunks(value, **settings))


def advice_for(error: Exception) -> str:
    """Return advice for a pickling error that comes of a ``multiprocessing`` object, or else nothing."""
    return USE_A_MANAGER if "through inheritance" in str(error) else ""


def encode_each(values: Iterable[Any], name: str) -> list[bytes]:
    """Encode each value that the user passed to the method ``name``."""
    with signals_held():  # Otherwise a signal handler's exception would be taken for the pickler's.
        encoder = Encoder()
        pickler = CodePickler(encoder.file, encoder.keep_in_band)
        try:
            encoded = [b"".join(encoder.encode(pickler, value)) for value in values]
        except Exception as error:
            raise BadTypeError(
                f"what was passed to {name!r} cannot be pickled ({error}), so it cannot reach a worker. "
                f"{advice_for(error)}".strip()
            ) from error
    variables = variables_copied_with(pickler.copied_functions)
    for generator in sorted(name for name, value in variables.items() if is_generator(value)):
        warn(
            f"what was passed to {name!r} uses the script's random generator `{generator}`. Each environment gets a "
            "copy of the trainer's, so they may all draw the same numbers, and again after the next such call. Draw "
            "from the environment's np_random, or move that code into a module."
        )
    return encoded


def decode(payload: Bytes) -> list[Any]:
    """Return every value in the payload. Large arrays use the payload's own memory, unless that is read-only."""
    view = memoryview(payload)
    values = []
    offset = 0
    end = len(view)
    while offset < end:
        size, count = _HEADER.unpack_from(view, offset)
        offset += _HEADER.size + size
        data = view[offset - size : offset]
        buffers = []
        if count:
            sizes = struct.unpack_from(f"<{count}Q", view, offset)
            offset += 8 * count
            for size in sizes:
                offset += -offset % _ALIGNMENT + size
                buffer = view[offset - size : offset]
                buffers.append(bytearray(buffer) if view.readonly else buffer)
        values.append(pickle.loads(data, buffers=buffers))
        offset += -offset % _ALIGNMENT
    return values


class UnreadableError(SafeVecError):
    """What an environment returned cannot be unpickled in the trainer."""

    env: int


def decode_reply(payload: Bytes, env: int) -> list[Any]:
    """Do as ``decode`` does, for what ``env`` or a neighbour of it returned."""
    try:
        return decode(payload)
    except Exception as first:
        # That may have been a signal handler's. Only the payload's own fault comes again.
        with signals_held():
            try:
                decode(payload)
            except type(first):
                error = UnreadableError(
                    f"environment {env}, or a neighbour in its worker, returned something that cannot be "
                    f"unpickled in this process ({type(first).__name__}: {first}). Return plain data in its place."
                )
                error.env = env
                raise error from first
        raise
