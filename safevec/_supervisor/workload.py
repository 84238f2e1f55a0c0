"""What the supervisor asks of whoever gives the workers their work: a vector's ``Resumer``, or a pool's dispatcher."""

from collections.abc import Collection
from typing import Any, NamedTuple

from safevec._backends.interface import Death
from safevec._reports.faults import Fault
from safevec._transport.messages import Failure


class End(NamedTuple):
    """The end of a worker's process, which is about to be replaced."""

    worker: int
    envs: range
    fault: Fault | None  # This is None if the process left of its own accord.
    death: Death
    was_built: bool  # If so, it had got as far as being ready for requests.


class Aftermath(NamedTuple):
    """What the workload has decided about an ``End``."""

    is_recycle: bool
    resuming: Collection[int] = ()  # The successor plays these environments' episodes again.
    keep_seeds: Collection[int] = ()  # These environments get no new seed.
    is_repeat: bool = False  # The crash came of trying to resume, and so does not count towards a crash loop.
    attempts: int = 0  # So many tries to get past this crash have failed, which lengthens the pause.
    new_seeds: tuple[int | None, ...] | None = None  # The report shows these in place of the environments' seeds.


class Workload:
    """Its methods are called with signals held. As they stand here they suit workers that have no work yet."""

    def on_message(self, worker: int, message: Any) -> None:
        """Hear a message that the supervisor has no use for, or that it is about to add to the history."""

    def on_built(self, worker: int, envs: range) -> None:
        """Hear that a worker is ready, with any replays behind it."""

    def on_bug(self, worker: int, envs: range, failure: Failure) -> None:
        """Hear of an exception that is no crash, and that the user is about to get."""

    def on_end(self, end: End) -> Aftermath:
        """Decide what becomes of the work that a process had in flight."""
        return Aftermath(is_recycle=end.fault is None)

    def on_giving_up(self, worker: int) -> None:
        """Hear, just after ``on_end``, that the worker gets no successor after all."""

    def handover(self, env: int) -> Any:
        """Return what this environment's next process needs in order to go on, if anything."""

    def episode_step(self, env: int) -> int | None:
        """Return how many steps the environment has finished in its episode, if that is known."""
        return None

    def write_recording(self, worker: int, envs: range, fault: Fault, is_crash: bool) -> str | None:
        """Write a file for ``safevec reproduce`` if the user wants one, and return its path."""
        return None
