"""Evaluations that finish: a task for each episode, and a failure that costs only that task."""

import functools
import itertools
import pickle
import sys

import numpy as np
import pytest

from safevec import CrashLoopError, EpisodePool, SafeVecError, SafeVectorEnv, TaskFailure, env_context
from tests.envs import Counter, Echo, Fault, strike, wait_for_file
from tests.processes import wait_until
from tests.support import SHARED


class Tasks(Counter):
    """Its reset does what its options say."""

    def reset(self, *, seed=None, options=None):
        if (kind := (options or {}).get("strike")) and self.here.restarts < options.get("lives", 99):
            strike(kind)
        self.task = seed, (options or {}).get("name")
        return super().reset(seed=seed, options=options)

    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "task": self.task}


@pytest.fixture(scope="module")
def shared_pool():
    with EpisodePool(Tasks, n_workers=2, max_consecutive_restarts=1, spares=0, env_vars=SHARED) as pool:
        yield pool


def test_listed_seeds_and_options_survive_a_crash_and_failures_cost_only_their_task(shared_pool):
    options = [{"name": "a"}, {"strike": "segfault"}, {"strike": "bug"}, {"strike": "abort"}, {"name": "e"}]
    results = shared_pool.collect(seed=[5, 17, 99, 3, 4], options=options, infos=True, errors="return")
    assert [type(result) is TaskFailure for result in results] == [False, True, True, True, False]
    assert results[4].final_info == {"steps": 5, "is_success": True, "task": (4, "e")}
    assert [info["steps"] for info in results[0].infos] == [1, 2, 3, 4, 5]
    crashed, raised = pickle.loads(pickle.dumps(results[1:3]))
    assert (crashed.index, len(crashed.reports), type(raised.error)) == (1, 2, KeyError)
    assert "SIGSEGV" in str(crashed)
    with pytest.raises(SafeVecError, match="lists 2 seeds for 3"):
        shared_pool.collect(3, seed=[1, 2])
    assert shared_pool.metrics()["safevec/crashes"] == 4


def test_a_crashed_episode_keeps_its_listed_seed_and_a_crash_loop_keeps_the_results():
    with EpisodePool(Tasks, n_workers=1, max_consecutive_restarts=1, spares=0) as pool:
        (episode,) = pool.collect(seed=[17], options={"strike": "kill", "lives": 1})
        assert (episode.seed, episode.restarts, episode.final_info["task"][0]) == (17, 1, 17)
        with pytest.raises(CrashLoopError) as caught:
            pool.collect(options=[{}, {}, {"strike": "kill"}], seed=0)
    assert [episode.seed for episode in caught.value.results.values()] == [0, 1]


def test_workers_go_on_while_a_result_is_handled_and_leaving_cancels_the_rest(shared_pool, tmp_path):
    def mark(env, policy, task):
        (tmp_path / str(task)).touch()
        return 2 * task

    for index, result in shared_pool.as_completed(mark, itertools.count()):
        assert result == 2 * index
        wait_until(lambda: len(list(tmp_path.iterdir())) >= 3)
        break
    assert shared_pool.map(lambda env, policy, task: task, "ab") == ["a", "b"]
    assert len(list(tmp_path.iterdir())) < 1000


def test_any_object_can_be_the_environment_and_a_time_out_bounds_its_task(tmp_path):
    class Game:
        def close(self):
            (tmp_path / "closed").touch()

    def play(game, policy, task):
        return type(game).__name__ if task else wait_for_file(tmp_path / "never")

    with EpisodePool(Game, n_workers=1, step_timeout=1, max_consecutive_restarts=0, spares=0) as pool:
        hung, finished = pool.map(play, [0, 1], errors="return")
        assert "time-out" in str(hung)
        assert finished == "Game"
        # A hang in Python still gives back what the environment has rented, if there is a signal to end it with.
        assert (tmp_path / "closed").exists() is (sys.platform != "win32")
        with pytest.raises(SafeVecError):
            pool.collect(1)


def test_a_list_of_options_gives_each_environment_its_own():
    with SafeVectorEnv([Counter] * 2, n_workers=1) as envs:
        for given, expected in [([{"a": 1}, {"a": 2}], ({"a": 1}, {"a": 2})), ([1, 2], ([1, 2],) * 2)]:
            envs.reset(options=given)
            assert envs.get_attr("options") == expected


def test_finished_environments_get_new_tasks_and_a_crash_tries_the_same_one_again():
    tasks = iter([(12, {"name": "c", "strike": "kill", "lives": 1}), (13, {"name": "d"})])
    finished = []
    factories = [functools.partial(Tasks, length=length) for length in (2, 5)]
    with SafeVectorEnv(factories, batch_size=1, autoreset_mode="Disabled", spares=0) as envs:
        envs.async_reset(seed=[10, 11], options=[{"name": "a"}, {"name": "b"}])
        while len(finished) < 4:
            _, _, terminated, _, info = envs.recv()
            if not terminated[0]:
                envs.send([0], info["env_id"])
                continue
            finished.append(info["task"][0])
            for seed, options in itertools.islice(tasks, 1):
                envs.async_reset(seed=[seed], options=[options], env_ids=info["env_id"])
    assert sorted(finished) == [(10, "a"), (11, "b"), (12, "c"), (13, "d")]
    assert len(envs.crashes) == 1


def test_raise_on_makes_a_crash_an_ordinary_error():
    factory = functools.partial(Counter, Fault("lost", "step", envs=(0,)))
    with SafeVectorEnv([factory], raise_on=[ConnectionError]) as envs:
        envs.reset()
        with pytest.raises(ConnectionResetError):
            envs.step([0])
        assert (envs.crashes, envs.call("run", lambda: env_context().restarts)) == ([], (0,))


def test_stats_say_who_is_busy_while_a_step_is_in_flight(tmp_path):
    with SafeVectorEnv([functools.partial(Echo, gate=tmp_path / "gate")] * 2) as envs:
        envs.reset()
        envs.step_async(np.array([Echo.WAIT, 1]))
        wait_until(lambda: [each.operation for each in envs.stats()] == ["step", "idle"])
        wait_until(lambda: envs.stats()[0].busy_seconds > 0.05)
        assert envs.stats()[1].busy_seconds == 0
        (tmp_path / "gate").touch()
        envs.step_wait()
        assert {type(value) for value in envs.metrics().values()} <= {int, float}
