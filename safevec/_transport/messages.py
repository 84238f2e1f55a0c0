"""What a parent asks of a worker, and the records that make up the replies."""

from enum import Enum, IntEnum
from typing import Any, NamedTuple

from safevec._transport.layout import Layout

CRASH_MARKER = "safevec.crash"


class Phase(IntEnum):
    """What a worker is doing. It is kept in the blackbox."""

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

    GET = "get"
    HAS = "has"
    SET_OUTERMOST = "set the outermost wrapper's"
    SET_WHERE_FOUND = "set where it is found"
    METHOD = "call"
    METHOD_OR_GET = "call if callable"
    IS_WRAPPED = "is wrapped"


# Replies


class Description(NamedTuple):
    observation_space: Any
    action_space: Any
    metadata: dict[str, Any]
    render_mode: str | None


class Built(NamedTuple):
    descriptions: list[Description]
    source_files: dict[str, int]  # the user's own modules, with their times of change
    stock_modules: list[str]  # those that a spare can import early without any effect


class Ended(NamedTuple):
    """An episode's last step. It is posted before the reset, which may crash or reuse the arrays."""

    env: int
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Results(NamedTuple):
    """What does not fit in the buffers, by environment. Empty infos are left out."""

    infos: dict[int, dict[str, Any]]
    reset_infos: dict[int, dict[str, Any]]
    loose: dict[int, list[Any]]


class Values(NamedTuple):
    values: list[Any]


class TaskDone(NamedTuple):
    number: int
    result: Any


class Calm(NamedTuple):
    """The environment has finished an episode, or run for long, without a crash."""

    env: int


class Keepsakes(NamedTuple):
    """Wrapper state that the environment's successor should have."""

    env: int
    state: Any


class Notice(NamedTuple):
    """A warning for the user, given once for each topic."""

    topic: str
    text: str


class Retiring(NamedTuple):
    """The worker is due for recycling, and has left the rest of this call to its successor."""


class Failure(NamedTuple):
    """An exception. It stays encoded, so that the parent can judge it without importing its module."""

    phase: Phase
    position: int
    type_names: tuple[str, ...]
    text: str
    traceback: str
    encoded: bytes | None


# Requests


class Setup(NamedTuple):
    """Make a new process resemble the user's script. Spares get this far."""

    rerun: dict[str, str] | None
    imports: list[str]
    registry: bytes
    early_imports: list[str]
    spin: bool


class Identity(NamedTuple):
    env: int
    seed: int | None
    restarts: int
    port_search_start: int
    previous_port: int | None
    keepsakes: Any
    replays: list[bytes]  # encoded ``Call`` messages


class Build(NamedTuple):
    factories: bytes
    identities: list[Identity]
    first_life: bool
    describe: bool
    base_port: int
    ports_per_env: int
    recycle_after: int | None
    max_memory: int | None
    home_core: int | None


class Revival(NamedTuple):
    """How a rebuilt environment takes over. With nothing ``owed``, its predecessor was due for a reset."""

    owed: Ended | None
    ever_reset: bool


class Attach(NamedTuple):
    env_count: int
    observations: Layout
    actions: Layout
    autoreset: Autoreset
    revivals: dict[int, Revival]
    parent_works_too: bool  # during a step, at copying large observations


class Reset(NamedTuple):
    slot: int
    arguments: dict[int, dict[str, Any]]


class Step(NamedTuple):
    slot: int
    dtypes: tuple[str | None, ...]  # for each leaf of the action; None if it is in ``loose``
    envs: tuple[int, ...] | None = None  # None: all of the worker's
    loose: dict[int, list[Any]] | None = None


class Call(NamedTuple):
    access: Access
    name: str
    envs: tuple[int, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    muted: frozenset[int] = frozenset()  # environments whose rendering is turned off


class Task(NamedTuple):
    number: int
    seed: int
    restarts: int
    argument: bytes | None  # encoded, for ``map``


class RunTasks(NamedTuple):
    job_version: int
    job_size: int  # the encoded ``Job`` lies at the start of the shared file
    tasks: list[Task]


class Job(NamedTuple):
    policy: Any
    function: Any  # None: collect an episode
    horizon: int | None
