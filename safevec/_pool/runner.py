"""Runs a pool's tasks in a worker: whole episodes, or the user's own function."""

import copy
import pickle
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import gymnasium
import numpy as np

from safevec._inheritance.carried import global_generators
from safevec._pool import heartbeat
from safevec._pool.actors import Actor, ModelPolicy
from safevec._pool.devices import move_to_cpu
from safevec._pool.results import Episode
from safevec._pool.tasks import Job, Task, TaskDone
from safevec._system.process.status import BEGAN, PHASE
from safevec._transport.codec import decode
from safevec._transport.layout import Layout
from safevec._transport.messages import Build, Phase
from safevec._transport.requests import JOB
from safevec._transport.tallies import Tally
from safevec._worker.drivers.nans import Nans
from safevec._worker.drivers.returns import Conformer, checked_reset, checked_step, explain_old_step
from safevec._worker.environments import Environments
from safevec._worker.parent import Parent
from safevec._worker.progress import Recycler, Stability

_TIME_SLICE = 0.02  # After this long, the rest of a chunk goes back, for whichever worker is free.
_IMMUTABLE = (np.generic, int, float, str, type(None))


class TaskRunner:
    """Serves a pool's requests, each of which is a chunk of tasks."""

    def __init__(self, environments: Environments, parent: Parent, build: Build, tree_root: int) -> None:
        self._environments = environments
        self._status = environments.status
        self._parent = parent
        self._requests = parent.requests
        self._worker = build.worker
        (self._env,) = environments.envs
        self._tally = Tally(parent.requests.tallies, build.envs)
        self._stability = Stability(parent, build)
        self._recycler = Recycler(build, 1, tree_root)
        self._heartbeat = heartbeat.start(self._status, parent.requests.control, self._tally)
        self._collector: _Collector | None = None  # Only a Gymnasium environment has episodes.
        if isinstance(self._env, gymnasium.Env):
            heartbeat.attach(self._env)
            self._collector = _Collector(self._env, parent, build)
        self._job_version = 0
        self._job = Job(None, None)
        self._actor: Actor | None = None

    def serve(self, request: int, local_indices: Sequence[int]) -> None:
        """Run the tasks in the mailbox."""
        try:
            self._heartbeat.beat(heartbeat.TASK)
            if self._requests.control[JOB] != self._job_version:
                self._load_job()
            tasks = pickle.loads(self._requests.mailboxes.read(self._requests.call_mailbox(self._worker)))
            torch = sys.modules.get("torch")
            with torch.no_grad() if torch else nullcontext():
                self._run_chunk(tasks)
        except heartbeat.Cancelled:
            pass
        except BaseException as error:
            self._parent.report(error)

    def _load_job(self) -> None:
        self._status[PHASE] = Phase.BUILD  # This may import torch, so start_timeout applies, and not step_timeout.
        self._job, may_name_devices = decode(self._requests.mailboxes.read(self._requests.job_mailbox))
        if may_name_devices:
            move_to_cpu(self._job.policy, self._job.function)
        if self._collector is not None:
            if isinstance(self._job.policy, ModelPolicy):
                self._job.policy.env = self._env
            if self._job.function is not None:
                heartbeat.attach(self._env.unwrapped)  # The user's function may step that directly.
            self._actor = Actor(self._job.policy, self._env, self._collector.observations)
        self._job_version = self._requests.control[JOB]

    def _run_chunk(self, tasks: list[Task]) -> None:
        """Each result joins the reply at once, so that a crash costs only the task that is running."""
        deadline = time.monotonic() + _TIME_SLICE
        for task in tasks:
            done = TaskDone(task.number, self._run_one(task))
            encoded = self._parent.encoder.encode(done, f"the result of task {task.number}")
            self._requests.mailboxes.append(self._requests.reply_mailbox(self._worker), encoded)
            self._tally.add_task()
            self._stability.note_episode(0)
            self._environments.save_after_episode(0)
            self._recycler.note_episodes(1)
            if self._recycler.is_due:
                self._parent.retire()
            if time.monotonic() > deadline:
                break

    def _run_one(self, task: Task) -> Any:
        self._heartbeat.beat(heartbeat.TASK)
        self._status[BEGAN] = time.time_ns()
        self._environments.note_seed(0, task.seed)
        global_generators.seed(task.seed)
        if self._actor is not None:
            self._actor.begin_episode(task.seed)
        argument = None if task.argument is None else decode(task.argument)[0]
        if self._job.function is not None:
            return self._job.function(self._env, self._job.policy, argument)
        assert self._collector is not None and self._actor is not None  # The trainer has seen to that.
        try:
            return self._collector.collect(self._actor, self._job, task, argument)
        except ValueError as error:
            explain_old_step(error, self._worker)
            raise


class _Collector:
    """Plays whole episodes of a Gymnasium environment."""

    def __init__(self, env: gymnasium.Env, parent: Parent, build: Build) -> None:
        self.observations = Layout(env.observation_space)
        self._actions = Layout(env.action_space)
        self._env = env
        self._parent = parent
        self._index = build.worker
        self._nans = Nans(build.on_nan, parent.warn_once)
        self._conformer = Conformer(self.observations, parent)
        first = self.observations.leaves[0] if self.observations.plain else None
        self._usual_form = None if first is None else (first.shape, first.dtype)

    def collect(self, actor: Actor, job: Job, task: Task, options: dict[str, Any] | None) -> Episode:
        """Play one episode."""
        arguments: dict[str, Any] = {} if options is None else {"options": options}
        observation, info = checked_reset(self._env.reset(seed=task.seed, **arguments), self._index)
        observations = [self._leaves_of(observation)]
        actions = []
        rewards = []
        infos = []
        terminated = truncated = False
        while not (terminated or truncated):
            action = actor.act(observations[-1])
            actions.append(list(map(_copy_of, self._actions.split(action, "the policy's action"))))
            observation, reward, terminated, truncated, info = checked_step(self._env.step(action), self._index)
            observations.append(self._leaves_of(observation))
            rewards.append(reward)
            if job.keeps_infos:
                infos.append(self._copy_of_info(info))
            truncated = truncated or (len(rewards) == job.horizon and not terminated)
        episode = Episode(
            _stack(self.observations, observations),
            _stack(self._actions, actions),
            np.array(rewards, dtype=np.float64),
            terminated,
            truncated,
            task.seed,
            task.restarts,
            final_info=self._copy_of_info(info),
            infos=infos if job.keeps_infos else None,
        )
        names = [leaf.name("observation") for leaf in self.observations.leaves]
        columns = self.observations.split(episode.observations, "observations")
        self._nans.check(self._index, [*zip(names, columns, strict=True), ("reward", episode.rewards)])
        return episode

    def _leaves_of(self, observation: Any) -> list[Any]:
        if type(observation) is np.ndarray and (observation.shape, observation.dtype) == self._usual_form:
            return [observation.copy()]
        return list(map(_copy_of, self._conformer.leaves(observation, self._index)))

    def _copy_of_info(self, info: dict[str, Any]) -> dict[str, Any]:
        """A value that cannot be pickled is left out, since it must not cost the episode."""
        copied = {}
        for key, value in info.items():
            try:
                if not isinstance(value, _IMMUTABLE):
                    (value,) = decode(b"".join(self._parent.encoder.encode(value, "")))
                copied[key] = value
            except Exception as error:
                self._parent.warn_once(
                    f"info {key}", f"info[{key!r}] cannot be pickled ({error.__cause__ or error}), so episodes lack it."
                )
        return copied


def _copy_of(value: Any) -> Any:
    """Environments reuse their arrays, and may write into an action."""
    if type(value) is np.ndarray:
        return value.copy()
    return value if isinstance(value, _IMMUTABLE) else copy.deepcopy(value)


def _stack(layout: Layout, steps: list[list[Any]]) -> Any:
    columns = zip(layout.leaves, zip(*steps, strict=True), strict=True)
    return layout.join([column if leaf.shape is None else np.array(column) for leaf, column in columns])
