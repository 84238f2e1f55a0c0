"""What a pool's two halves tell each other through a worker's mailboxes."""

from typing import Any, NamedTuple


class Job(NamedTuple):
    """What all tasks of one call have in common."""

    policy: Any
    function: Any  # If this is None, each task collects an episode.
    horizon: int | None = None
    keeps_infos: bool = False


class Task(NamedTuple):
    """One episode, or one call of the user's function."""

    number: int
    seed: int
    argument: bytes | None  # This is encoded. It is the function's argument, or the options of the episode's reset.
    keeps_seed: bool = False  # If so, the user has listed this seed, and it is never replaced.
    restarts: int = 0


class TaskDone(NamedTuple):
    """One task's result. A reply is a run of these."""

    number: int
    result: Any
