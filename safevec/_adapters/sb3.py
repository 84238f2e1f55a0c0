"""Stable-Baselines3's ``VecEnv``."""

import functools
import math
import multiprocessing
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn
from typing_extensions import Unpack

from safevec._adapters.base import WorkerOwner
from safevec._adapters.option_help import AllOptions, with_options
from safevec._errors import BadValueError, MisuseError
from safevec._options import Options
from safevec._public import public
from safevec._supervisor.blueprint import checked_factories
from safevec._supervisor.supervisor import Supervisor
from safevec._transport.layout import Layout, Leaf
from safevec._transport.messages import CRASH_MARKER, Access, Autoreset, Description
from safevec._vector.actions import require_count
from safevec._vector.batch import Batch
from safevec._vector.calls import Calls
from safevec._vector.checkpoints import Checkpoints
from safevec._vector.rows import Rows
from safevec._vector.start import start_stepping
from safevec._worker.access import class_name

_NOT_TRUNCATED = {"TimeLimit.truncated": False}
_DEFAULT_TILE = (64, 64, 3)


@public
@with_options
class SafeSubprocVecEnv(WorkerOwner, SubprocVecEnv):
    """In place of ``SubprocVecEnv``: the same results, sooner, and a crash costs only one episode.

    :param env_fns: functions that each build one environment. They run in the workers. A PettingZoo
        ``ParallelEnv`` or a batch has several rows.
    :param start_method: accepted for compatibility. Workers are always spawned.
    """

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **options: Unpack[AllOptions]
    ) -> None:
        if start_method is not None:
            multiprocessing.get_context(start_method)
        factories, parsed = checked_factories(env_fns), Options.parse(options)
        self.waiting = False  # the one store that says that step_async returned
        self._ticket, self._in_step = -1, False
        self._tile: np.ndarray = np.zeros(_DEFAULT_TILE, np.uint8)
        self._own(functools.partial(Supervisor, factories, parsed), self._start, factories, parsed)

    def _start(self) -> None:
        self._rows = rows = Rows(self._supervisor.build(), Autoreset.SAME_STEP)
        _require_same_shapes(rows.descriptions)
        spaces = rows.descriptions[0][:2]
        self._steps = start_stepping(
            self._supervisor, self._given_options, rows, spaces, Autoreset.SAME_STEP, _stack_leaf
        )
        self._calls, self._action_layout = Calls(self._supervisor), Layout(spaces[1])
        self._checkpoints = Checkpoints(self._supervisor, self._steps, Autoreset.SAME_STEP)
        self._nested_actions = self._action_layout.nested
        VecEnv.__init__(self, rows.count, *spaces)

    @property
    def closed(self) -> bool:  # type: ignore[override]
        return self._supervisor.closed

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self._seeds = list(self._rows.seeds(super().seed(seed)[0] or 0))
        return self._seeds

    def reset(self) -> VecEnvObs:
        self._supervisor.require_open("reset")
        self.waiting = False  # as SB3 documents, a step in flight is dropped
        seeds, all_options = self._rows.gather_seeds(self._seeds), self._rows.gather(self._options, "options")
        arguments = {
            env: {"seed": seed, **({"options": options} if options else {})}
            for env, (seed, options) in enumerate(zip(seeds, all_options, strict=True))
        }
        ticket = self._steps.begin_reset(arguments)
        self._steps.finish(ticket)
        observations, batch = self._steps.results()
        self.reset_infos = batch.infos({})
        self._reset_seeds()
        self._reset_options()
        self._steps.collect_reset(ticket)
        return observations

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        waiting, self._in_step = self.waiting, True
        try:
            self.step_async(actions)
            return self.step_wait()
        except BaseException:
            self.waiting = waiting  # this step is abandoned, even if it had not come to its wait
            raise
        finally:
            self._in_step = False

    def step_async(self, actions: np.ndarray) -> None:
        if self.waiting or not (self._supervisor.usable and self._steps.all_reset):
            self._require_idle("step")
            if len(self._steps.never_reset()):
                raise MisuseError("cannot step before the first reset. Call reset().")
        self._ticket = self._steps.begin_step(self._action_columns(actions) if self._nested_actions else actions)
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        """If an exception interrupts this, it may be called again. Another step or a reset drops the result."""
        ticket, steps = self._ticket, self._steps
        if ticket != steps.current or not self._supervisor.usable:
            self._supervisor.require_open("step")
            raise MisuseError("there is no step to wait for. Call step_async(actions) first.")
        self.waiting = False
        steps.finish(ticket)
        observations, batch = steps.results()
        rewards, dones, infos = batch.rewards.copy(), batch.from_reset.copy(), batch.infos(_NOT_TRUNCATED)
        if 1 in dones.tobytes():
            self._end_episodes(batch, dones, infos)
        steps.collect_step(ticket)
        return observations, rewards, dones, infos

    def _end_episodes(self, batch: Batch, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """So far these rows have the infos of their resets."""
        read, terminated = batch.records.read, batch.terminated.data
        for row in dones.nonzero()[0].tolist():
            self.reset_infos[row] = read(batch.places.item(row), {})
            last = {"TimeLimit.truncated": not terminated[row], "terminal_observation": batch.final_observation(row)}
            info = read(batch.final_infos_at + row, last)
            infos[row] = _CrashInfo(info) if CRASH_MARKER in info else info

    def state_dict(self) -> dict[str, Any]:
        """All that it takes to go on in mid-episode, in another process."""
        self._require_idle("save a state")
        return self._checkpoints.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> VecEnvObs:
        """Go on from ``state_dict()``, and give the current observations. Load only states that you trust."""
        self._require_idle("load a state")
        ticket = self._checkpoints.load(state).ticket
        observations, _ = self._steps.results()
        self._reset_seeds()
        self._steps.collect_step(ticket)
        return observations

    def close(self) -> None:
        self.waiting = False
        self._shut_down()

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"render_mode is {self.render_mode!r}, and images need 'rgb_array'.", stacklevel=2)
            return [None] * self.num_envs
        images = self._rows.spread_frames(self._call_envs(Access.METHOD, "render", self._rows.envs))
        self._tile = next((image for image in images if image is not None), self._tile)
        histories = zip(self._rows.spread(self._supervisor.history.envs), images, strict=True)
        return [image if env.renders else np.zeros_like(self._tile) for env, image in histories]

    def has_attr(self, attr_name: str) -> bool:
        return all(self._call(Access.HAS, attr_name, None))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._call(Access.GET, attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call(Access.SET_OUTERMOST, attr_name, indices, (value,))

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._call(Access.METHOD, method_name, indices, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._call(Access.IS_WRAPPED, class_name(wrapper_class), indices)

    def _call(
        self,
        access: Access,
        name: str,
        indices: VecEnvIndices,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> list[Any]:
        """It runs once for each environment, and has a result for each row."""
        rows = self._rows
        chosen = None if indices is None else self._checked_indices(indices)
        if not rows.grouped:
            return self._call_envs(access, name, rows.envs if chosen is None else chosen, args, kwargs)
        owners = (rows.owners if chosen is None else rows.owners[list(chosen)]).tolist()
        envs = tuple(dict.fromkeys(owners))
        values = dict(zip(envs, self._call_envs(access, name, envs, args, kwargs), strict=True))
        return [values[env] for env in owners]

    def _call_envs(
        self, access: Access, name: str, envs: tuple[int, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> list[Any]:
        if not (self._in_step and self._supervisor.usable):  # then this is a signal handler's, and need not wait
            self._require_idle(f"reach {name!r}")
        ticket = self._calls.begin(access, name, envs, args, kwargs or {})
        self._calls.finish(ticket)
        return self._calls.collect(ticket)

    def _checked_indices(self, indices: int | Iterable[int]) -> tuple[int, ...]:
        given = [operator.index(index) for index in (indices if isinstance(indices, Iterable) else [indices])]
        for index in given:
            if not -self.num_envs <= index < self.num_envs:
                raise _BadIndexError(f"there is no environment {index}: indices run from 0 to {self.num_envs - 1}.")
        return tuple(index % self.num_envs for index in given)

    def _require_idle(self, action: str) -> None:
        self._supervisor.require_open(action)
        if self.waiting:
            raise MisuseError(f"cannot {action} while a step is in flight. Call step_wait() first.")

    def _action_columns(self, actions: Any) -> Sequence[Any]:
        """SB3 takes a list of nested actions, one for each environment."""
        layout = self._action_layout
        if isinstance(actions, dict):
            return layout.split(actions, "actions")
        require_count(actions, self.num_envs)
        rows = [layout.split(action, f"environment {env}: action") for env, action in enumerate(actions)]
        return list(zip(*rows, strict=True))


class _BadIndexError(BadValueError, IndexError):
    pass


class _CrashInfo(dict):
    """``VecMonitor`` reads its keywords from every last step. A first episode that crashes may lack them."""

    def __missing__(self, key: str) -> Any:
        if key == "episode":
            raise KeyError(key)
        return False if key == "is_success" else math.nan

    def copy(self) -> "_CrashInfo":
        return _CrashInfo(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a saved replay buffer must not depend on this class


def _require_same_shapes(descriptions: list[Description]) -> None:
    for name in ("observation_space", "action_space"):
        spaces = [getattr(description, name) for description in descriptions]
        expected = Layout(spaces[0]).shapes()
        for env, space in enumerate(spaces):
            if Layout(space).shapes() != expected:
                raise BadValueError(
                    f"environment {env} has the {name} {space}, but environment 0 has {spaces[0]}. "
                    "To be batched, they need the same structure and shapes."
                )


def _stack_leaf(leaf: Leaf, values: list[Any]) -> np.ndarray:
    """As ``SubprocVecEnv`` stacks them, or as objects where it could not."""
    if all(isinstance(value, str) for value in values) or (
        all(isinstance(value, np.ndarray | np.generic | int | float) for value in values)
        and len({np.shape(value) for value in values}) == 1
    ):
        return np.stack(values)
    return np.fromiter(values, dtype=object, count=len(values))
