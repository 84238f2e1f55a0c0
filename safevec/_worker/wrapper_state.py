"""Wrapper state that must outlive a worker: normalising statistics, recorders' counts, and ``Monitor`` files."""

import builtins
import functools
import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium
from gymnasium.wrappers import RecordEpisodeStatistics, RecordVideo

from safevec._transport.codec import decode
from safevec._worker.layers import all_layers, own_attribute, wrappers_of

_KEPT = {  # by name, since a worker need not import these
    "gymnasium.NormalizeObservation": ["obs_rms"],
    "gymnasium.NormalizeReward": ["return_rms"],
    "gymnasium.RecordVideo": ["episode_id", "step_id"],
    "stable_baselines3.VecNormalize": ["obs_rms", "ret_rms"],
}
_AT_A_START = {  # these outlive a reset too, but only a replay needs them
    "gymnasium.Env": ["_np_random_seed"],
    "gymnasium.NormalizeReward": ["discounted_reward"],
    "gymnasium.RecordEpisodeStatistics": ["episode_count"],
}
announcing_paused: list[object] = []  # in a replay, whose counts are old ones
Attributes = dict[tuple[int, str], Any]  # by layer, counted from the innermost at -1, and name


class State(NamedTuple):
    """It is encoded as a plain tuple, since checkpoints keep it."""

    attributes: Attributes
    monitor_files: list[str]

    @classmethod
    def read(cls, encoded: bytes | None) -> "State | None":
        return None if encoded is None else cls(*decode(encoded)[0])


def _listed(wrapper: Any, table: dict[str, list[str]]) -> list[str]:
    classes = (f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(wrapper).__mro__)
    return [name for cls in classes for name in table.get(cls, ())]


def _kept(wrapper: Any) -> list[str]:
    return [name for name in _listed(wrapper, _KEPT) if own_attribute(wrapper, name) is not None]


def outliving_resets(layers: list[Any]) -> list[tuple[tuple[int, str], Any]]:
    """The key of each such attribute, and its layer."""
    return [
        ((depth, name), layer)
        for depth, layer in enumerate(layers, -len(layers))
        for name in (*_listed(layer, _KEPT), *_listed(layer, _AT_A_START))
        if own_attribute(layer, name) is not None
    ]


def set_attributes(layers: list[Any], attributes: Attributes) -> None:
    for (depth, name), value in attributes.items():
        if -len(layers) <= depth < len(layers) and hasattr(layers[depth], name):
            setattr(layers[depth], name, value)


def monitors(layers: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Each ``Monitor`` that has a file, and that file."""
    files = ((layer, getattr(own_attribute(layer, "results_writer"), "file_handler", None)) for layer in layers)
    return [(layer, file) for layer, file in files if file is not None and hasattr(layer, "t_start")]


def changes(env: Any) -> bool:
    return any(map(_kept, all_layers(env)))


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
            if not announcing_paused:
                on_change()
            return result

        return call

    for name in ("reset", "start_recording"):
        setattr(RecordVideo, name, announcing(getattr(RecordVideo, name)))


def save(env: gymnasium.Env) -> State | None:
    state, layers = State({}, []), all_layers(env)
    for depth, wrapper in enumerate(layers, -len(layers)):
        state.attributes.update({(depth, name): getattr(wrapper, name) for name in _kept(wrapper)})
        for _, file in monitors([wrapper]):
            state.attributes[depth, "t_start"] = wrapper.t_start  # the file's times count from it
            state.monitor_files.append(os.path.realpath(file.name))
    return state if state.attributes else None


def restore(env: gymnasium.Env, state: State | None, of_another_run: bool = False) -> None:
    if state is not None:
        kept = {key: value for key, value in state.attributes.items() if not (of_another_run and key[1] == "t_start")}
        set_attributes(all_layers(env), kept)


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
