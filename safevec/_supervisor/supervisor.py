"""Keeps every worker running, from the first start to the close. All of the trainer's waiting happens here.

A crash is no separate path. The trainer waits for an answer; when that is slow to come, ``poll`` finds the death and
has the worker replaced; the successor then answers the same request, and the wait ends as usual.
"""

import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic

import numpy as np

from safevec._backends.interface import Backend, Link
from safevec._backends.local import LocalBackend
from safevec._errors import MisuseError, SafeVecError
from safevec._options import Options
from safevec._reports.report import name_envs
from safevec._reports.reporter import Reporter
from safevec._reports.stats import EnvStats, stats_of
from safevec._supervisor.blueprint import Blueprint, Factory
from safevec._supervisor.history import History
from safevec._supervisor.manager import WorkerManager
from safevec._supervisor.packing import pack
from safevec._supervisor.states import Event, State
from safevec._supervisor.workload import Workload
from safevec._system.interrupts import ending_on_interrupt, signals_held
from safevec._system.memory.ordering import WEAK_ORDER, fence
from safevec._transport.codec import encode
from safevec._transport.messages import Description, Limit, StepPlan, Typed
from safevec._transport.requests import ATTENTION, Counters
from safevec._transport.spin import Spinner, never_spin

_CLOSE_AFTER_INTERRUPT = 3.0  # A user who has pressed Ctrl-C does not wait for a slow close.
_TURN_PATIENCE = 0.05
_supervisors: weakref.WeakSet["Supervisor"] = weakref.WeakSet()


def _disown_all() -> None:
    """Make a fork of the trainer unable to use the workers. It shares the counters, and would take the answers."""
    for supervisor in _supervisors:
        if supervisor.usable:
            supervisor.usable = False
            supervisor.backend.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


def _connect(blueprint: Blueprint, options: Options) -> Backend:
    if options.backend == "local":
        return LocalBackend(blueprint.surroundings, blueprint.placement)
    from safevec._backends.ray.backend import RayBackend

    return RayBackend(blueprint.placement, options.plain())


class Supervisor:
    """Is used in three steps: ``build`` the environments, ``serve`` a workload, and ``close``.

    It keeps no strong reference to ``options`` or ``factories``. A function among them may refer back to the user's
    environments, which would then never be collected, and so never closed.
    """

    def __init__(
        self, factories: Sequence[Factory], options: Options, limits: Mapping[Limit, int | None], for_pool: bool
    ) -> None:
        self.groups = pack(len(factories), options)
        limits = {Limit.STARTING: options.start_concurrency, **limits}
        self.blueprint = Blueprint(factories, self.groups, options, limits, for_pool)
        self.reporter = Reporter(options.plain().crash_log, options.name)
        self.backend = _connect(self.blueprint, options)
        self.backend.share_arrays(self.blueprint.take_arrays())
        self.requests = self.backend.requests
        self.history = History(self.requests.tallies, options, self.reporter)
        self._manager = WorkerManager(self.blueprint, self.backend, options, self.reporter, self.history)
        self.step_bugs = self._manager.step_bugs
        self.call_bugs = self._manager.call_bugs
        self.waited = 0.0  # The trainer has waited so many seconds for answers.
        self.closed = False
        self.usable = True  # It is neither closed, nor in a fork.
        self._closed_because = "it is closed"
        self._fix_when_closed = "Create a new pool." if for_pool else "Create new environments."
        self._has_ended = False
        self._owner_pid = os.getpid()
        self._next_check = 0.0
        self._before_release: list[Callable[[], None]] = [self.history.release]
        takes_turns = Limit.STEPPING in self.blueprint.limits  # Such workers would have to wait out each spin.
        self._spin = Spinner().until if self.blueprint.spins and not takes_turns else never_spin
        self.ring = self._ring_and_give_turns if takes_turns else self.backend.ring
        _supervisors.add(self)

    def build(self, workload: Workload) -> list[Description]:
        """Start the workers, wait until they have built every environment, and return the descriptions."""
        self._manager.assign(workload)
        for worker in self._manager.workers:
            with signals_held():
                try:
                    self._manager.launch(worker)
                except OSError as error:
                    raise SafeVecError(
                        f"cannot start the worker of {name_envs(worker.envs)}: {error}. Raise the limit that was "
                        "reached (`ulimit -n`, `ulimit -u`), or pack environments with n_workers='auto'."
                    ) from error
        self.wait_until_ready()
        with signals_held():
            self._manager.warn_of_lost_settings()
            self.reporter.give_warnings()
        return [self._manager.descriptions.pop(index) for index in range(len(self.history.envs))]

    def serve(self, workload: Workload, plan: StepPlan | None = None) -> None:
        """Set the built workers to work."""
        with signals_held():
            self._manager.assign(workload, plan)
            self._manager.stock_spares()

    def require_open(self, action: str) -> None:
        """Raise an error that names ``action``, unless the workers can be used."""
        if self.closed:
            raise MisuseError(f"cannot {action}: {self._closed_because}. {self._fix_when_closed}")
        if not self.usable:
            raise MisuseError(
                f"cannot {action}: these environments belong to process {self._owner_pid}, and this is a fork of it. "
                "Use them only there, and create others here."
            )

    # Waiting

    def wait(self, counters: Counters, deadline: float = math.inf, at_most: int = 0, briefly: bool = False) -> bool:
        """Wait until no more than ``at_most`` requests are unanswered.

        Return False if the deadline came first or, with ``briefly``, if anything else happened first.
        """
        is_done = partial(counters.at_most_unanswered, at_most) if at_most else counters.all_answered
        began = monotonic()
        if not self._spin(is_done):
            while not is_done():
                seconds_left = deadline - monotonic()
                self.poll(seconds_left, counters, at_most)
                if (briefly or seconds_left <= 0) and not is_done():
                    self.waited += monotonic() - began
                    return False
        if WEAK_ORDER:  # Results must be read after their answer.
            fence()
        now = monotonic()
        self.waited += now - began
        # Whatever a worker said before it answered, such as an exception, is heard before its answer is used.
        if self.requests.control[ATTENTION] or now >= self._next_check:
            self.poll(0)
        return True

    def has_news(self) -> bool:
        """Return whether ``poll`` has something to do, so that a caller who must not wait can ask cheaply."""
        return bool(self.requests.control[ATTENTION]) or monotonic() >= self._next_check

    def wait_until_ready(self) -> None:
        """Wait until no worker is starting or ending."""
        while not self._manager.all_ready():
            self.poll(math.inf)

    def _ring_and_give_turns(self, number: int, workers: int) -> None:
        """Hand out the first turns at once, or no worker would begin before the trainer waits."""
        self.backend.ring(number, workers)
        self.poll(_TURN_PATIENCE)

    def poll(self, seconds: float, counters: Counters | None = None, at_most: int = 0) -> None:
        """Sleep until something happens, for ``seconds`` at most, and deal with it.

        With ``counters``, the sleep also ends once no more than ``at_most`` of their requests are unanswered.
        """
        manager = self._manager
        while manager.prompts and not self.closed:
            self._ask_user(*manager.prompts[0])
        with signals_held():
            self.requests.control[ATTENTION] = 0
            self._handle_events(max(0.0, min(seconds, self._next_check - monotonic())), counters, at_most)
            if monotonic() >= self._next_check:
                manager.check()
                self._next_check = monotonic() + manager.check_interval
            self.reporter.update_log()
            if self.closed:
                return
            if manager.fatal is None:
                self.reporter.give_warnings()
                return
            self._next_check = 0.0  # Then we come here again, if a signal handler's exception gets in before the close.
            self._closed_because = f"it was closed by a {type(manager.fatal).__name__}"
        fatal = manager.fatal
        self.close(quietly=True)
        raise fatal

    def _handle_events(self, seconds: float, counters: Counters | None, at_most: int) -> None:
        """This has a frame of its own so that a dead worker's objects are freed while signals are still held.

        Their finalisers would otherwise swallow an interrupt.
        """
        must_sleep = counters is None or counters.set_alarm(at_most)
        events = self.backend.wait(seconds if must_sleep else 0)
        if counters is not None:
            counters.clear_alarm()
        self._manager.on_events(events)

    def _ask_user(self, link: Link, text: str) -> None:
        """Pass on a prompt of a worker's debugger. If this is interrupted, the next wait asks again."""
        *shown, prompt = text.split("\n")
        try:
            if shown:
                print("\n".join(shown), flush=True)
            line = input(prompt)
        except (EOFError, OSError, RuntimeError, ValueError):  # A batch job has nobody to ask.
            line = "continue"
        with signals_held():
            self._manager.prompts.popleft()
            if any(worker.link is link for worker in self._manager.workers):
                link.send(encode(Typed(line)))

    # Single workers

    def stats(self) -> list[EnvStats]:
        """Return each environment's figures."""
        self.require_open("read stats")
        with signals_held():
            links = [worker.link for worker in self._manager.workers]
            memory = self.backend.memory(links)
            progress = [None if link is None else link.progress() for link in links]
        return stats_of(self.requests, self.groups, memory, progress)

    def tallies(self) -> np.ndarray:
        """Return every environment's running totals, which can be read even after the close."""
        return self.history.totals

    def pids(self) -> list[int | None]:
        """Return the id of each worker's process, or None while it has none."""
        return [worker.link.progress().pid or None if worker.link else None for worker in self._manager.workers]

    def nodes(self) -> list[str | None]:
        """Return each worker's node on Ray."""
        return [worker.link.node if worker.link else None for worker in self._manager.workers]

    def is_ready(self, worker: int) -> bool:
        """Return whether this worker has a process that has built its environments."""
        return self._manager.workers[worker].state is State.READY

    def dismiss(self, worker: int) -> None:
        """Replace a worker at once, with no report."""
        with signals_held():
            self._manager.dispatch(self._manager.workers[worker], Event.DISMISS)

    def use_hash_seed(self, hash_seed: str) -> None:
        """Start every later process with this seed for the hashes of strings, unless the user has set one."""
        if self.blueprint.adopt_hash_seed(hash_seed):
            self._manager.dismiss_spares()

    # Closing

    def before_release(self, callback: Callable[[], None]) -> None:
        """Have this called just before the shared memory goes."""
        self._before_release.append(callback)

    def close(self, seconds: float | None = None, *, quietly: bool = False) -> None:
        """End everything. Unless ``quietly``, an exception from an environment's ``close`` is then raised.

        If this is interrupted, it kills what is left. If even that is interrupted, the next call does.
        """
        if self._has_ended or os.getpid() != self._owner_pid:  # A fork of the trainer owns no worker.
            return
        seconds = math.inf if seconds is None else seconds
        if ending_on_interrupt():
            seconds = min(seconds, _CLOSE_AFTER_INTERRUPT)
        try:
            with signals_held():
                self._mark_closed()
                self._manager.stop_restarts()
                self.poll(0)  # A death that came before the close is reported as a crash.
                self._manager.close(seconds)
            while self._manager.any_alive():
                self.poll(math.inf)
        finally:
            with signals_held():
                self._release()
        self._raise_close_bugs(quietly)

    def _mark_closed(self) -> None:
        self.closed = True
        self.usable = False

    def _release(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        self._mark_closed()
        self._manager.let_go()
        try:
            for callback in self._before_release:
                callback()
        finally:
            self.backend.close()

    def _raise_close_bugs(self, quietly: bool) -> None:
        """Raise the first exception from an environment's ``close``, and warn of the others."""
        bugs = list(self._manager.close_bugs)
        self._manager.close_bugs.clear()
        raised = None if quietly or not bugs else bugs.pop(0)
        for number, bug in enumerate(bugs):
            error = bug.error()
            self.reporter.warn_once(f"bug {number}", f"an environment's close raised {error!r}, {error.__cause__}")
        self.reporter.give_warnings()
        if raised is not None:
            raise raised.error()
