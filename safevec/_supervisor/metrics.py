"""The figures of a whole vector or pool, as ``metrics()`` and ``CrashCallback`` give them."""

import time

from safevec._supervisor.supervisor import Supervisor

_LEAST_PAUSE = 1.0
_PAUSE_PER_READING = 100  # Reading the workers' memory is slow, and may take a hundredth of the time at most.


class Metrics:
    """Is cheap enough to read at every step. The share of waiting counts from its construction."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._crashes = supervisor.reporter.crashes
        self._histories = supervisor.history.envs
        name = supervisor.reporter.name
        self._prefix = "safevec/" if name is None else f"safevec/{name}/"
        self._began = time.monotonic()
        self._waited_before = supervisor.waited
        self._values: dict[str, float] = {}
        self._crashes_counted = -1
        self._next_reading = 0.0

    def read(self, afresh: bool = False) -> dict[str, float]:
        """Return the figures.

        Unless ``afresh``, those of the slowest and the largest environment may be a little old.
        """
        crashes = self._crashes
        if afresh or len(crashes) != self._crashes_counted or (crashes and crashes[-1].recovery_seconds is None):
            self._crashes_counted = len(crashes)
            self._values["crashes"] = len(crashes)
            self._values["restarts"] = sum(env.crashes.restarts for env in self._histories)
            self._values["recovery_seconds"] = sum((crash.recovery_seconds or 0.0 for crash in crashes), 0.0)
        now = time.monotonic()
        if (afresh or now >= self._next_reading) and not self._supervisor.closed:
            self._read_stats()
            self._next_reading = now + max(_LEAST_PAUSE, _PAUSE_PER_READING * (time.monotonic() - now))
        self._values["wait_share"] = (self._supervisor.waited - self._waited_before) / max(now - self._began, 1e-9)
        return {self._prefix + key: value for key, value in self._values.items()}

    def _read_stats(self) -> None:
        stats = self._supervisor.stats()
        slowest = max(range(len(stats)), key=lambda env: stats[env].step_seconds)
        largest = max(range(len(stats)), key=lambda env: stats[env].memory)
        self._values["slowest_env"] = slowest
        self._values["slowest_step_seconds"] = stats[slowest].step_seconds
        self._values["largest_env"] = largest
        self._values["largest_memory"] = stats[largest].memory
