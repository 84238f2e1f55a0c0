"""``SafeEnv``."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from safevec import SafeEnv, SafeVecError
from tests.envs import Counter, Echo, Fault, Sampler
from tests.processes import alive
from tests.spaces import LOOSE_SPACES
from tests.support import assert_same
from tests.sweep import sweep


@pytest.mark.long
@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_it_passes_gymnasiums_checks(name):
    with SafeEnv(functools.partial(gymnasium.make, name, render_mode="rgb_array")) as env:
        check_env(env)
        assert env.spec.id == name and env.render().ndim == 3


def test_it_gives_what_the_environment_does():
    space = spaces.Dict({"box": spaces.Box(0, 1, (2,)), "more": spaces.Tuple([LOOSE_SPACES["text"]])})
    twin = Sampler(space, spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,)), spaces.Text(3)]))
    with SafeEnv(functools.partial(Sampler, space, twin.action_space)) as env:
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step(twin.action_space.sample())
        assert_same(env.reset(seed=1), twin.reset(seed=1))
        for _ in range(30):
            action = twin.action_space.sample()
            observation, reward, terminated, truncated, info = twin.step(action)
            assert_same(env.step(action), (observation, reward, bool(terminated), bool(truncated), info))
            if terminated or truncated:
                assert_same(env.reset(), twin.reset())


def test_a_crash_is_a_truncation_and_the_next_reset_gives_the_new_environment():
    with SafeEnv(functools.partial(Counter, Fault("segfault", "step", 2, (0,))), crash_reward=-1) as env:
        env.set_wrapper_attr("level", 4)
        env.reset()
        before = env.step(0)[0]
        observation, *numbers, info = env.step(0)
        assert (observation == before).all() and numbers == [-1, False, True] and info["safevec.crash"] is True
        assert env.reset()[0][1:3].tolist() == [1, 0] and env.step(0)[1:4] == (1, False, False)
        assert (env.get_wrapper_attr("level"), env.restarts, env.crashes[0].cause) == (4, [1], "SIGSEGV")
        (pid,) = env.pids
    assert not alive(pid)
    with pytest.raises(SafeVecError, match="closed"):
        env.reset()


def test_wrappers_reach_into_the_worker():
    with gymnasium.wrappers.RecordEpisodeStatistics(SafeEnv(Counter)) as env:
        assert env.has_wrapper_attr("level") and not env.has_wrapper_attr("nothing")
        assert env.get_wrapper_attr("set_level")(level=3) == 3 == env.get_wrapper_attr("level")
        env.set_wrapper_attr("level", 5)
        assert env.unwrapped.get_wrapper_attr("level") == 5 and env.get_wrapper_attr("restarts") == [0]
        with pytest.raises(AttributeError, match="nothing"):
            env.get_wrapper_attr("nothing")
        first = env.reset(seed=0)[0][3]
        assert env.np_random.random() != first
        assert [env.step(0)[4] for _ in range(5)][-1]["episode"]["l"] == 5


def test_after_an_interrupt_the_next_step_answers_its_own_action():
    actions = iter(range(1, 10**6))

    def step():
        assert env.step(np.int64(action := next(actions)))[1] == action

    with SafeEnv(Echo) as env:
        env.reset()
        sweep(step, lambda hit: step())
