"""A worker's life, as one table from state and event to state and effects. Nothing here acts or tells the time.

    WAITING ─► STARTING ─► BUILDING ─► READY ─► FINISHING ─► CLOSING ─► TIDYING ─► EXITING ─► TERMINATED ─► KILLED
       ▲           └───────────┴─────────┼──── an exception ─► FAILING ───────────────┘                       ▲
       │                                 └──── a hang ───────► ABORTED ─► RELEASING ──────────────────────────┘
       └─ DEAD ◄─ from any of them, when the process is gone

Whether a ready worker is busy is no state of its own: the counters say that.
"""

from enum import Enum, auto


class State(Enum):
    """Where a worker's process is in its life."""

    WAITING = auto()  # It has no process, and waits for its time to start.
    STARTING = auto()  # A spare stays in this state.
    BUILDING = auto()
    READY = auto()
    FINISHING = auto()  # It was asked to close, and is still busy with a request.
    CLOSING = auto()  # Its environments are closing, for good or to be recycled.
    FAILING = auto()  # Its environments are closing, after an exception that is a crash.
    TIDYING = auto()  # Its environments have closed. Python waits for their threads, and runs their exit handlers.
    EXITING = auto()
    ABORTED = auto()  # It hung, and is to record its stack and leave.
    RELEASING = auto()  # It hung in Python code, has got out of that, and is closing its environments.
    TERMINATED = auto()
    KILLED = auto()
    DEAD = auto()


class Event(Enum):
    """What can happen to a worker."""

    # From the supervisor.
    RESTART = auto()
    LAUNCHED = auto()
    HUNG = auto()
    CLOSE = auto()
    CLOSE_WHILE_BUSY = auto()
    DISMISS = auto()  # End it at once, and call that no crash.
    LET_GO = auto()  # Its process now belongs to a worker, if it was a spare, or to the back end at the very end.
    # From the process.
    BUILD_BEGAN = auto()
    BUILT = auto()
    RAISED = auto()  # It has raised an exception that is a crash.
    RETIRED = auto()
    CLOSE_BEGAN = auto()
    CLOSED = auto()
    TIDIED = auto()
    DIED = auto()
    # From the clock: the state's time is up.
    DUE = auto()


class Effect(Enum):
    """What is to be done on a transition. ``Worker`` signals the process, and ``WorkerManager`` does the rest."""

    LAUNCH = auto()
    ASK_TO_CLOSE = auto()
    HURRY = auto()  # It is ending already, and now has no more time than the close allows.
    WARN_OF_SLOW_CLOSE = auto()
    WARN_OF_SLOW_EXIT = auto()
    ABORT = auto()
    TERMINATE = auto()
    KILL = auto()
    BLAME = auto()  # The event's fault is a crash, and the reason for this end.
    BLAME_CLOSE = auto()  # The fault is reported, but the worker was ending anyway.
    REAP = auto()  # Report the end, plan the successor, and release the process.


Transition = tuple[State, tuple[Effect, ...]]
RUNNING = (State.STARTING, State.BUILDING, State.READY)
_ASKED_TO_CLOSE = (State.FINISHING, State.CLOSING)
_ENDING = (State.FAILING, State.TIDYING, State.EXITING, State.ABORTED, State.RELEASING, State.TERMINATED, State.KILLED)
_CLOSES = (Event.CLOSE, Event.CLOSE_WHILE_BUSY)

_ROWS: list[tuple[tuple[State, ...], tuple[Event, ...], State | None, tuple[Effect, ...]]] = [
    # Each row has states, events, the next state (or None to stay), and the effects.
    ((State.DEAD,), (Event.RESTART,), State.WAITING, ()),
    ((State.WAITING,), (Event.DUE,), None, (Effect.LAUNCH,)),
    ((State.WAITING,), (Event.LAUNCHED,), State.STARTING, ()),
    ((State.WAITING,), _CLOSES, State.DEAD, ()),
    ((State.STARTING,), (Event.BUILD_BEGAN,), State.BUILDING, ()),
    ((State.BUILDING,), (Event.BUILT,), State.READY, ()),
    # Crashes.
    ((State.WAITING, *RUNNING), (Event.DIED,), State.DEAD, (Effect.BLAME, Effect.REAP)),
    ((*RUNNING, State.FINISHING), (Event.RAISED,), State.FAILING, (Effect.BLAME, Effect.ASK_TO_CLOSE)),
    (RUNNING, (Event.HUNG,), State.ABORTED, (Effect.BLAME, Effect.ABORT)),
    # Ends that are no crash.
    (RUNNING, (Event.DISMISS,), State.KILLED, (Effect.KILL,)),
    ((State.STARTING,), _CLOSES, State.KILLED, (Effect.KILL,)),
    ((State.BUILDING, State.READY), (Event.CLOSE_WHILE_BUSY,), State.FINISHING, (Effect.ASK_TO_CLOSE,)),
    ((State.BUILDING,), (Event.CLOSE,), State.FINISHING, (Effect.ASK_TO_CLOSE,)),
    ((State.READY,), (Event.CLOSE,), State.CLOSING, (Effect.ASK_TO_CLOSE,)),
    ((State.BUILDING, State.READY), (Event.RETIRED,), State.CLOSING, ()),
    ((State.FINISHING,), (Event.CLOSE_BEGAN,), State.CLOSING, ()),
    ((*_ASKED_TO_CLOSE, *_ENDING), _CLOSES, None, (Effect.HURRY,)),
    # A process that does not end in time is terminated, and then killed.
    ((State.CLOSING,), (Event.CLOSED,), State.TIDYING, (Effect.BLAME_CLOSE,)),
    ((State.TIDYING,), (Event.TIDIED,), State.EXITING, ()),
    ((State.ABORTED,), (Event.CLOSE_BEGAN,), State.RELEASING, ()),
    ((State.FAILING, State.RELEASING), (Event.CLOSED,), State.EXITING, ()),
    ((State.CLOSING,), (Event.DUE,), State.TERMINATED, (Effect.WARN_OF_SLOW_CLOSE, Effect.TERMINATE)),
    ((State.TIDYING,), (Event.DUE,), State.TERMINATED, (Effect.WARN_OF_SLOW_EXIT, Effect.TERMINATE)),
    ((State.FINISHING, State.FAILING, State.EXITING), (Event.DUE,), State.TERMINATED, (Effect.TERMINATE,)),
    ((State.ABORTED, State.RELEASING, State.TERMINATED), (Event.DUE,), State.KILLED, (Effect.KILL,)),
    ((State.KILLED,), (Event.DUE,), State.DEAD, (Effect.REAP,)),
    (_ASKED_TO_CLOSE, (Event.DIED,), State.DEAD, (Effect.BLAME_CLOSE, Effect.REAP)),
    (_ENDING, (Event.DIED,), State.DEAD, (Effect.REAP,)),
    (tuple(State), (Event.LET_GO,), State.DEAD, ()),
]
TABLE: dict[tuple[State, Event], Transition] = {
    (state, event): (then or state, effects)
    for states, events, then, effects in _ROWS
    for state in states
    for event in events
}

# How long each state may last. The watchdog bounds the running ones, and the event that enters it the others.
SECONDS = {
    State.FINISHING: 5.0,
    State.FAILING: 2.0,  # This lets a simulator's client remove its files, and neighbours finish theirs.
    State.TIDYING: 2.0,  # A simulator's thread may never end, and every recycle would then wait for ``close_timeout``.
    State.EXITING: 2.0,
    State.ABORTED: 0.5,
    State.RELEASING: 5.0,
    State.TERMINATED: 1.0,
    State.KILLED: 10.0,
}


def transition(state: State, event: Event) -> Transition:
    """Return the next state and the effects. An event that the table lacks has come too late to matter."""
    return TABLE.get((state, event), (state, ()))
