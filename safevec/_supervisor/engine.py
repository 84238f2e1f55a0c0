"""What a vector's engine and a pool's have in common: they own a supervisor, and close it however they end."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from safevec._options import Options
from safevec._reports.report import CrashReport
from safevec._supervisor.blueprint import Factory
from safevec._supervisor.supervisor import Supervisor
from safevec._system.interrupts import signals_held
from safevec._transport.messages import Limit


class Engine:
    """Owns the workers until ``close``, garbage collection or the interpreter's exit. Its lists go by environment."""

    def __init__(
        self, factories: Sequence[Factory], options: Options, limits: Mapping[Limit, int | None], for_pool: bool
    ) -> None:
        # A restart needs these two. The supervisor must not hold them, since the finalizer keeps it alive for ever.
        self._factories = factories
        self.options = options
        with signals_held():
            self.supervisor = Supervisor(factories, options, limits, for_pool)
            self._finalizer = weakref.finalize(self, self.supervisor.close, quietly=True)

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Close the workers if a constructor fails, since the user then has nothing to call ``close`` on."""
        try:
            yield
        except BaseException:
            self._finalizer()
            raise

    def close(self, seconds: float | None = None) -> None:
        """Close the environments, and give them ``seconds`` for it at most."""
        self.supervisor.close(seconds)
        self._finalizer.detach()

    def crashes(self) -> list[CrashReport]:
        """Return the report of each crash so far."""
        return list(self.supervisor.reporter.crashes)

    def restarts(self) -> list[int]:
        """Return how often each environment has been rebuilt after a crash."""
        return [env.crashes.restarts for env in self.supervisor.history.envs]

    def renders(self) -> list[bool]:
        """Return whether each environment's rendering is still turned on."""
        return [env.crashes.renders for env in self.supervisor.history.envs]

    def pids(self) -> list[int | None]:
        """Return the id of each environment's process."""
        workers = zip(self.supervisor.pids(), self.supervisor.groups, strict=True)
        return [pid for pid, envs in workers for _ in envs]
