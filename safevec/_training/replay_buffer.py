"""Writes the filled part of a replay buffer into a checkpoint, and reads it back, with no copy in memory."""

import pickle
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from safevec._training.attributes import Attributes, Saved

_CHUNK_BYTES = 4 * 2**20  # A chunk is still in the processor's cache when it is written, after its checksum.


def _columns_of(buffer: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each array that has a row for each place in the buffer. A dict of observations has one for each key."""
    for name, value in vars(buffer).items():
        parts = {f"{name}/{key}": part for key, part in value.items()} if isinstance(value, dict) else {name: value}
        for path, part in parts.items():
            if isinstance(part, np.ndarray) and part.shape[:2] == (buffer.buffer_size, buffer.n_envs):
                yield path, part


def _chunks_of(rows: np.ndarray) -> Iterator[np.ndarray]:
    length = max(1, _CHUNK_BYTES // max(1, rows[:1].nbytes))
    return (rows[start : start + length] for start in range(0, len(rows), length))


class SavedBuffer:
    """Saves and restores one of SB3's replay buffers."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        columns = {path.partition("/")[0] for path, _ in _columns_of(buffer)}
        self._attributes = Attributes(buffer, "replay_buffer", {*columns, "observation_space", "action_space"})

    def write(self, archive: zipfile.ZipFile) -> Saved:
        """Add the columns to the checkpoint, and return all else."""
        buffer = self._buffer
        # With ``optimize_memory_usage``, the place after the last has the next observation.
        filled = buffer.buffer_size if buffer.full else buffer.pos + 1
        for path, column in _columns_of(buffer):
            with archive.open(f"replay_buffer/{path}", "w", force_zip64=True) as file:
                if column.dtype.hasobject:
                    pickle.dump(column[:filled], file, 5)
                    continue
                for chunk in _chunks_of(column[:filled]):
                    file.write(np.ascontiguousarray(chunk).data.cast("B"))
        return {
            "layout": self._layout(),
            "size": buffer.buffer_size,
            "filled": filled,
            "position": buffer.pos,
            "attributes": self._attributes.save(),
        }

    def _layout(self) -> dict[str, Any]:
        return {path: (column.dtype.str, column.shape[1:]) for path, column in _columns_of(self._buffer)}

    def read(self, archive: zipfile.ZipFile, saved: Saved) -> list[str]:
        """Fill the buffer. Return the names of what could not be brought back."""
        buffer = self._buffer
        filled = saved["filled"]
        has_wrapped = filled > saved["position"] + 1 or filled == saved["size"]
        fits_as_it_is = saved["size"] == buffer.buffer_size or (not has_wrapped and filled <= buffer.buffer_size)
        # HER's columns hold positions in the buffer, so its rows cannot be moved.
        if saved["layout"] != self._layout() or (hasattr(buffer, "ep_start") and not fits_as_it_is):
            return ["the replay buffer, which has another form now and starts empty"]
        lost = self._attributes.restore(saved["attributes"])
        if fits_as_it_is:
            self._read_rows(archive, saved, [range(filled)])
            return lost
        oldest_first = [range(saved["position"] + 1, filled), range(saved["position"])]
        kept = _last_of(oldest_first, buffer.buffer_size - 1)
        self._read_rows(archive, saved, kept)
        buffer.pos = sum(map(len, kept))
        buffer.full = False
        return lost

    def _read_rows(self, archive: zipfile.ZipFile, saved: Saved, spans: list[range]) -> None:
        """Put these spans of the saved rows one after another, at the start of each column."""
        for path, column in _columns_of(self._buffer):
            with archive.open(f"replay_buffer/{path}") as file:
                if column.dtype.hasobject:
                    rows = pickle.load(file)[[row for span in spans for row in span]]
                    column[: len(rows)] = rows
                    continue
                start = 0
                for span in spans:
                    file.seek(span.start * column[0].nbytes)
                    for chunk in _chunks_of(column[start : start + len(span)]):
                        chunk[...] = np.frombuffer(file.read(chunk.nbytes), column.dtype).reshape(chunk.shape)
                    start += len(span)


def _last_of(spans: list[range], count: int) -> list[range]:
    """Return the spans without their first rows, so that at most ``count`` rows are left."""
    excess = max(0, sum(map(len, spans)) - count)
    kept = []
    for span in spans:
        kept.append(span[excess:])
        excess = max(0, excess - len(span))
    return kept
