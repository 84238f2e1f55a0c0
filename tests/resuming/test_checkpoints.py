"""``state_dict`` and ``load_state_dict``."""

import base64
import functools
import json
import zlib

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import VecFrameStack

from safevec import SafeEnv, SafeParallelVecEnv, SafeSubprocVecEnv, SafeVecError, SafeVectorEnv, make_vec_env
from tests.envs import Sampler
from tests.kinds.envs import mpe
from tests.processes import kill_and_wait
from tests.resuming.envs import Strikes, Walk, normalised
from tests.resuming.runs import play, sampler
from tests.support import assert_same, long

pytestmark = pytest.mark.filterwarnings("error:.*checkpoint")
PENDULUM = functools.partial(normalised, "Pendulum-v1")


@pytest.mark.parametrize(
    ("cls", "factory", "mode", "at"),
    [
        (SafeVectorEnv, PENDULUM, "NextStep", 9),
        long(SafeVectorEnv, PENDULUM, "SameStep", 13),
        long(SafeVectorEnv, PENDULUM, "Disabled", 0),
        long(SafeParallelVecEnv, mpe, "NextStep", 10),
    ],
)
def test_another_vector_goes_on_with_the_same_numbers(cls, factory, mode, at, tmp_path):
    with cls([factory] * 3, autoreset_mode=mode, n_workers=1) as envs:
        act = sampler(envs)
        seen = [envs.reset(), *play(envs, act, range(at))][-1][0]
        torch.save({"envs": envs.state_dict()}, tmp_path / "state")
        actions = [act() for _ in range(20)]
        expected = play(envs, iter(actions).__next__, range(20))
    with cls([factory] * 3, autoreset_mode=mode, n_workers=2, on_crash="resume") as envs:
        assert_same(envs.load_state_dict(torch.load(tmp_path / "state")["envs"]), seen)
        assert_same(play(envs, iter(actions).__next__, range(1)), expected[:1])
        kill_and_wait(envs.pids[0])
        state = envs.state_dict()  # of an episode that began in the first vector
        for _ in range(2):
            assert_same(play(envs, iter(actions[1:]).__next__, range(19)), expected[1:])
            envs.load_state_dict(state)
        assert envs.restarts == [1, 1, 0]


def test_sb3_keeps_settings_and_counts_a_whole_episode_once(tmp_path):
    def make(folder):
        return make_vec_env(Walk, 2, monitor_dir=str(tmp_path / folder))

    with make("first") as first, make("second") as second:
        first.env_method("set_wrapper_attr", "level", 4)
        first.reset()
        seen = [first.step([1, 2]) for _ in range(3)][-1][0]
        state = json.loads(json.dumps(first.state_dict()))
        assert b"safevec._" not in zlib.decompress(base64.b64decode(state["content"]))
        assert_same(second.load_state_dict(state), seen)
        for _ in range(4):
            assert_same((ours := second.step([3, 4]))[:3], (theirs := first.step([3, 4]))[:3])
        assert (ours[3][0]["episode"]["r"], ours[3][0]["episode"]["l"]) == (theirs[3][0]["episode"]["r"], 7)
        kill_and_wait(second.pids[0])
        assert second.step([0, 0])[0][:, 2].tolist() == [4, 4]
    assert len((tmp_path / "second" / "0.monitor.csv").read_text().splitlines()) == 3


@pytest.mark.long
def test_a_state_from_just_after_a_crash_keeps_the_new_seed_and_the_time_to_recycle():
    with SafeVectorEnv([Walk] * 2, recycle_after=2) as first, SafeVectorEnv([Walk] * 2, recycle_after=2) as second:
        first.reset()
        play(first, lambda: [1, 1], range(10), lambda step: step == 9 and kill_and_wait(first.pids[0]))
        second.load_state_dict(first.state_dict())
        assert_same(*[play(envs, lambda: [2, 2], range(22)) for envs in (first, second)])


def test_a_crash_at_the_end_of_a_loaded_episode_counts_it_once(tmp_path):
    with SafeSubprocVecEnv(
        [lambda: Strikes(Monitor(Walk(), str(tmp_path)), [("reset", 2)])], on_crash="resume"
    ) as venv:
        venv.reset()
        venv.load_state_dict(venv.state_dict())
        [venv.step([1]) for _ in range(8)]
    assert venv.crashes[0].resumed and len(load_results(tmp_path)) == 1


def test_one_environment_loads_through_a_crash_in_its_replay():
    with SafeEnv(Walk) as first, SafeEnv(lambda: Strikes(Walk(), [("step", 2)])) as second:
        first.reset(seed=1)
        seen = [first.step(1) for _ in range(3)][-1][0]
        assert_same(second.load_state_dict(first.state_dict()), seen)
        assert_same((second.step(2), second.np_random.random()), (first.step(2), first.np_random.random()))
        assert [report.operation for report in second.crashes] == ["replay"]


def test_an_environment_that_does_not_repeat_is_truncated_with_a_warning():
    factories = [Walk, functools.partial(Walk, "entropy")]
    with SafeSubprocVecEnv(factories) as first, SafeSubprocVecEnv(factories, n_workers=1) as second:
        first.reset()
        seen = first.step([1, 1])[0]
        with pytest.warns(match="environment 1 cannot go on from the checkpoint") as caught:
            assert_same(second.load_state_dict(first.state_dict()), seen)
        observations, _, dones, infos = second.step([1, 1])
        assert dones.tolist() == [False, True] and (infos[1]["terminal_observation"] == seen[1]).all()
        assert_same(observations[0], first.step([1, 1])[0][0])
        assert len(caught) == 1 and not second.crashes


def test_first_ready_batches_go_on_with_what_was_in_flight():
    with SafeVectorEnv([Walk] * 3, batch_size=1) as first, SafeVectorEnv([Walk] * 3, batch_size=2) as second:
        first.async_reset()
        (taken,) = first.recv()[4]["env_id"]
        seen = second.load_state_dict(first.state_dict())
        observations, *_, info = second.recv()
        assert taken not in info["env_id"] and (observations == seen[info["env_id"]]).all()
        second.send([1], [taken])


def test_other_states_are_refused_and_change_nothing():
    with SafeVectorEnv([functools.partial(gymnasium.make, "CartPole-v1")] * 2, n_workers=1) as envs:
        with pytest.raises(SafeVecError, match="before the first reset"):
            envs.state_dict()
        envs.reset()
        state, pids = envs.state_dict(), envs.pids
        for other, words in [
            ({**state, "of": {**state["of"], "environments": ["CartPole-v0"] * 2}}, "CartPole-v0"),
            ({**state, "version": 3}, "Upgrade"),
            ({**state, "content": state["content"][:-40]}, "cut short"),
            ({"weight": 1}, "takes what"),
        ]:
            with pytest.raises(ValueError, match=words):
                envs.load_state_dict(other)
        assert not envs.step(np.zeros(2, int))[3].any() and envs.pids == pids
    with SafeEnv(Walk) as env, pytest.raises(ValueError, match="number of environments 2"):
        env.load_state_dict(state)


def test_saving_changes_nothing_among_first_ready_batches():
    with SafeVectorEnv([Walk] * 4, n_workers=2, batch_size=2, seed=0) as envs:
        envs.async_reset()
        steps = np.zeros(4, int)
        for _ in range(12):
            observations, *_, info = envs.recv()
            assert (observations[:, 1] == steps[info["env_id"]] % 8).all()
            envs.state_dict()
            envs.send(np.ones(2, int), info["env_id"])
            steps[info["env_id"]] += 1


def test_a_state_of_another_space_or_with_foreign_content_is_refused():
    def make(size):
        return SafeVectorEnv([functools.partial(Sampler, gymnasium.spaces.Discrete(size))], spares=0)

    with make(64) as large, make(16) as small:
        large.reset()
        small.reset()
        with pytest.raises(SafeVecError, match="n=64"):
            small.load_state_dict(large.state_dict())
        with pytest.raises(SafeVecError, match="damaged"):
            small.load_state_dict({**small.state_dict(), "content": large.state_dict()["content"]})
        assert small.step([0])[0] < 16


def test_a_saved_method_that_is_gone_is_named():
    class Plain(Walk):
        next_level = property()

    Plain.__name__ = Plain.__qualname__ = "Walk"
    with SafeVectorEnv([Walk], spares=0) as first, SafeVectorEnv([Plain], spares=0) as second:
        first.reset()
        first.call("next_level")
        with pytest.warns(match="next_level"):
            second.load_state_dict(first.state_dict())
        second.step([1])


def test_a_frame_stack_comes_back_with_the_state():
    with SafeSubprocVecEnv([Walk] * 2, n_workers=1, seed=0) as venv:
        stack = VecFrameStack(venv, 3)
        stack.reset()
        seen = stack.step([1, 2])[0].copy()
        state = stack.state_dict()
        expected = stack.step([3, 4])[0]
        stack = VecFrameStack(venv, 3)
        assert_same(stack.load_state_dict(state), seen)
        assert_same(stack.step([3, 4])[0], expected)
