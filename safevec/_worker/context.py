"""``env_context()``: which environment is this, and which ports may it use?"""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from safevec._public import Stored, public
from safevec._system.ports import DEFAULT_BASE_PORT, lease_ports


class PortLease:
    """Leases ports on first use, and holds them for as long as it lives. Pickles of version 1 name this class."""

    def __init__(
        self,
        base: int = DEFAULT_BASE_PORT,
        start: int = DEFAULT_BASE_PORT,
        count: int = 1,
        previous: int | None = None,
        announce: Callable[[int], None] | None = None,
        ports: tuple[int, ...] = (),
    ) -> None:
        self.base = base
        self._start = start
        self._count = count
        self._announce = announce
        self._avoid = range(previous, previous + count) if previous else range(0)
        self._ports = ports
        self._held = ExitStack()

    def ports(self) -> tuple[int, ...]:
        """Return the ports, which are leased at the first call."""
        if not self._ports:
            first, self._held = lease_ports(self.base, self._start, self._count, self._avoid)
            self._ports = tuple(range(first, first + self._count))
            if self._announce is None:
                _recent_leases.append(self)
            else:
                self._announce(first)
        return self._ports

    def __deepcopy__(self, memo: dict) -> "PortLease":
        return self

    def describe(self) -> dict[str, Any]:
        """Return the plain data that a pickle keeps. The lease itself cannot leave its process."""
        return {"base": self.base, "start": self._start, "count": self._count, "ports": self._ports}

    def __del__(self) -> None:
        self._held.close()


# Outside a worker nothing says when an environment ends, so the latest leases are kept.
_recent_leases: deque[PortLease] = deque(maxlen=128)


@public
@dataclass(frozen=True)
class EnvContext(Stored):
    """What a factory or an environment can know about its place. Get it from :func:`env_context`."""

    index: int = 0
    """The environment's index. In an ``EpisodePool`` it is the worker's."""
    seed: int | None = None
    """The latest seed that safevec chose or was given for this environment."""
    restarts: int = 0
    """How often it has been rebuilt after a crash."""
    _lease: PortLease = field(default_factory=PortLease, repr=False, compare=False)

    @property
    def ports(self) -> tuple[int, ...]:
        """The ``ports_per_env`` free ports in a row that this environment may use.

        They are leased when first asked for.
        """
        return self._lease.ports()

    @property
    def port(self) -> int:
        """The first of ``ports``."""
        return self.ports[0]

    @property
    def base_port(self) -> int:
        """The port at which leases start."""
        return self._lease.base

    @property
    def worker_id(self) -> int:
        """The number that Unity calls a worker id, which is ``port - base_port``."""
        return self.port - self.base_port

    def __getstate__(self) -> dict[str, Any]:
        """Let an environment that keeps its context still be pickled."""
        return {**super().__getstate__(), "_lease": self._lease.describe()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        lease = state["_lease"]
        super().__setstate__({**state, "_lease": PortLease(**lease) if isinstance(lease, dict) else lease})

    def __copy__(self) -> "EnvContext":
        return self

    def __deepcopy__(self, memo: dict) -> "EnvContext":
        return self


_current: Callable[[], EnvContext] = EnvContext


@public
def env_context() -> EnvContext:
    """Return the context of the environment that is being built or called.

    Outside a worker, each call gives a new context with index 0 and a port of its own, so that the same factory runs
    under ``DummyVecEnv``.
    """
    return _current()


def provide_contexts(current: Callable[[], EnvContext]) -> None:
    """Make ``env_context()`` return what ``current`` returns."""
    global _current
    _current = current
