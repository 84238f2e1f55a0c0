"""Whether an environment's episode goes on after its worker's end, as one table and one owner.

    RUNNING ──► REPLAYING ──► RESUMED ──► RUNNING     a crash is undone
                    │            │
                    ▼            ▼
                TRUNCATED ──────────────► RUNNING     the learner sees the episode cut short, and a new one begins

    LOADING ──► RUNNING                               a checkpoint's episode goes on
       └──► LOADING_TRUNCATED ──► TRUNCATED           it cannot, and is cut short at the checkpoint's observation

A further crash leads from REPLAYING or RESUMED back to REPLAYING. These are the reasons for a truncation, by
the file that finds them. ``docs/resuming.md`` has their whole texts, and what the user can do about each.

    this file       "it crashed three times ...", "it crashed N times before it got back ...", "it has twice failed ..."
    journal.py      "its episode is longer than ...", "its episode's start was not recorded"
    recorder.py     "it had raised an exception ...", "the start of its episode could not be recorded ..."
    replay.py       "its replay differs ...", "its replay of N steps would take longer ..."
    resumer.py      "its worker had just been recycled", "an earlier crash had cut its episode short", and two that only
                    a report has: "its restart had not finished", "it crashed more than max_consecutive_restarts ..."

A pool has no ``Recovery``, since it runs a crashed task again from its start. See ``_pool/dispatcher.py``.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from safevec._replay.journal import Journal, NotRepeatableError
from safevec._replay.recording import Handover, Loaded, Recording, ReplayFailed
from safevec._supervisor.history import EnvHistory
from safevec._supervisor.policy import CRASHES_AT_ONE_STEP
from safevec._supervisor.workload import End
from safevec._transport.messages import Phase

_DIFFERENCES_TOLERATED = 2


class State(Enum):
    """Where an episode is in its recovery."""

    RUNNING = auto()  # There is nothing to recover from.
    REPLAYING = auto()  # A successor is to play the recording.
    RESUMED = auto()  # The replay matched, but the environment has not yet got past the request that crashed.
    TRUNCATED = auto()  # The episode is given up, and no new one has begun yet.
    LOADING = auto()  # A successor is to play a checkpoint's recording, and then to answer the load.
    LOADING_TRUNCATED = auto()


class Event(Enum):
    """What can happen to an episode."""

    INTERRUPTED = auto()  # Its worker has ended, and there is a recording to go on from.
    REPLAYED = auto()
    GOT_PAST = auto()
    GIVEN_UP = auto()
    NEW_EPISODE = auto()
    LOAD = auto()
    LOAD_ANSWERED = auto()


class Effect(Enum):
    """What is to be done on a transition."""

    FORGET_ATTEMPTS = auto()
    FORGET_EPISODE = auto()
    FORGET_CHECKPOINT = auto()
    WARN_OF_CHECKPOINT = auto()


_GOING_ON = (State.RUNNING, State.REPLAYING, State.RESUMED)
_GIVE_UP = (Effect.FORGET_EPISODE, Effect.FORGET_ATTEMPTS)
_ROWS: list[tuple[tuple[State, ...], Event, State, tuple[Effect, ...]]] = [
    # Each row has states, an event, the next state and the effects.
    (_GOING_ON, Event.INTERRUPTED, State.REPLAYING, ()),
    ((State.REPLAYING,), Event.REPLAYED, State.RESUMED, ()),
    ((State.RESUMED,), Event.GOT_PAST, State.RUNNING, (Effect.FORGET_ATTEMPTS,)),
    (_GOING_ON, Event.GIVEN_UP, State.TRUNCATED, _GIVE_UP),
    ((State.TRUNCATED,), Event.NEW_EPISODE, State.RUNNING, ()),
    (tuple(State), Event.LOAD, State.LOADING, (Effect.FORGET_ATTEMPTS,)),
    ((State.LOADING,), Event.GIVEN_UP, State.LOADING_TRUNCATED, (*_GIVE_UP, Effect.WARN_OF_CHECKPOINT)),
    ((State.LOADING,), Event.LOAD_ANSWERED, State.RUNNING, (Effect.FORGET_CHECKPOINT, Effect.FORGET_ATTEMPTS)),
    ((State.LOADING_TRUNCATED,), Event.LOAD_ANSWERED, State.TRUNCATED, (Effect.FORGET_CHECKPOINT,)),
]
TABLE = {(state, event): (then, effects) for states, event, then, effects in _ROWS for state in states}


def transition(state: State, event: Event) -> tuple[State, tuple[Effect, ...]]:
    """Return the next state and the effects. An event that the table lacks changes nothing."""
    return TABLE.get((state, event), (state, ()))


class _Attempt(NamedTuple):
    """A crash that the episode has not yet got past."""

    step: int
    was_running: bool  # If not, the worker died while idle, and this step is not to blame.


class _Checkpoint(NamedTuple):
    """A load that has not been answered yet."""

    loaded: Loaded
    ticket: int
    # If so, a crash had cut the episode before it was saved, and the next one starts from the saved seed.
    was_cut: bool


class Recovery:
    """The one owner of an environment's recovery.

    Reports, checkpoints and recordings read it, and only it writes it.
    """

    def __init__(
        self, history: EnvHistory, journal: Journal, most_attempts: int, warn_once: Callable[[str, str], None]
    ) -> None:
        self.state = State.RUNNING
        self.reason: str | None = None  # This says why the episode was last given up.
        self.not_carried: tuple[str, ...] = ()  # The latest replay could not bring these attributes back.
        self.attempts: list[_Attempt] = []
        self._env = history.index
        self._history = history
        self._journal = journal
        self._most_attempts = most_attempts
        self._warn_once = warn_once
        self._differences = 0
        self._to_play: Recording | None = None
        self._checkpoint: _Checkpoint | None = None
        self._origin: Any = None
        # This is the first request of an episode to change the settings, and the settings as they were before it.
        self._earlier_settings: tuple[int, list[bytes]] = (0, [])

    def _handle(self, event: Event, reason: str | None = None) -> None:
        before = self.state
        self.state, effects = transition(before, event)
        if event is Event.GIVEN_UP and self.state is not before:
            self.reason = reason
        for effect in effects:
            if effect is Effect.FORGET_ATTEMPTS:
                self.attempts = []
            elif effect is Effect.FORGET_EPISODE:
                self._to_play = None
                self._journal.forget(self._env)
            elif effect is Effect.FORGET_CHECKPOINT:
                self._checkpoint = None
            elif effect is Effect.WARN_OF_CHECKPOINT and self._checkpoint and not self._checkpoint.was_cut:
                self._warn_once(
                    f"loaded {self._env} {self._checkpoint.ticket}",
                    f"environment {self._env} cannot go on from the checkpoint, and its episode is truncated: "
                    f"{reason}.",
                )

    def _catch_up(self) -> None:
        """Read two events off the shared memory.

        No worker sends a message for them, since they are on the step path.
        """
        if self._checkpoint is not None and self._journal.has_answered(self._env, self._checkpoint.ticket):
            self._handle(Event.LOAD_ANSWERED)
        if self._journal.began_at(self._env):
            self._handle(Event.NEW_EPISODE)

    # Reading

    @property
    def goes_on(self) -> bool:
        """Whether the episode is to be resumed, or has been."""
        return self.state not in (State.TRUNCATED, State.LOADING_TRUNCATED)

    @property
    def is_loading(self) -> bool:
        """Whether a checkpoint is being loaded."""
        return self._checkpoint is not None

    @property
    def keeps_seed(self) -> bool:
        """Whether the successor gets the same seed."""
        return self.goes_on or (self._checkpoint is not None and self._checkpoint.was_cut)

    def was_cut(self) -> bool:
        """Return whether the episode has been given up, and no new one has begun."""
        self._catch_up()
        return not self.goes_on

    def recording(self) -> Recording:
        """Return the current episode, or raise ``NotRepeatableError`` with the reason."""
        if self.was_cut():
            raise NotRepeatableError(self.reason)
        changed_at, settings = self._earlier_settings
        if not 0 < self._journal.began_at(self._env) < changed_at:
            settings = list(self._history.kept.settings.values())
        return self._journal.recording(self._env, settings)._replace(origin=self._origin)

    def handover(self) -> Handover | None:
        """Return what the next process needs."""
        if self._to_play is None and self._checkpoint is None:
            return None
        return Handover(self._to_play, None if self._checkpoint is None else self._checkpoint.loaded)

    # Events

    def on_first_reset(self, origin: Any) -> None:
        """Keep what a successor needs to repeat the environment's first reset."""
        self._origin = origin

    def before_setting(self, request: int) -> None:
        """Keep the settings as they were at the episode's start, since the recording has this call among its events."""
        if self._earlier_settings[0] < self._journal.began_at(self._env):
            self._earlier_settings = request, list(self._history.kept.settings.values())

    def before_end(self) -> None:
        """Bring the state up to date, as far as the dead worker had answered."""
        self._journal.drop_unanswered(self._env)
        self._catch_up()

    def on_end(self, end: End, why_not: str | None) -> None:
        """Decide whether the episode goes on in the successor. ``why_not`` is given if the user does not want that."""
        try:
            if why_not is not None and not self.is_loading:
                raise NotRepeatableError(why_not)
            recording = self.recording()
            if self._differences >= _DIFFERENCES_TOLERATED and not self.is_loading:
                raise NotRepeatableError("it has twice failed to repeat, and is not tried again")
            self._count_attempt(end, recording)
        except NotRepeatableError as error:
            self._handle(Event.GIVEN_UP, str(error))
        else:
            self._to_play = recording
            self._handle(Event.INTERRUPTED)

    def _count_attempt(self, end: End, recording: Recording) -> None:
        fault = end.fault
        if fault is None or fault.phase in (Phase.START, Phase.BUILD) or self._env not in fault.suspects(end.envs):
            return
        step = end.death.progress.ticks if fault.phase is Phase.REPLAY else recording.steps + 1
        self.attempts.append(_Attempt(step, was_running=fault.local_index is not None))
        if self.attempts.count(_Attempt(step, was_running=True)) >= CRASHES_AT_ONE_STEP:
            where = "in its first reset" if recording.start is None else f"at step {step}"
            if recording.start is not None and fault.phase not in (Phase.STEP, Phase.REPLAY):
                where = f"during {fault.phase.name.lower()}, after step {step - 1}"
            raise NotRepeatableError(f"it crashed three times {where}")
        if len(self.attempts) > self._most_attempts:
            raise NotRepeatableError(f"it crashed {len(self.attempts)} times before it got back to that step")

    def on_replayed(self, not_carried: tuple[str, ...]) -> None:
        """Hear that the replay matched."""
        self.not_carried = not_carried
        self._handle(Event.REPLAYED)
        if not_carried and self.goes_on:
            names = ", ".join(not_carried)
            source = "the checkpoint" if self.is_loading else "before its crash"
            self._warn_once(
                f"not carried {names}",
                f"environment {self._env} goes on from {source}, but later numbers may differ, since this outlives a "
                f"reset and could not be carried over: {names}. Keep such state as plain data, draw it from a seeded "
                "generator, or set it anew in reset.",
            )

    def on_replay_failed(self, message: ReplayFailed) -> None:
        """Hear that the replay failed."""
        if message.differed and not self.is_loading:
            self._differences += 1
            if self._differences == _DIFFERENCES_TOLERATED:
                self._warn_once(
                    f"differs {self._env}",
                    f"environment {self._env} has twice failed to repeat its episode, so its crashes are truncations "
                    f"from now on: {message.why}. `safevec doctor ENV` checks whether an environment can be resumed.",
                )
        self._handle(Event.GIVEN_UP, message.why)

    def on_stable(self) -> None:
        """Hear that the environment has got past its crash."""
        self._handle(Event.GOT_PAST)

    def on_load(
        self, loaded: Loaded, recording: Recording | None, why_not: str | None, was_cut: bool, ticket: int
    ) -> None:
        """Go on from a checkpoint, with the requests after ``ticket``."""
        self._checkpoint = _Checkpoint(loaded, ticket, was_cut)
        self._earlier_settings = (0, [])
        self._handle(Event.LOAD)
        if recording is None:
            self._handle(Event.GIVEN_UP, why_not)
        else:
            self._origin = recording.origin
            self._journal.adopt(self._env, recording, ticket)
