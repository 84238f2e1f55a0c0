"""Hands out tasks to workers as they come free, and runs again those that crash."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from safevec._backends.backend import Request, Traffic
from safevec._options import Options
from safevec._reports.faults import Fault
from safevec._supervisor.blueprint import Factory
from safevec._supervisor.ending import BUSY_GRACE
from safevec._supervisor.seat import Seat
from safevec._supervisor.supervisor import Supervisor
from safevec._system.shared_file import Bytes
from safevec._transport.codec import encode
from safevec._transport.messages import Phase, RunTasks, Task, TaskDone

_HANDFUL_SECONDS = 0.01  # short tasks go out several at a time, so that the round trip does not dominate


class TaskPool:
    lockstep = False

    def __init__(self, factories: Sequence[Factory], options: Options) -> None:
        self.supervisor = Supervisor(factories, options, self, {})
        self._seats = self.supervisor.seats
        self._queue: deque[Task] = deque()
        self._results: dict[int, Any] = {}
        self._errors: list[BaseException] = []
        self._first_seeds: dict[int, int] = {}
        self._sent_at: dict[Seat, float] = {}
        self._seconds_per_task = _HANDFUL_SECONDS
        self._version = self._job_size = 0
        self._abandoned = False

    def run(self, job: list[Bytes], tasks: list[Task], on_progress: Any = None) -> list[Any]:
        """``job`` is an encoded ``Job``. Gives the results in order."""
        self._settle()
        self._abandoned = True  # until it is seen to finish
        self._publish(job)
        self._queue, self._results, self._errors, self._first_seeds = deque(tasks), {}, [], {}
        try:
            while len(self._results) < len(tasks) and not self._errors:
                self._hand_out()
                self.supervisor.pump()
                if on_progress is not None:
                    on_progress(len(self._results))
            if self._errors:
                raise self._errors[0]
        except BaseException:
            self._cancel(True)
            raise
        self._abandoned = False
        results, self._results = self._results, {}
        self.supervisor.ledger.give_notices()
        return [results[task.number] for task in tasks]

    def _publish(self, job: list[Bytes]) -> None:
        """No task is in flight now, so no worker can read a policy that is half written."""
        self._version += 1
        self._job_size = 0
        for chunk in job:
            self.supervisor.backend.shared.write(self._job_size, chunk)
            self._job_size += len(chunk)

    def _cancel(self, cancelled: bool) -> None:
        for seat in self._seats:
            if seat.link is not None:
                seat.link.set_cancelled(cancelled)
            if cancelled and seat.work and seat.flight is not seat.work[0]:
                seat.work.clear()
        if not self.supervisor.closed:
            self.supervisor.backend.flush()

    def _settle(self) -> None:
        if self._abandoned:
            self._queue.clear()
            self._cancel(True)
            self.supervisor.find_place_again()
            patience = time.monotonic() + BUSY_GRACE
            while busy := [seat for seat in self._seats if seat.work]:
                for seat in busy if time.monotonic() > patience else ():
                    if seat.link is not None and seat.ending is None:  # it never steps, so it cannot be told
                        seat.end().kill(time.monotonic())
                self.supervisor.pump()
                self._cancel(True)
            self._cancel(False)

    def _hand_out(self) -> None:
        for seat in self._seats:
            # A worker that is still starting gets nothing, which another could be running meanwhile.
            if self._queue and not seat.work and not seat.boot and seat.link is not None:
                share = len(self._queue) // (2 * len(self._seats))
                size = max(1, min(share, int(_HANDFUL_SECONDS / self._seconds_per_task)))
                self._sent_at[seat] = time.monotonic()
                self.supervisor.submit(seat, self._request([self._queue.popleft() for _ in range(size)]))
        self.supervisor.backend.flush()

    def _request(self, tasks: list[Task]) -> Request:
        message = RunTasks(self._version, self._job_size, tasks)
        traffic = Traffic([(0, self._job_size)], [], self._version)
        return Request(message, encode(message), self, traffic=lambda: traffic)

    def _keep(self, seat: Seat, request: Request, records: list[Any]) -> list[Task]:
        """Store the results. Gives the tasks that have none."""
        done = {record.number: record.result for record in records if type(record) is TaskDone}
        self._results.update(done)
        if done:
            self.supervisor.ledger.envs[seat.index].crashes_in_a_row = 0
        return [task for task in request.message.tasks if task.number not in done]

    # The supervisor's side

    def finished(self, seat: Seat, request: Request, records: list[Any]) -> None:
        left = self._keep(seat, request, records)
        self._queue.extendleft(reversed(left))
        if done := len(request.message.tasks) - len(left):
            self._seconds_per_task = max(1e-5, (time.monotonic() - self._sent_at[seat]) / done)

    def failed(self, seat: Seat, request: Request, records: list[Any], error: BaseException) -> None:
        left = self._keep(seat, request, records)
        if left and hasattr(error, "add_note"):
            error.add_note(f"(in task {left[0].number}, with seed {left[0].seed})")
        self._errors.append(error)

    def prepare(self, seat: Seat) -> list[Request]:
        return []

    def interrupted(self, seat: Seat, fault: Fault | None, records: list[Any]) -> dict[str, Any]:
        left = self._keep(seat, seat.work.popleft(), records) if seat.work else []
        if fault is None or not left or fault.phase not in (Phase.TASK, Phase.STEP, Phase.RESET):
            self._queue.extendleft(reversed(left))
            return {}
        crashed, *others = left
        self._queue.extendleft(reversed(others))
        first_seed = self._first_seeds.setdefault(crashed.number, crashed.seed)
        seed = self.supervisor.ledger.restart_seed(first_seed, crashed.number, crashed.restarts + 1)
        again = crashed._replace(seed=first_seed if seed is None else seed, restarts=crashed.restarts + 1)
        # It stays with this seat, whose count of crashes in a row is then the task's own.
        seat.work.append(self._request([again]))
        return {"task": crashed.number, "old_seeds": (crashed.seed,), "new_seeds": (again.seed,)}
