"""Runs whole episodes, or the user's own rollout function, for an ``EpisodePool``."""

import copy
import sys
import time
from contextlib import nullcontext
from typing import Any

import numpy as np

from safevec._system.blackbox import CANCELLED, PHASE, TICKS
from safevec._system.shared_file import SharedFile
from safevec._transport.codec import decode
from safevec._transport.layout import Layout
from safevec._transport.messages import Job, Keepsakes, Phase, Retiring, RunTasks, Task, TaskDone
from safevec._worker import keepsakes
from safevec._worker.actors import Actor, ModelPolicy
from safevec._worker.episode import Episode
from safevec._worker.host import Host
from safevec._worker.outbox import Outbox
from safevec._worker.returns import Conformer, checked_reset, checked_step, explain_old_step
from safevec._worker.seeding import seed_globals

_TIME_SLICE = 0.02  # after this long, the rest of a handful goes back for whichever worker is free
_TASK, _CLOSE = int(Phase.TASK), int(Phase.CLOSE)
_IMMUTABLE = (np.generic, int, float, str)
_words: Any = [0] * (CANCELLED + 1)


class _Cancelled(BaseException):
    """Not an ``Exception``, so that the user's rollout function does not catch it."""


def _tick(phase: int) -> None:
    if _words[PHASE] == _CLOSE:  # the environment's own close may step or reset it
        return
    if _words[CANCELLED]:
        raise _Cancelled
    _words[TICKS] += 1
    _words[PHASE] = phase


class _Ticking:
    """Replaces a method on one environment, to show that a long task is alive.

    A wrapper would hide the environment's type and attributes from the user's function, and a closure
    would make a ``deepcopy`` step the original.
    """

    def __init__(self, method: Any, phase: Phase) -> None:
        self._method, self._phase = method, int(phase)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _tick(self._phase)
        result = self._method(*args, **kwargs)
        _tick(_TASK)
        return result


def _make_tick(env: Any) -> None:
    if not isinstance(env.step, _Ticking):
        vars(env).update(step=_Ticking(env.step, Phase.STEP), reset=_Ticking(env.reset, Phase.RESET))


class TaskRunner:
    def __init__(self, host: Host, shared: SharedFile, outbox: Outbox) -> None:
        global _words
        _words = host.words
        self._host, self._shared, self._outbox = host, shared, outbox
        (self._env,) = host.envs
        _make_tick(self._env)
        self._observations = Layout(self._env.observation_space)
        self._actions = Layout(self._env.action_space)
        first = None if self._observations.nested else self._observations.leaves[0]
        self._plain_form = first and (first.shape, first.dtype)
        self._conformer = Conformer(self._observations, outbox)
        self._normalising = keepsakes.has_statistics(self._env)
        self._version = 0
        self._job = Job(None, None, None)
        self._actor = Actor(None, self._env, self._observations)

    def run(self, request: RunTasks) -> Retiring | None:
        if request.job_version != self._version:
            self._load(request)
        deadline = time.monotonic() + _TIME_SLICE
        torch = sys.modules.get("torch")
        with torch.no_grad() if torch else nullcontext():
            for task in request.tasks:
                try:
                    self._outbox.post(TaskDone(task.number, self._run_one(task)))
                except _Cancelled:
                    break
                if self._normalising:
                    self._outbox.post(Keepsakes(self._host.first_index, keepsakes.save(self._env)))
                if self._host.recycler.due_after_episode():
                    return Retiring()
                if time.monotonic() > deadline:
                    break
        return None

    def _load(self, request: RunTasks) -> None:
        _words[PHASE] = Phase.BUILD  # this may import torch, which is no slow step
        (self._job,) = decode(self._shared.read(0, request.job_size))
        if isinstance(self._job.policy, ModelPolicy):
            self._job.policy.env = self._env
        if self._job.function is not None:
            _make_tick(self._env.unwrapped)  # which that function may step directly
        self._actor = Actor(self._job.policy, self._env, self._observations)
        self._version = request.job_version

    def _run_one(self, task: Task) -> Any:
        _tick(_TASK)
        self._host.note_seed(0, task.seed)
        seed_globals(task.seed)
        self._actor.begin_episode(task.seed)
        if task.argument is not None:
            return self._job.function(self._env, self._job.policy, decode(task.argument)[0])
        try:
            return self._collect(task)
        except ValueError as error:
            explain_old_step(error, self._host.first_index)
            raise

    def _collect(self, task: Task) -> Episode:
        index, horizon = self._host.first_index, self._job.horizon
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
        return Episode(
            _stack(self._observations, observations),
            _stack(self._actions, actions),
            np.array(rewards, dtype=np.float64),
            terminated,
            truncated,
            task.seed,
            task.restarts,
        )

    def _keep(self, observation: Any) -> list[Any]:
        if type(observation) is np.ndarray and (observation.shape, observation.dtype) == self._plain_form:
            return [observation.copy()]
        return list(map(_snapshot, self._conformer.leaves(observation, self._host.first_index)))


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
