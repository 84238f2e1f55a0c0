"""Dicts in shared memory: infos, the values of method calls, and observations that fit no column.

A dict whose values are numbers, small arrays and dicts of those has a *form*: its keys and types. Its mailbox holds the
bare values and then the form's text, and a column holds a digest of that text. Mailboxes lie at a fixed stride, so the
values of all records of one form are columns, which the trainer reads with array operations. Each record describes
itself, so there is nothing to agree on when keys come and go or a worker is replaced. Any other dict is pickled.
"""

import hashlib
import itertools
import json
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from safevec._system.shared_file import Bytes
from safevec._transport.codec import decode_reply
from safevec._transport.mailboxes import Mailboxes
from safevec._transport.memory import round_up

HEAD_BYTES = 2048 + 64  # not a power of two, or a column would fall into a few sets of the cache
EMPTY, PICKLED = 0, 1  # in place of a digest
_TEXT_SIZE = struct.Struct("=H")  # ends the message
_CODES: dict[type, str] = {
    **{bool: "?", int: "q", float: "d", np.bool_: "?", np.float16: "e", np.float32: "f", np.float64: "d"},
    **{np.int8: "b", np.int16: "h", np.int32: "i", np.int64: "q"},
    **{np.uint8: "B", np.uint16: "H", np.uint32: "I", np.uint64: "Q"},
}
_DTYPES: dict[type, type] = {bool: np.bool_, int: np.int64, float: np.float64}
_NAMES = {kind: f"{kind.__module__}.{kind.__name__}" for kind in _CODES}
_SCALARS = {name: kind for kind, name in _NAMES.items()}
_DEEPEST = 4
_MOST_FORMS = 1024  # keys that never repeat are better pickled

Record = dict[Any, Any]


class Column(NamedTuple):
    """One key's value in every box. ``kind`` is the type that it had."""

    array: np.ndarray
    kind: type


Columns = dict[str, "Column | Columns"]
Reader = Callable[[int, Record], Record]  # from a box, and items to add, to a new dict


def _columns(schema: dict[str, Any], heads: np.ndarray, offset: int = 0) -> tuple[Columns, int]:
    """And the offset after them."""
    columns: Columns = {}
    for key, part in schema.items():
        if isinstance(part, dict):
            columns[key], offset = _columns(part, heads, offset)
            continue
        kind = _SCALARS[part] if isinstance(part, str) else np.ndarray
        dtype, shape = (np.dtype(part[0]), part[1]) if kind is np.ndarray else (np.dtype(_DTYPES.get(kind, kind)), ())
        start = round_up(offset, _alignment(kind, dtype.itemsize))
        offset = start + math.prod(shape) * dtype.itemsize
        columns[key] = Column(heads[:, start:offset].view(dtype).reshape(len(heads), *shape), kind)
    return columns, offset


def _alignment(kind: type, size: int) -> int:
    return 16 if kind is np.ndarray else size


def _reader(columns: Columns) -> Reader:
    """A dict display, compiled as ``namedtuple`` compiles its methods. No loop builds dicts half as quickly.

    Only numbers go into its source: the keys and the columns are variables.
    """
    names: dict[str, Any] = {}

    def named(value: Any) -> str:
        names[name := f"v{len(names)}"] = value
        return name

    def item(key: str, column: Column | Columns) -> str:
        if not isinstance(column, Column):
            return f"{named(key)}: {{{''.join(itertools.starmap(item, column.items()))}}}, "
        # A memoryview gives Python's own numbers, and an array numpy's.
        source = column.array.data if column.kind in _DTYPES else column.array
        return f"{named(key)}: {named(source)}[box]{'.copy()' * (column.kind is np.ndarray)}, "

    source = f"lambda box, extra: {{{''.join(itertools.starmap(item, columns.items()))}**extra}}"
    # A closure, since free-threaded Python frees any other function, and so the columns, only in a garbage collection.
    reader = eval(f"lambda {', '.join(names)}: {source}", {})(*names.values())
    names.clear()  # ``item`` refers to itself, and so would keep them too
    return reader


class Records:
    """``owners`` gives the environment of each box."""

    def __init__(self, digests: np.ndarray, mailboxes: Mailboxes, owners: np.ndarray) -> None:
        self.digests, self.mailboxes, self._owners, self._digest_of = digests, mailboxes, owners, digests.data
        self._forms: dict[int, tuple[Columns, Reader]] = {}

    def read(self, box: int, extra: Record) -> Record:
        """A new dict, with the items of ``extra`` added."""
        digest = self._digest_of[box]
        if digest == EMPTY:
            return extra.copy()
        if digest == PICKLED:
            return {**decode_reply(self.mailboxes.read(box), self._owners.item(box))[0], **extra}
        return (self._forms.get(digest) or self._learn(digest, box))[1](box, extra)

    def reader(self, box: int) -> Reader:
        """``read``, for boxes that all have this one's digest."""
        digest = self._digest_of[box]
        return self.read if digest <= PICKLED else (self._forms.get(digest) or self._learn(digest, box))[1]

    def columns(self, box: int) -> Columns | None:
        """Those of this box's form. None if it is pickled."""
        digest = self._digest_of[box]
        if digest <= PICKLED:
            return {} if digest == EMPTY else None
        return (self._forms.get(digest) or self._learn(digest, box))[0]

    def _learn(self, digest: int, box: int) -> tuple[Columns, Reader]:
        message = self.mailboxes.read(box)
        end = len(message) - _TEXT_SIZE.size
        schema = json.loads(message[end - _TEXT_SIZE.unpack_from(message, end)[0] : end])
        if len(self._forms) >= _MOST_FORMS:
            self._forms.clear()
        columns, _ = _columns(schema, self.mailboxes.heads)
        form = self._forms[digest] = columns, _reader(columns)
        return form

    def repeat(self, box: int, boxes: Any) -> None:
        """Copy a record that has a form."""
        heads, size = self.mailboxes.heads, self.mailboxes.sizes[box]
        heads[boxes, :size] = heads[box, :size].copy()
        np.asarray(self.mailboxes.sizes)[boxes], self.digests[boxes] = size, self._digest_of[box]

    def copy_out(self, boxes: np.ndarray) -> tuple[np.ndarray, list[bytearray]]:
        digests = self.digests[boxes]
        return digests, [self.mailboxes.read(box) for box in boxes[digests != EMPTY].tolist()]

    def copy_in(self, boxes: np.ndarray, digests: np.ndarray, messages: list[bytearray]) -> None:
        for box, message in zip(boxes[digests != EMPTY].tolist(), messages, strict=True):
            self.mailboxes.write(box, [message])
        self.digests[boxes] = digests


class _Packer(NamedTuple):
    digest: int
    pack_into: Callable[..., None]
    size: int
    ending: bytes


class RecordWriter:
    """``encode(record, name)`` pickles what has no form."""

    def __init__(self, records: Records, encode: Callable[[Any, str], list[Bytes]]) -> None:
        self.digests: Any = records.digests.data
        self._mailboxes, self._encode = records.mailboxes, encode
        self._stride = records.mailboxes.heads.shape[1]
        self._memory, self._sizes = records.mailboxes.memory, records.mailboxes.sizes
        self._packers: dict[tuple[Any, ...] | None, _Packer | None] = {None: None}

    def write(self, box: int, record: Record, name: str) -> None:
        """``name`` is what an error calls the record."""
        values: Any = record.values()
        packer = self._packers.get((*record, *map(type, values)))
        if packer is None:  # it is nested, or holds arrays, or is new
            values = []
            signature = _flatten(record, values, _DEEPEST)
            if signature not in self._packers and len(self._packers) < _MOST_FORMS:
                self._packers[signature] = _packer(record, self._stride)
            packer = self._packers.get(signature)
        if packer is not None:
            digest, pack_into, size, ending = packer
            try:
                pack_into(self._memory, box * self._stride, *values, ending)
            except struct.error:  # an integer beyond 64 bits
                pass
            else:
                self._sizes[box], self.digests[box] = size, digest
                return
        self._mailboxes.write(box, self._encode(record, name))
        self.digests[box] = PICKLED


def _flatten(record: Record, values: list[Any], depth: int) -> tuple[Any, ...] | None:
    """Adds the record's bare values to ``values``. Gives what tells its form from others, or None if it has none."""
    kinds: list[Any] = []
    for value in record.values():
        kind: Any = type(value)
        if kind in _CODES:
            values.append(value)
        elif kind is np.ndarray and value.ndim and 0 < value.nbytes < HEAD_BYTES and value.dtype.kind in "biuf":
            values.append(value.tobytes())
            kind = value.dtype, value.shape
        elif kind is not dict or not depth or (kind := _flatten(value, values, depth - 1)) is None:
            return None
        kinds.append(kind)
    return (*record, *kinds)


def _packer(record: Record, room: int) -> _Packer | None:
    codes: list[str] = []
    schema = _schema(record, codes)
    if schema is None:
        return None
    text = json.dumps(schema, separators=(",", ":")).encode()
    layout = struct.Struct(f"={''.join(codes)}{len(text) + _TEXT_SIZE.size}s")
    if layout.size > room:
        return None
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1 | 2
    return _Packer(digest, layout.pack_into, layout.size, text + _TEXT_SIZE.pack(len(text)))


def _schema(record: Record, codes: list[str]) -> dict[str, Any] | None:
    schema: dict[str, Any] = {}
    for key, value in record.items():
        if type(value) is dict:
            schema[key] = _schema(value, codes)
        else:
            is_array = type(value) is np.ndarray
            schema[key] = (value.dtype.str, value.shape) if is_array else _NAMES[type(value)]
            code, offset = (
                f"{value.nbytes}s" if is_array else _CODES[type(value)],
                struct.calcsize(f"={''.join(codes)}"),
            )
            codes.append(f"{-offset % _alignment(type(value), struct.calcsize(f'={code}'))}x{code}")
        if type(key) is not str or schema[key] is None:
            return None
    return schema
