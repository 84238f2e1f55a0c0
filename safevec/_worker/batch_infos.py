"""Takes Gymnasium's batched infos apart, into a record for each row."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from safevec._transport.records import Column, Columns, Records, RecordWriter
from safevec._worker.rows import Info


def info_of_row(infos: Info, row: int, count: int) -> Info:
    """A value that has no entry for each row is given to all."""
    info = {}
    for key, value in infos.items():
        mask = infos.get(f"_{key}")
        if _is_mask(key, infos) or (mask is not None and not mask[row]):
            continue
        if isinstance(value, dict):
            value = info_of_row(value, row, count)
        elif (
            isinstance(value, np.ndarray | list | tuple) and getattr(value, "shape", None) != () and len(value) == count
        ):
            value = value[row]
        info[key] = bool(value) if type(value) is np.bool_ else value
    return info


def _is_mask(key: Any, infos: Info) -> bool:
    return isinstance(key, str) and key.startswith("_") and key[1:] in infos


def _values(infos: Info) -> Iterator[tuple[bool, Any]]:
    """Each with whether it is a mask."""
    for key, value in infos.items():
        yield from _values(value) if isinstance(value, dict) else [(_is_mask(key, infos), value)]


class BatchInfoWriter:
    """Rows that have the same keys share a form. The first is written as any record is, and the rest as columns."""

    def __init__(self, records: Records, writer: RecordWriter, count: int, name: str) -> None:
        self._records, self._writer, self._count, self._name = records, writer, count, name
        self._all = np.arange(count)

    def write(self, first_box: int, infos: Info) -> None:
        count, values = self._count, list(_values(infos))
        regular = all(
            type(value) is np.ndarray and value.shape[:1] == (count,) and value.dtype != object for _, value in values
        )
        masks = [value for is_mask, value in values if is_mask and regular and not value.all()]
        groups = [self._all]
        for mask in {mask.tobytes(): mask.astype(bool) for mask in masks}.values():
            groups = [part for rows in groups for part in (rows[mask[rows]], rows[~mask[rows]]) if len(part)]
        for rows in groups:
            box = self._write_row(first_box, infos, rows.item(0))
            columns = self._records.columns(box) if regular else None
            if columns is None:
                for row in rows[1:].tolist():
                    self._write_row(first_box, infos, row)
            elif columns:
                whole = rows is self._all  # a slice is several times quicker
                boxes = slice(first_box, first_box + count) if whole else rows + first_box
                self._records.repeat(box, boxes)
                _fill(columns, infos, ... if whole else rows, boxes)

    def _write_row(self, first_box: int, infos: Info, row: int) -> int:
        if info := info_of_row(infos, row, self._count):
            self._writer.write(first_box + row, info, self._name)
        return first_box + row


def _fill(columns: Columns, infos: Info, rows: Any, boxes: Any) -> None:
    for key, column in columns.items():
        if isinstance(column, Column):
            column.array[boxes] = infos[key][rows]
        else:
            _fill(column, infos[key], rows, boxes)
