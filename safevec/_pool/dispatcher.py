"""Hands a pool's tasks to workers as they come free, and runs again those that crash."""

import itertools
import math
import pickle
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safevec._errors import MisuseError
from safevec._options import Options
from safevec._pool.results import TaskFailure
from safevec._pool.tasks import Task
from safevec._reports.faults import Bug
from safevec._reports.report import CrashLoopError, CrashReport
from safevec._supervisor.blueprint import Factory
from safevec._supervisor.engine import Engine
from safevec._supervisor.policy import CRASHES_AT_ONE_STEP
from safevec._supervisor.states import SECONDS, State
from safevec._supervisor.supervisor import Supervisor
from safevec._supervisor.workload import Aftermath, End, Workload
from safevec._system.memory.bell import EVERYONE, bit_of
from safevec._system.memory.ordering import WEAK_ORDER, fence
from safevec._system.memory.shared_file import Bytes
from safevec._transport.codec import UnreadableError, decode_reply
from safevec._transport.messages import Phase
from safevec._transport.requests import CALL, CANCELLED, FIRST_READY, JOB
from safevec._vector.requester import NO_TICKET, Requester

_CHUNK_SECONDS = 0.01  # Short tasks go out several at a time, so that the round trip does not dominate.
_CHUNKS_AHEAD = 16  # Each worker may be so many chunks ahead of a caller that is slow to take its results.
_IN_A_TASK = (Phase.TASK, Phase.STEP, Phase.RESET)


class PoolEngine(Engine):
    """When its constructor returns, every worker has built its environment and waits for tasks."""

    def __init__(self, factories: Sequence[Factory], options: Options) -> None:
        super().__init__(factories, options, {}, for_pool=True)
        with self.closing_on_error():
            self.description = self.supervisor.build(Workload())[0]
            self.dispatcher = Dispatcher(self.supervisor, options)
            self.supervisor.before_release(self.dispatcher.keep_last_results)
            self.supervisor.serve(self.dispatcher)


class _Chunk(NamedTuple):
    """The tasks that one worker has been given."""

    tasks: list[Task]
    sent_at: float


@dataclass
class _Run:
    """All that one call of the pool knows. An abandoned run is dropped whole, so none of this needs repair."""

    upcoming: Iterator[Task] = field(default_factory=lambda: iter(()))
    returns_errors: bool = False
    queue: deque[Task] = field(default_factory=deque)
    chunks: dict[int, _Chunk] = field(default_factory=dict)  # These go by worker.
    retries: dict[int, Task] = field(default_factory=dict)  # These go by worker.
    finished: deque[tuple[int, Any]] = field(default_factory=deque)  # The caller has not yet been given these.
    first_seeds: dict[int, int] = field(default_factory=dict)  # These are of tasks that have crashed.
    reports: dict[int, list[int]] = field(default_factory=dict)  # This has the numbers of such a task's reports.


class Dispatcher(Requester, Workload):
    """The workload of a pool."""

    def __init__(self, supervisor: Supervisor, options: Options) -> None:
        super().__init__(supervisor, supervisor.requests.calls, supervisor.call_bugs, journal=None)
        self._requests = supervisor.requests
        self._reporter = supervisor.reporter
        self._history = supervisor.history
        self._workers = range(len(supervisor.groups))
        self._resumes = options.on_crash == "resume"
        self._most_restarts = options.max_consecutive_restarts
        self._run = _Run()
        self._seconds_per_task = _CHUNK_SECONDS

    def run(self, job: list[Bytes], tasks: Iterator[Task], returns_errors: bool) -> Iterator[tuple[int, Any]]:
        """Yield each task's number and result as it comes. ``job`` is an encoded ``Job``."""
        ticket = self._new_number()
        run = _Run(tasks, returns_errors)
        try:
            self.current = ticket
            self._run = run
            self._begin_job(job)
            while self._advance(ticket, run):
                if run.finished:
                    yield run.finished.popleft()
        except CrashLoopError:
            yield from run.finished
            raise
        finally:
            if self.current == ticket:  # Otherwise a later call has the workers.
                self.current = NO_TICKET
                self._run = _Run()
                if run.chunks and self._supervisor.usable:
                    self._cancel()

    def _begin_job(self, job: list[Bytes]) -> None:
        """Let the tasks of an abandoned call stop, so that no worker can read a policy that is half written."""
        self._supervisor.require_open("run tasks")
        if not self._is_free():
            self._cancel()
        while not self._become_free(time.monotonic() + SECONDS[State.FINISHING]):
            for worker in filter(self._counters.is_in_flight, self._workers):
                self._supervisor.dismiss(worker)  # Its task never steps, and so never learns that it is cancelled.
        self._bugs.clear()
        self._requests.mailboxes.write(self._requests.job_mailbox, job)
        self._requests.control[JOB] = self._new_number()

    def _cancel(self) -> None:
        self._requests.control[CANCELLED] = self._new_number()
        self._ring(self._new_number(), EVERYONE)

    def _advance(self, ticket: int, run: _Run) -> bool:
        """Collect answers and hand out tasks, waiting only if there is no result to give. Return False at the end."""
        self._supervisor.require_open("run tasks")
        self._require_current(ticket)
        self._hand_out(ticket, run)
        if not (run.finished or run.chunks or run.retries or run.queue):
            return False
        if run.chunks:
            deadline = -math.inf if run.finished else math.inf
            if not run.finished or self._supervisor.has_news() or self._counters.unanswered() < len(run.chunks):
                self._supervisor.wait(self._counters, deadline, at_most=len(run.chunks) - 1, briefly=True)
        elif not run.finished:
            self._supervisor.poll(math.inf)  # Every worker is restarting.
        self._require_current(ticket)
        answered = [worker for worker in run.chunks if not self._counters.is_in_flight(worker)]
        if answered and self._supervisor.has_news():  # An exception must be heard before its answer is used.
            self._supervisor.poll(0)
        for worker in answered:
            if worker in run.chunks:
                self._collect(run, worker)
        self._require_current(ticket)
        self._hand_out(ticket, run)  # The workers then go on while the caller handles a result.
        return True

    def _require_current(self, ticket: int) -> None:
        if self.current != ticket:
            raise MisuseError(
                "the pool was used in the middle of this call, by the loop over its results, a signal handler or "
                "another thread, so its remaining tasks are cancelled. Let one call finish before the next."
            )

    def _hand_out(self, ticket: int, run: _Run) -> None:
        most = max(1, int(_CHUNK_SECONDS / self._seconds_per_task))
        if len(run.finished) > _CHUNKS_AHEAD * most * len(self._workers):
            return
        for worker in self._workers:
            if worker in run.chunks:
                continue
            # A chunk is no larger than half a fair share of what is left, so that the workers finish together.
            run.queue.extend(itertools.islice(run.upcoming, max(0, 2 * most * len(self._workers) - len(run.queue))))
            # A worker that is still starting gets nothing that another could be running meanwhile.
            if not self._supervisor.is_ready(worker) or not (run.queue or worker in run.retries):
                continue
            size = max(1, min(most, len(run.queue) // (2 * len(self._workers))))
            tasks = [run.retries.pop(worker)] if worker in run.retries else [run.queue.popleft() for _ in range(size)]
            run.chunks[worker] = _Chunk(tasks, time.monotonic())
            self._requests.put_call(worker, [pickle.dumps(tasks, 5)])
            number = self._new_number()
            self._ask(ticket, worker, number, number | CALL | FIRST_READY, None, bit_of(worker))

    def _collect(self, run: _Run, worker: int) -> None:
        chunk = run.chunks.pop(worker)
        left = self._keep_results(run, worker, chunk.tasks)
        if done := len(chunk.tasks) - len(left):
            self._seconds_per_task = max(1e-5, (time.monotonic() - chunk.sent_at) / done)
        if (bug := self._bugs.pop(worker, None)) is not None:
            self._on_exception(run, bug, left.pop(0) if left else None)
        run.queue.extendleft(reversed(left))

    def _on_exception(self, run: _Run, bug: Bug, task: Task | None) -> None:
        if task is None:
            raise bug.error()
        fails_all_tasks = bug.failure.phase is Phase.BUILD  # An example is a policy that cannot be loaded.
        if fails_all_tasks or not run.returns_errors:
            raise _error_in_task(bug, task)
        self._fail(run, task, _error_in_task(bug, task))

    def _fail(self, run: _Run, task: Task, error: BaseException) -> None:
        run.first_seeds.pop(task.number, None)
        reports = tuple(self._reporter.crashes[number] for number in run.reports.pop(task.number, ()))
        run.finished.append((task.number, TaskFailure(task.number, error, reports)))

    def _keep_results(self, run: _Run, worker: int, tasks: list[Task]) -> list[Task]:
        """Take the results from a worker's reply, and return the tasks that have none.

        It works through them in order.
        """
        if WEAK_ORDER:
            fence()
        results = decode_reply(self._requests.mailboxes.read(self._requests.reply_mailbox(worker)), worker)
        run.finished.extend(map(tuple, results))
        return tasks[len(results) :]

    def keep_last_results(self) -> None:
        """Take what the workers have finished, just before a crash loop's close takes the mailboxes away."""
        for worker, chunk in self._run.chunks.items():
            with suppress(UnreadableError):
                self._keep_results(self._run, worker, chunk.tasks)

    def on_end(self, end: End) -> Aftermath:
        """Take back the tasks that a process left unfinished. One that crashed is tried again, or fails."""
        run = self._run
        aftermath = Aftermath(is_recycle=end.fault is None)
        if not self._counters.is_in_flight(end.worker):
            return aftermath
        self._counters.drop_request(end.worker)
        self._bugs.pop(end.worker, None)  # Its task runs again, and raises it again.
        left = run.chunks.pop(end.worker).tasks if end.worker in run.chunks else []
        with suppress(UnreadableError):  # The task will run again, and then say so.
            left = self._keep_results(run, end.worker, left) if left else []
        if left and end.fault is not None and end.fault.phase in _IN_A_TASK:
            aftermath = self._after_crash_of(run, end.worker, left.pop(0))
        run.queue.extendleft(reversed(left))
        return aftermath

    def _after_crash_of(self, run: _Run, worker: int, task: Task) -> Aftermath:
        crashes = task.restarts + 1
        tries_with_this_seed = task.restarts % CRASHES_AT_ONE_STEP + 1 if self._resumes else 1
        gives_up = run.returns_errors and crashes > self._most_restarts
        resumes = self._resumes and not gives_up and (task.keeps_seed or tries_with_this_seed < CRASHES_AT_ONE_STEP)
        seed = task.seed if resumes or task.keeps_seed else self._next_seed(run, task)
        why_not = "it crashed too often" if gives_up else "it crashed three times with this seed"
        self._reporter.amend(
            worker,
            task=task.number,
            old_seeds=(task.seed,),
            resumed=resumes,
            why_not_resumed=why_not if self._resumes and not resumes else None,
        )
        run.reports.setdefault(task.number, []).append(len(self._reporter.crashes) - 1)
        if gives_up:
            self._fail(run, task, _too_many_crashes(crashes, self._most_restarts, self._reporter.crashes[-1]))
        else:
            # It stays with this worker, whose count of crashes in a row is then the task's own.
            run.retries[worker] = task._replace(seed=seed, restarts=crashes)
        # Where a failure costs only its task, its crashes must not add up to a crash loop of the worker's.
        is_repeat = run.returns_errors or (tries_with_this_seed > 1 and not task.keeps_seed)
        return Aftermath(is_recycle=False, is_repeat=is_repeat, new_seeds=(seed,))

    def _next_seed(self, run: _Run, task: Task) -> int:
        first_seed = run.first_seeds.setdefault(task.number, task.seed)
        seed = self._history.restart_seed(first_seed, task.number, task.restarts + 1)
        return first_seed if seed is None else seed


def _too_many_crashes(crashes: int, limit: int, report: CrashReport) -> CrashLoopError:
    times = "one crash" if crashes == 1 else f"{crashes} crashes"
    return CrashLoopError(f"giving up after {times} (max_consecutive_restarts={limit}):\n{report}", report)


def _error_in_task(bug: Bug, task: Task) -> BaseException:
    """Return the exception that the task raised, with a note that says which task it was."""
    error = bug.error()
    if hasattr(error, "add_note"):
        error.add_note(f"(in task {task.number}, with seed {task.seed})")
    return error
