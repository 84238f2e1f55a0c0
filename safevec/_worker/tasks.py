"""Runs whole episodes, or the user's own rollout function, for an ``EpisodePool``."""

import copy
import pickle
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from safevec._system.status import CLOSING, PHASE, REQUEST, TICKS
from safevec._transport import tallies
from safevec._transport.codec import decode
from safevec._transport.layout import Layout
from safevec._transport.messages import Build, Job, Milestone, Phase, Stable, Task, TaskDone
from safevec._transport.requests import CANCELLED, JOB
from safevec._worker.actors import Actor, ModelPolicy
from safevec._worker.devices import move_to_cpu
from safevec._worker.environments import Environments
from safevec._worker.episode import Episode
from safevec._worker.nans import Nans
from safevec._worker.parent import Leaving, Parent
from safevec._worker.returns import Conformer, checked_reset, checked_step, explain_old_step
from safevec._worker.seeding import seed_globals
from safevec._worker.tally import Tally

_TIME_SLICE = 0.02  # after this long, the rest of a handful goes back for whichever worker is free
_TASK, _RESET, _CLOSE = int(Phase.TASK), int(Phase.RESET), int(Phase.CLOSE)
_IMMUTABLE = (np.generic, int, float, str)
# Stand-ins outside a worker, where a task may have sent its environment.
_status: Any = [0] * (CLOSING + 1)
_shared: Any = [0] * (CANCELLED + 1)
_tally: Tally | None = None
_inside = False  # a wrapper's call, which is counted already


class _Cancelled(BaseException):
    """Not an ``Exception``, so that the user's rollout function does not catch it."""


def _tick(phase: int) -> None:
    if _status[PHASE] == _CLOSE:  # the environment's own close may step or reset it
        return
    if _status[REQUEST] < _shared[CANCELLED] or _status[CLOSING]:
        raise _Cancelled
    _status[TICKS] += 1
    _status[PHASE] = phase


class _Ticking:
    """Replaces a method on one environment, to show that a long task is alive.

    A wrapper would hide the environment's type and attributes from the user's function, and a closure
    would make a ``deepcopy`` step the original.
    """

    def __init__(self, method: Any, phase: Phase) -> None:
        self._method, self._phase = method, int(phase)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _tick(self._phase)
        result = self._method(*args, **kwargs) if _tally is None or _inside else self._tallied(_tally, args, kwargs)
        _tick(_TASK)
        return result

    def _tallied(self, tally: Tally, args: Any, kwargs: Any) -> Any:
        global _inside
        began, _inside = time.perf_counter(), True
        try:
            result = self._method(*args, **kwargs)
        finally:
            _inside = False
        if self._phase == _RESET:
            tally.add_reset(0, time.perf_counter() - began)
        else:
            tally.add_steps(0, 1, time.perf_counter() - began)
            tally.rows[0][tallies.STEPS] += 1
        return result


def _make_tick(env: Any) -> None:
    if not isinstance(env.step, _Ticking):
        vars(env).update(step=_Ticking(env.step, Phase.STEP), reset=_Ticking(env.reset, Phase.RESET))


class TaskRunner:
    def __init__(self, environments: Environments, parent: Parent, build: Build) -> None:
        global _status, _shared, _tally
        _tally = self._tally = Tally(parent.requests.tallies, environments.indices)
        self._nans = Nans(build.on_nan, parent.warn_once)
        _status, _shared = environments.status, parent.requests.words
        self._environments, self._parent, self._requests = environments, parent, parent.requests
        (self._env,), self._index = environments.envs, build.worker
        _make_tick(self._env)
        self._observations = Layout(self._env.observation_space)
        self._actions = Layout(self._env.action_space)
        first = None if self._observations.nested else self._observations.leaves[0]
        self._plain_form = first and (first.shape, first.dtype)
        self._conformer = Conformer(self._observations, parent)
        self._stable = not build.identities[0].restarts
        self._version = 0
        self._job = Job(None, None, None)
        self._actor = Actor(None, self._env, self._observations)

    def serve(self, word: int, positions: Sequence[int]) -> None:
        """Each result joins the reply at once, so a crash costs only the task that is running."""
        try:
            _tick(_TASK)
            if _shared[JOB] != self._version:
                self._load()
            torch = sys.modules.get("torch")
            with torch.no_grad() if torch else nullcontext():
                self._run(pickle.loads(self._requests.mailboxes.read(self._requests.call_box(self._index))))
        except _Cancelled:
            pass
        except BaseException as error:
            self._parent.report(error)

    def _run(self, tasks: list[Task]) -> None:
        deadline = time.monotonic() + _TIME_SLICE
        for task in tasks:
            done = TaskDone(task.number, self._run_one(task))
            chunks = self._parent.encoder.encode(done, f"the result of task {task.number}")
            self._requests.mailboxes.append(self._requests.reply_box(self._index), chunks)
            self._tally.rows[0][tallies.EPISODES] += 1
            if not self._stable:
                self._stable = True
                self._parent.send(Stable(self._index))
            if self._environments.finish_episodes(0):
                self._parent.send(Milestone.RETIRING)
                raise Leaving
            if time.monotonic() > deadline:
                break

    def _load(self) -> None:
        _status[PHASE] = Phase.BUILD  # this may import torch, which is no slow step
        self._job, names_devices = decode(self._requests.mailboxes.read(self._requests.job_box))
        if names_devices:
            move_to_cpu(self._job.policy, self._job.function)
        if isinstance(self._job.policy, ModelPolicy):
            self._job.policy.env = self._env
        if self._job.function is not None:
            _make_tick(self._env.unwrapped)  # which that function may step directly
        self._actor = Actor(self._job.policy, self._env, self._observations)
        self._version = _shared[JOB]

    def _run_one(self, task: Task) -> Any:
        _tick(_TASK)
        self._environments.note_seed(0, task.seed)
        seed_globals(task.seed)
        self._actor.begin_episode(task.seed)
        if task.argument is not None:
            return self._job.function(self._env, self._job.policy, decode(task.argument)[0])
        try:
            return self._collect(task)
        except ValueError as error:
            explain_old_step(error, self._index)
            raise

    def _collect(self, task: Task) -> Episode:
        index, horizon = self._index, self._job.horizon
        observations = [self._keep(checked_reset(self._env.reset(seed=task.seed), index)[0])]
        actions, rewards = [], []
        terminated = truncated = False
        while not (terminated or truncated):
            action = self._actor.act(observations[-1])
            actions.append(list(map(_snapshot, self._actions.split(action, "the policy's action"))))
            observation, reward, terminated, truncated, _ = checked_step(self._env.step(action), index)
            observations.append(self._keep(observation))
            rewards.append(reward)
            truncated = truncated or (len(rewards) == horizon and not terminated)
        episode = Episode(
            _stack(self._observations, observations),
            _stack(self._actions, actions),
            np.array(rewards, dtype=np.float64),
            terminated,
            truncated,
            task.seed,
            task.restarts,
        )
        names = [leaf.name("observation") for leaf in self._observations.leaves]
        columns = self._observations.split(episode.observations, "observations")
        self._nans.check(index, [*zip(names, columns, strict=True), ("reward", episode.rewards)])
        return episode

    def _keep(self, observation: Any) -> list[Any]:
        if type(observation) is np.ndarray and (observation.shape, observation.dtype) == self._plain_form:
            return [observation.copy()]
        return list(map(_snapshot, self._conformer.leaves(observation, self._index)))


def _snapshot(value: Any) -> Any:
    """Environments reuse their arrays, and may write into an action."""
    if type(value) is np.ndarray:
        return value.copy()
    return value if isinstance(value, _IMMUTABLE) else copy.deepcopy(value)


def _stack(layout: Layout, steps: list[list[Any]]) -> Any:
    columns = zip(*steps, strict=True)
    return layout.join(
        [part if leaf.shape is None else np.array(part) for leaf, part in zip(layout.leaves, columns, strict=True)]
    )
