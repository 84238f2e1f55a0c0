"""The calls of a Gymnasium vector environment, whatever shape its results take."""

import functools
import multiprocessing
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.async_vector_env import AsyncState
from gymnasium.vector.utils import batch_space, iterate

from safevec._adapters.base import ResetNeededError, WorkerOwner, tensors_for
from safevec._adapters.gymnasium_batches import reset_arguments, stack_leaf
from safevec._adapters.gymnasium_infos import InfoBatcher
from safevec._errors import BadValueError, MisuseError
from safevec._options import PAUSE, Options, whole_number
from safevec._supervisor.blueprint import checked_factories
from safevec._supervisor.supervisor import Supervisor
from safevec._transport.casting import untensor
from safevec._transport.codec import UnreadableError
from safevec._transport.layout import Layout, leaf_space
from safevec._transport.messages import Access, Autoreset, Description, Limit
from safevec._vector.batch import Batch
from safevec._vector.calls import Calls
from safevec._vector.checkpoints import Checkpoints
from safevec._vector.requester import Requester
from safevec._vector.rows import Rows
from safevec._vector.start import start_stepping

_IDLE, _STEPPING = AsyncState.DEFAULT, AsyncState.WAITING_STEP
Seeds = int | Sequence[int | None] | None
StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]


class VectorBase(WorkerOwner):
    def _open(
        self,
        env_fns: Sequence[Callable[[], Any]],
        autoreset_mode: str | AutoresetMode,
        max_concurrency: int | None,
        batch_size: int | None,
        device: Any,
        options: Mapping[str, Any],
    ) -> None:
        self.env_fns = checked_factories(env_fns)
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.max_concurrency = whole_number(1, None).check("max_concurrency", max_concurrency)
        self.batch_size = whole_number(1, None).check("batch_size", batch_size)
        self._tensors = tensors_for(device)
        self._state = _IDLE  # the one store that says that a ``*_async`` returned
        self._tickets, self._streaming, self._in_step = {"reset": -1, "step": -1, "call": -1}, False, False
        self._autoreset = Autoreset(self.autoreset_mode.value)
        self._same_step, self._infos = self._autoreset is Autoreset.SAME_STEP, functools.cache(InfoBatcher)
        self._chosen: np.ndarray | None = None  # the environments of the latest step, unless that was of all
        parsed = Options.parse(options, ("batch_size", "device", "autoreset_mode"))
        supervise = functools.partial(Supervisor, self.env_fns, parsed, {Limit.STEPPING: self.max_concurrency})
        self._own(supervise, self._start, self.env_fns, parsed)

    def _start(self) -> None:
        descriptions = self._supervisor.build()
        self.metadata = {**descriptions[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = descriptions[0].render_mode
        self._rows, observation_space, action_space = self._describe(descriptions)
        self.num_envs, self.batch_size = self._rows.count, self.batch_size or self._rows.count
        self._envs_in_batch = self._rows.envs_in_batch(self.batch_size)
        self._steps = start_stepping(
            self._supervisor,
            self._given_options,
            self._rows,
            (observation_space, action_space),
            self._autoreset,
            functools.partial(stack_leaf, observation_space),
            self._tensors,
            vector_rewards=True,
        )
        self._calls, self._action_layout = Calls(self._supervisor), Layout(action_space)
        self._checkpoints = Checkpoints(self._supervisor, self._steps, self._autoreset)
        self._row_action_space, self._plain_actions = action_space, self._action_layout.plain

    def _describe(self, descriptions: list[Description]) -> tuple[Rows, gymnasium.Space, gymnasium.Space]:
        """Set the public spaces. Gives the rows, and the spaces of one row's observation and action."""
        raise NotImplementedError

    def _first_observations(self, observations: Any) -> Any:
        raise NotImplementedError

    def _result(self, observations: Any, batch: Batch, infos: dict[str, Any]) -> StepResult:
        raise NotImplementedError

    @property
    def closed(self) -> bool:
        return not hasattr(self, "_supervisor") or self._supervisor.closed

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
        arguments, chosen = reset_arguments(self._rows, seed, options)
        if not chosen.all() and not chosen[np.isin(self._rows.owners, self._steps.never_reset())].all():
            raise ResetNeededError("the first reset must be of all environments. Leave out reset_mask.")
        self._streaming, self._reset_rows = False, chosen.nonzero()[0]
        self._tickets["reset"] = self._steps.begin_reset(arguments)
        self._state = AsyncState.WAITING_RESET

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        ticket = self._wait(self._steps, "reset", timeout)
        observations, batch = self._steps.results()
        result = self._first_observations(observations), self._infos(batch.count).of_reset(batch, self._reset_rows)
        self._steps.collect_reset(ticket)
        return result

    def step(self, actions: Any, env_ids: Any = None) -> StepResult:
        """With ``env_ids``, only those take a step. Results come in that order, with ``info["env_id"]``."""
        state, self._in_step = self._state, True
        try:
            self.step_async(actions) if env_ids is None else self.step_async(actions, env_ids)
            return self.step_wait()
        except BaseException:
            self._state = state
            raise
        finally:
            self._in_step = False

    def step_async(self, actions: Any, env_ids: Any = None) -> None:
        if self._state is not _IDLE or self._streaming or not (self._supervisor.usable and self._steps.all_reset):
            self._require_idle("step_async")
            if self._streaming:
                raise MisuseError("step cannot be mixed with async_reset, send and recv. Use send, or call reset().")
            if len(self._steps.never_reset()):
                raise ResetNeededError("cannot step before the first reset. Call reset().")
        if env_ids is None:
            columns = actions if self._plain_actions else self._action_columns(actions)
            self._chosen, self._tickets["step"] = None, self._steps.begin_step(columns)
        else:
            envs = self._checked_envs(env_ids)
            self._chosen, self._tickets["step"] = (
                envs,
                self._steps.begin_some(self._action_columns(actions, envs), envs),
            )
        self._state = _STEPPING

    def step_wait(self, timeout: float | None = None) -> StepResult:
        steps = self._steps
        ticket = self._wait(steps, "step", timeout)
        if self._chosen is not None:
            result = self._result_of(self._chosen)
            steps.collect_chosen(ticket, self._chosen)
            return result
        observations, batch = steps.results()
        result = self._result(observations, batch, self._infos(batch.count).of_step(batch, self._same_step))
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
        self._tickets["call"] = self._calls.begin(Access.METHOD_OR_GET, name, self._rows.envs, args, kwargs)
        self._spread = self._rows.spread_frames if name == "render" else self._rows.spread
        self._state = AsyncState.WAITING_CALL

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        ticket, spread = self._wait(self._calls, "call", timeout), self._spread
        return self._calls.collect(ticket, lambda values: tuple(spread(list(values))))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or tuple gives each environment its own value."""
        self._require_idle("set_attr")
        if not isinstance(values, list | tuple):
            ticket = self._calls.begin(Access.SET_WHERE_FOUND, name, self._rows.envs, (values,), {})
        elif len(values) == self.num_envs:
            ticket = self._calls.begin_sets(Access.SET_WHERE_FOUND, name, self._rows.gather(values, "values"))
        else:
            raise BadValueError(
                "Values must be a list or tuple with length equal to the number of environments. "
                f"Got `{len(values)}` values for {self.num_envs} environments."
            )
        self._calls.finish(ticket)

    def render(self) -> tuple[Any, ...] | None:
        return self.call("render")

    def state_dict(self) -> dict[str, Any]:
        """All that it takes to go on in mid-episode, in another process."""
        self._require_idle("state_dict")
        return self._checkpoints.save(self._streaming)

    def load_state_dict(self, state: Mapping[str, Any]) -> Any:
        """Go on from ``state_dict()``, and give the current observations. Load only states that you trust."""
        self._require_idle("load_state_dict")
        ticket, with_learner = self._checkpoints.load(state)
        observations, self._streaming = self._first_observations(self._steps.results()[0]), with_learner is not None
        self._steps.collect_chosen(ticket, np.array(self._rows.envs) if with_learner is None else with_learner)
        return observations

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        self.close_extras(timeout, terminate)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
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
        arguments, chosen = reset_arguments(self._rows, seed, options)
        if self.autoreset_mode is AutoresetMode.DISABLED or not chosen.all():
            raise MisuseError("first-ready batches reset by themselves: they need autoreset, and no reset_mask.")
        self._streaming = False
        self._steps.start_all(arguments)
        self._streaming = True

    def recv(self, timeout: float | None = None) -> StepResult:
        """The results of the first ``batch_size`` environments to be ready. ``info["env_id"]`` says which.

        After ``timeout`` seconds, it gives those that are ready, as soon as there is one.
        """
        self._require_streaming("recv")
        envs = self._steps.first_ready(
            self._envs_in_batch, None if timeout is None else PAUSE.check("timeout", timeout)
        )
        try:
            result = self._result_of(envs)
        except UnreadableError as error:
            self._steps.collect_some(np.array([error.env]))  # or every later recv would meet it again
            raise
        self._steps.collect_some(envs)
        return result

    def send(self, actions: Any, env_ids: Any) -> None:
        """Start a step of some environments, each of which ``recv`` has returned."""
        self._require_streaming("send")
        envs = self._checked_envs(env_ids)
        self._steps.send(actions if self._plain_actions else self._action_columns(actions, envs), envs)

    # Shared steps

    def _checked_envs(self, env_ids: Any) -> np.ndarray:
        ids = np.asarray(untensor(env_ids))
        if ids.ndim != 1 or not (ids.size == 0 or ids.dtype.kind in "iu"):
            raise BadValueError(f"env_ids must be a list of integers, such as info['env_id'], not {env_ids!r:.80}.")
        return self._rows.envs_of(ids.astype(np.int64))

    def _result_of(self, envs: np.ndarray) -> StepResult:
        batch = self._steps.results_of(envs)
        infos = self._infos(batch.count).of_step(batch, self._same_step)
        infos["env_id"] = batch.rows.astype(np.int32)
        return self._result(batch.observations(), batch, infos)

    def _action_columns(self, actions: Any, envs: Any = ...) -> Any:
        layout = self._action_layout
        columns = [
            list(iterate(batch_space(leaf_space(self._row_action_space, leaf), self.num_envs), column))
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
