"""What the supervisor needs of a back end, wherever its workers run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from safevec._system.shared_file import Bytes
from safevec._transport.messages import Phase
from safevec._transport.requests import Requests
from safevec._transport.table import Table, TablePlan


class Placement(NamedTuple):
    """What a back end must know about the workers to come."""

    groups: Sequence[range]  # each worker's environments
    per_machine: int  # how many workers share one machine's cores
    inherited_fds: Sequence[int]

    @property
    def first_envs(self) -> list[int]:
        return [0, *(envs.stop for envs in self.groups)]


class Progress(NamedTuple):
    pid: int = 0
    phase: Phase = Phase.START
    position: int = 0
    request: int = 0
    ticks: int = 0


@dataclass(frozen=True)
class Death:
    """What a dead worker left."""

    exit_code: int | None = None  # minus the signal, if one killed it
    progress: Progress = Progress()  # noqa: RUF009  (immutable)
    call: str = ""
    stack: str = ""
    stderr: str = ""
    ports: Sequence[int] = ()
    stdout: str = ""
    episodes: Sequence[int] = ()  # as each environment's ``RecordEpisodeStatistics`` had counted them
    lost: str | None = None  # why there is no exit code
    hopeless: bool = False  # another try would end the same way


class Link(Protocol):
    """One process. Nothing here waits for it. ``wait`` reports its death again and again, until it is released."""

    node: str | None

    def assign(self, worker: int) -> None:
        """From now on it serves this worker's requests. A spare is assigned later than it is launched."""

    def expect_messages(self, expected: bool) -> None:
        """Whether it is starting or ending. Otherwise it speaks only while it has a request."""

    def send(self, message: bytes) -> None: ...

    def progress(self) -> Progress: ...

    def ports(self) -> Sequence[int]:
        """The first leased port of each environment, or 0."""

    def request_stack(self) -> None: ...

    def take_stack(self) -> str:
        """What has come of ``request_stack`` so far."""

    def ask_to_close(self) -> None: ...

    def abort(self) -> None:
        """Have it record its stack and die."""

    def terminate(self) -> None: ...

    def kill(self) -> None: ...

    def release(self) -> None: ...


Events = list[tuple[Link, Bytes | Death]]


class Backend(Protocol):
    requests: Requests

    def launch(self, variables: dict[str, str]) -> Link: ...

    def share_arrays(self, arrays: Iterable[tuple[int, Bytes]]) -> None:
        """Before any launch: the factories' large arrays, each with its offset in the file that workers map."""

    def open_table(self, plan: TablePlan) -> Table: ...

    @property
    def ring(self) -> Callable[[int, int], None]:
        """``ring(word, workers)`` publishes what was asked up to ``word``, and wakes the workers with those bits."""

    def wait(self, seconds: float) -> Events:
        """Until a message, a death, a signal, or the answers that an alarm was set for. Signals must be held."""

    def memory(self, links: Sequence[Any]) -> list[int]:
        """The resident bytes of each one's processes, or 0 for None."""

    def disown(self) -> None:
        """In a fork of the trainer, which must not keep the workers from noticing the trainer's death."""

    def close(self) -> None: ...
