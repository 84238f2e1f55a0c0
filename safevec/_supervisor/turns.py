"""``start_concurrency`` and ``max_concurrency``: a worker asks for its turn, and waits until it is given."""

from collections.abc import Mapping

from safevec._supervisor.worker import Worker
from safevec._transport.codec import encode
from safevec._transport.messages import Limit, Order

GO_ON = encode(Order.GO_ON)


class Turns:
    """Gives out turns in the order in which they were asked for. A dead worker's turns end with it."""

    def __init__(self, limits: Mapping[Limit, int]) -> None:
        limits = {**limits, Limit.DEBUGGING: 1}  # There is only one terminal.
        self._limits = limits
        self._holding: dict[Limit, set[Worker]] = {limit: set() for limit in limits}
        self._waiting: dict[Limit, dict[Worker, None]] = {limit: {} for limit in limits}  # A dict keeps their order.

    def ask(self, worker: Worker, limit: Limit) -> None:
        """Put a worker in the queue."""
        self._waiting[limit][worker] = None
        self._give(limit)

    def end(self, worker: Worker, limit: Limit) -> None:
        """Take back a worker's turn, or its place in the queue."""
        self._waiting[limit].pop(worker, None)
        self._holding[limit].discard(worker)
        self._give(limit)

    def end_all(self, worker: Worker) -> None:
        """Take back all turns of a worker that has died."""
        for limit in self._limits:
            self.end(worker, limit)

    def is_waiting(self, worker: Worker) -> bool:
        """Return whether a worker waits for its turn, or for the user at a debugger. That is no hang."""
        return worker in self._holding[Limit.DEBUGGING] or any(worker in each for each in self._waiting.values())

    def _give(self, limit: Limit) -> None:
        waiting = self._waiting[limit]
        holding = self._holding[limit]
        while waiting and len(holding) < self._limits[limit]:
            worker = next(iter(waiting))
            del waiting[worker]
            if worker.link is not None:
                holding.add(worker)
                worker.link.send(GO_ON)
