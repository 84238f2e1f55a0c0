"""Gymnasium's ``VectorEnv``."""

import functools
import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.async_vector_env import AsyncState
from gymnasium.vector.utils import batch_space, iterate

from safevec._adapters.base import WorkerOwner, tensors_for
from safevec._adapters.gymnasium_batches import choose_spaces, reset_arguments, stack_leaf
from safevec._adapters.gymnasium_infos import InfoBatcher
from safevec._errors import BadValueError, MisuseError
from safevec._options import Options, whole_number
from safevec._public import public
from safevec._supervisor.blueprint import checked_factories
from safevec._supervisor.supervisor import Supervisor
from safevec._transport.casting import untensor
from safevec._transport.codec import UnreadableError
from safevec._transport.layout import Layout, leaf_space
from safevec._transport.messages import Access, Autoreset, Limit
from safevec._vector.batch import Batch
from safevec._vector.calls import Calls
from safevec._vector.requester import Requester
from safevec._vector.start import start_stepping

_IDLE, _STEPPING = AsyncState.DEFAULT, AsyncState.WAITING_STEP
Seeds = int | Sequence[int | None] | None
StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]


class _ResetNeededError(MisuseError, ResetNeeded):
    pass


@public
class SafeVectorEnv(WorkerOwner, VectorEnv):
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
        self._tensors = tensors_for(device)
        self._state = _IDLE  # the one store that says that a ``*_async`` returned
        self._tickets, self._streaming = {"reset": -1, "step": -1, "call": -1}, False
        self._all, self._in_step = tuple(range(self.num_envs)), False
        self._infos, self._first_infos = InfoBatcher(self.num_envs), InfoBatcher(self.batch_size)
        self._same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        parsed = Options.parse({**options, "copy": copy}, ("batch_size", "device", "autoreset_mode"))
        supervise = functools.partial(Supervisor, self.env_fns, parsed, {Limit.STEPPING: self.max_concurrency})
        self._own(supervise, self._start, self.env_fns, parsed)

    def _start(self) -> None:
        descriptions = self._supervisor.build()
        self.metadata = {**descriptions[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = descriptions[0].render_mode
        self.observation_space, self.single_observation_space = choose_spaces(self.observation_mode, descriptions)
        self.single_action_space = descriptions[0].action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        spaces, mode = (self.single_observation_space, self.single_action_space), Autoreset(self.autoreset_mode.value)
        stack = functools.partial(stack_leaf, self.single_observation_space)
        self._steps = start_stepping(
            self._supervisor, self._given_options, descriptions, spaces, mode, stack, self._tensors
        )
        self._calls, self._action_layout = Calls(self._supervisor), Layout(self.single_action_space)
        self._plain_actions = self._action_layout.plain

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

    # An exception in ``reset``, ``step`` or ``call`` abandons it, even before it has come to its wait. After one in a
    # ``*_wait``, that may be called again, and any other call drops the result.

    def reset(self, *, seed: Seeds = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        state = self._state
        try:
            self.reset_async(seed=seed, options=options)
            return self.reset_wait()
        except BaseException:
            self._state = state
            raise

    def reset_async(self, seed: Seeds = None, options: dict[str, Any] | None = None) -> None:
        self._require_idle("reset_async")
        arguments = reset_arguments(self.num_envs, seed, options)
        if len(arguments) < self.num_envs and not arguments.keys() >= set(self._steps.never_reset().tolist()):
            raise _ResetNeededError("the first reset must be of all environments. Leave out reset_mask.")
        self._streaming = False
        self._tickets["reset"] = self._steps.begin_reset(arguments)
        self._state = AsyncState.WAITING_RESET

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        ticket = self._wait(self._steps, "reset", timeout)
        observations, batch = self._steps.results()
        infos = self._infos.of_reset(batch, self._steps.reset_rows())
        result = observations if self._tensors is None else self._tensors.observations(observations), infos
        self._steps.collect_reset(ticket)
        return result

    def step(self, actions: Any) -> StepResult:
        state, self._in_step = self._state, True
        try:
            self.step_async(actions)
            return self.step_wait()
        except BaseException:
            self._state = state
            raise
        finally:
            self._in_step = False

    def step_async(self, actions: Any) -> None:
        if self._state is not _IDLE or self._streaming or not (self._supervisor.usable and self._steps.all_reset):
            self._require_idle("step_async")
            if self._streaming:
                raise MisuseError("step cannot be mixed with async_reset, send and recv. Use send, or call reset().")
            if len(self._steps.never_reset()):
                raise _ResetNeededError("cannot step before the first reset. Call reset().")
        self._tickets["step"] = self._steps.begin_step(
            actions if self._plain_actions else self._action_columns(actions)
        )
        self._state = _STEPPING

    def step_wait(self, timeout: float | None = None) -> StepResult:
        steps = self._steps
        ticket = self._wait(steps, "step", timeout)
        observations, batch = steps.results()
        result = self._result(observations, batch, self._infos)
        steps.collect_step(ticket)
        return result

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each environment, or read an attribute that is not callable."""
        state = self._state
        try:
            self.call_async(name, *args, **kwargs)
            return self.call_wait()
        except BaseException:
            self._state = state
            raise

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        if not (self._in_step and self._supervisor.usable):  # then this is a signal handler's, and need not wait
            self._require_idle("call_async")
        if name in ("reset", "step", "close"):
            raise BadValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
        self._tickets["call"] = self._calls.begin(Access.METHOD_OR_GET, name, self._all, args, kwargs)
        self._state = AsyncState.WAITING_CALL

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return self._calls.collect(self._wait(self._calls, "call", timeout), tuple)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple gives each environment its own value."""
        self._require_idle("set_attr")
        if not isinstance(values, list | tuple):
            ticket = self._calls.begin(Access.SET_WHERE_FOUND, name, self._all, (values,), {})
        elif len(values) == self.num_envs:
            ticket = self._calls.begin_sets(Access.SET_WHERE_FOUND, name, values)
        else:
            raise BadValueError(
                "Values must be a list or tuple with length equal to the number of environments. "
                f"Got `{len(values)}` values for {self.num_envs} environments."
            )
        self._calls.finish(ticket)

    def render(self) -> tuple[Any, ...] | None:
        return self.call("render")

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override]
        self.close_extras(timeout, terminate)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override]
        pending, self._state = self._state, _IDLE
        self._shut_down(0.0 if terminate else timeout)
        if pending is not _IDLE:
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
        self._streaming = False
        self._steps.start_all(arguments)
        self._streaming = True

    def recv(self) -> StepResult:
        """The results of the first ``batch_size`` environments to be ready. ``info["env_id"]`` says which."""
        self._require_streaming("recv")
        envs, batch = self._steps.first_ready(self.batch_size)
        try:
            result = self._result(batch.observations(), batch, self._first_infos)
        except UnreadableError as error:
            self._steps.collect_some(np.array([error.env]))  # or every later recv would meet it again
            raise
        result[4]["env_id"] = envs.astype(np.int32)
        self._steps.collect_some(envs)
        return result

    def send(self, actions: Any, env_ids: Any) -> None:
        """Start a step of some environments, each of which ``recv`` has returned."""
        self._require_streaming("send")
        ids = np.asarray(untensor(env_ids))
        if ids.ndim != 1 or not (ids.size == 0 or ids.dtype.kind in "iu"):
            raise BadValueError(f"env_ids must be a list of integers, such as info['env_id'], not {env_ids!r:.80}.")
        self._steps.send(actions if self._plain_actions else self._action_columns(actions), ids.astype(np.int64))

    # Shared steps

    def _result(self, observations: Any, batch: Batch, batcher: InfoBatcher) -> StepResult:
        infos = batcher.of_step(batch, self._same_step)
        result = observations, batch.rewards.copy(), batch.terminated.copy(), batch.truncated.copy(), infos
        return result if self._tensors is None else self._tensors.step(*result)

    def _action_columns(self, actions: Any) -> Any:
        layout = self._action_layout
        columns = [
            list(iterate(leaf_space(self.action_space, leaf), column))
            if leaf.shape is None and not isinstance(column, list | tuple)
            else column
            for leaf, column in zip(layout.leaves, layout.split(actions, "actions"), strict=True)
        ]
        return columns if layout.nested else columns[0]

    def _wait(self, requester: Requester, name: str, timeout: float | None) -> int:
        ticket, state = self._tickets[name], self._state
        if ticket != requester.current or not self._supervisor.usable or (state is not _IDLE and state._value_ != name):
            self._require_open(name)
            raise NoAsyncCallError(f"Calling `{name}_wait` without any prior call to `{name}_async`.", name)
        self._state = _IDLE
        if not requester.finish(ticket, timeout):
            raise multiprocessing.TimeoutError(f"The call to `{name}_wait` has timed out after {timeout} second(s).")
        return ticket

    def _require_open(self, action: str) -> None:
        if self._supervisor.closed:
            raise ClosedEnvironmentError(f"Trying to operate on `{type(self).__name__}`, after a call to `close()`.")
        self._supervisor.require_open(action)

    def _require_idle(self, action: str) -> None:
        self._require_open(action)
        if self._state is not _IDLE:
            name = self._state.value
            raise AlreadyPendingCallError(
                f"Calling `{action}` while waiting for a pending call to `{name}` to complete.", name
            )

    def _require_streaming(self, action: str) -> None:
        self._require_idle(action)
        if not self._streaming:
            raise MisuseError(f"{action} cannot be mixed with reset and step. Call async_reset() first.")
