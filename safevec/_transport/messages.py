"""What the trainer and a worker tell each other over their socket, and the method calls in a worker's mailbox.

A new worker gets ``Setup``, then ``Build``, and then, unless it belongs to a pool, ``StepPlan``. Steps and resets
need no message. A feature's own messages lie in its folder, such as those of resuming in ``_replay/recording.py``.
"""

from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

from safevec._errors import BadTypeError
from safevec._system.affinity import Home
from safevec._transport.codec import decode
from safevec._transport.table import TablePlan

CRASH_MARKER = "safevec.crash"  # This key of an info marks the step that shows a crash.
ABSENT = "safevec.absent"  # This key of an info marks an agent that is not in the game.
ALIVE = "safevec.alive"  # This lies beside the observations of agents that go by name. It never reaches the user.


class Phase(IntEnum):
    """What a worker is doing. Its status page has this, so the trainer knows it even after the worker's death."""

    START = 0
    IDLE = 1
    BUILD = 2
    RESET = 3
    STEP = 4
    AUTORESET = 5
    CALL = 6
    RENDER = 7
    TASK = 8
    CLOSE = 9
    REPLAY = 10


class Autoreset(Enum):
    """When an environment is reset after its episode. The values are those of Gymnasium's ``AutoresetMode``."""

    NEXT_STEP = "NextStep"
    SAME_STEP = "SameStep"
    DISABLED = "Disabled"


class Limit(Enum):
    """What only so many workers may do at once."""

    STARTING = auto()
    STEPPING = auto()
    DEBUGGING = auto()


# From the trainer to a worker


class Setup(NamedTuple):
    """What a process needs before it has environments. A spare gets only this."""

    first_envs: list[int]
    inheritance: Any  # This is an ``Inheritance``.
    early_imports: list[str]
    spin: bool
    seed: int | None  # A first process seeds the global generators with this.
    run_began: float | None  # A later process has this time, by which it knows the files that the run has written.


class Identity(NamedTuple):
    """What one environment takes over from its earlier processes."""

    env: int
    seed: int | None
    restarts: int
    port_search_start: int
    previous_port: int | None = None
    wrapper_state: bytes | None = None
    settings: tuple[bytes, ...] = ()  # These are encoded calls, to be made again after the build.
    crashed_reset: int = 0  # The seed of this request may be what crashed it, and is not used again.
    render_crashes: int = 0
    renders: bool = True
    episode_count: int = 0  # This is the count of its ``RecordEpisodeStatistics``.
    episodes_towards_recycling: int = 0
    was_loaded: bool = False  # If so, its settings may be those of another run, and of other code.
    handover: Any = None  # This is a ``Handover`` of ``_replay``, if an episode or a checkpoint is to go on.


class Factories(NamedTuple):
    """The pickled list of one worker's factories."""

    pickled: bytes
    arrays: list[slice]  # Their large arrays lie here, in a file that all workers map.
    imports: list[str]  # These are imported first, in this order, which is the trainer's.


class Build(NamedTuple):
    """The order to build environments."""

    worker: int
    factories: Factories
    identities: list[Identity]
    base_port: int
    ports_per_env: int
    on_nan: str
    first_life: bool = False  # A *life* is the time that an environment spends in one process.
    after_crash: bool = False
    for_pool: bool = False  # If so, the worker runs tasks, and gets no ``StepPlan``.
    describe: bool = False  # If so, the trainer has yet to learn the spaces.
    trainers_values: Any = None  # The worker compares the values in its modules with these.
    recycle_after: int | None = None
    max_memory: int | None = None
    replay_methods: frozenset[str] = frozenset()
    limits: frozenset[Limit] = frozenset()
    home: Home | None = None
    replay_seconds: float = float("inf")
    process_identity: tuple[int, ...] = ()  # See ``next_child_identity``.

    @property
    def envs(self) -> range:
        """The indices of the worker's environments."""
        return range(self.identities[0].env, self.identities[-1].env + 1)


class StepPlan(NamedTuple):
    """How a vector's environments are stepped."""

    table: TablePlan
    autoreset: Autoreset
    crash_reward: float
    vector_rewards: bool  # If so, the adapter can take a reward that is not one number.

    def for_one(self, env: int) -> "StepPlan":
        """Return the plan for a private table that holds only this environment."""
        return self._replace(table=self.table._replace(rows=self.table.rows[env : env + 1], lends=False))


class Order(Enum):
    """The trainer's short answers."""

    GO_ON = auto()  # It follows a ``Failure`` that is no crash, and a ``Turn`` that is granted.
    CLOSE = auto()


class Typed(NamedTuple):
    """The user's answer to a ``Prompt``."""

    line: str


# From a worker to the trainer


class Milestone(Enum):
    """A step in a worker's life that carries no data."""

    BUILDING = auto()
    SERVED = auto()  # It is about to give its first answer.
    RETIRING = auto()  # It wants to be replaced, and leaves the request in flight to its successor.
    CLOSING = auto()
    TIDIED = auto()  # Its environments' threads have ended, and their exit handlers have run.


class Description(NamedTuple):
    """What a driver tells the trainer about one environment. The trainer lays out its rows by these facts."""

    observation_space: Any  # The spaces are those of one row, or else dicts with the space of each agent.
    action_space: Any
    metadata: dict[str, Any]
    render_mode: str | None
    kind: str  # Each driver has its own words here. The trainer compares them to refuse mixed kinds, and prints them.
    name: str = ""  # This is its id, or else the name of its class.
    rows: int = 1
    grouped: bool = False  # If so, it takes the actions of all its rows at once.
    by_agent: bool = False  # If so, its spaces are dicts by agent.
    independent_rows: bool = False  # If so, each row has a seed, a frame and episodes of its own.
    autoreset: Autoreset | None = None  # It resets its rows by itself, in this way.
    resets_some: bool = False  # If so, it can reset some of its rows and leave the others.
    monitored: bool = False  # If so, SB3's ``Monitor`` is among its wrappers.

    def require_single(self, source: str) -> None:
        """Raise an error unless this is a plain Gymnasium environment."""
        if self.grouped:
            by_name = ", or to SafeParallelVecEnv" if self.by_agent else ""
            raise BadTypeError(
                f"{source} returned {self.kind}, where one gymnasium.Env is needed. Pass such factories to "
                f"SafeSubprocVecEnv or SafeVectorEnv{by_name}."
            )


class Built(NamedTuple):
    """The worker's environments are ready."""

    descriptions: list[Description]
    source_files: dict[str, int]  # These are the user's own modules, with the times at which they last changed.
    stock_modules: list[str]  # A spare can import these early, without any effect.


class Failure(NamedTuple):
    """An exception. It stays encoded, so that the trainer can judge it without importing its module."""

    phase: Phase
    local_index: int
    request: int
    type_names: tuple[str, ...]
    text: str
    causes: tuple[tuple[tuple[str, ...], str], ...]  # These are the type names and texts of what it was raised from.
    traceback: str
    encoded: bytes | None


class Closed(NamedTuple):
    """The worker has closed its environments, of which some may have raised."""

    failures: list[Failure]


class Prompt(NamedTuple):
    """A debugger's output. The debugger now waits for a line."""

    text: str


class Turn(NamedTuple):
    """The worker wants its turn at something that is limited, or has finished with it."""

    limit: Limit
    wanted: bool


class Notice(NamedTuple):
    """A warning for the user, which is given once for each topic."""

    topic: str
    text: str


class Stable(NamedTuple):
    """An environment that had crashed has finished an episode, got past the crash, or run for long."""

    env: int


class Rendered(NamedTuple):
    """An environment that had crashed in ``render`` has come through it."""

    env: int


class Began(NamedTuple):
    """The checksums of a batch's first observations, by which the trainer notices two batches with one seed."""

    env: int
    checksums: list[int]


class WrapperState(NamedTuple):
    """The latest statistics of an environment's wrappers, for its successor."""

    env: int
    encoded: bytes


class Changed(NamedTuple):
    """A call has changed these environments. If ``call`` is given, it is a *setting*, which successors repeat."""

    envs: tuple[int, ...]
    name: str
    key: Any = None  # A later setting with the same key takes this one's place.
    call: bytes | None = None
    request: int = 0


# In a worker's mailbox


class Access(Enum):
    """The ways in which the frameworks reach into an environment. Recordings keep the values."""

    __hash__ = object.__hash__  # An enum's own hash is written in Python, and these are cache keys on a hot path.

    GET = "get"
    HAS = "has"
    SET_OUTERMOST = "set the outermost wrapper's"
    SET_WHERE_FOUND = "set where it is found"
    METHOD = "call"
    METHOD_OR_GET = "call if callable"
    GET_UNLESS_METHOD = "get, unless it is a method"
    IS_WRAPPED = "is wrapped"
    SNAPSHOT = "take a snapshot"  # This is safevec's own, for a checkpoint.


class Call(NamedTuple):
    """One access to an attribute or a method."""

    access: Access
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def plain(self) -> tuple[Any, ...]:
        """Return the call as plain data. It is encoded in this form, since recordings must name no private class."""
        return self.access.value, self.name, self.args, self.kwargs

    @classmethod
    def read(cls, encoded: bytes) -> "Call":
        """Decode what was encoded from ``plain``."""
        access, name, args, kwargs = decode(encoded)[0]
        return cls(Access(access), name, args, kwargs)


class CallOf(NamedTuple):
    """A call for some environments. A mailbox holds a list of these."""

    envs: tuple[int, ...]
    keys: tuple[str, ...]  # The reply has each environment's value under its key.
    call: bytes  # Each environment decodes this anew, so that neighbours share no argument.
