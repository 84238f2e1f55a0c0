"""The Gymnasium door."""

import functools
import multiprocessing
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.async_vector_env import AsyncState
from gymnasium.vector.utils import batch_space, iterate

from safevec._adapters.base import Door
from safevec._adapters.gymnasium_batches import batch_infos, batch_loose, choose_spaces, reset_arguments
from safevec._errors import BadValueError, MisuseError
from safevec._options import Options, whole_number
from safevec._supervisor.blueprint import checked_factories
from safevec._transport.casting import untensor
from safevec._transport.layout import leaf_space
from safevec._transport.messages import Access, Autoreset
from safevec._vector.environments import Environments
from safevec._vector.first_ready import FirstReady
from safevec._vector.lockstep import Lockstep
from safevec._vector.round import Round

Seeds = int | Sequence[int | None] | None
StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]


class _ResetNeededError(MisuseError, ResetNeeded):
    pass


class SafeVectorEnv(Door, VectorEnv):
    """In place of ``AsyncVectorEnv``: the same results, sooner, and a crash costs only one episode.

    ``shared_memory``, ``context`` and ``daemon`` are accepted for compatibility and change nothing.
    ``batch_size`` sets the size of first-ready batches (``async_reset``, ``recv``, ``send``). With
    ``device``, results come as torch tensors. For the other options see ``docs/reference.md``.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[gymnasium.Space, gymnasium.Space] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        batch_size: int | None = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        if worker is not None:
            raise BadValueError(
                "a custom `worker` cannot be used: safevec's own worker is what detects and survives crashes. "
                "Move its logic into a gymnasium.Wrapper in the factory."
            )
        if context is not None:
            multiprocessing.get_context(context)
        self.env_fns = checked_factories(env_fns)
        self.num_envs = len(self.env_fns)
        self.shared_memory, self.copy, self.context, self.daemon = shared_memory, copy, context, daemon
        self.worker, self.observation_mode = worker, observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.max_concurrency = whole_number(1, None).check("max_concurrency", max_concurrency)
        self.batch_size = self._checked_batch_size(batch_size)
        self._to_device = None
        if device is not None:
            from safevec._adapters.tensors import ToDevice

            self._to_device = ToDevice(device)
        self._state, self._streaming = AsyncState.DEFAULT, False
        self._all = tuple(range(self.num_envs))
        parsed = Options.parse({**options, "copy": copy}, ("batch_size", "device", "autoreset_mode"))
        mode = Autoreset(self.autoreset_mode.value)
        self._environments = Environments(self.env_fns, parsed, mode, self.max_concurrency)
        with self._starting(self._environments.supervisor, self.env_fns):
            self._start()

    def _start(self) -> None:
        descriptions = self._supervisor.start()
        self.metadata = {**descriptions[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = descriptions[0].render_mode
        self.observation_space, self.single_observation_space = choose_spaces(self.observation_mode, descriptions)
        self.single_action_space = descriptions[0].action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        batch = functools.partial(batch_loose, self.single_observation_space)
        self._environments.attach(self.single_observation_space, self.single_action_space, batch)
        self._store = self._environments.store
        self._lockstep, self._first_ready = Lockstep(self._environments), FirstReady(self._environments)
        self._plain_actions = self._environments.action_layout.plain

    def _checked_batch_size(self, batch_size: int | None) -> int:
        size = whole_number(1, None).check("batch_size", batch_size) or self.num_envs
        if size > self.num_envs:
            raise BadValueError(f"batch_size is {size}, but there are only {self.num_envs} environments.")
        return size

    @property
    def closed(self) -> bool:  # type: ignore[override]
        return not hasattr(self, "_supervisor") or self._supervisor.closed

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    # All environments together

    def reset(self, *, seed: Seeds = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.reset_async(seed=seed, options=options)
        return self.reset_wait()

    def reset_async(self, seed: Seeds = None, options: dict[str, Any] | None = None) -> None:
        self._require_idle("reset_async")
        arguments = reset_arguments(self.num_envs, seed, options)
        if len(arguments.keys() | self._environments.continuity.ever_reset) < self.num_envs:
            raise _ResetNeededError("the first reset must be of all environments. Leave out reset_mask.")
        if self._streaming:
            self._first_ready.drain()
            self._streaming = False
        self._lockstep.begin_reset(arguments)
        self._state = AsyncState.WAITING_RESET

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        finished = self._wait(AsyncState.WAITING_RESET, timeout)
        observations = self._lockstep.observations(finished)
        infos = batch_infos(self.num_envs, {}, finished.reset_infos, ())
        return observations if self._to_device is None else self._to_device(observations), infos

    def step(self, actions: Any) -> StepResult:
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        self._require_idle("step_async")
        if self._streaming:
            raise MisuseError("step cannot be mixed with async_reset, send and recv. Use send, or call reset().")
        if len(self._environments.continuity.ever_reset) < self.num_envs:
            raise _ResetNeededError("cannot step before the first reset. Call reset().")
        self._lockstep.begin_step((actions,) if self._plain_actions else self._action_columns(actions))
        self._state = AsyncState.WAITING_STEP

    def step_wait(self, timeout: float | None = None) -> StepResult:
        finished = self._wait(AsyncState.WAITING_STEP, timeout)
        slot = self._store.slots[self._store.current]
        arrays = (
            self._lockstep.observations(finished),
            slot.rewards.copy(),
            slot.terminated.copy(),
            slot.truncated.copy(),
        )
        infos = batch_infos(self.num_envs, finished.infos, finished.reset_infos, finished.ended)
        return self._result(arrays, infos)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each environment, or read an attribute that is not callable."""
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._require_idle("call_async")
        if name in ("reset", "step", "close"):
            raise BadValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
        self._lockstep.begin_call(Access.METHOD_OR_GET, name, self._all, args, kwargs)
        self._state = AsyncState.WAITING_CALL

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return tuple(self._lockstep.values(self._wait(AsyncState.WAITING_CALL, timeout), self._all))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple gives each environment its own value."""
        self._require_idle("set_attr")
        if not isinstance(values, list | tuple):
            self._lockstep.begin_call(Access.SET_WHERE_FOUND, name, self._all, (values,), {})
        elif len(values) == self.num_envs:
            self._lockstep.begin_sets(Access.SET_WHERE_FOUND, name, values)
        else:
            raise BadValueError(
                "Values must be a list or tuple with length equal to the number of environments. "
                f"Got `{len(values)}` values for {self.num_envs} environments."
            )
        self._lockstep.wait()

    def render(self) -> tuple[Any, ...] | None:
        return self.call("render")

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override]
        self.close_extras(timeout, terminate)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override]
        pending, self._state = self._state, AsyncState.DEFAULT
        self._shut_down(0.0 if terminate else timeout)
        if pending is not AsyncState.DEFAULT:
            warnings.warn(
                f"Calling `close` while waiting for a pending call to `{pending.value}` to complete.", stacklevel=3
            )

    # First-ready batches

    def async_reset(self, seed: Seeds = None, options: dict[str, Any] | None = None) -> None:
        """Start to reset all environments. Their first observations come from ``recv``."""
        self._require_idle("async_reset")
        arguments = reset_arguments(self.num_envs, seed, options)
        if self.autoreset_mode is AutoresetMode.DISABLED or len(arguments) < self.num_envs:
            raise MisuseError("first-ready batches reset by themselves: they need autoreset, and no reset_mask.")
        self._lockstep.settle()
        self._first_ready.begin_reset(arguments)
        self._streaming = True

    def recv(self) -> StepResult:
        """The results of the first ``batch_size`` environments to be ready. ``info["env_id"]`` says which."""
        self._require_streaming("recv")
        arrivals = self._first_ready.receive(self.batch_size)
        envs = np.fromiter(arrivals, np.int32, len(arrivals))
        slot, rows = self._store.slots[self._store.current], list(enumerate(arrivals.values()))
        arrays = (self._store.gather(envs), slot.rewards[envs], slot.terminated[envs], slot.truncated[envs])
        infos = batch_infos(
            len(envs),
            {row: arrival.info for row, arrival in rows if arrival.info},
            {row: arrival.reset_info for row, arrival in rows if arrival.reset_info},
            [arrival.ended._replace(env=row) for row, arrival in rows if arrival.ended is not None],
        )
        return self._result(arrays, {**infos, "env_id": envs})

    def send(self, actions: Any, env_ids: Any) -> None:
        """Start a step of some environments, each of which ``recv`` has returned."""
        self._require_streaming("send")
        ids = np.asarray(untensor(env_ids))
        if ids.ndim != 1 or not (ids.size == 0 or issubclass(ids.dtype.type, numbers.Integral)):
            raise BadValueError(f"env_ids must be a list of integers, such as info['env_id'], not {env_ids!r:.80}.")
        columns = (actions,) if self._plain_actions else self._action_columns(actions)
        self._first_ready.send(columns, ids.tolist())

    # Shared steps

    def _result(self, arrays: tuple[Any, Any, Any, Any], infos: dict[str, Any]) -> StepResult:
        if self._to_device is not None:
            arrays = self._to_device(arrays)
        return (*arrays, infos)

    def _action_columns(self, actions: Any) -> list[Any]:
        layout = self._environments.action_layout
        return [
            list(iterate(leaf_space(self.action_space, leaf), column))
            if leaf.shape is None and not isinstance(column, list | tuple)
            else column
            for leaf, column in zip(layout.leaves, layout.split(actions, "actions"), strict=True)
        ]

    def _wait(self, expected: AsyncState, timeout: float | None) -> Round:
        self._require_open()
        if self._state is not expected:
            name = expected.value
            raise NoAsyncCallError(f"Calling `{name}_wait` without any prior call to `{name}_async`.", name)
        self._state = AsyncState.DEFAULT
        finished = self._lockstep.wait(timeout)
        if finished is None:
            raise multiprocessing.TimeoutError(
                f"The call to `{expected.value}_wait` has timed out after {timeout} second(s)."
            )
        return finished

    def _require_open(self) -> None:
        if self._supervisor.closed:
            raise ClosedEnvironmentError(f"Trying to operate on `{type(self).__name__}`, after a call to `close()`.")

    def _require_idle(self, action: str) -> None:
        self._require_open()
        if self._state is not AsyncState.DEFAULT:
            name = self._state.value
            raise AlreadyPendingCallError(
                f"Calling `{action}` while waiting for a pending call to `{name}` to complete.", name
            )

    def _require_streaming(self, action: str) -> None:
        self._require_idle(action)
        if not self._streaming:
            raise MisuseError(f"{action} cannot be mixed with reset and step. Call async_reset() first.")
