"""Dicts in shared memory: infos, final observations, and the leaves that have no fixed shape.

A dict whose values are numbers, small arrays and dicts of those has a *form*: its keys and types. Its mailbox holds the
bare values and then the form's text, and a column holds a digest of that text. Mailboxes lie at a fixed stride, so the
values of all records of one form are columns, which the trainer reads with array operations. Each record describes
itself, so there is nothing to agree on when keys come and go or a worker is replaced. Any other dict is pickled.
"""

import hashlib
import itertools
import json
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from safevec._system.shared_file import Bytes
from safevec._transport.codec import decode_reply
from safevec._transport.mailboxes import Mailboxes

HEAD_BYTES = 2048 + 64  # not a power of two, or a column would fall into a few sets of the cache
EMPTY, _PICKLED = 0, 1  # in place of a digest
_TEXT_SIZE = struct.Struct("=H")  # ends the message
_CODES: dict[type, str] = {
    **{bool: "?", int: "q", float: "d", np.bool_: "?", np.float16: "e", np.float32: "f", np.float64: "d"},
    **{np.int8: "b", np.int16: "h", np.int32: "i", np.int64: "q"},
    **{np.uint8: "B", np.uint16: "H", np.uint32: "I", np.uint64: "Q"},
}
_NAMES = {kind: f"{kind.__module__}.{kind.__name__}" for kind in _CODES}
_SCALARS = {name: kind for kind, name in _NAMES.items()}
_DEEPEST = 4
_MOST_FORMS = 1024  # keys that never repeat are better pickled

Record = dict[Any, Any]


class Column(NamedTuple):
    """One key's values in several records. ``kind`` is the type of each."""

    array: np.ndarray
    kind: type

    def values(self) -> list[Any]:
        if self.kind is np.ndarray:
            return list(map(np.ndarray.copy, self.array))
        return list(self.array) if issubclass(self.kind, np.generic) else self.array.tolist()


Columns = dict[str, "Column | Columns"]


class Group(NamedTuple):
    """Records of one form, or one pickled record. ``positions`` count within the boxes that were asked for."""

    positions: np.ndarray
    columns: Columns
    pickled: Record | None = None

    def records(self, extra: Record) -> list[Record]:
        if self.pickled is not None:
            return [{**self.pickled, **extra}]
        return _records(self.columns, len(self.positions), extra)


def _records(columns: Columns, count: int, extra: Record) -> list[Record]:
    values = [_records(part, count, {}) if isinstance(part, dict) else part.values() for part in columns.values()]
    if not values:
        return list(map(dict.copy, itertools.repeat(extra, count)))
    rows = zip(*values, *map(itertools.repeat, extra.values()), strict=False)
    return list(map(dict, map(zip, itertools.repeat([*columns, *extra]), rows)))


class _Form:
    """Reads the values that ``schema`` describes from every box."""

    def __init__(self, schema: dict[str, Any], heads: np.ndarray) -> None:
        fields: list[tuple[str, Any, tuple[int, ...]]] = []
        self._tree = self._grow(schema, fields)
        self._dtype = np.dtype(fields)
        # Whole records are gathered as plain bytes, which numpy does far quicker.
        self._raw = heads[:, : self._dtype.itemsize].view(f"V{self._dtype.itemsize}")[:, 0] if fields else None

    def _grow(self, schema: dict[str, Any], fields: list[Any]) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for key, part in schema.items():
            if isinstance(part, dict):
                tree[key] = self._grow(part, fields)
                continue
            kind = _SCALARS[part] if isinstance(part, str) else np.ndarray
            dtype, shape = part if kind is np.ndarray else (np.int64 if kind is int else kind, ())
            fields.append((f"f{len(fields)}", dtype, tuple(shape)))
            tree[key] = fields[-1][0], kind
        return tree

    def read(self, boxes: np.ndarray) -> Columns:
        return _columns(self._tree, None if self._raw is None else self._raw[boxes].view(self._dtype))


def _columns(tree: dict[str, Any], values: Any) -> Columns:
    return {
        key: _columns(part, values) if type(part) is dict else Column(values[part[0]], part[1])
        for key, part in tree.items()
    }


class Records:
    """``owners`` gives the environment of each box."""

    def __init__(self, digests: np.ndarray, mailboxes: Mailboxes, owners: np.ndarray) -> None:
        self.digests, self.mailboxes, self._owners = digests, mailboxes, owners
        self._forms: dict[int, _Form] = {}

    def groups(self, boxes: np.ndarray) -> list[Group]:
        """None at all if every record is empty."""
        digests = self.digests.take(boxes)
        raw = digests.tobytes()
        if raw == raw[:8] * len(boxes):
            return list(self._groups(digests.item(0), boxes, np.arange(len(boxes)))) if any(raw[:8]) else []
        groups: list[Group] = []
        for digest in dict.fromkeys(digests.tolist()):
            (positions,) = (digests == digest).nonzero()
            groups += self._groups(digest, boxes[positions], positions)
        return groups

    def _groups(self, digest: int, boxes: np.ndarray, positions: np.ndarray) -> Iterator[Group]:
        if digest == EMPTY:
            yield Group(positions, {})
        elif digest == _PICKLED:
            for place, box in enumerate(boxes.tolist()):
                (record,) = decode_reply(self.mailboxes.read(box), self._owners.item(box))
                yield Group(positions[place : place + 1], {}, record)
        else:
            yield Group(positions, (self._forms.get(digest) or self._learn(digest, boxes.item(0))).read(boxes))

    def _learn(self, digest: int, box: int) -> _Form:
        message = self.mailboxes.read(box)
        end = len(message) - _TEXT_SIZE.size
        schema = json.loads(message[end - _TEXT_SIZE.unpack_from(message, end)[0] : end])
        if len(self._forms) >= _MOST_FORMS:
            self._forms.clear()
        form = self._forms[digest] = _Form(schema, self.mailboxes.heads)
        return form

    def read(self, boxes: np.ndarray, extra: Record | None = None) -> list[Record]:
        """A new dict for each box, with the items of ``extra`` added."""
        groups, extra = self.groups(boxes), extra or {}
        if len(groups) < 2:
            return groups[0].records(extra) if groups else _records({}, len(boxes), extra)
        records: list[Any] = [None] * len(boxes)
        for group in groups:
            for position, record in zip(group.positions.tolist(), group.records(extra), strict=True):
                records[position] = record
        return records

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
                self._packers[signature] = _packer(record)
            packer = self._packers.get(signature)
        if packer is not None:
            digest, pack_into, size, ending = packer
            try:
                pack_into(self._memory, box * HEAD_BYTES, *values, ending)
            except struct.error:  # an integer beyond 64 bits
                pass
            else:
                self._sizes[box], self.digests[box] = size, digest
                return
        self._mailboxes.write(box, self._encode(record, name))
        self.digests[box] = _PICKLED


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


def _packer(record: Record) -> _Packer | None:
    codes: list[str] = []
    schema = _schema(record, codes)
    if schema is None:
        return None
    text = json.dumps(schema, separators=(",", ":")).encode()
    layout = struct.Struct(f"={''.join(codes)}{len(text) + _TEXT_SIZE.size}s")
    if layout.size > HEAD_BYTES:
        return None
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1 | 2
    return _Packer(digest, layout.pack_into, layout.size, text + _TEXT_SIZE.pack(len(text)))


def _schema(record: Record, codes: list[str]) -> dict[str, Any] | None:
    schema: dict[str, Any] = {}
    for key, value in record.items():
        if type(value) is dict:
            schema[key] = _schema(value, codes)
        elif type(value) is np.ndarray:
            schema[key] = value.dtype.str, value.shape
            codes.append(f"{value.nbytes}s")
        else:
            schema[key] = _NAMES[type(value)]
            codes.append(_CODES[type(value)])
        if type(key) is not str or schema[key] is None:
            return None
    return schema
