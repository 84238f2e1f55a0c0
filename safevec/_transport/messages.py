"""What the trainer and a worker tell each other, beside the counters."""

from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

from safevec._transport.table import TablePlan

CRASH_MARKER = "safevec.crash"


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


class Autoreset(Enum):
    NEXT_STEP = "NextStep"
    SAME_STEP = "SameStep"
    DISABLED = "Disabled"


class Access(Enum):
    """The ways in which the frameworks reach into an environment."""

    __hash__ = object.__hash__  # an enum's own is written in Python, and these are cache keys on a hot path

    GET = "get"
    HAS = "has"
    SET_OUTERMOST = "set the outermost wrapper's"
    SET_WHERE_FOUND = "set where it is found"
    METHOD = "call"
    METHOD_OR_GET = "call if callable"
    IS_WRAPPED = "is wrapped"


class Limit(Enum):
    """What only so many workers may do at once."""

    STARTING = auto()
    STEPPING = auto()


# Over the socket, to a worker: Setup, Build and a plan, in that order.


class Setup(NamedTuple):
    """Make a new process resemble the user's script. Spares get this far."""

    first_envs: list[int]
    rerun: dict[str, str] | None
    imports: list[str]
    registry: bytes
    early_imports: list[str]
    spin: bool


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


class Build(NamedTuple):
    worker: int
    factories: bytes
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
    home_core: int | None


class StepPlan(NamedTuple):
    table: TablePlan
    autoreset: Autoreset
    crash_reward: float


class TaskPlan(NamedTuple):
    """The worker belongs to a pool."""


class Order(Enum):
    GO_ON = auto()  # after a ``Failure`` that is no crash, or when it is the worker's turn
    CLOSE = auto()


# Over the socket, from a worker


class Milestone(Enum):
    BUILDING = auto()
    SERVED = auto()  # its first request
    RETIRING = auto()  # it is due for recycling, and leaves the request in flight to its successor
    CLOSING = auto()


class Description(NamedTuple):
    observation_space: Any
    action_space: Any
    metadata: dict[str, Any]
    render_mode: str | None
    rows: int


class Built(NamedTuple):
    descriptions: list[Description]
    source_files: dict[str, int]  # the user's own modules, with their times of change
    stock_modules: list[str]  # those that a spare can import early without any effect


class Failure(NamedTuple):
    """An exception. It stays encoded, so that the trainer can judge it without importing its module."""

    phase: Phase
    position: int
    request: int
    type_names: tuple[str, ...]
    text: str
    traceback: str
    encoded: bytes | None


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


class WrapperState(NamedTuple):
    env: int
    encoded: bytes


class Changed(NamedTuple):
    """A call has changed these environments. If ``call`` is given, their successors repeat it."""

    envs: tuple[int, ...]
    name: str
    key: Any = None  # a later call with the same key takes this one's place
    call: bytes | None = None


# In a worker's mailboxes


class Call(NamedTuple):
    access: Access
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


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
