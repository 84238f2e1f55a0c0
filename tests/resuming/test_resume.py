"""``on_crash="resume"``."""

import functools
import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor, load_results

from safevec import CrashLoopError, EpisodePool, SafeEnv, SafeParallelVecEnv, SafeSubprocVecEnv, SafeVectorEnv
from safevec._cli.demo import undo_crashes
from tests.envs import Sampler
from tests.kinds.envs import batch_of, mpe, treasure
from tests.processes import kill_and_wait
from tests.resuming.envs import Aliasing, Crowd, Filmed, Fragile, Lives, Rebuilding, Strikes, Walk, atari, normalised
from tests.resuming.runs import compare_with_kills
from tests.support import assert_same, long
from tests.sweep import sweep

MODES = ["NextStep", "SameStep", "Disabled"]
NESTED = spaces.Dict({"box": spaces.Box(0, 1, (2,)), "text": spaces.Text(3)})


@pytest.mark.parametrize("n_workers", [long(None), 1])
@pytest.mark.parametrize("mode", MODES)
def test_kills_leave_no_trace(mode, n_workers):
    factories = [functools.partial(normalised, "Pendulum-v1")] * 2
    reports = compare_with_kills(factories, 24, (0, 3, 9, 10, 21), autoreset_mode=mode, n_workers=n_workers)
    assert all(report.old_seeds == report.new_seeds for report in reports)
    assert n_workers or reports[1].episode_step == 3


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        long(functools.partial(gymnasium.make, "CartPole-v1"), {"n_workers": 1}),
        long(functools.partial(Walk, "own"), {"n_workers": 1}),
        (functools.partial(Walk, "global"), {}),
        (lambda: Lives(Walk(length=14)), {"autoreset_mode": "SameStep"}),
        long(lambda: Lives(Walk(length=14)), {"autoreset_mode": "Disabled"}),
        long(functools.partial(Sampler, NESTED, NESTED), {"n_workers": 1}),
        (Crowd, {"n_workers": 1}),
        long(lambda: Aliasing(Walk()), {}),
        long(lambda: Rebuilding(Walk()), {}),
        long(Walk, {"recycle_after": 3}),
        long(Walk, {"recycle_after": 3, "n_workers": 1, "autoreset_mode": "SameStep"}),
        long(treasure, {"n_workers": 1}),
        (functools.partial(batch_of, Walk, 2, "NextStep"), {}),
        long(functools.partial(batch_of, Walk, 2, "Disabled"), {"autoreset_mode": "Disabled"}),
        long(mpe, {"n_workers": 1}),
        long(mpe, {"cls": SafeParallelVecEnv, "autoreset_mode": "SameStep"}),
    ],
)
def test_each_kind_of_environment_and_generator_is_resumed(factory, options):
    assert len(compare_with_kills([factory] * 2, 46, (12, 41), **options)) == 2


@pytest.mark.simulators
@pytest.mark.timeout(400)
@pytest.mark.parametrize("n_workers", [None, 1])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("factory", "steps", "cls"),
    [
        (functools.partial(normalised, "Ant-v5"), 40, SafeVectorEnv),
        (atari, 150, SafeVectorEnv),
        (mpe, 30, SafeParallelVecEnv),
    ],
    ids=["mujoco", "atari", "mpe"],
)
def test_real_simulators_are_resumed(factory, steps, cls, mode, n_workers):
    kills = np.random.default_rng(len(mode)).choice(steps, 3, replace=False).tolist()
    assert len(compare_with_kills([factory] * 2, steps, kills, cls, autoreset_mode=mode, n_workers=n_workers)) == 3


def test_calls_and_reset_options_are_played_where_they_came():
    def meddle(envs, step):
        if step in (2, 10, 12):
            envs.set_attr("level", [step, -step])
        if step == 11:
            envs.call("next_level")
        if step == 3:
            pytest.raises(AssertionError, envs.call, "next_level", but_not_in=0)
        if step == 9:
            envs.reset(options={"offset": 50})

    assert len(compare_with_kills([Walk] * 2, 16, (5, 13, 14), meddle=meddle, n_workers=1)) == 3


@pytest.mark.long
def test_ppo_ends_with_the_weights_of_a_run_with_no_fault(one_torch_thread):
    same, crashes = undo_crashes(3000, seed=2)
    assert same and crashes >= 2


@pytest.mark.parametrize("kind", ["segfault", long("hang"), long("lost")])
def test_crashes_in_any_place_count_nothing_twice_in_a_monitor(kind, tmp_path):
    # The first reset; a step; a replay; a last step, whose row is written; the reset after it; the replay's reset.
    plan = [("reset", 1), ("step", 3), ("step", 1), ("step", 7), ("reset", 2), ("reset", 1)]
    runs = []
    for name, strikes in (("clean", []), ("faulty", plan)):
        paths = [str(tmp_path / name / str(index)) for index in range(2)]
        factories = [lambda path=path, s=strikes: Strikes(Monitor(Walk(), path), s, kind, (1,)) for path in paths]
        with SafeSubprocVecEnv(factories, n_workers=1, seed=0, on_crash="resume", step_timeout=1.0) as venv:
            steps = [venv.reset(), *(venv.step(np.array([1, 2]))[:3] for _ in range(15))]
            runs.append((steps, sorted(load_results(tmp_path / name).r), [each.episodes for each in venv.stats()]))
    assert_same(*runs)
    assert [(report.operation, report.resumed) for report in venv.crashes] == [
        (operation, True) for operation in ("reset", "step", "replay", "step", "autoreset", "replay")
    ]


@pytest.mark.parametrize("source", ["np_random", "entropy"])
def test_a_finished_video_stays_as_it_is(source, tmp_path):
    def make():
        return gymnasium.wrappers.RecordVideo(Filmed(source), tmp_path, lambda episode: not episode, video_length=3)

    with SafeEnv(make, on_crash="resume") as env:
        assert env.reset() and [env.step(1) for _ in range(5)]
        before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
        kill_and_wait(env.pids[0])
        assert env.step(1)[3] == (source == "entropy")
    assert before and before == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}


@pytest.mark.parametrize(("on_crash", "rows"), [("resume", 3), ("truncate", 2)])
def test_monitors_inside_a_batch_keep_their_rows(on_crash, rows, tmp_path):
    def make():
        return batch_of(lambda: Monitor(Walk(), str(tmp_path / "0")), 1, "SameStep")

    with SafeSubprocVecEnv([make], seed=0, on_crash=on_crash) as venv:
        venv.reset()
        for step in range(21):
            step == 16 and kill_and_wait(venv.pids[0])
            venv.step(np.ones(1, int))
    assert len(load_results(tmp_path)) == rows and len(list(tmp_path.iterdir())) == 1


def test_three_crashes_at_one_step_are_a_truncation_for_that_environment_alone(tmp_path):
    options = {"on_crash": "resume", "max_consecutive_restarts": 1, "crash_log": tmp_path / "log", "seed": 0}
    with SafeVectorEnv([Fragile] * 2, n_workers=1, **options) as envs:
        envs.reset(options={"offset": 5})
        envs.step([1, 1])
        observations, _, _, truncated, info = envs.step([1, 9])
        assert truncated.tolist() == info["safevec.crash"].tolist() == [False, True]
        assert observations[:, 1].tolist() == [2, 1] and envs.step([1, 1])[0][:, 1].tolist() == [3, 0]
        assert [(each.resumed, each.episode_step) for each in envs.crashes] == [(False, 1)] * 3
        assert "three times at step 2" in str(envs.crashes[0])
        assert envs.crashes[-1].new_seeds[0] == 0 and envs.crashes[-1].new_seeds[1] != 1
        envs.reset(options={"offset": 5})
        with pytest.raises(CrashLoopError):
            envs.step([1, 9])
    assert [json.loads(line)["resumed"] for line in (tmp_path / "log").read_text().splitlines()] == [False] * 4


def test_getting_past_the_step_clears_the_count():
    with SafeEnv(functools.partial(Walk, length=99), on_crash="resume", max_consecutive_restarts=1) as env:
        env.reset()
        for step in range(1, 5):
            kill_and_wait(env.pids[0])
            assert env.step(1)[0][1] == step and env.crashes[-1].resumed


@pytest.mark.parametrize("source", [long("entropy"), "global"])
def test_what_twice_fails_to_repeat_is_truncated_and_not_tried_again(source):
    factories = [functools.partial(Walk, source)] * 2
    with SafeSubprocVecEnv(factories, n_workers=1, on_crash="resume") as venv, pytest.warns(match="twice") as caught:
        venv.reset()
        for _ in range(3):
            before = venv.step([1, 1])[0]
            kill_and_wait(venv.pids[0])
            _, _, dones, infos = venv.step([1, 1])
            assert dones.all() and infos[1]["safevec.crash"] and (infos[1]["terminal_observation"] == before[1]).all()
    reasons = [report.why_not_resumed for report in venv.crashes]
    assert "differs at" in reasons[0] and "differs at" in reasons[1] and "not tried again" in reasons[2]
    assert sum("twice" in str(each.message) for each in caught) == 2
    assert venv.restarts == [3, 3]


@pytest.mark.long
def test_a_replay_that_would_take_too_long_is_given_up():
    with SafeEnv(functools.partial(Walk, length=999), on_crash="resume", start_timeout=5) as env:
        env.reset()
        env.set_wrapper_attr("pause", 0.1)
        [env.step(0) for _ in range(60)]
        kill_and_wait(env.pids[0])
        assert env.step(0)[3] and "start_timeout" in env.crashes[0].why_not_resumed


def test_an_episode_beyond_the_bound_or_after_an_exception_is_truncated_and_the_next_is_not():
    with SafeEnv(functools.partial(Fragile, "bug"), on_crash="resume") as env:
        for words in ("longer than", "exception", None):
            env.reset(options={"offset": 5})
            if words == "longer than":
                [env.set_wrapper_attr("ballast", bytes(2**20)) for _ in range(20)]
            elif words:
                pytest.raises(KeyError, env.step, 9)
            env.step(1)
            kill_and_wait(env.pids[0])
            assert env.step(1)[3] == bool(words) and (not words or words in env.crashes[-1].why_not_resumed)


@pytest.mark.long
def test_the_journal_drops_what_no_episode_needs():
    with SafeVectorEnv([Walk] * 64, n_workers=1, on_crash="resume") as envs:
        envs.reset()
        steps = [envs.step(np.ones(64, int)) for _ in range(1003)]
        assert len(envs._steps._journal._full_pages) <= 1
        kill_and_wait(envs.pids[0])
        assert (envs.step(np.ones(64, int))[0][:, 1] == steps[-1][0][:, 1] + 1).all() and envs.crashes[0].resumed


def test_first_ready_batches_are_resumed():
    runs = []
    for kills in ((), (3, 20, 33)):
        runs.append({env: [] for env in range(4)})
        with SafeVectorEnv([Walk] * 4, n_workers=2, batch_size=2, on_crash="resume") as envs:
            envs.async_reset(seed=0)
            step = 0
            while step < 40 or min(map(len, runs[-1].values())) < 25:
                observations, *_, info = envs.recv()
                [runs[-1][env].append(own) for env, own in zip(info["env_id"], observations, strict=True)]
                envs.send(info["env_id"] + 1, info["env_id"])
                if (step := step + 1) in kills:
                    kill_and_wait(envs.pids[info["env_id"][0]])
    assert_same(*[{env: own[:25] for env, own in run.items()} for run in runs])


def test_no_interrupt_spoils_a_recording():
    with SafeVectorEnv([functools.partial(Walk, length=10**9)] * 2, n_workers=1, on_crash="resume") as envs:
        envs.reset()
        for call in (lambda: envs.step([1, 2]), lambda: envs.step([3], env_ids=[1]), lambda: envs.call("next_level")):
            sweep(call, lambda hit: envs.step(np.array([4, 5])))
        kill_and_wait(envs.pids[0])
        assert not envs.step([1, 1])[3].any() and envs.crashes[0].resumed


def test_a_pool_runs_a_task_again_with_its_own_seed():
    plan = [("step", 2), ("step", 9), ("step", 1), ("step", 1)]
    with EpisodePool(lambda: Strikes(Walk(), plan), lambda _: 1, 1, on_crash="resume") as pool:
        episodes = pool.collect(2, seed=5)
    assert [(each.seed in (5, 6), each.restarts) for each in episodes] == [(True, 1), (False, 3)]
    assert [report.resumed for report in pool.crashes] == [True, True, True, False]
