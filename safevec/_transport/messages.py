"""What the trainer and a worker tell each other, beside the counters."""

from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

from safevec._errors import BadTypeError
from safevec._system.affinity import Home
from safevec._transport.codec import decode
from safevec._transport.recording import Recording
from safevec._transport.table import TablePlan

CRASH_MARKER = "safevec.crash"
ABSENT = "safevec.absent"
ALIVE = "safevec.alive"  # beside the observations of agents that go by name. It never reaches the user.


class Phase(IntEnum):
    """What a worker is doing. It is kept in its status page."""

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
    NEXT_STEP = "NextStep"
    SAME_STEP = "SameStep"
    DISABLED = "Disabled"


class Kind(Enum):
    """What a factory returns."""

    SINGLE = "a Gymnasium environment"
    AGENTS = "a PettingZoo ParallelEnv"
    BATCH = "a batch of environments"

    def refusal(self, source: str) -> BadTypeError:
        """For where only a Gymnasium environment will do."""
        named = ", or to SafeParallelVecEnv" if self is Kind.AGENTS else ""
        return BadTypeError(
            f"{source} returned {self.value}, where one gymnasium.Env is needed. Pass such factories to "
            f"SafeSubprocVecEnv or SafeVectorEnv{named}."
        )


class Access(Enum):
    """The ways in which the frameworks reach into an environment."""

    __hash__ = object.__hash__  # an enum's own is written in Python, and these are cache keys on a hot path

    GET = "get"
    HAS = "has"
    SET_OUTERMOST = "set the outermost wrapper's"
    SET_WHERE_FOUND = "set where it is found"
    METHOD = "call"
    METHOD_OR_GET = "call if callable"
    GET_UNLESS_METHOD = "get, unless it is a method"
    IS_WRAPPED = "is wrapped"


class Limit(Enum):
    """What only so many workers may do at once."""

    STARTING = auto()
    STEPPING = auto()
    DEBUGGING = auto()


# Over the socket, to a worker: Setup, Build and a plan, in that order.


class ScriptPart(NamedTuple):
    """Some of the script's top-level statements. Each goes by its line and column."""

    path: str
    package: str | None
    statements: dict[tuple[int, int], bytes]  # compiled
    needed: list[tuple[int, int]]
    definitions: dict[str, list[tuple[int, int]]]  # what it takes to define each class and function


class Inheritance(NamedTuple):
    """What a worker gets of the trainer, as it was at construction."""

    rerun: ScriptPart | dict[str, str] | None  # a dict tells ``multiprocess`` how to run the whole script
    imports: list[str]
    registry: bytes
    settings: bytes  # a list of functions
    module_files: dict[str, str]
    log_handlers: dict[str, frozenset[tuple[str, str]]]


class Setup(NamedTuple):
    """Spares get this far."""

    first_envs: list[int]
    inheritance: Inheritance
    early_imports: list[str]
    spin: bool
    seed: int | None  # for the global generators, in a first life
    run_began: float | None  # in a later life


class Loaded(NamedTuple):
    """What a checkpoint has of one environment, beside its recording."""

    results: bytes  # encoded: each row's observation, reward, flags and info
    wrapper_state: bytes | None


class Identity(NamedTuple):
    """What one environment has from its earlier lives."""

    env: int
    seed: int | None
    restarts: int
    port_search_start: int
    previous_port: int | None
    wrapper_state: bytes | None
    replays: list[bytes]  # each an encoded ``Call``
    crashed_reset: int  # the request whose seed may be what crashed it
    render_crashes: int
    renders: bool
    episodes: int  # as its ``RecordEpisodeStatistics`` has counted them
    recording: Recording | None  # to be played, so that its episode goes on
    loaded: Loaded | None
    monitor_sizes_at_load: list[int] | None
    episodes_of_life: int  # that count towards its recycling, since a life that is resumed goes on


class Factories(NamedTuple):
    pickled: bytes
    arrays: list[slice]  # where their large arrays lie, in a file that all workers map


class Build(NamedTuple):
    worker: int
    factories: Factories
    values: dict[str, dict[str, Any]]  # of the user's own modules, to compare
    identities: list[Identity]
    first_life: bool
    after_crash: bool
    describe: bool
    base_port: int
    ports_per_env: int
    recycle_after: int | None
    max_memory: int | None
    replay_methods: frozenset[str]
    limits: frozenset[Limit]
    home: Home | None
    on_nan: str
    replay_seconds: float


class StepPlan(NamedTuple):
    table: TablePlan
    autoreset: Autoreset
    crash_reward: float
    vector_rewards: bool  # whether the adapter can take them

    def for_one(self, env: int) -> "StepPlan":
        return self._replace(table=self.table._replace(rows=self.table.rows[env : env + 1], lends=False))


class TaskPlan(NamedTuple):
    """The worker belongs to a pool."""


class Order(Enum):
    GO_ON = auto()  # after a ``Failure`` that is no crash, or when it is the worker's turn
    CLOSE = auto()


class Typed(NamedTuple):
    """The user's answer to a ``Prompt``."""

    line: str


# Over the socket, from a worker


class Milestone(Enum):
    BUILDING = auto()
    SERVED = auto()  # its first request
    RETIRING = auto()  # it is due for recycling, and leaves the request in flight to its successor
    CLOSING = auto()


class Description(NamedTuple):
    """The spaces are those of one row. For agents, they are dicts with the space of each."""

    observation_space: Any
    action_space: Any
    metadata: dict[str, Any]
    render_mode: str | None
    kind: Kind = Kind.SINGLE
    rows: int = 1
    autoreset: Autoreset | None = None  # a batch's own
    resets_some: bool = False  # whether a batch can reset some of its rows and leave the others
    name: str = ""  # its id, or else its class's


class Difference(NamedTuple):
    """A value that is not the trainer's. A string stands for one that is no number, and None for none at all."""

    module: str
    name: str
    trainers: Any
    workers: Any


class Differences(NamedTuple):
    """In a module that was imported only after the build."""

    found: list[Difference]


class Logged(NamedTuple):
    fields: dict[str, Any]
    shown: bool  # by the worker itself


class Built(NamedTuple):
    descriptions: list[Description]
    source_files: dict[str, int]  # the user's own modules, with their times of change
    stock_modules: list[str]  # those that a spare can import early without any effect
    differences: list[Difference]


class Failure(NamedTuple):
    """An exception. It stays encoded, so that the trainer can judge it without importing its module."""

    phase: Phase
    position: int
    request: int
    type_names: tuple[str, ...]
    text: str
    causes: tuple[tuple[tuple[str, ...], str], ...]  # the type names and the text of each that it was raised from
    traceback: str
    encoded: bytes | None


class NotResumed(NamedTuple):
    """The worker then retires, since the environment is spoilt."""

    env: int
    why: str
    differed: bool


class MonitorSizes(NamedTuple):
    """Of its files, when it was loaded from a checkpoint."""

    env: int
    sizes: list[int]


class Prompt(NamedTuple):
    """A debugger's output. It waits for a line."""

    text: str


class Closed(NamedTuple):
    failures: list[Failure]


class Turn(NamedTuple):
    limit: Limit
    wanted: bool  # False: it is over


class Notice(NamedTuple):
    """A warning for the user, given once for each topic."""

    topic: str
    text: str


class Stable(NamedTuple):
    """The environment has finished an episode, or run for long, without a crash."""

    env: int


class Rendered(NamedTuple):
    """An environment that had crashed in ``render`` has come through it."""

    env: int


class Began(NamedTuple):
    """A batch's first observations, which differ from row to row."""

    env: int
    digests: list[int]


class WrapperState(NamedTuple):
    env: int
    encoded: bytes


class Changed(NamedTuple):
    """A call has changed these environments. If ``call`` is given, their successors repeat it."""

    envs: tuple[int, ...]
    name: str
    key: Any = None  # a later call with the same key takes this one's place
    call: bytes | None = None
    had_arguments: bool = True
    word: int = 0


# In a worker's mailboxes


class Call(NamedTuple):
    access: Access
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def plain(self) -> tuple[Any, ...]:
        """It is encoded so, since recordings keep it."""
        return self.access.value, *self[1:]

    @classmethod
    def read(cls, encoded: bytes) -> "Call":
        access, *rest = decode(encoded)[0]
        return cls(Access(access), *rest)


class CallOf(NamedTuple):
    """A mailbox holds a list of these. Each environment decodes the call anew, so neighbours share no argument."""

    envs: tuple[int, ...]
    keys: tuple[str, ...]  # under which the reply has their values
    call: bytes


class Task(NamedTuple):
    number: int
    seed: int
    restarts: int
    argument: bytes | None  # encoded, for ``map``


class TaskDone(NamedTuple):
    number: int
    result: Any


class Job(NamedTuple):
    policy: Any
    function: Any  # None: collect an episode
    horizon: int | None
