"""The data of a recording, and the messages about it. Files and checkpoints hold all of it as plain tuples."""

import io
import pickle
from typing import Any, NamedTuple

STEP, RESET, CALL = "step", "reset", "call"

# An action has, for each leaf of its space, a dtype and the bytes of an array, or else None and an encoded value.
Action = list[tuple[str | None, bytes]]
# A path leads from a layer of an environment to a value inside it. ``state/snapshot.py`` explains the keys.
Path = tuple[Any, ...]


class ExpectedResult(NamedTuple):
    """What the learner saw after a step, as the bytes of the table's rows."""

    rewards: bytes
    flags: bytes
    checksums: bytes  # These are empty unless ``on_crash="resume"``.


# An event has a kind (STEP, RESET or CALL), what was given to it, and the parts of an ``ExpectedResult``. A step is
# given an ``Action``, and the others their encoded arguments. A call has no expected result, and nor has a request in
# flight.
Event = tuple[str, Any, tuple[bytes, bytes, bytes] | None]

# A worker that cannot record an episode leaves this mark, and then the reason, where the start would be.
NOT_RECORDED = b"!"


class Start(NamedTuple):
    """An environment just before the reset that began its episode. Only a worker unpickles this."""

    arguments: dict[str, Any] | bytes  # These are the reset's. They are encoded if there are options.
    seed: int | None  # ``env_context()`` gave this.
    build: tuple[int | None, dict[str, Any] | None]  # See ``Environments.builds``.
    global_generators: dict[str, Any] | None
    wrapper_attributes: dict[tuple[int, str], Any]
    monitor_sizes: list[int]
    is_first: bool = True  # If so, no reset came before this one.
    # These are all that had changed in the environment, if the recorder looked at all.
    entries: list[Any] | None = None
    watched: tuple[tuple[Path, str | None, bool, Any], ...] = ()  # Otherwise it saved these. See ``state/watch.py``.
    not_carried: tuple[str, ...] = ()
    uses_globals: bool = False
    generators_of_version_1: dict[Any, Any] | None = None
    remade: dict[Path, int] | None = None  # These are ``checksums_at`` what the reset made, and is not carried.

    @classmethod
    def read(cls, pickled: bytes) -> "Start":
        """Decode two to four pickles. The first says what the values in the second are, and seldom changes."""
        file = io.BytesIO(pickled)
        header = pickle.load(file)
        if isinstance(header, tuple):
            return cls._read_version_1(header, pickle.load(file))
        arguments, global_generators, seed, entries, values = pickle.load(file)
        values = iter(values)
        return cls(
            arguments,
            seed,
            header["build"],
            global_generators,
            watched=tuple((*watched, next(values)) for watched in header["watched"]),
            wrapper_attributes={key: next(values) for key in header["wrapper attributes"]},
            monitor_sizes=list(values),
            is_first=header["is first"],
            entries=entries,
            not_carried=pickle.load(file) if file.tell() < len(pickled) else (),
            remade=pickle.load(file) if file.tell() < len(pickled) else None,
            uses_globals=header["uses globals"],
        )

    @classmethod
    def _read_version_1(cls, header: tuple[Any, ...], body: tuple[Any, ...]) -> "Start":
        generator_paths, attribute_keys, _, build = header
        arguments, global_generators, seed, values = body
        values = iter(values)
        generators = {paths: (kind, next(values)) for paths, kind in generator_paths}
        attributes = {key: next(values) for key in attribute_keys}
        # Its sizes are of the files of another run, whose rows that version did not save.
        return cls(arguments, seed, build, global_generators, attributes, [], generators_of_version_1=generators)


class Origin(NamedTuple):
    """An environment's first reset.

    A successor repeats it, and so gets its own simulator, before anything is put back.
    """

    start: bytes
    checksums: dict[Path, int]  # These are of all that the environment held just after that reset.


class Recording(NamedTuple):
    """One episode, as far as the learner has seen it."""

    start: bytes | None  # This is None if the environment has never been reset.
    settings: list[bytes]  # These are the calls that a restart repeats, as they were at the start.
    first_checksums: bytes  # These are of the reset's observations, if any were kept.
    events: list[Event]
    last_checksums: bytes  # These are of the latest observations.
    origin: tuple[bytes, dict[Path, int]] | None = None  # These are the parts of an ``Origin``.
    began_at: int = 0  # This is the reset's request, or 0 if that was in another run.

    @property
    def steps(self) -> int:
        """The number of steps in the recording."""
        return sum(kind != CALL for kind, _, _ in self.events)

    def plain(self) -> tuple[Any, ...]:
        """Return the recording as a file keeps it. ``Recording(*plain)`` reads that, in any version."""
        return self[:-1]


NEVER_RESET = Recording(None, [], b"", [], b"")


class Snapshot(NamedTuple):
    """An environment at the moment of a checkpoint. Only a worker unpickles this."""

    entries: list[Any]
    not_carried: tuple[str, ...]
    global_generators: dict[str, Any]
    shared: tuple[str, ...]  # These name what has changed of the things that neighbours in a worker share.
    neighbours: tuple[int, int]  # This is the range of the worker's environments.
    monitor_files: list[bytes]
    origin: tuple[bytes, dict[Path, int]] | None
    remade: dict[Path, int] | None = None  # These are ``checksums_at`` what is not carried, which a replay may make.


class Loaded(NamedTuple):
    """What a checkpoint has of one environment, beside its recording."""

    results: bytes  # This is the encoded list of each row's observation, reward, flags and info.
    wrapper_state: bytes | None
    snapshot: bytes | None  # A state of version 1 has none.


class Handover(NamedTuple):
    """What the trainer gives a successor, so that an episode or a checkpoint goes on."""

    recording: Recording | None
    loaded: Loaded | None


# From a worker to the trainer


class FirstReset(NamedTuple):
    """An environment has had its first reset."""

    env: int
    origin: tuple[bytes, dict[Path, int]]


class Replayed(NamedTuple):
    """A replay has given the results that the learner saw."""

    env: int
    not_carried: tuple[str, ...]


class ReplayFailed(NamedTuple):
    """A replay has failed. The worker then retires, since the environment is in an unknown state."""

    env: int
    why: str
    differed: bool
