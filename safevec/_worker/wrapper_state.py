"""Wrapper state that outlives a worker after any crash: normalising statistics, recorders' counts and ``Monitor``
files.
"""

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

# The classes go by name, so that a worker need not import them.
_KEPT = {
    "mo_gymnasium.MONormalizeReward": ["return_rms"],
    "gymnasium.NormalizeObservation": ["obs_rms"],
    "gymnasium.NormalizeReward": ["return_rms"],
    "gymnasium.RecordVideo": ["episode_id", "step_id"],
    "stable_baselines3.VecNormalize": ["obs_rms", "ret_rms"],
}
# These outlive a reset too, but only a replay needs them.
_AT_A_START = {
    "gymnasium.Env": ["_np_random_seed"],
    "gymnasium.NormalizeReward": ["discounted_reward"],
    "gymnasium.RecordEpisodeStatistics": ["episode_count"],
}
Attributes = dict[tuple[int, str], Any]  # A key is a layer, counted from the innermost at -1, and a name.
_is_following_videos = True


class State(NamedTuple):
    """What one environment's wrappers hand to their successors. Checkpoints keep it, as a plain tuple."""

    attributes: Attributes
    monitor_files: list[str]

    @classmethod
    def read(cls, encoded: bytes | None) -> "State | None":
        """Decode a state, if there is one."""
        return None if encoded is None else cls(*decode(encoded)[0])


def _listed(wrapper: Any, table: dict[str, list[str]]) -> list[str]:
    classes = (f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(wrapper).__mro__)
    return [name for cls in classes for name in table.get(cls, ())]


def _kept(wrapper: Any) -> list[str]:
    return [name for name in _listed(wrapper, _KEPT) if own_attribute(wrapper, name) is not None]


def outliving_resets(layers: list[Any]) -> list[tuple[tuple[int, str], Any]]:
    """Return the key and the layer of each known attribute that a replay must put back."""
    return [
        ((depth, name), layer)
        for depth, layer in enumerate(layers, -len(layers))
        for name in (*_listed(layer, _KEPT), *_listed(layer, _AT_A_START))
        if own_attribute(layer, name) is not None
    ]


def set_attributes(layers: list[Any], attributes: Attributes) -> None:
    """Set each attribute on its layer, unless the wrappers have changed so that it no longer exists."""
    for (depth, name), value in attributes.items():
        if -len(layers) <= depth < len(layers) and hasattr(layers[depth], name):
            setattr(layers[depth], name, value)


def monitors(layers: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Return each ``Monitor`` that has a file, together with that file."""
    files = ((layer, getattr(own_attribute(layer, "results_writer"), "file_handler", None)) for layer in layers)
    return [(layer, file) for layer, file in files if file is not None and hasattr(layer, "t_start")]


def has_statistics(env: Any) -> bool:
    """Return whether any wrapper has kept state that changes from one episode to the next."""
    return any(map(_kept, all_layers(env)))


def continue_count(env: gymnasium.Env, episodes: int) -> RecordEpisodeStatistics | None:
    """Make ``RecordEpisodeStatistics`` count on from ``episodes``, and return it if there is one.

    Its count is kept in the status page, since a message after each episode would be slow.
    """
    counters = [wrapper for wrapper in wrappers_of(env) if isinstance(wrapper, RecordEpisodeStatistics)]
    for counter in counters[:1]:
        counter.episode_count += episodes
    return counters[0] if counters else None


def follow_videos(on_change: Callable[[], None]) -> None:
    """Call ``on_change`` whenever a ``RecordVideo`` may have counted on.

    A video is named by that count, so a successor with an old one would overwrite the file.
    """

    def announcing(method: Any) -> Any:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if _is_following_videos:
                on_change()
            return result

        return call

    for name in ("reset", "start_recording"):
        setattr(RecordVideo, name, announcing(getattr(RecordVideo, name)))


@contextmanager
def not_following_videos() -> Iterator[None]:
    """Save no count meanwhile. Those of a replay are older than what the trainer has."""
    global _is_following_videos
    _is_following_videos = False
    try:
        yield
    finally:
        _is_following_videos = True


def save(env: gymnasium.Env) -> State | None:
    """Return the state of the environment's wrappers, or None if they have none."""
    state = State({}, [])
    layers = all_layers(env)
    for depth, wrapper in enumerate(layers, -len(layers)):
        state.attributes.update({(depth, name): getattr(wrapper, name) for name in _kept(wrapper)})
        for _, file in monitors([wrapper]):
            state.attributes[depth, "t_start"] = wrapper.t_start  # The file's times count from this.
            state.monitor_files.append(os.path.realpath(file.name))
    return state if state.attributes else None


def restore(env: gymnasium.Env, state: State | None, of_another_run: bool = False) -> None:
    """Put a state back. A ``Monitor``'s clock belongs to its file, so that of another run or file is left out."""
    if state is None:
        return
    layers = all_layers(env)
    has_same_files = all(os.path.realpath(file.name) in state.monitor_files for _, file in monitors(layers))
    keeps_clock = has_same_files and not of_another_run
    kept = {key: value for key, value in state.attributes.items() if keeps_clock or key[1] != "t_start"}
    set_attributes(layers, kept)


class _AppendingFile(io.TextIOWrapper):
    """Appends to a ``Monitor``'s file, and drops the header that a new ``Monitor`` writes."""

    muted = True

    def write(self, text: str) -> int:
        """Write nothing while the ``Monitor`` is being built."""
        return len(text) if self.muted else super().write(text)


@contextmanager
def appending_to_monitor_files(state: State | None) -> Iterator[None]:
    """Make a ``Monitor`` that is built meanwhile append to its file, where it would erase it.

    Copying the rows aside and back would lose them if the build crashed in between.
    """
    if state is None or not state.monitor_files:
        yield
        return
    real_open = builtins.open
    resumed = []

    def keeping_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        ours = isinstance(file, str) and os.path.realpath(file) in state.monitor_files
        if not (ours and mode in ("w", "wt") and os.path.exists(file)):
            return real_open(file, mode, *args, **kwargs)
        resumed.append(_AppendingFile(real_open(file, "ab"), newline=kwargs.get("newline")))
        return resumed[-1]

    builtins.open = keeping_open
    try:
        yield
    finally:
        builtins.open = real_open
        for file in resumed:
            file.muted = False
