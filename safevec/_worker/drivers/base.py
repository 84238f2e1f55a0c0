"""What every driver is given, and what it must do."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium

from safevec._errors import BadTypeError
from safevec._transport.messages import StepPlan
from safevec._worker.drivers.nans import Nans
from safevec._worker.drivers.rows import Beginning, Outcome, OwnRows
from safevec._worker.parent import Outbox

# A *stand-in* takes the place of one step of an environment, such as the reset in next-step mode. It is given the slot,
# and writes the rows itself. If what it wrote ends an episode, it returns that last step.
StandIn = Callable[[int], list[Outcome] | None]


class DriverSetup(NamedTuple):
    """All that a driver may need."""

    envs: Sequence[Any]
    first_index: int
    rows: OwnRows
    status: Any  # These are the fields of the status page.
    plan: StepPlan
    outbox: Outbox
    nans: Nans
    # A driver that ends its own episodes calls this with a local index and the number that have ended.
    count_episodes: Callable[[int, int], None] | None = None
    already_reset: Container[int] = ()  # A replay has reset the environments with these local indices.


class Driver(Protocol):
    """Steps and resets all environments of one worker."""

    ends_own_episodes: bool
    """Whether each row has episodes of its own, which the environment resets by itself."""

    def step(
        self, actions: Iterator[tuple[int, Any]], slot: int, stand_ins: Mapping[int, StandIn]
    ) -> list[Outcome] | None:
        """Step each local index with its action, and write its rows, whose flags and infos have been cleared.

        For each environment, a driver must:

        1. Store its local index in ``status[LOCAL_INDEX]`` first. A crash or an exception is blamed on that one.
        2. If it is in ``stand_ins``, call that with the slot *in place of* the step. This is how a crash's truncation
           and a next-step reset happen. If the stand-in returns a last step, return that.
        3. Stop where an episode ends, and return its last step. The caller then calls again with the same iterator.
        """

    def reset(self, local_index: int, **arguments: Any) -> Beginning:
        """Reset one environment, and return each row's first observation and info. The caller writes them."""


def derives_from(env: Any, class_name: str) -> bool:
    """Test by the class's name, so that no worker imports a library just to ask."""
    return any(cls.__name__ == class_name for cls in type(env).__mro__)


def checked_space(space: Any, name: str, index: int) -> gymnasium.Space:
    """Return the space, or raise an error that names the environment and the attribute."""
    if not isinstance(space, gymnasium.Space):
        raise BadTypeError(f"environment {index}: its {name} is {space!r:.80}. Set it to one of gymnasium.spaces.")
    return space
