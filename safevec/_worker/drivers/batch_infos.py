"""Takes Gymnasium's batched infos apart, into a record for each row."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from safevec._transport.casting import untensor
from safevec._transport.records import Column, Columns, Records, RecordWriter
from safevec._worker.drivers.rows import Info


def info_of_row(infos: Info, row: int, count: int) -> Info:
    """Return one row's share of a batch's infos. A value that has no entry for each row is given to all."""
    info = {}
    for key, value in infos.items():
        mask = infos.get(f"_{key}")
        if _is_mask(key, infos) or (mask is not None and not mask[row]):
            continue
        if isinstance(value, dict):
            value = info_of_row(value, row, count)
        elif _has_entry_for_each_row(value, count):
            value = value[row]
            if hasattr(value, "detach"):  # A tensor's row would be pickled with the whole batch's storage.
                value = untensor(value)[()]
        info[key] = bool(value) if type(value) is np.bool_ else value
    return info


def _has_entry_for_each_row(value: Any, count: int) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == count
    return tuple(getattr(value, "shape", ()))[:1] == (count,)


def _is_mask(key: Any, infos: Info) -> bool:
    return isinstance(key, str) and key.startswith("_") and key[1:] in infos


def _values(infos: Info) -> Iterator[tuple[bool, Any]]:
    """Yield every value at any depth, each with whether it is a mask."""
    for key, value in infos.items():
        yield from _values(value) if isinstance(value, dict) else [(_is_mask(key, infos), value)]


class BatchInfoWriter:
    """Writes a batch's infos. Rows that have the same keys share a schema, so all but the first go as columns."""

    def __init__(self, records: Records, writer: RecordWriter, count: int, name: str) -> None:
        self._records = records
        self._writer = writer
        self._count = count
        self._name = name
        self._all = np.arange(count)

    def write(self, first_mailbox: int, infos: Info) -> None:
        """Write a record for each row, from ``first_mailbox`` on."""
        count = self._count
        values = list(_values(infos))
        regular = all(
            type(value) is np.ndarray and value.shape[:1] == (count,) and value.dtype != object for _, value in values
        )
        masks = [value for is_mask, value in values if is_mask and regular and not value.all()]
        # Split the rows by each mask in turn, until the rows of a group all have the same keys.
        groups = [self._all]
        for mask in {mask.tobytes(): mask.astype(bool) for mask in masks}.values():
            groups = [part for rows in groups for part in (rows[mask[rows]], rows[~mask[rows]]) if len(part)]
        for rows in groups:
            mailbox = self._write_row(first_mailbox, infos, rows.item(0))
            columns = self._records.columns(mailbox) if regular else None
            if columns is None:
                for row in rows[1:].tolist():
                    self._write_row(first_mailbox, infos, row)
            elif columns:
                whole = rows is self._all  # Then a slice will do, which is several times quicker.
                mailboxes = slice(first_mailbox, first_mailbox + count) if whole else rows + first_mailbox
                self._records.repeat(mailbox, mailboxes)
                _fill(columns, infos, ... if whole else rows, mailboxes)

    def _write_row(self, first_mailbox: int, infos: Info, row: int) -> int:
        if info := info_of_row(infos, row, self._count):
            self._writer.write(first_mailbox + row, info, self._name)
        return first_mailbox + row


def _fill(columns: Columns, infos: Info, rows: Any, mailboxes: Any) -> None:
    for key, column in columns.items():
        if isinstance(column, Column):
            column.array[mailboxes] = infos[key][rows]
        else:
            _fill(column, infos[key], rows, mailboxes)
