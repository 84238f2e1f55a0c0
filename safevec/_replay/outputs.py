"""Looks after the files of ``Monitor`` and ``RecordVideo``, so that a replay writes nothing twice and a load loses
nothing.
"""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from gymnasium.wrappers import RecordVideo

from safevec._inheritance.rerun import copies
from safevec._worker import wrapper_state
from safevec._worker.layers import all_layers

_HEADER_LINES = 2


def read_files_of(layers: Sequence[Any]) -> list[bytes]:
    """Return the content of the file of each ``Monitor`` among these. One that has been deleted counts as empty."""
    contents = []
    for _, file in wrapper_state.monitors(layers):
        try:
            with open(file.name, "rb") as rows:
                contents.append(rows.read())
        except OSError:
            contents.append(b"")
    return contents


def restore_files_of(layers: Sequence[Any], contents: Sequence[bytes]) -> None:
    """Make each ``Monitor``'s file what it was at a checkpoint. Any other rows that it has are kept in a copy."""
    for (monitor, file), saved in zip(wrapper_state.monitors(layers), contents, strict=False):
        if not saved.startswith(b"#{") or not os.path.exists(file.name):
            continue
        with open(file.name, "r+b") as rows:
            present = rows.read()
            if present.count(b"\n") > _HEADER_LINES and not saved.startswith(present):
                copies.keep_copy(file.name)
            rows.seek(0)
            rows.write(saved)
            rows.truncate()
        file.seek(0, os.SEEK_END)
        monitor.t_start = json.loads(saved[1 : saved.index(b"\n")])["t_start"]  # The rows' times count from this.


class _SkippingRows:
    """Replaces a ``Monitor``'s ``write_row``, and drops the rows that its file has already."""

    def __init__(self, write_row: Callable[[Any], None], written: int) -> None:
        self.is_replaying = True
        self._write_row = write_row
        self._written = written

    def __call__(self, row: Any) -> None:
        self._written -= 1
        if self._written < 0 and not self.is_replaying:
            self._write_row(row)


@contextmanager
def counting_nothing_twice(env: Any, sizes_at_start: Sequence[int]) -> Iterator[None]:
    """Write no row to a ``Monitor``'s file in a replay. Nor write one after it, if a predecessor got that far."""
    skipping = []
    sizes = itertools.chain(sizes_at_start, itertools.repeat(None))
    for (monitor, file), size in zip(wrapper_state.monitors(all_layers(env)), sizes, strict=False):
        written = 0
        with suppress(OSError), open(file.name, "rb") as rows:
            if size is not None:
                rows.seek(size)
                written = rows.read().count(b"\n")
        skipping.append(_SkippingRows(monitor.results_writer.write_row, written))
        monitor.results_writer.write_row = skipping[-1]
    yield
    for each in skipping:
        each.is_replaying = False


def _recorders(env: Any) -> list[Any]:
    return [layer for layer in all_layers(env) if isinstance(layer, RecordVideo)]


@contextmanager
def sparing_videos(env: Any) -> Iterator[None]:
    """Record a video that was under way again, and leave alone one that was finished."""

    def start(recorder: Any, name: str) -> None:
        if not os.path.exists(os.path.join(recorder.video_folder, f"{name}.mp4")):
            type(recorder).start_recording(recorder, name)

    for recorder in _recorders(env):
        recorder.start_recording = partial(start, recorder)
    with wrapper_state.not_following_videos():
        yield
    for recorder in _recorders(env):
        del recorder.start_recording


@contextmanager
def recording_no_video(env: Any) -> Iterator[None]:
    """Start no video meanwhile, and leave the recorders' counts as they were."""
    recorders = _recorders(env)
    before = [(each.episode_trigger, each.step_trigger, each.episode_id, each.step_id) for each in recorders]
    for recorder in recorders:
        recorder.episode_trigger = recorder.step_trigger = None
    yield
    for recorder, saved in zip(recorders, before, strict=True):
        recorder.episode_trigger, recorder.step_trigger, recorder.episode_id, recorder.step_id = saved


def silence(env: Any) -> None:
    """Let the environment write no more rows or videos, and drop the video that is under way."""
    for monitor, _ in wrapper_state.monitors(all_layers(env)):
        monitor.results_writer.write_row = lambda row: None
    for recorder in _recorders(env):
        recorder.episode_trigger = recorder.step_trigger = None
        recorder.recording = False
        recorder.recorded_frames = []
