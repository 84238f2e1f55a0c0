import functools
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from safevec import SafeSubprocVecEnv
from tests.envs import Counter, Sampler, Scripted
from tests.spaces import containers_of, fixed_spaces
from tests.support import assert_same

sb3_spaces = fixed_spaces | containers_of(fixed_spaces)


def plain(observations):
    return dict(observations) if isinstance(observations, dict) else observations


@settings(max_examples=15)
@given(sb3_spaces, sb3_spaces, st.integers(1, 5), st.integers(1, 3), st.integers(0, 99))
def test_trajectories_equal_dummy_vec_envs(observation_space, action_space, count, n_workers, seed):
    factories = [functools.partial(Sampler, observation_space, action_space)] * count
    theirs = DummyVecEnv(factories)
    action_space.seed(seed)
    with SafeSubprocVecEnv(factories, n_workers=n_workers) as ours:
        assert ours.seed(seed) == theirs.seed(seed)
        assert_same(ours.reset(), plain(theirs.reset()))
        for _ in range(30):
            actions = [action_space.sample() for _ in range(count)]
            actions = actions if action_space.shape is None else np.array(actions)
            observations, rewards, dones, infos = theirs.step(actions)
            infos = [{**info, "TimeLimit.truncated": bool(info["TimeLimit.truncated"])} for info in infos]
            assert_same(ours.step(actions), (plain(observations), rewards.astype(np.float64), dones, infos))
            assert ours.reset_infos == theirs.reset_infos


def test_reset_infos_that_were_kept_stay_as_they_were():
    class Numbered(gymnasium.Wrapper):
        resets = 0

        def reset(self, **arguments):
            self.resets += 1
            return self.env.reset(**arguments)[0], {"task": self.resets}

    with SafeSubprocVecEnv([lambda: Numbered(gymnasium.make("CartPole-v1", max_episode_steps=1))], spares=0) as venv:
        venv.reset()
        history = []
        for _ in range(3):
            history.append(venv.reset_infos)
            venv.step(np.zeros(1, int))
    assert history == [[{"task": 1}], [{"task": 2}], [{"task": 3}]]


@pytest.fixture(scope="module")
def venv():
    def monitored():
        return Monitor(Counter())

    with SafeSubprocVecEnv([Counter, monitored, monitored], "spawn", n_workers=2) as venv:
        yield venv


def test_it_is_a_subproc_vec_env_that_checks_the_start_method(venv):
    assert isinstance(venv, SubprocVecEnv)
    with pytest.raises(ValueError, match="cannot find context for 'x'"):
        SafeSubprocVecEnv([Counter], "x")


def test_attributes_have_sb3s_meanings(venv):
    venv.set_attr("level", 5, indices=[0, -1])
    assert venv.get_attr("level") == [5, 0, 5]
    assert venv.get_attr("level", indices=[2, 1, 2]) == [5, 0, 5] and venv.get_attr("level", np.int64(1)) == [0]
    assert venv.get_attr("unwrapped", []) == []
    venv.set_attr("function", lambda: 1)
    assert callable(venv.get_attr("function", 0)[0])
    assert venv.has_attr("results_writer") is False and venv.has_attr("here") is True
    with pytest.raises(AttributeError, match="nothing"):
        venv.get_attr("nothing")
    with pytest.raises(IndexError, match="no environment 3"):
        venv.get_attr("level", 3)


def test_monitor_and_asking_for_it_import_no_torch(venv):
    assert venv.env_is_wrapped(Monitor) == venv.env_is_wrapped(gymnasium.Wrapper) == [False, True, True]
    assert venv.env_method("run", lambda: "torch" in sys.modules) == [False] * 3


def test_seeds_and_options_are_used_once(venv):
    venv.seed(4)
    venv.set_options([{"a": 1}, {}, {"a": 3}])
    venv.reset()
    assert venv.get_attr("options") == [{"a": 1}, None, {"a": 3}]
    venv.reset()
    assert [seeds[-2:] for seeds in venv.get_attr("seeds")] == [[4, None], [5, None], [6, None]]
    assert venv.get_attr("options") == [None] * 3


def test_results_are_the_callers_own_and_a_reused_array_is_safe(venv):
    results = [(venv.reset(),)] + [venv.step(np.zeros(3, int)) for _ in range(5)]
    assert [result[0][0, 2] for result in results] == [0, 1, 2, 3, 4, 0]
    assert all(array.flags.writeable and array.flags.owndata for array in results[-1][:3])
    assert results[-1][3][0]["terminal_observation"][2] == 5 and results[-1][3][1]["episode"]["l"] == 5
    assert venv.render().shape == (32, 64, 3)


def test_reset_drops_a_step_in_flight(venv):
    venv.reset()
    venv.step_async(np.zeros(3, int))
    assert not venv.reset()[:, 2].any()


def test_actions_arrive_as_sent_and_may_be_kept():
    def box_actions():
        env = Counter(length=99)
        env.action_space = spaces.Box(-1, 1, (2,), np.float32)
        return env

    sent = [np.full((2, 2), 0.1), np.ones((2, 2), np.float32), np.ones((2, 1, 2), np.int8), [[1, 2.5], [3, 4]]]
    with SafeSubprocVecEnv([box_actions] * 2, n_workers=1) as venv:
        venv.reset()
        for actions in sent * 2:
            venv.step(actions)
        assert_same(venv.get_attr("actions", 1)[0], [actions[1] for actions in sent * 2])


def test_without_copies_a_view_is_valid_until_the_step_after_next():
    with SafeSubprocVecEnv([Counter], copy=False) as venv:
        venv.reset()
        view = venv.step(np.zeros(1, int))[0]
        venv.step(np.zeros(1, int))
        assert view[0, 2] == 1
        assert np.shares_memory(view, venv.step(np.zeros(1, int))[0])
    assert view[0, 2] == 3  # still mapped after close


def test_large_frames_and_loose_leaves():
    space = spaces.Dict({"frame": spaces.Box(0, 255, (300, 300, 3), np.uint8), "text": spaces.Text(5)})
    twins = [Sampler(space) for _ in range(3)]
    with SafeSubprocVecEnv([functools.partial(Sampler, space)] * 3, seed=0, n_workers=2) as venv:
        venv.reset(), [twin.reset(seed=seed) for seed, twin in enumerate(twins)]
        for _ in range(15):
            observations, _, dones, infos = venv.step(np.zeros(3, int))
            for env, twin in enumerate(twins):
                expected = twin.step(0)[0]
                if dones[env]:
                    assert_same(infos[env]["terminal_observation"], expected)
                    expected = twin.reset()[0]
                assert (observations["frame"][env] == expected["frame"]).all()
                assert observations["text"][env] == expected["text"]


def test_spaces_may_differ_in_their_bounds():
    factories = [functools.partial(Scripted, observation_space=spaces.Box(0, high, (2,))) for high in (1, 2)]
    with SafeSubprocVecEnv(factories) as venv:
        assert venv.observation_space == spaces.Box(0, 1, (2,))
