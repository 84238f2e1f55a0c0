"""What the engine remembers across a worker's lives."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from safevec._backends.backend import Link, Request
from safevec._reports.faults import Fault
from safevec._supervisor.ending import Ending


@dataclass(eq=False, slots=True)
class EnvRecord:
    index: int
    base_seed: int  # the latest explicit seed, or entropy
    seed: int | None
    port_search_start: int
    port: int | None = None
    lives: int = 0  # crashes and recycles
    restarts: int = 0
    crashes_in_a_row: int = 0
    keepsakes: Any = None
    replays: dict[tuple[Any, ...], bytes] = field(default_factory=dict)
    not_replayed: set[str] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Seat:
    """The place of one worker. A request stays in its queue until it is answered, whoever answers it."""

    index: int
    envs: range  # empty for a spare
    variables: dict[str, str]
    link: Link | None = None
    start_at: float = 0.0  # when to launch, while there is no link
    boot: deque[Request] = field(default_factory=deque)  # for this life only; goes before work
    work: deque[Request] = field(default_factory=deque)
    flight: Request | None = None
    number: int = 0  # of the latest request
    ending: Ending | None = None
    ever_built: bool = False
    served: bool = False
    source_files: dict[str, int] = field(default_factory=dict)

    def is_idle(self) -> bool:
        """Whether its worker has served before, and waits for more."""
        return self.served and self.flight is None and self.ending is None and not self.boot and not self.work

    def end(self, fault: Fault | None = None, records: list[Any] | None = None) -> Ending:
        assert self.link is not None
        self.ending = Ending(self.link, fault, records)
        return self.ending
