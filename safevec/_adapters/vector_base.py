"""The calls of a Gymnasium vector environment. A subclass says what shape the results take."""

import functools
import multiprocessing
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.async_vector_env import AsyncState
from gymnasium.vector.utils import batch_space, iterate

from safevec._adapters.base import ResetNeededError, WorkerOwner
from safevec._adapters.gymnasium_batches import reset_arguments, reset_arguments_of, stack_leaf
from safevec._adapters.gymnasium_infos import InfoBatcher
from safevec._errors import BadValueError, MisuseError
from safevec._options import PAUSE, Options, whole_number
from safevec._supervisor.blueprint import checked_factories
from safevec._transport.casting import untensor
from safevec._transport.codec import UnreadableError
from safevec._transport.layout import Layout, leaf_space
from safevec._transport.messages import Access, Autoreset, Description
from safevec._vector.batch import Batch
from safevec._vector.engine import Conventions, Shape, VectorEngine
from safevec._vector.requester import Requester
from safevec._vector.steps import ALL

_T = TypeVar("_T")
_IDLE = AsyncState.DEFAULT
_STEPPING = AsyncState.WAITING_STEP
Seeds = int | Sequence[int | None] | None
ResetOptions = dict[str, Any] | Sequence[dict[str, Any]] | None
StepResult = tuple[Any, Any, Any, Any, dict[str, Any]]


class VectorBase(WorkerOwner):
    """An exception in ``reset``, ``step`` or ``call`` abandons it, even before it has come to its wait.

    After an exception in a ``*_wait``, that may be called again, and any other call drops its result.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        choose_shape: Callable[[Autoreset, list[Description]], Shape],
        autoreset_mode: str | AutoresetMode,
        max_concurrency: int | None,
        batch_size: int | None,
        device: Any,
        options: Mapping[str, Any],
    ) -> None:
        self.env_fns = checked_factories(env_fns)
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.max_concurrency = whole_number(1, None).check("max_concurrency", max_concurrency)
        batch_size = whole_number(1, None).check("batch_size", batch_size)
        self._tensors = None
        if device is not None:  # Only then is torch imported.
            from safevec._adapters.tensors import tensors_on

            self._tensors = tensors_on(device)
        autoreset = Autoreset(self.autoreset_mode.value)
        conventions = Conventions(
            autoreset,
            functools.partial(choose_shape, autoreset),
            stack_leaf,
            vector_rewards=True,
            device=self._tensors,
            max_concurrency=self.max_concurrency,
        )
        engine = VectorEngine(self.env_fns, Options(options, ("batch_size", "device", "autoreset_mode")), conventions)
        with engine.closing_on_error():
            super().__init__(engine)
            self.num_envs = engine.rows.count
            self.batch_size = batch_size or self.num_envs
            self._envs_in_batch = engine.rows.envs_in_batch(self.batch_size)
        self.metadata = {**engine.descriptions[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = engine.descriptions[0].render_mode
        self._engine = engine
        self._steps = engine.steps
        self._first_ready = engine.first_ready
        self._calls = engine.calls
        self._rows = engine.rows
        self._action_layout = Layout(engine.action_space)
        self._same_step = autoreset is Autoreset.SAME_STEP
        self._info_batcher = functools.cache(InfoBatcher)
        self._state = _IDLE  # This one store says that a ``*_async`` has returned.
        self._tickets = {"reset": -1, "step": -1, "call": -1}
        self._is_first_ready = False
        self._is_in_step = False
        # These are of the latest step, reset and call.
        self._stepped_envs: Any = ALL
        self._reset_rows = np.arange(0)
        self._called_name = ""

    def _first_observations(self, observations: Any) -> Any:
        """Return a reset's observations in the class's own form."""
        raise NotImplementedError

    def _result(self, observations: Any, batch: Batch, infos: dict[str, Any]) -> StepResult:
        """Return a step's result in the class's own form."""
        raise NotImplementedError

    def _for_each_row(self, values: Sequence[_T]) -> list[_T]:
        return list(self._rows.spread(values))

    @property
    def closed(self) -> bool:
        """Whether the environments are closed."""
        return not hasattr(self, "_engine") or self._supervisor.closed

    # All environments together

    def reset(self, *, seed: Seeds = None, options: ResetOptions = None) -> tuple[Any, dict[str, Any]]:
        """Reset the environments, and return their observations and infos.

        A list of seeds, or a list with one dict of options for each environment, gives each its own.
        """
        state = self._state
        try:
            self.reset_async(seed=seed, options=options)
            return self.reset_wait()
        except BaseException:
            self._state = state
            raise

    def reset_async(self, seed: Seeds = None, options: ResetOptions = None) -> None:
        """Begin a reset."""
        self._require_idle("reset_async")
        arguments, is_reset = reset_arguments(self._rows, seed, options)
        if not is_reset.all() and not is_reset[np.isin(self._rows.owners, self._steps.never_reset())].all():
            raise ResetNeededError("the first reset must be of all environments. Leave out reset_mask.")
        self._is_first_ready = False
        self._reset_rows = is_reset.nonzero()[0]
        self._tickets["reset"] = self._steps.begin_reset(arguments)
        self._state = AsyncState.WAITING_RESET

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Wait for the reset, and return its observations and infos."""
        ticket = self._wait(self._steps, "reset", timeout)
        observations, batch = self._steps.results()
        result = (
            self._first_observations(observations),
            self._info_batcher(batch.count).of_reset(batch, self._reset_rows),
        )
        self._steps.collect(ticket, self._rows.owners[self._reset_rows])
        return result

    def step(self, actions: Any, env_ids: Any = None) -> StepResult:
        """Step the environments, and return the observations, rewards, terminations, truncations and infos.

        With ``env_ids``, only those take a step. The results then come in that order, with ``info["env_id"]``.
        """
        state = self._state
        self._is_in_step = True
        try:
            if env_ids is None:  # A subclass's ``step_async`` may know nothing of ``env_ids``.
                self.step_async(actions)
            else:
                self.step_async(actions, env_ids)
            return self.step_wait()
        except BaseException:
            self._state = state
            raise
        finally:
            self._is_in_step = False

    def step_async(self, actions: Any, env_ids: Any = None) -> None:
        """Begin a step."""
        if self._state is not _IDLE or self._is_first_ready or not (self._supervisor.usable and self._steps.all_reset):
            self._require_steppable("step_async")
        envs = ALL if env_ids is None else self._checked_envs(env_ids)
        columns = actions if self._action_layout.plain else self._action_columns(actions, envs)
        self._tickets["step"] = self._steps.begin_step(columns, envs)
        self._stepped_envs = envs
        self._state = _STEPPING

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """Wait for the step, and return its results."""
        ticket = self._wait(self._steps, "step", timeout)
        result = self._result_of(self._stepped_envs)
        self._steps.collect(ticket, self._stepped_envs)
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
        """Begin a call."""
        # A call in the middle of ``step`` comes from a signal handler, which cannot wait for that step.
        if not (self._is_in_step and self._supervisor.usable):
            self._require_idle("call_async")
        if name in ("reset", "step", "close"):
            raise BadValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
        self._tickets["call"] = self._calls.begin(Access.METHOD_OR_GET, name, self._rows.envs, args, kwargs)
        self._called_name = name
        self._state = AsyncState.WAITING_CALL

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Wait for the call, and return each environment's value."""
        ticket = self._wait(self._calls, "call", timeout)
        spread = self._rows.spread_frames if self._called_name == "render" else self._rows.spread
        return self._calls.collect(ticket, lambda values: tuple(spread(list(values))))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each environment. As in Gymnasium, one that is callable is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute, also for after a restart. A list or tuple gives each environment its own value."""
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
        self._calls.collect(ticket)

    def render(self) -> tuple[Any, ...] | None:
        """Return what each environment renders."""
        return self.call("render")

    def state_dict(self) -> dict[str, Any]:
        """Return all that it takes to go on in mid-episode, in another process."""
        self._require_idle("state_dict")
        return self._engine.save(self._is_first_ready)

    def load_state_dict(self, state: Mapping[str, Any]) -> Any:
        """Go on from ``state_dict()``, and return the current observations. Load only states that you trust."""
        self._require_idle("load_state_dict")
        ticket = self._engine.load(state)
        observations, _ = self._steps.results()
        observations = self._first_observations(observations)
        # Among first-ready batches, ``recv`` goes on to give the results that it had not given before the save.
        self._is_first_ready = state["with_learner"] is not None
        self._steps.collect(ticket, np.array(state["with_learner"], int) if self._is_first_ready else ALL)
        return observations

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close every environment, within ``timeout`` seconds or, with ``terminate``, at once."""
        self.close_extras(timeout=timeout, terminate=terminate)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Do what ``close`` does. Gymnasium's wrappers call this."""
        pending = self._state
        self._state = _IDLE
        self._engine.close(0.0 if terminate else timeout)
        if pending is not _IDLE:
            warnings.warn(
                f"Calling `close` while waiting for a pending call to `{pending.value}` to complete.", stacklevel=3
            )

    # First-ready batches

    def async_reset(self, seed: Seeds = None, options: ResetOptions = None, env_ids: Any = None) -> None:
        """Begin to reset all environments. Their first observations come from ``recv``.

        With ``env_ids``, only those are reset, while the others go on stepping. ``recv`` must have returned each of
        them. A list of seeds or of options then has one for each of ``env_ids``, and a crash tries the same task again.
        """
        if env_ids is not None:
            self._require_first_ready("async_reset with env_ids")
            envs = self._checked_envs(env_ids)
            self._steps.require_envs(envs)
            self._first_ready.reset_some(reset_arguments_of(self._rows, envs.tolist(), seed, options))
            return
        self._require_idle("async_reset")
        arguments, is_reset = reset_arguments(self._rows, seed, options)
        if not is_reset.all():
            raise MisuseError(
                "async_reset takes no reset_mask. Pass env_ids, once recv has returned those environments."
            )
        self._is_first_ready = False
        self._first_ready.reset_all(arguments, are_tasks=self.autoreset_mode is AutoresetMode.DISABLED)
        self._is_first_ready = True

    def recv(self, timeout: float | None = None) -> StepResult:
        """Return the results of the first ``batch_size`` environments to be ready. ``info["env_id"]`` says which.

        After ``timeout`` seconds, return those that are ready, as soon as there is one.
        """
        self._require_first_ready("recv")
        envs = self._first_ready.wait(self._envs_in_batch, None if timeout is None else PAUSE.check("timeout", timeout))
        try:
            result = self._result_of(envs)
        except UnreadableError as error:
            self._first_ready.collect(np.array([error.env]))  # Otherwise every later ``recv`` would meet it again.
            raise
        self._first_ready.collect(envs)
        return result

    def send(self, actions: Any, env_ids: Any) -> None:
        """Begin a step of some environments, each of which ``recv`` has returned."""
        self._require_first_ready("send")
        envs = self._checked_envs(env_ids)
        self._first_ready.send(actions if self._action_layout.plain else self._action_columns(actions, envs), envs)

    # What those have in common

    def _checked_envs(self, env_ids: Any) -> np.ndarray:
        ids = np.asarray(untensor(env_ids))
        if ids.ndim != 1 or not (ids.size == 0 or ids.dtype.kind in "iu"):
            raise BadValueError(f"env_ids must be a list of integers, such as info['env_id'], not {env_ids!r:.80}.")
        return self._rows.envs_of(ids.astype(np.int64))

    def _result_of(self, envs: Any) -> StepResult:
        observations, batch = self._steps.results(envs)
        infos = self._info_batcher(batch.count).of_step(batch, self._same_step)
        if envs is not ALL:
            infos["env_id"] = batch.rows.astype(np.int32)
        return self._result(observations, batch, infos)

    def _action_columns(self, actions: Any, envs: Any = ALL) -> Any:
        """Take Gymnasium's batch of actions apart, into a batch for each leaf of the space."""
        layout = self._action_layout
        columns = []
        for leaf, column in zip(layout.leaves, layout.split(actions, "actions"), strict=True):
            if leaf.shape is None and not isinstance(column, list | tuple):  # The space has its own way to batch.
                column = list(iterate(batch_space(leaf_space(self._engine.action_space, leaf), self.num_envs), column))
            columns.append(column)
        return columns if layout.nested else columns[0]

    def _wait(self, requester: Requester, name: str, timeout: float | None) -> int:
        ticket = self._tickets[name]
        awaits_another = self._state is not _IDLE and self._state._value_ != name  # ``value`` is a slow property.
        if ticket != requester.current or awaits_another or not self._supervisor.usable:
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

    def _require_steppable(self, action: str) -> None:
        self._require_idle(action)
        if self._is_first_ready:
            name = action.removesuffix("_async")
            raise MisuseError(f"{name} cannot be mixed with async_reset, send and recv. Use send, or call reset().")
        if self._steps.never_reset():
            raise ResetNeededError("cannot step before the first reset. Call reset().")

    def _require_first_ready(self, action: str) -> None:
        self._require_idle(action)
        if not self._is_first_ready:
            raise MisuseError(f"{action} cannot be mixed with reset and step. Call async_reset() first.")
