"""Keeps a replay from writing again what ``Monitor`` and ``RecordVideo`` have written."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from gymnasium.wrappers import RecordVideo

from safevec._worker import wrapper_state
from safevec._worker.layers import all_layers


def monitor_sizes(env: Any) -> list[int]:
    return [os.path.getsize(file.fileno()) for _, file in wrapper_state.monitors(all_layers(env))]


class _Skipping:
    """In place of a ``Monitor``'s ``write_row``."""

    def __init__(self, write_row: Callable[[Any], None], written: int) -> None:
        self._write_row, self._written, self.muted = write_row, written, True

    def __call__(self, row: Any) -> None:
        self._written -= 1
        if self._written < 0 and not self.muted:
            self._write_row(row)


@contextmanager
def counting_nothing_twice(env: Any, sizes_at_start: Sequence[int]) -> Iterator[None]:
    """A replay writes no row to a ``Monitor``'s file. Nor does the step after it, if a predecessor got that far."""
    skipping = []
    for (monitor, file), size in itertools.zip_longest(wrapper_state.monitors(all_layers(env)), sizes_at_start):
        written = 0
        with suppress(OSError), open(file.name, "rb") as rows:
            if size is not None:
                rows.seek(size)
                written = rows.read().count(b"\n")
        skipping.append(_Skipping(monitor.results_writer.write_row, written))
        monitor.results_writer.write_row = skipping[-1]
    yield
    for each in skipping:
        each.muted = False


def _recorders(env: Any) -> list[Any]:
    return [layer for layer in all_layers(env) if isinstance(layer, RecordVideo)]


@contextmanager
def sparing_videos(env: Any) -> Iterator[None]:
    """A video that was under way is recorded again, and one that was finished stays."""

    def start(recorder: Any, name: str) -> None:
        if not os.path.exists(os.path.join(recorder.video_folder, f"{name}.mp4")):
            type(recorder).start_recording(recorder, name)

    for recorder in _recorders(env):
        recorder.start_recording = partial(start, recorder)
    wrapper_state.announcing_paused.append(env)
    yield
    wrapper_state.announcing_paused.clear()
    for recorder in _recorders(env):
        del recorder.start_recording


def silence(env: Any) -> None:
    """For good, and with the video under way dropped."""
    for monitor, _ in wrapper_state.monitors(all_layers(env)):
        monitor.results_writer.write_row = lambda row: None
    for recorder in _recorders(env):
        recorder.episode_trigger = recorder.step_trigger = None
        recorder.recording, recorder.recorded_frames = False, []
