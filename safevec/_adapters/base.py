"""What every door has."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from safevec._reports.report import CrashReport
from safevec._supervisor.supervisor import Supervisor

_Self = TypeVar("_Self", bound="Door")


class Door:
    _supervisor: Supervisor

    @contextmanager
    def _starting(self, supervisor: Supervisor, factories: Sequence[Any]) -> Iterator[None]:
        """Own the workers from now on: until ``close``, garbage collection, exit, or a failure in here."""
        self._supervisor = supervisor
        # They own the events and queues that a restart needs. In the supervisor, which the finalizer holds,
        # a bound method would keep this door's owner, and so this door, alive for ever.
        self._factories = factories
        self._finalizer = weakref.finalize(self, supervisor.close, quietly=True)
        try:
            yield
            supervisor.ledger.give_notices()
        except BaseException:
            self._finalizer()
            raise

    def _shut_down(self, seconds: float | None = None) -> None:
        self._supervisor.close(seconds=seconds)
        self._finalizer.detach()

    @property
    def crashes(self) -> list[CrashReport]:
        """A report of each crash so far, oldest first."""
        return list(self._supervisor.reporter.crashes)

    @property
    def restarts(self) -> list[int]:
        """How often each environment has been rebuilt after a crash."""
        return [env.restarts for env in self._supervisor.ledger.envs]

    @property
    def pids(self) -> list[int | None]:
        """The process of each environment. None while it has none."""
        supervisor = self._supervisor
        return [pid for seat in supervisor.seats for pid in [supervisor.pid_of(seat)] * len(seat.envs)]

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
