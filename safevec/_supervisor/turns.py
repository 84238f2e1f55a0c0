"""``start_concurrency`` and ``max_concurrency``: a worker asks for its turn, and waits until it is given."""

from collections.abc import Mapping

from safevec._supervisor.worker import Worker
from safevec._transport.codec import encode
from safevec._transport.messages import Limit, Order

GO_ON = encode(Order.GO_ON)


class Turns:
    def __init__(self, limits: Mapping[Limit, int]) -> None:
        self._limits = limits = {**limits, Limit.DEBUGGING: 1}
        self._holding: dict[Limit, set[Worker]] = {limit: set() for limit in limits}
        self._waiting: dict[Limit, dict[Worker, None]] = {limit: {} for limit in limits}  # in order of arrival

    def ask(self, worker: Worker, limit: Limit) -> None:
        self._waiting[limit][worker] = None
        self._give(limit)

    def end(self, worker: Worker, limit: Limit) -> None:
        self._waiting[limit].pop(worker, None)
        self._holding[limit].discard(worker)
        self._give(limit)

    def end_all(self, worker: Worker) -> None:
        for limit in self._limits:
            self.end(worker, limit)

    def is_waiting(self, worker: Worker) -> bool:
        """For its turn, or for the user at a debugger."""
        return worker in self._holding[Limit.DEBUGGING] or any(worker in each for each in self._waiting.values())

    def _give(self, limit: Limit) -> None:
        waiting, holding = self._waiting[limit], self._holding[limit]
        while waiting and len(holding) < self._limits[limit]:
            del waiting[worker := next(iter(waiting))]
            if worker.link is not None:
                holding.add(worker)
                worker.link.send(GO_ON)
