"""What the supervisor needs of a back end, wherever its workers run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from safevec._system.memory.shared_file import Bytes
from safevec._transport.messages import Phase
from safevec._transport.requests import Requests
from safevec._transport.table import Table, TablePlan


class Placement(NamedTuple):
    """What a back end must know about the workers to come."""

    groups: Sequence[range]  # These are each worker's environments.
    per_machine: int  # So many workers share one machine's cores.
    inherited_fds: Sequence[int]

    @property
    def first_envs(self) -> list[int]:
        """Each worker's first environment, and then the number of all."""
        return [0, *(envs.stop for envs in self.groups)]


class Progress(NamedTuple):
    """What a worker's status page says. The watchdog takes any change in it for a sign of life."""

    pid: int = 0
    phase: Phase = Phase.START
    local_index: int = 0
    request: int = 0
    ticks: int = 0
    began_ns: int = 0


@dataclass(frozen=True)
class Death:
    """What a dead worker left."""

    exit_code: int | None = None  # This is minus the signal, if one killed it.
    progress: Progress = Progress()  # noqa: RUF009  (immutable)
    call: str = ""
    stack: str = ""
    stderr: str = ""
    ports: Sequence[int] = ()
    stdout: str = ""
    episodes: Sequence[int] = ()  # These are the counts of each environment's ``RecordEpisodeStatistics``.
    lost: str | None = None  # This says why there is no exit code.
    hopeless: bool = False  # If so, another try would end in the same way.


class Link(Protocol):
    """One process. Nothing here waits for it. ``wait`` reports its death again and again, until it is released."""

    node: str | None

    def assign(self, worker: int) -> None:
        """Have it serve this worker's requests from now on. A spare is assigned later than it is launched."""

    def expect_messages(self, expected: bool) -> None:
        """Say whether it is starting or ending. At other times it speaks only while it has a request."""

    def send(self, message: bytes) -> None:
        """Send it a message."""

    def progress(self) -> Progress:
        """Return what it is doing."""

    def ports(self) -> Sequence[int]:
        """Return the first leased port of each environment, or 0."""

    def request_stack(self) -> None:
        """Have it record its Python stacks."""

    def take_stack(self) -> str:
        """Return what has come of ``request_stack`` so far."""

    def ask_to_close(self) -> None:
        """Have it close its environments and exit."""

    def abort(self) -> None:
        """Have it record its stack and leave, since it hangs."""

    def terminate(self) -> None:
        """Send it SIGTERM."""

    def kill(self) -> None:
        """Kill it."""

    def release(self) -> None:
        """Let go of all that it had. It must be dead or dying."""


Events = list[tuple[Link, Bytes | Death]]


class Backend(Protocol):
    """Starts processes somewhere, and carries requests to them. The ``Link`` of each is the supervisor's to release."""

    requests: Requests

    def launch(self, variables: dict[str, str]) -> Link:
        """Start a process with these extra environment variables."""

    def share_arrays(self, arrays: Iterable[tuple[int, Bytes]]) -> None:
        """Before any launch, take the factories' large arrays, each with its offset in the file that workers map."""

    def open_table(self, plan: TablePlan) -> Table:
        """Create the table."""

    @property
    def ring(self) -> Callable[[int, int], None]:
        """The function ``ring(number, workers)``, which publishes all requests below ``number`` and wakes those
        workers.
        """

    def wait(self, seconds: float) -> Events:
        """Wait for a message, a death, a signal, or the answers that an alarm was set for. Signals must be held."""

    def memory(self, links: Sequence[Any]) -> list[int]:
        """Return the resident bytes of each link's processes, or 0 for None. This also refreshes their progress."""

    def disown(self) -> None:
        """In a fork of the trainer, let go of whatever would keep the workers from noticing the trainer's death."""

    def close(self) -> None:
        """Kill what is left, and let go of the shared memory."""
