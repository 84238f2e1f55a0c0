"""Wrapper state that must outlive a worker: normalising statistics, recorders' counts, and ``Monitor`` files."""

import builtins
import functools
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium
from gymnasium.wrappers import RecordEpisodeStatistics, RecordVideo

from safevec._worker.layers import wrappers_of

_KEPT = {  # by name, since a worker need not import these
    "gymnasium.NormalizeObservation": ["obs_rms"],
    "gymnasium.NormalizeReward": ["return_rms"],
    "gymnasium.RecordVideo": ["episode_id", "step_id"],
    "stable_baselines3.VecNormalize": ["obs_rms", "ret_rms"],
}


class State(NamedTuple):
    attributes: dict[tuple[int, str], Any]  # by depth of the wrapper, and name
    monitor_files: list[str]


def _kept(wrapper: Any) -> list[str]:
    classes = (f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(wrapper).__mro__)
    return [name for cls in classes for name in _KEPT.get(cls, ()) if name in vars(wrapper)]


def changes(env: Any) -> bool:
    return any(map(_kept, wrappers_of(env)))


def count_on(env: gymnasium.Env, episodes: int) -> RecordEpisodeStatistics | None:
    """The wrapper that counts episodes, if any, set to go on from ``episodes``. Pickling it at each would be slow."""
    counters = [wrapper for wrapper in wrappers_of(env) if isinstance(wrapper, RecordEpisodeStatistics)]
    for counter in counters[:1]:
        counter.episode_count += episodes
    return counters[0] if counters else None


def follow_videos(on_change: Callable[[], None]) -> None:
    """Each video is named by a count, which must be saved before the video can be."""

    def announcing(method: Any) -> Any:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            on_change()
            return result

        return call

    for name in ("reset", "start_recording"):
        setattr(RecordVideo, name, announcing(getattr(RecordVideo, name)))


def save(env: gymnasium.Env) -> State | None:
    state = State({}, [])
    for depth, wrapper in enumerate(wrappers_of(env)):
        state.attributes.update({(depth, name): getattr(wrapper, name) for name in _kept(wrapper)})
        file = getattr(vars(wrapper).get("results_writer"), "file_handler", None)
        if file is not None and "t_start" in vars(wrapper):
            state.attributes[depth, "t_start"] = vars(wrapper)["t_start"]  # the file's times count from it
            state.monitor_files.append(os.path.realpath(file.name))
    return state if state.attributes else None


def restore(env: gymnasium.Env, state: State | None) -> None:
    if state is None:
        return
    wrappers = list(wrappers_of(env))
    for (depth, name), value in state.attributes.items():
        if depth < len(wrappers) and name in vars(wrappers[depth]):
            setattr(wrappers[depth], name, value)


class _ResumedFile(io.TextIOWrapper):
    """Appends, and drops the header that a new ``Monitor`` writes."""

    muted = True

    def write(self, text: str) -> int:
        return len(text) if self.muted else super().write(text)


@contextmanager
def resuming_monitor_files(state: State | None) -> Iterator[None]:
    """A new ``Monitor`` erases its file. Meanwhile it opens the file to append instead.

    Copying the rows aside and back would lose them if the build crashed in between.
    """
    if state is None or not state.monitor_files:
        yield
        return
    real_open, resumed = builtins.open, []

    def keeping_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        ours = isinstance(file, str) and os.path.realpath(file) in state.monitor_files
        if not (ours and mode in ("w", "wt") and os.path.exists(file)):
            return real_open(file, mode, *args, **kwargs)
        resumed.append(_ResumedFile(real_open(file, "ab"), newline=kwargs.get("newline")))
        return resumed[-1]

    builtins.open = keeping_open
    try:
        yield
    finally:
        builtins.open = real_open
        for file in resumed:
            file.muted = False
