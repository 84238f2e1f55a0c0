"""One ``gymnasium.Env`` whose environment lives in a worker."""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from typing_extensions import Unpack

from safevec._adapters.base import ResetNeededError, WorkerOwner
from safevec._adapters.option_help import AllOptions, with_options
from safevec._errors import SafeVecError
from safevec._options import Options
from safevec._public import public
from safevec._supervisor.blueprint import checked_factories
from safevec._supervisor.supervisor import Supervisor
from safevec._transport.layout import Layout
from safevec._transport.messages import Access, Autoreset, Kind
from safevec._transport.table import REWARDS
from safevec._vector.calls import Calls
from safevec._vector.checkpoints import Checkpoints
from safevec._vector.rows import Rows
from safevec._vector.start import start_stepping

_OF_THE_WORKER = ("np_random", "np_random_seed")  # though this class has its own


@public
@with_options
class SafeEnv(WorkerOwner, gymnasium.Env):  # type: ignore[misc]
    """A plain environment that cannot take its caller down. A crash in ``step`` is a truncation.

    :param env_fn: a function that builds the environment. It runs in the worker.
    """

    def __init__(self, env_fn: Callable[[], gymnasium.Env], **options: Unpack[AllOptions]) -> None:
        factories, parsed = checked_factories([env_fn]), Options.parse(options)
        self._reward_shape: tuple[int, ...] = ()
        self._own(functools.partial(Supervisor, factories, parsed), self._start, factories, parsed)

    def _start(self) -> None:
        (description,) = self._supervisor.build()
        if description.kind is not Kind.SINGLE:
            raise description.kind.refusal("the factory")
        self.observation_space, self.action_space, self.metadata, self.render_mode = description[:4]
        self._observations, self._actions = Layout(self.observation_space), Layout(self.action_space)
        self._rows = Rows([description], Autoreset.DISABLED)
        self._steps = start_stepping(
            self._supervisor,
            self._given_options,
            self._rows,
            description[:2],
            Autoreset.DISABLED,
            lambda leaf, values: values,
            vector_rewards=True,
        )
        self._calls = Calls(self._supervisor)
        self._checkpoints = Checkpoints(self._supervisor, self._steps, Autoreset.DISABLED)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._supervisor.require_open("reset")
        ticket = self._steps.begin_reset({0: {"seed": seed, "options": options}})
        if seed is not None:
            super().reset(seed=int(seed))
            # Wrappers out here draw from this, and must not repeat the environment's own draws.
            self._np_random = np.random.Generator(np.random.PCG64(int(seed)).jumped())
        self._steps.finish(ticket)
        observations, batch = self._steps.results()
        result = self._only(observations), batch.infos({})[0]
        self._steps.collect_reset(ticket)
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        steps = self._steps
        self._supervisor.require_open("step")
        if not steps.all_reset and len(steps.never_reset()):
            raise ResetNeededError("cannot step before the first reset. Call reset().")
        columns = [[leaf] for leaf in self._actions.split(action, "action")]
        ticket = steps.begin_step(columns if self._actions.nested else columns[0])
        steps.finish(ticket)
        observations, batch = steps.results()
        (info,), reward, truncated = batch.infos({}), batch.rewards.item(), batch.truncated.item()
        if REWARDS in info:
            reward = info.pop(REWARDS)
            self._reward_shape = reward.shape
        elif truncated and self._reward_shape:
            reward = np.full(self._reward_shape, reward)
        result = self._only(observations), reward, batch.terminated.item(), truncated, info
        steps.collect_step(ticket)
        return result

    def state_dict(self) -> dict[str, Any]:
        """All that it takes to go on in mid-episode, in another process."""
        self._supervisor.require_open("save a state")
        outer = None if self._np_random is None else self._np_random.bit_generator.state
        return {**self._checkpoints.save(), "outer_generator": outer}

    def load_state_dict(self, state: Mapping[str, Any]) -> Any:
        """Go on from ``state_dict()``, and give the current observation. Load only states that you trust."""
        self._supervisor.require_open("load a state")
        ticket = self._checkpoints.load(state).ticket
        if (outer := state.get("outer_generator")) is not None:
            self._np_random, self._np_random_seed = (
                np.random.Generator(getattr(np.random, outer["bit_generator"])()),
                -1,
            )
            self._np_random.bit_generator.state = outer
        observation = self._only(self._steps.results()[0])
        self._steps.collect_step(ticket)
        return observation

    def _only(self, observations: Any) -> Any:
        return self._observations.row(self._observations.split(observations, "observation"), 0)

    def render(self) -> Any:
        return self._call(Access.METHOD, "render")

    def close(self) -> None:
        self._shut_down()

    @functools.cached_property
    def spec(self) -> Any:  # type: ignore[override]
        """Fetched only when asked for, since it may name the simulator's classes and so import them here."""
        with suppress(SafeVecError):
            return self._call(Access.GET, "spec")
        return None

    def has_wrapper_attr(self, name: str) -> bool:
        return self._is_ours(name) or self._call(Access.HAS, name)

    def get_wrapper_attr(self, name: str) -> Any:
        """A value comes as a copy. A method comes as a function that runs it in the worker."""
        if self._is_ours(name):
            return getattr(self, name)
        found = self._call(Access.GET_UNLESS_METHOD, name)
        return found[0] if found else functools.partial(self._call, Access.METHOD, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if not (force or self._call(Access.HAS, name)):
            return False
        self._call(Access.SET_WHERE_FOUND, name, value)
        if name in ("observation_space", "action_space", "metadata", "render_mode"):
            setattr(self, name, value)
        return True

    def _is_ours(self, name: str) -> bool:
        return (
            not name.startswith("_") and name not in _OF_THE_WORKER and (name in vars(self) or hasattr(SafeEnv, name))
        )

    def _call(self, access: Access, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._supervisor.require_open(f"reach {name!r}")
        ticket = self._calls.begin(access, name, (0,), args, kwargs)
        self._calls.finish(ticket)
        return self._calls.collect(ticket)[0]
