"""Keeps a worker in every place, from the first start to the close. All waiting happens here."""

import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

from safevec._backends.interface import Backend, Link
from safevec._backends.local import LocalBackend
from safevec._errors import MisuseError, SafeVecError
from safevec._options import Options
from safevec._reports.report import name_envs
from safevec._reports.reporter import Reporter
from safevec._reports.stats import EnvStats, stats_of
from safevec._supervisor.blueprint import Blueprint, Factory
from safevec._supervisor.history import History
from safevec._supervisor.lives import Lives, OnEnd
from safevec._supervisor.packing import pack
from safevec._supervisor.states import Event, State
from safevec._system.interrupts import ending_on_interrupt, signals_held
from safevec._system.ordering import WEAK_ORDER, fence
from safevec._transport.codec import encode
from safevec._transport.messages import Description, Limit, Typed
from safevec._transport.requests import ATTENTION, Counters
from safevec._transport.spin import Spinner

_CLOSE_AFTER_INTERRUPT = 3.0
_TURN_PATIENCE = 0.05
_supervisors: weakref.WeakSet["Supervisor"] = weakref.WeakSet()


def _disown_all() -> None:
    """A fork shares the trainer's counters, and would take its answers."""
    for supervisor in _supervisors:
        if supervisor.usable:
            supervisor.usable = False
            supervisor.backend.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


def _connect(blueprint: Blueprint, options: Options) -> Backend:
    if options.backend == "local":
        return LocalBackend(blueprint.surroundings, blueprint.placement)
    from safevec._backends.ray_backend import RayBackend

    return RayBackend(blueprint.placement, options.plain())


class Supervisor:
    """It refers to ``options`` only weakly: a function in them may refer back to whoever owns it."""

    def __init__(
        self,
        factories: Sequence[Factory],
        options: Options,
        limits: Mapping[Limit, int | None] = {},
        on_end: OnEnd = lambda worker, fault: {},
    ) -> None:
        groups = pack(len(factories), options)
        blueprint = Blueprint(factories, groups, options, {Limit.STARTING: options.start_concurrency, **limits})
        self.reporter = Reporter(options.plain().crash_log, options.name)
        self.backend = _connect(blueprint, options)
        self.history = History(self.backend.requests.tallies, options, self.reporter)
        self.backend.share_arrays(blueprint.take_arrays())
        self.requests, self.groups = self.backend.requests, groups
        self._lives = Lives(blueprint, self.backend, options, self.reporter, self.history, on_end)
        self.step_bugs, self.call_bugs = self._lives.step_bugs, self._lives.call_bugs
        self.archive, self.env_names = self._lives.archive, list[str]()
        self.waited = 0.0  # seconds, for answers
        self.closed, self._closed_because, self._ended = False, "it is closed", False
        self._owner, self._next_check = os.getpid(), 0.0
        self._before_release: list[Callable[[], None]] = [self.history.release]
        # Workers that take turns would wait out each spin.
        self._spin = (
            Spinner().until if blueprint.spins and Limit.STEPPING not in blueprint.limits else lambda done: False
        )
        self.ring = self._ring_and_give_turns if Limit.STEPPING in blueprint.limits else self.backend.ring
        self.usable = True  # neither closed, nor in a fork
        _supervisors.add(self)

    def build(self) -> list[Description]:
        """Build every environment. The caller closes us if this fails."""
        lives = self._lives
        for worker in lives.workers:
            with signals_held():
                try:
                    lives.launch(worker)
                except OSError as error:
                    raise SafeVecError(
                        f"cannot start the worker of {name_envs(worker.envs)}: {error}. Raise the limit that was "
                        "reached (`ulimit -n`, `ulimit -u`), or pack environments with n_workers='auto'."
                    ) from error
        while not all(worker.state is State.READY for worker in lives.workers):
            self.attend(math.inf)
        with signals_held():
            lives.warn_of_settings()
            self.reporter.give_warnings()
        descriptions = [lives.descriptions.pop(index) for index in range(len(self.history.envs))]
        self.env_names = [each.name for each in descriptions]
        return descriptions

    def begin_serving(self, plan: Any) -> None:
        with signals_held():
            self._lives.set_plan(plan)
            self._lives.stock_spares()

    def require_open(self, action: str) -> None:
        if self.closed:
            raise MisuseError(f"cannot {action}: {self._closed_because}. Create new environments.")
        if not self.usable:
            raise MisuseError(
                f"cannot {action}: these environments belong to process {self._owner}, and this is a fork of it. "
                "Use them only there, and create others here."
            )

    # Waiting. Crashes, hangs and restarts are no other path: they are what ``attend`` finds once the spin has run out.

    def wait(self, counters: Counters, deadline: float = math.inf, at_most: int = 0, briefly: bool = False) -> bool:
        """Until no more than ``at_most`` cells are unanswered.

        False if the deadline came first or, with ``briefly``, if anything else happened first.
        """
        done = partial(counters.at_most_unanswered, at_most) if at_most else counters.all_answered
        began = monotonic()
        if not self._spin(done):
            while not done():
                left = deadline - monotonic()
                self.attend(left, counters, at_most)
                if (briefly or left <= 0) and not done():
                    return False
        if WEAK_ORDER:  # results are read after their answer
            fence()
        now = monotonic()
        self.waited += now - began
        # Whatever a worker said before it answered is heard before its answer is used.
        if self.requests.words[ATTENTION] or now >= self._next_check:
            self.attend(0)
        return True

    def _ring_and_give_turns(self, word: int, workers: int) -> None:
        """Or no worker would begin before the trainer waits."""
        self.backend.ring(word, workers)
        self.attend(_TURN_PATIENCE)

    def attend(self, seconds: float, counters: Counters | None = None, at_most: int = 0) -> None:
        """Sleep until something happens, at most ``seconds``, and deal with it."""
        lives = self._lives
        while lives.prompts and not self.closed:
            self._ask_user(*lives.prompts[0])
        with signals_held():
            self.requests.words[ATTENTION] = 0
            self._hear_events(max(0.0, min(seconds, self._next_check - monotonic())), counters, at_most)
            if monotonic() >= self._next_check:
                lives.check()
                self._next_check = monotonic() + lives.watchdog.interval
            if self.closed:
                return
            if lives.fatal is None:
                return self.reporter.give_warnings()
            self._next_check = 0.0  # so that we come here again, if a handler's exception gets in first
            self._closed_because = f"it was closed by a {type(lives.fatal).__name__}"
        fatal = lives.fatal
        self.close(quietly=True)
        raise fatal

    def _hear_events(self, seconds: float, counters: Counters | None, at_most: int) -> None:
        """A dead worker's objects go with this frame, inside the hold: their finalisers would swallow an interrupt."""
        events = self.backend.wait(seconds if counters is None or counters.set_alarm(at_most) else 0)
        if counters is not None:
            counters.clear_alarm()
        self._lives.clock.tick()
        for link, event in events:
            self._lives.hear(link, event)

    def _ask_user(self, link: Link, prompt: str) -> None:
        """For a worker's debugger. If this is interrupted, the next wait asks again."""
        *shown, prompt = prompt.split("\n")
        try:
            print(*shown, sep="\n", end="\n" * bool(shown), flush=True)
            line = input(prompt)
        except (EOFError, OSError, RuntimeError, ValueError):  # a batch job has nobody to ask
            line = "continue"
        with signals_held():
            self._lives.prompts.popleft()
            if any(worker.link is link for worker in self._lives.workers):
                link.send(encode(Typed(line)))

    # Single workers

    def stats(self) -> list[EnvStats]:
        self.require_open("read stats")
        with signals_held():
            memory = self.backend.memory([worker.link for worker in self._lives.workers])
        return stats_of(self.requests.tallies, self.groups, memory)

    def pids(self) -> list[int | None]:
        return [worker.link.progress().pid or None if worker.link else None for worker in self._lives.workers]

    def nodes(self) -> list[str | None]:
        return [worker.link.node if worker.link else None for worker in self._lives.workers]

    def is_ready(self, worker: int) -> bool:
        return self._lives.workers[worker].state is State.READY

    def dismiss(self, worker: int) -> None:
        """Replace it at once, with no report."""
        with signals_held():
            self._lives.tell(self._lives.workers[worker], Event.DISMISS)

    # Closing

    def before_release(self, callback: Callable[[], None]) -> None:
        """Have this called just before the shared memory goes."""
        self._before_release.append(callback)

    def close(self, seconds: float | None = None, *, quietly: bool = False) -> None:
        """End everything. Unless ``quietly``, an exception from an environment's ``close`` is then raised.

        If this is interrupted, it kills what is left. If even that is, the next call does.
        """
        if self._ended or os.getpid() != self._owner:  # a fork of the trainer owns no worker
            return
        lives = self._lives
        limits = [seconds, _CLOSE_AFTER_INTERRUPT if ending_on_interrupt() else None]
        try:
            with signals_held():
                self.closed, self.usable = True, False
                lives.stop_restarts()
                self.attend(0)  # a death that came before is a crash
                lives.close(min((limit for limit in limits if limit is not None), default=math.inf))
            while lives.any_alive():
                self.attend(math.inf)
        finally:
            with signals_held():
                self._end()
        bugs, lives.close_bugs = lives.close_bugs, []
        for number, error in enumerate(bug.error() for bug in bugs[not quietly :]):
            self.reporter.warn_once(f"bug {number}", f"an environment's close raised {error!r}, {error.__cause__}")
        self.reporter.give_warnings()
        if bugs and not quietly:
            raise bugs[0].error()

    def _end(self) -> None:
        if not self._ended:
            self.closed, self.usable, self._ended = True, False, True
            self._lives.let_go()
            self._lives.fatal = None  # its traceback would keep our owner alive
            try:
                for callback in self._before_release:
                    callback()
            finally:
                self.backend.close()
