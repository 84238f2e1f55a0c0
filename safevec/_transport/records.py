"""Dicts in shared memory: infos, the values of method calls, and observations that fit no column.

A dict whose values are numbers, short strings, small arrays and dicts of those has a *schema*: its keys and types. Its
mailbox holds the bare values and then the schema as text, and ``schema_ids`` holds a hash of that text. Mailboxes lie
at a fixed stride, so the values of all records with one schema form columns, which the trainer reads with array
operations.

Each record describes itself, so there is nothing to agree on when keys come and go or a worker is replaced. Any other
dict is pickled.
"""

import hashlib
import itertools
import json
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from safevec._system.memory.shared_file import Bytes
from safevec._transport.codec import decode_reply
from safevec._transport.mailboxes import Mailboxes
from safevec._transport.memory import round_up

HEAD_BYTES = 2048 + 64  # With a power of two, a column would fall into a few sets of the cache.
EMPTY = 0
PICKLED = 1  # These two stand in place of a schema's id.
_TEXT_SIZE = struct.Struct("=H")  # This ends the message.
_STRING_BYTES = 128  # A string has this much room as UTF-8, and is padded with zeros. A longer one is pickled.
_CODES: dict[type, str] = {
    str: f"{_STRING_BYTES}s",
    **{bool: "?", int: "q", float: "d", np.bool_: "?", np.float16: "e", np.float32: "f", np.float64: "d"},
    **{np.int8: "b", np.int16: "h", np.int32: "i", np.int64: "q"},
    **{np.uint8: "B", np.uint16: "H", np.uint32: "I", np.uint64: "Q"},
}
_DTYPES: dict[type, Any] = {bool: np.bool_, int: np.int64, float: np.float64, str: f"S{_STRING_BYTES}"}
_NAMES = {kind: f"{kind.__module__}.{kind.__name__}" for kind in _CODES}
_SCALARS = {name: kind for kind, name in _NAMES.items()}
_DEEPEST = 4
_MOST_SCHEMAS = 1024  # Keys that never repeat are better pickled.

Record = dict[Any, Any]


class Column(NamedTuple):
    """One key's value in every mailbox. ``kind`` is the type that the value had."""

    array: np.ndarray
    kind: type

    def take(self, mailboxes: np.ndarray) -> np.ndarray:
        """Return a new array with the values in some mailboxes. Strings come as Python's own."""
        values = self.array[mailboxes]
        return np.fromiter(map(bytes.decode, values.tolist()), object, len(values)) if self.kind is str else values


Columns = dict[str, "Column | Columns"]
Reader = Callable[[int, Record], Record]  # This takes a mailbox and items to add, and returns a new dict.


def _columns(schema: dict[str, Any], heads: np.ndarray, offset: int = 0) -> tuple[Columns, int]:
    """Return a view of each of a schema's columns, and the offset after them."""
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
    return 16 if kind is np.ndarray else min(size, 8)


def _reader(columns: Columns) -> Reader:
    """Return a function that builds a schema's dict in one expression. No loop builds dicts half as quickly.

    It is compiled from text, as ``namedtuple``'s methods are. The keys and the columns are variables, so no text of the
    user's goes into the source.
    """
    names: dict[str, Any] = {}

    def named(value: Any) -> str:
        name = f"v{len(names)}"
        names[name] = value
        return name

    def item(key: str, column: Column | Columns) -> str:
        if not isinstance(column, Column):
            return f"{named(key)}: {{{''.join(itertools.starmap(item, column.items()))}}}, "
        # A memoryview gives Python's own numbers, and an array numpy's.
        source = column.array.data if column.kind in (bool, int, float) else column.array
        access = {np.ndarray: "[mailbox].copy()", str: ".item(mailbox).decode()"}.get(column.kind, "[mailbox]")
        return f"{named(key)}: {named(source)}{access}, "

    source = f"lambda mailbox, extra: {{{''.join(itertools.starmap(item, columns.items()))}**extra}}"
    # It is a closure, since free-threaded Python frees any other function, and so the columns, only in a garbage
    # collection.
    reader = eval(f"lambda {', '.join(names)}: {source}", {})(*names.values())
    names.clear()  # ``item`` refers to itself, and so would keep them too.
    return reader


class _Schema(NamedTuple):
    """The two ways to read the records of one schema."""

    columns: Columns
    read: Reader


class Records:
    """Reads records. ``owners`` has the environment of each mailbox, for error messages."""

    def __init__(self, schema_ids: np.ndarray, mailboxes: Mailboxes, owners: np.ndarray) -> None:
        self.schema_ids = schema_ids
        self.mailboxes = mailboxes
        self._owners = owners
        self._schema_id_of = schema_ids.data
        self._schemas: dict[int, _Schema] = {}

    def read(self, mailbox: int, extra: Record) -> Record:
        """Return a new dict, with the items of ``extra`` added."""
        schema_id = self._schema_id_of[mailbox]
        if schema_id == EMPTY:
            return extra.copy()
        if schema_id == PICKLED:
            (record,) = decode_reply(self.mailboxes.read(mailbox), self._owners.item(mailbox))
            record.update(extra)  # A subclass of dict keeps its type, as it does in the stock classes.
            return record
        return self._schema(schema_id, mailbox).read(mailbox, extra)

    def reader(self, mailbox: int) -> Reader:
        """Return a quicker ``read``, for mailboxes that all have this one's schema."""
        schema_id = self._schema_id_of[mailbox]
        return self.read if schema_id in (EMPTY, PICKLED) else self._schema(schema_id, mailbox).read

    def columns(self, mailbox: int) -> Columns | None:
        """Return the columns of this mailbox's schema, or None if its record is pickled."""
        schema_id = self._schema_id_of[mailbox]
        if schema_id == PICKLED:
            return None
        return {} if schema_id == EMPTY else self._schema(schema_id, mailbox).columns

    def _schema(self, schema_id: int, mailbox: int) -> _Schema:
        """Return the schema with this id. A new one is read from the end of the mailbox's message."""
        if schema_id not in self._schemas:
            message = self.mailboxes.read(mailbox)
            end = len(message) - _TEXT_SIZE.size
            (size,) = _TEXT_SIZE.unpack_from(message, end)
            columns, _ = _columns(json.loads(message[end - size : end]), self.mailboxes.heads)
            if len(self._schemas) >= _MOST_SCHEMAS:
                self._schemas.clear()
            self._schemas[schema_id] = _Schema(columns, _reader(columns))
        return self._schemas[schema_id]

    def repeat(self, mailbox: int, mailboxes: Any) -> None:
        """Copy a record that has a schema into other mailboxes."""
        heads = self.mailboxes.heads
        size = self.mailboxes.sizes[mailbox]
        heads[mailboxes, :size] = heads[mailbox, :size].copy()
        np.asarray(self.mailboxes.sizes)[mailboxes] = size
        self.schema_ids[mailboxes] = self._schema_id_of[mailbox]

    def copy_out(self, mailboxes: np.ndarray) -> tuple[np.ndarray, list[bytearray]]:
        """Return copies of some records, in their stored form."""
        schema_ids = self.schema_ids[mailboxes]
        return schema_ids, [self.mailboxes.read(mailbox) for mailbox in mailboxes[schema_ids != EMPTY].tolist()]

    def copy_in(self, mailboxes: np.ndarray, schema_ids: np.ndarray, messages: list[bytearray]) -> None:
        """Write what ``copy_out`` returned."""
        for mailbox, message in zip(mailboxes[schema_ids != EMPTY].tolist(), messages, strict=True):
            self.mailboxes.write(mailbox, [message])
        self.schema_ids[mailboxes] = schema_ids


class _Packer(NamedTuple):
    """Writes the records of one schema. ``ending`` is the schema's text and its size."""

    schema_id: int
    pack_into: Callable[..., None]
    size: int
    ending: bytes
    strings: tuple[int, ...]  # The values at these positions are strings.


class RecordWriter:
    """Writes records. ``encode(record, name)`` pickles one that has no schema."""

    def __init__(self, records: Records, encode: Callable[[Any, str], list[Bytes]]) -> None:
        self.schema_ids: Any = records.schema_ids.data
        self._mailboxes = records.mailboxes
        self._encode = encode
        self._stride = records.mailboxes.heads.shape[1]
        self._memory = records.mailboxes.memory
        self._sizes = records.mailboxes.sizes
        self._packers: dict[tuple[Any, ...] | None, _Packer | None] = {None: None}

    def write(self, mailbox: int, record: Record, name: str) -> None:
        """Write a record. ``name`` is what an error calls it."""
        values: Any = record.values()
        packer = self._packers.get((*record, *map(type, values)))
        if packer is None:  # It is nested, holds arrays, or is new.
            values = []
            signature = _flatten(record, values, _DEEPEST)
            if signature not in self._packers and len(self._packers) < _MOST_SCHEMAS:
                self._packers[signature] = _packer(record, self._stride)
            packer = self._packers.get(signature)
        if packer is not None and type(record) is dict:
            schema_id, pack_into, size, ending, strings = packer
            try:
                if strings:
                    values = [*values]
                    for position in strings:
                        text = values[position].encode()
                        # Anything else makes the packing fail, where a string would be cut or lose its last zeros.
                        values[position] = text if len(text) <= _STRING_BYTES and 0 not in text else None
                pack_into(self._memory, mailbox * self._stride, *values, ending)
            except (struct.error, UnicodeError):  # A string does not fit, or an integer has more than 64 bits.
                pass
            else:
                self._sizes[mailbox] = size
                self.schema_ids[mailbox] = schema_id
                return
        self._mailboxes.write(mailbox, self._encode(record, name))
        self.schema_ids[mailbox] = PICKLED


def _flatten(record: Record, values: list[Any], depth: int) -> tuple[Any, ...] | None:
    """Add a record's bare values to ``values``. Return what tells its schema from others, or None if it has none."""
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
    schema = _schema_of(record, codes)
    if schema is None:
        return None
    text = json.dumps(schema, separators=(",", ":")).encode()
    layout = struct.Struct(f"={''.join(codes)}{len(text) + _TEXT_SIZE.size}s")
    if layout.size > room:
        return None
    hashed = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
    schema_id = hashed >> 1 | 2  # It must fit a signed 64-bit integer, and be neither EMPTY nor PICKLED.
    values: list[Any] = []
    _flatten(record, values, _DEEPEST)
    strings = tuple(position for position, value in enumerate(values) if type(value) is str)
    return _Packer(schema_id, layout.pack_into, layout.size, text + _TEXT_SIZE.pack(len(text)), strings)


def _schema_of(record: Record, codes: list[str]) -> dict[str, Any] | None:
    """Return a record's schema, or None if it has none. Add the ``struct`` code of each value to ``codes``."""
    schema: dict[str, Any] = {}
    for key, value in record.items():
        # Gymnasium's masks begin with an underscore, so such a key may meet one, and is left to Gymnasium's own rule.
        if type(key) is not str or key.startswith("_"):
            return None
        if type(value) is dict:
            schema[key] = _schema_of(value, codes)
            if schema[key] is None:
                return None
            continue
        is_array = type(value) is np.ndarray
        schema[key] = (value.dtype.str, value.shape) if is_array else _NAMES[type(value)]
        code = f"{value.nbytes}s" if is_array else _CODES[type(value)]
        offset = struct.calcsize(f"={''.join(codes)}")
        padding = -offset % _alignment(type(value), struct.calcsize(f"={code}"))
        codes.append(f"{padding}x{code}")
    return schema
