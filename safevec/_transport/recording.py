"""An episode as its starting state and what was done to it since. Files and checkpoints hold it as plain data."""

import io
import pickle
from typing import Any, NamedTuple

STEP, RESET, CALL = "step", "reset", "call"

# For each leaf, a dtype and the bytes of an array, or None and an encoded value.
Action = list[tuple[str | None, bytes]]
# The bytes of the rows' rewards, flags and digests. There are digests only with ``on_crash="resume"``.
Shown = tuple[bytes, bytes, bytes]
# A kind, and an action, a reset's encoded arguments or an encoded call. The learner saw nothing of one in flight.
Event = tuple[str, Any, Shown | None]


class Start(NamedTuple):
    """Taken just before a reset. Only a worker unpickles it."""

    arguments: dict[str, Any] | bytes  # the reset's; encoded, if there are options
    generators: dict[tuple[Any, ...], tuple[str, Any]]  # by all the paths to each, its kind and its state
    attributes: dict[tuple[int, str], Any]  # by layer and name
    global_generators: dict[str, Any] | None
    monitor_sizes: list[int]
    seed: int | None  # as ``env_context`` gave it
    build: tuple[
        int | None, dict[str, Any] | None
    ]  # that seed when the factory ran, and the global generators if it drew

    @classmethod
    def read(cls, pickled: bytes) -> "Start":
        """There are two pickles. The first says what the values in the second are, and seldom changes."""
        file = io.BytesIO(pickled)
        paths, keys, monitors, build = pickle.load(file)
        arguments, global_generators, seed, values = pickle.load(file)
        generators = {path: (kind, state) for (path, kind), state in zip(paths, values, strict=False)}
        attributes = dict(zip(keys, values[len(paths) :], strict=False))
        return cls(arguments, generators, attributes, global_generators, values[len(values) - monitors :], seed, build)


class Recording(NamedTuple):
    start: bytes | None  # None: it has never been reset
    settings: list[bytes]  # the calls that a restart repeats, as of the start
    first: bytes  # the digests of the reset's observations, if any were kept
    events: list[Event]
    last: bytes  # the digests of the latest observations
    began_at: int = 0  # the reset's word, or 0 if that was in another run

    @property
    def steps(self) -> int:
        return sum(kind != CALL for kind, _, _ in self.events)

    def plain(self) -> tuple[Any, ...]:
        """For another run."""
        return self[:-1]


NEVER_RESET = Recording(None, [], b"", [], b"")
