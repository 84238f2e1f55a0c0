"""What every public class that owns workers has."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from gymnasium.error import ResetNeeded

from safevec._errors import MisuseError
from safevec._options import Options
from safevec._reports.report import CrashReport
from safevec._reports.stats import EnvStats
from safevec._supervisor.supervisor import Supervisor
from safevec._system.interrupts import signals_held
from safevec._vector.rows import Rows

if TYPE_CHECKING:
    from safevec._adapters.tensors import Tensors

_Self = TypeVar("_Self", bound="WorkerOwner")


def tensors_for(device: Any) -> "Tensors | None":
    """torch is imported only if there is a device."""
    if device is None:
        return None
    from safevec._adapters.tensors import tensors_on

    return tensors_on(device)


class ResetNeededError(MisuseError, ResetNeeded):
    pass


class WorkerOwner:
    _supervisor: Supervisor
    _rows: Rows

    def _own(
        self, supervise: Callable[[], Supervisor], start: Callable[[], None], factories: Sequence[Any], options: Options
    ) -> None:
        """Own the workers from now on: until ``close``, garbage collection, exit, or a failure in ``start``."""
        # A restart needs both. In the supervisor, which the finalizer holds, a bound method among them would keep
        # its owner, and so us, alive for ever.
        self._factories, self._given_options = factories, options
        try:
            with signals_held():
                self._supervisor = supervise()
                self._finalizer = weakref.finalize(self, self._supervisor.close, quietly=True)
            start()
        except BaseException:
            if hasattr(self, "_finalizer"):
                self._finalizer()
            raise

    def _shut_down(self, seconds: float | None = None) -> None:
        self._supervisor.close(seconds)
        self._finalizer.detach()

    @property
    def crashes(self) -> list[CrashReport]:
        """A report of each crash so far, oldest first."""
        return list(self._supervisor.reporter.crashes)

    @property
    def restarts(self) -> list[int]:
        """How often each environment has been rebuilt after a crash."""
        return list(self._rows.spread([env.restarts for env in self._supervisor.history.envs]))

    @property
    def pids(self) -> list[int | None]:
        """The process of each environment. None while it has none."""
        workers = zip(self._supervisor.pids(), self._supervisor.groups, strict=True)
        return list(self._rows.spread([pid for pid, envs in workers for _ in envs]))

    def stats(self) -> list[EnvStats]:
        """Each environment's steps, episodes, mean times and memory."""
        return list(self._rows.spread(self._supervisor.stats()))

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
