"""Hands out tasks to workers as they come free, and runs again those that crash."""

import math
import pickle
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from safevec._options import Options
from safevec._reports.faults import Fault
from safevec._supervisor.blueprint import Factory
from safevec._supervisor.policy import CRASHES_AT_ONE_STEP
from safevec._supervisor.states import SECONDS, State
from safevec._supervisor.supervisor import Supervisor
from safevec._system.bell import EVERYONE, bit_of
from safevec._system.ordering import WEAK_ORDER, fence
from safevec._system.shared_file import Bytes
from safevec._transport.codec import UnreadableError, decode_reply
from safevec._transport.messages import Phase, Task
from safevec._transport.requests import CANCELLED, FIRST_READY, JOB, Operation
from safevec._vector.requester import overtaken

_HANDFUL_SECONDS = 0.01  # short tasks go out several at a time, so that the round trip does not dominate


@dataclass
class _Run:
    """All that one call of the pool knows. An abandoned one is dropped whole, so none of this needs repair."""

    queue: deque[Task] = field(default_factory=deque)
    handfuls: dict[int, tuple[list[Task], float]] = field(default_factory=dict)  # by worker, with when it went out
    retries: dict[int, Task] = field(default_factory=dict)  # by worker
    first_seeds: dict[int, int] = field(default_factory=dict)
    results: dict[int, Any] = field(default_factory=dict)


class TaskPool:
    def __init__(self, factories: Sequence[Factory], options: Options) -> None:
        self.supervisor = Supervisor(factories, options, on_end=self._worker_ended)
        self._requests, self._counters = self.supervisor.requests, self.supervisor.requests.calls
        self._workers = range(len(factories))
        self._run, self._resumes = _Run(), options.on_crash == "resume"
        self._seconds_per_task = _HANDFUL_SECONDS

    def run(self, job: list[Bytes], tasks: list[Task], on_progress: Callable[[int], Any] = int) -> list[Any]:
        """``job`` is an encoded ``Job``. Gives the results in order."""
        run = self._run = _Run(deque(tasks))
        try:
            self._settle()
            # No task is in flight now, so no worker can read a policy that is half written.
            self._requests.mailboxes.write(self._requests.job_box, job)
            self._requests.words[JOB] = self._requests.new_word()
            while len(run.results) < len(tasks):
                self._hand_out(run)
                if run.handfuls:
                    self.supervisor.wait(self._counters, at_most=len(run.handfuls) - 1, briefly=True)
                else:
                    self.supervisor.attend(math.inf)
                for worker in list(run.handfuls):
                    if self._counters.asked[worker] == self._counters.answered[worker]:
                        self._collect(run, worker)
                if self._run is not run:
                    raise overtaken()
                on_progress(len(run.results))
        except BaseException:
            if not self.supervisor.closed:
                self._cancel()
            raise
        finally:
            self._run = _Run() if self._run is run else self._run
        return [run.results[task.number] for task in tasks]

    def _cancel(self) -> None:
        self._requests.words[CANCELLED] = self._requests.new_word()
        self.supervisor.backend.ring(self._requests.new_word(), EVERYONE)

    def _settle(self) -> None:
        """Let the tasks of an abandoned call stop."""
        counters = self._counters
        if counters.unanswered():
            self._cancel()
        while not self.supervisor.wait(counters, time.monotonic() + SECONDS[State.FINISHING]):
            for worker in (counters.asked != counters.answered).nonzero()[0].tolist():
                self.supervisor.dismiss(worker)  # its task never steps, so it cannot be told
        self.supervisor.call_bugs.clear()

    def _hand_out(self, run: _Run) -> None:
        requests = self._requests
        for worker in self._workers:
            # A worker that is still starting gets nothing, which another could be running meanwhile.
            if (
                worker in run.handfuls
                or not (run.queue or worker in run.retries)
                or not self.supervisor.is_ready(worker)
            ):
                continue
            share = len(run.queue) // (2 * len(self._workers))
            size = max(1, min(share, int(_HANDFUL_SECONDS / self._seconds_per_task)))
            tasks = [run.retries.pop(worker)] if worker in run.retries else [run.queue.popleft() for _ in range(size)]
            run.handfuls[worker] = tasks, time.monotonic()
            requests.put_call(worker, [pickle.dumps(tasks, 5)])
            word = requests.new_word() | Operation.CALL | FIRST_READY
            if self._run is not run:
                raise overtaken()
            self._counters.asked[worker] = word
            self.supervisor.backend.ring(word, bit_of(worker))

    def _collect(self, run: _Run, worker: int) -> None:
        tasks, sent_at = run.handfuls.pop(worker)
        left = self._keep_results(run, worker, tasks)
        if (bug := self.supervisor.call_bugs.get(worker)) is not None:
            error = bug.error()
            if left and hasattr(error, "add_note"):
                error.add_note(f"(in task {left[0].number}, with seed {left[0].seed})")
            raise error
        run.queue.extendleft(reversed(left))
        if done := len(tasks) - len(left):
            self._seconds_per_task = max(1e-5, (time.monotonic() - sent_at) / done)

    def _keep_results(self, run: _Run, worker: int, tasks: list[Task]) -> list[Task]:
        """Gives the tasks that have none."""
        if WEAK_ORDER:
            fence()
        run.results.update(decode_reply(self._requests.mailboxes.read(self._requests.reply_box(worker)), worker))
        return [task for task in tasks if task.number not in run.results]

    def _worker_ended(self, worker: int, fault: Fault | None) -> dict[str, Any]:
        """Take back what it left unanswered. A task that crashed runs again: resumed, or with a derived seed."""
        counters, run = self._counters, self._run
        if counters.asked[worker] == counters.answered[worker]:
            return {}
        counters.answered[worker] = counters.asked[worker]
        left = tasks = run.handfuls.pop(worker, ([], 0.0))[0]
        with suppress(UnreadableError):  # the task will run again, and then say so
            left = self._keep_results(run, worker, tasks) if tasks else []
        if fault is None or not left or fault.phase not in (Phase.TASK, Phase.STEP, Phase.RESET):
            run.queue.extendleft(reversed(left))
            return {}
        crashed, *others = left
        run.queue.extendleft(reversed(others))
        first_seed = run.first_seeds.setdefault(crashed.number, crashed.seed)
        seed = self.supervisor.history.restart_seed(first_seed, crashed.number, crashed.restarts + 1)
        earlier = crashed.restarts % CRASHES_AT_ONE_STEP if self._resumes else 0  # with this seed
        resumed = self._resumes and earlier + 1 < CRASHES_AT_ONE_STEP
        seed = crashed.seed if resumed else first_seed if seed is None else seed
        again = crashed._replace(seed=seed, restarts=crashed.restarts + 1)
        run.retries[worker] = again  # it stays with this worker, whose count of crashes in a row is then its own
        return {
            **{"task": crashed.number, "old_seeds": (crashed.seed,), "new_seeds": (again.seed,), "repeat": earlier > 0},
            "resumed": resumed,
            "why_not_resumed": "it crashed three times with this seed" if self._resumes and not resumed else None,
        }
