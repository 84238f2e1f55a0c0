"""``SafeEnv``: one ``gymnasium.Env`` whose environment lives in a worker."""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from typing_extensions import Unpack

from safevec._adapters.base import ResetNeededError, WorkerOwner
from safevec._errors import SafeVecError
from safevec._options import AllOptions, Options, with_options
from safevec._public import public
from safevec._supervisor.blueprint import checked_factories
from safevec._transport.layout import Layout, Leaf
from safevec._transport.messages import Access, Autoreset, Description
from safevec._transport.table import REWARDS
from safevec._vector.engine import Conventions, Shape, VectorEngine
from safevec._vector.rows import Rows

_OF_THE_WORKER = ("np_random", "np_random_seed")  # This class has these too, but a user who asks means the worker's.
_MIRRORED = ("observation_space", "action_space", "metadata", "render_mode")


@public
@with_options
class SafeEnv(WorkerOwner, gymnasium.Env):  # type: ignore[misc]
    """A plain environment that cannot take its caller down. A crash in ``step`` shows as a truncation.

    :param env_fn: a function that builds the environment. It runs in the worker.
    """

    def __init__(self, env_fn: Callable[[], gymnasium.Env], **options: Unpack[AllOptions]) -> None:
        conventions = Conventions(Autoreset.DISABLED, _choose_shape, _keep_as_list, vector_rewards=True)
        engine = VectorEngine(checked_factories([env_fn]), Options(options), conventions)
        super().__init__(engine)
        self._engine = engine
        self._steps = engine.steps
        self._calls = engine.calls
        for name in _MIRRORED:
            setattr(self, name, getattr(engine.descriptions[0], name))
        self._observations = Layout(self.observation_space)
        self._actions = Layout(self.action_space)
        self._reward_shape: tuple[int, ...] = ()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the environment, and return its first observation and info."""
        self._supervisor.require_open("reset")
        ticket = self._steps.begin_reset({0: {"seed": seed, "options": options}})
        if seed is not None:
            super().reset(seed=int(seed))
            # Wrappers out here draw from this, and must not repeat the environment's own draws.
            self._np_random = np.random.Generator(np.random.PCG64(int(seed)).jumped())
        self._steps.finish(ticket)
        observations, batch = self._steps.results()
        result = self._only(observations), batch.info(0)
        self._steps.collect(ticket)
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Take one step, and return the observation, reward, terminated, truncated and info."""
        steps = self._steps
        self._supervisor.require_open("step")
        if steps.never_reset():
            raise ResetNeededError("cannot step before the first reset. Call reset().")
        columns = [[leaf] for leaf in self._actions.split(action, "action")]
        ticket = steps.begin_step(columns if self._actions.nested else columns[0])
        steps.finish(ticket)
        observations, batch = steps.results()
        info = batch.info(0)
        reward = batch.rewards.item()
        truncated = batch.truncated.item()
        if REWARDS in info:
            reward = info.pop(REWARDS)
            self._reward_shape = reward.shape
        elif truncated and self._reward_shape:  # A crash's reward is one number, which stands for every part.
            reward = np.full(self._reward_shape, reward)
        result = self._only(observations), reward, batch.terminated.item(), truncated, info
        steps.collect(ticket)
        return result

    def state_dict(self) -> dict[str, Any]:
        """Return all that it takes to go on in mid-episode, in another process."""
        self._supervisor.require_open("save a state")
        outer = None if self._np_random is None else self._np_random.bit_generator.state
        return {**self._engine.save(), "outer_generator": outer, "reward_shape": list(self._reward_shape)}

    def load_state_dict(self, state: Mapping[str, Any]) -> Any:
        """Go on from ``state_dict()``, and return the current observation. Load only states that you trust."""
        self._supervisor.require_open("load a state")
        ticket = self._engine.load(state)
        self._reward_shape = tuple(state.get("reward_shape", self._reward_shape))
        if (outer := state.get("outer_generator")) is not None:
            self._np_random = np.random.Generator(getattr(np.random, outer["bit_generator"])())
            self._np_random.bit_generator.state = outer
            self._np_random_seed = -1  # This is Gymnasium's mark for a seed that is not known.
        observations, _ = self._steps.results()
        observation = self._only(observations)
        self._steps.collect(ticket)
        return observation

    def _only(self, observations: Any) -> Any:
        return self._observations.row(self._observations.split(observations, "observation"), 0)

    def render(self) -> Any:
        """Return what the environment renders."""
        return self._call(Access.METHOD, "render")

    @functools.cached_property
    def spec(self) -> Any:  # type: ignore[override]
        """The environment's spec. It is fetched only when asked for, since it may import the simulator here."""
        with suppress(SafeVecError):
            return self._call(Access.GET, "spec")
        return None

    def has_wrapper_attr(self, name: str) -> bool:
        """Return whether this object or the environment has the attribute."""
        return self._is_ours(name) or self._call(Access.HAS, name)

    def get_wrapper_attr(self, name: str) -> Any:
        """Return a copy of an attribute's value or, for a method, a function that runs it in the worker."""
        if self._is_ours(name):
            return getattr(self, name)
        found = self._call(Access.GET_UNLESS_METHOD, name)
        return found[0] if found else functools.partial(self._call, Access.METHOD, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Set an attribute of the environment, also for after a restart. Return whether it was set."""
        if not (force or self._call(Access.HAS, name)):
            return False
        self._call(Access.SET_WHERE_FOUND, name, value)
        if name in _MIRRORED:
            setattr(self, name, value)
        return True

    def _is_ours(self, name: str) -> bool:
        if name.startswith("_") or name in _OF_THE_WORKER:
            return False
        # An environment's own ``metrics`` could be reached before this class had one, and still can.
        if name == "metrics" and self._call(Access.HAS, name):
            return False
        return name in vars(self) or hasattr(SafeEnv, name)

    def _call(self, access: Access, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._supervisor.require_open(f"reach {name!r}")
        return self._calls.call(access, name, (0,), args, kwargs)[0]


def _choose_shape(descriptions: list[Description]) -> Shape:
    (description,) = descriptions
    description.require_single("the factory")
    return Shape(Rows(descriptions, Autoreset.DISABLED), description.observation_space, description.action_space)


def _keep_as_list(space: gymnasium.Space, leaf: Leaf, values: list[Any]) -> list[Any]:
    return values
