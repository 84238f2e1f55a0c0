"""``SafeSubprocVecEnv``, which follows the conventions of Stable-Baselines3's ``VecEnv``."""

import functools
import math
import multiprocessing
import operator
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn
from typing_extensions import Unpack

from safevec._adapters import sb3_wrappers
from safevec._adapters.base import WorkerOwner
from safevec._errors import BadValueError, MisuseError
from safevec._options import AllOptions, Options, with_options
from safevec._public import public
from safevec._sharing.trainers_changes import TrainersChanges
from safevec._supervisor.blueprint import checked_factories
from safevec._transport.layout import Layout, Leaf
from safevec._transport.messages import CRASH_MARKER, Access, Autoreset, Description
from safevec._vector.actions import require_count
from safevec._vector.batch import Batch
from safevec._vector.engine import Conventions, Shape, VectorEngine
from safevec._vector.own_pace import Columns, Index, as_objects
from safevec._vector.rows import Rows
from safevec._worker.layers import class_name
from safevec._worker.monitored import replaces_dummy_vec_env

_T = TypeVar("_T")
_NOT_TRUNCATED = {"TimeLimit.truncated": False}
_DEFAULT_TILE = (64, 64, 3)


@public
@with_options
class SafeSubprocVecEnv(WorkerOwner, SubprocVecEnv):
    """Replaces ``SubprocVecEnv``. It gives the same results sooner, and a crash costs only one episode.

    :param env_fns: functions that each build one environment. They run in the workers. A PettingZoo
        ``ParallelEnv`` or a batched simulator counts as several environments.
    :param start_method: is accepted for compatibility. Workers are always spawned.
    """

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **options: Unpack[AllOptions]
    ) -> None:
        if start_method is not None:
            multiprocessing.get_context(start_method)  # This refuses a name that the stock class would refuse.
        conventions = Conventions(Autoreset.SAME_STEP, _choose_shape, _stack_leaf)
        factories = checked_factories(env_fns)
        engine = VectorEngine(factories, Options(options), conventions)
        with engine.closing_on_error():
            WorkerOwner.__init__(self, engine)
            self._engine = engine
            self._steps = engine.steps
            self._calls = engine.calls
            self._rows = engine.rows
            self._action_layout = Layout(engine.action_space)
            is_monitored = engine.rows.descriptions[0].monitored  # SB3's evaluation too looks only at the first.
            self._crash_info = _MonitoredCrashInfo if is_monitored else _CrashInfo
            self._trainers_changes: TrainersChanges | None = None
            self.waiting = False  # This one store says that ``step_async`` has returned.
            self._ticket = -1
            self._is_in_step = False
            self._tile: np.ndarray = np.zeros(_DEFAULT_TILE, np.uint8)
            VecEnv.__init__(self, engine.rows.count, engine.observation_space, engine.action_space)
            if replaces_dummy_vec_env(factories[0]):
                self._trainers_changes = TrainersChanges(factories[0], engine.supervisor.reporter.warn)
                self.metadata = {**self.metadata, **engine.rows.descriptions[0].metadata}

    def _for_each_row(self, values: Sequence[_T]) -> list[_T]:
        return list(self._rows.spread(values))

    @property
    def closed(self) -> bool:  # type: ignore[override]
        """Whether the environments are closed."""
        return self._supervisor.closed

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Set the seeds for the next reset, and return them."""
        self._seeds = list(self._rows.seeds(super().seed(seed)[0] or 0))
        return self._seeds

    def reset(self) -> VecEnvObs:
        """Reset every environment, and return the first observations. A step in flight is dropped."""
        self._supervisor.require_open("reset")
        self.waiting = False
        if self._trainers_changes is not None:
            self._trainers_changes.look()
        seeds = self._rows.gather_seeds(self._seeds)
        all_options = self._rows.gather(self._options, "options")
        arguments = {
            env: {"seed": seed, "options": options} if options else {"seed": seed}
            for env, (seed, options) in enumerate(zip(seeds, all_options, strict=True))
        }
        ticket = self._steps.begin_reset(arguments)
        self._steps.finish(ticket)
        observations, batch = self._steps.results()
        self.reset_infos = batch.infos({})
        self._reset_seeds()
        self._reset_options()
        self._steps.collect(ticket)
        return observations

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        """Step every environment, and return the observations, rewards, dones and infos."""
        was_waiting = self.waiting
        self._is_in_step = True
        try:
            self.step_async(actions)
            return self.step_wait()
        except BaseException:
            self.waiting = was_waiting  # This step is abandoned, even if it had not come to its wait.
            raise
        finally:
            self._is_in_step = False

    def step_async(self, actions: np.ndarray) -> None:
        """Begin a step of every environment."""
        if self.waiting or not (self._supervisor.usable and self._steps.all_reset):
            self._require_idle("step")
            if self._steps.never_reset():
                raise MisuseError("cannot step before the first reset. Call reset().")
        if self._trainers_changes is not None:
            self._trainers_changes.look_now_and_then()
        self._ticket = self._steps.begin_step(self._action_columns(actions) if self._action_layout.nested else actions)
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        """Wait for the step. If an exception interrupts this, it may be called again, until another step or a reset."""
        ticket = self._ticket
        steps = self._steps
        if ticket != steps.current or not self._supervisor.usable:
            self._supervisor.require_open("step")
            raise MisuseError("there is no step to wait for. Call step_async(actions) first.")
        self.waiting = False
        steps.finish(ticket)
        observations, batch = steps.results()
        rewards, dones, infos = self._outcomes(batch)
        steps.collect(ticket)
        return observations, rewards, dones, infos

    def _outcomes(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Return the rewards, dones and infos of a step."""
        dones = batch.from_reset.copy()
        infos = batch.infos(_NOT_TRUNCATED)
        ended = dones.nonzero()[0].tolist()
        if ended:  # The user may have kept the list, which ``SubprocVecEnv`` never changes.
            self.reset_infos = list(self.reset_infos)
        for position in ended:  # So far these have the infos of their resets.
            row = batch.rows.item(position)
            self.reset_infos[row] = batch.info(position)
            last_step = {
                "TimeLimit.truncated": not batch.terminated.item(position),
                "terminal_observation": batch.final_observation(row),
            }
            info = batch.final_info(row, last_step)
            infos[position] = self._crash_info(info) if CRASH_MARKER in info else info
        return batch.rewards.copy(), dones, infos

    def _steps_at_own_pace(
        self, length: int, act: Callable[[Any, np.ndarray, np.ndarray], Any]
    ) -> Iterator[VecEnvStepReturn]:
        """Yield what ``length`` calls of ``step`` would return, while no environment waits for another.

        ``act(results, steps, rows)`` returns the actions of some rows. ``results`` has their latest observations and
        dones, or is None at the first step.
        """
        self._require_idle("collect a rollout")
        if self._trainers_changes is not None:
            self._trainers_changes.look()
        self._steps.drop_all()
        layout = Layout(self.observation_space)
        kept = Columns(length, self.num_envs)

        def keep(observations: Any, batch: Batch, index: Index) -> None:
            rewards, dones, infos = self._outcomes(batch)
            kept.put(index, [rewards, dones, as_objects(infos), *layout.split(observations, "observations")])

        def act_on_latest(index: Index) -> Any:
            steps, rows = index
            if not kept.arrays:
                return act(None, steps, rows)
            latest = steps - 1, rows
            _, dones, _, *leaves = kept.arrays
            return act((layout.join([leaf[latest] for leaf in leaves]), dones[latest]), steps, rows)

        for step in self._engine.own_pace.run(length, act_on_latest, keep):
            rewards, dones, infos, *leaves = (array[step].copy() for array in kept.arrays)
            yield layout.join(leaves), rewards, dones, infos.tolist()

    # SB3's wrappers pass unknown attributes on to us. These two are properties so as to see which wrappers have asked.

    @property
    def state_dict(self) -> Callable[[], dict[str, Any]]:
        """``state_dict()`` returns all that it takes to go on in mid-episode, in another process.

        Called on one of SB3's wrappers, it includes the wrappers' own state, such as a frame stack.
        """
        return functools.partial(self._save, sb3_wrappers.asking_through(self, sys._getframe(1)))

    @property
    def load_state_dict(self) -> Callable[[Mapping[str, Any]], VecEnvObs]:
        """``load_state_dict(state)`` goes on from there, and returns the current observations.

        Load only what you trust.
        """
        return functools.partial(self._load, sb3_wrappers.asking_through(self, sys._getframe(1)))

    def _save(self, wrappers: list[Any]) -> dict[str, Any]:
        self._require_idle("save a state")
        state = self._engine.save()
        return {**state, "wrappers": sb3_wrappers.save(wrappers)} if wrappers else state

    def _load(self, wrappers: list[Any], state: Mapping[str, Any]) -> VecEnvObs:
        self._require_idle("load a state")
        ticket = self._engine.load(state)
        observations, _ = self._steps.results()
        observations = sb3_wrappers.load(wrappers, state.get("wrappers"), observations)
        self._reset_seeds()
        self._steps.collect(ticket)
        return observations

    def close(self) -> None:
        """Close every environment, and end the workers and all that they have started."""
        self.waiting = False
        WorkerOwner.close(self)
        if self._trainers_changes is not None:
            self._trainers_changes.look_if_owed()

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Return a frame of each environment. One whose rendering keeps crashing gives a black frame."""
        if self.render_mode != "rgb_array":
            warnings.warn(f"render_mode is {self.render_mode!r}, and images need 'rgb_array'.", stacklevel=2)
            return [None] * self.num_envs
        images = self._rows.spread_frames(self._call_envs(Access.METHOD, "render", self._rows.envs))
        self._tile = next((image for image in images if image is not None), self._tile)
        pairs = zip(self._rows.spread(self._engine.renders()), images, strict=True)
        return [image if renders else np.zeros_like(self._tile) for renders, image in pairs]

    def has_attr(self, attr_name: str) -> bool:
        """Return whether every environment has this attribute."""
        return all(self._call(Access.HAS, attr_name, None))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of each environment."""
        return self._call(Access.GET, attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute on each environment's outermost wrapper. It is set again after a restart."""
        self._call(Access.SET_OUTERMOST, attr_name, indices, (value,))

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of each environment, and return the results."""
        return self._call(Access.METHOD, method_name, indices, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Return whether each environment has a wrapper of this class."""
        return self._call(Access.IS_WRAPPED, class_name(wrapper_class), indices)

    def _call(
        self, access: Access, name: str, indices: VecEnvIndices, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> list[Any]:
        """Make a call once on each environment that owns one of these rows, and return a result for each row."""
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
        # A call in the middle of ``step`` comes from a signal handler, which cannot wait for that step.
        if not (self._is_in_step and self._supervisor.usable):
            self._require_idle(f"reach {name!r}")
        return self._calls.call(access, name, envs, args, kwargs)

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
        """Turn SB3's list of nested actions, one for each environment, into a batch for each leaf."""
        layout = self._action_layout
        if isinstance(actions, dict):
            return layout.split(actions, "actions")
        require_count(actions, self.num_envs)
        rows = [layout.split(action, f"environment {env}: action") for env, action in enumerate(actions)]
        return list(zip(*rows, strict=True))


class _BadIndexError(BadValueError, IndexError):
    """An index names no environment."""


class _CrashInfo(dict):
    """The info of a crash step.

    ``VecMonitor`` reads its keywords from every last step, and a first episode may lack them.
    """

    def __missing__(self, key: str) -> Any:
        if key == "episode":
            raise KeyError(key)
        return False if key == "is_success" else math.nan

    def copy(self) -> "_CrashInfo":
        """Keep the class, since ``VecMonitor`` reads from a copy."""
        return type(self)(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A saved replay buffer must not depend on this class.


class _MonitoredCrashInfo(_CrashInfo):
    """The info of a crash step of an environment in a ``Monitor``.

    SB3 then counts an episode's return only if the info has ``episode``, but its success whenever ``get`` finds one.
    If the two counts differed, the success rate would be wrong, and ``EvalCallback`` could not save its arrays.
    """

    def get(self, key: str, default: Any = None) -> Any:
        """Give no success for an episode that is not counted."""
        if key == "is_success" and "episode" not in self:
            return default
        return super().get(key, default)


def _choose_shape(descriptions: list[Description]) -> Shape:
    rows = Rows(descriptions, Autoreset.SAME_STEP)
    for name in ("observation_space", "action_space"):
        spaces = [getattr(description, name) for description in rows.descriptions]
        expected = Layout(spaces[0]).shapes()
        for env, space in enumerate(spaces):
            if Layout(space).shapes() != expected:
                raise BadValueError(
                    f"environment {env} has the {name} {space}, but environment 0 has {spaces[0]}. "
                    "To be batched, they need the same structure and shapes."
                )
    return Shape(rows, rows.descriptions[0].observation_space, rows.descriptions[0].action_space)


def _stack_leaf(space: gymnasium.Space, leaf: Leaf, values: list[Any]) -> np.ndarray:
    """Stack values as ``SubprocVecEnv`` does, or as objects where it could not."""
    are_numbers = all(isinstance(value, np.ndarray | np.generic | int | float) for value in values)
    if all(isinstance(value, str) for value in values) or (are_numbers and len(set(map(np.shape, values))) == 1):
        return np.stack(values)
    return np.fromiter(values, dtype=object, count=len(values))
