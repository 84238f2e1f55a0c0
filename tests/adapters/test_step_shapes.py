"""Vector rewards, steps of chosen environments, and short first-ready batches."""

import functools

import numpy as np
import pytest

from safevec import SafeEnv, SafeSubprocVecEnv, SafeVecError, SafeVectorEnv
from tests.envs import Echo, Gated, Scripted
from tests.kinds.envs import Vectors, treasure, vector
from tests.processes import kill_and_wait
from tests.sweep import sweep


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_vector_rewards_equal_a_plain_loops(mode):
    twins, due, ends = [treasure() for _ in range(3)], [False] * 3, 0
    with SafeVectorEnv([treasure] * 3, autoreset_mode=mode, n_workers=1, crash_reward=-3, spares=0) as envs:
        envs.reset(seed=0), envs.action_space.seed(0), [twin.reset() for twin in twins]
        for _ in range(30):
            actions = envs.action_space.sample()
            _, rewards, *_, info = envs.step(actions)
            assert rewards.shape == (3, 2) and "safevec" not in str(info)
            for index, twin in enumerate(twins):
                _, reward, done, *_ = (0, [0, 0], False) if due[index] else twin.step(actions[index])
                assert rewards[index].tolist() == list(reward)
                due[index], ends = done and mode == "NextStep", ends + done
                done and twin.reset()
        envs.reset()
        kill_and_wait(envs.pids[0])
        assert ends > 3 and envs.step(actions)[1].tolist() == [[-3, -3]] * 3


def test_a_reward_space_alone_makes_no_vectors():
    with SafeVectorEnv([functools.partial(treasure, linear=True)]) as envs:
        envs.reset()
        assert envs.step([0])[1].tolist() == [-2]


def test_vector_rewards_in_the_other_classes_and_in_a_batch():
    factory = functools.partial(Scripted, vector)
    with SafeEnv(factory) as env, SafeSubprocVecEnv([factory]) as venv:
        env.reset(), venv.reset()
        assert env.step(1)[1].tolist() == [0, 1]
        with pytest.raises(ValueError, match="must be one number"):
            venv.step([1])
    with SafeVectorEnv([factory] * 2, n_workers=1) as envs, SafeVectorEnv([lambda: Vectors([factory] * 2)]) as batch:
        envs.reset(), batch.reset()
        assert batch.step(np.array([0, 1]))[1].tolist() == [[5, 0], [5, 1]]
        with pytest.raises(ValueError, match="environment 1 returned one number"):
            envs.step([1, 0])


def test_chosen_environments_step_alone_and_answer_in_order():
    with SafeVectorEnv([Echo] * 4, n_workers=2, spares=0) as envs:
        envs.reset()
        observations, rewards, *_, info = envs.step(np.array([7, 8]), env_ids=[3, 0])
        assert (observations[:, 0].tolist(), rewards.tolist()) == ([3, 0], [7, 8])
        assert info["env_id"].tolist() == [3, 0] and info["action"].tolist() == [7, 8]
        assert envs.step(np.arange(4))[0][:, 2].tolist() == [2, 1, 1, 2]
        for ids, words in [([0, 0], "twice"), ([0, 4], "no environment 4"), ([], "empty"), ([0], "got 2 for 1")]:
            with pytest.raises(ValueError, match=words):
                envs.step(np.zeros(2, int), env_ids=ids)
        assert envs.step([Echo.CRASH], env_ids=[2])[4]["safevec.crash"].all()
        assert envs.step([1, 1], env_ids=[0, 3])[3].tolist() == [False, True]  # the neighbour is told at its own step

        def step(hit=None):
            action = next(actions)
            assert envs.step(np.array([action]), env_ids=[1])[1].tolist() == [action]

        actions = iter(range(10**6))
        sweep(step, step)


def test_a_time_out_gives_what_is_ready_and_at_least_one(tmp_path):
    with SafeVectorEnv([functools.partial(Gated, tmp_path / "gate")] * 3) as envs:
        envs.async_reset()
        assert len(envs.recv(timeout=60)[1]) == 3
        with pytest.raises(SafeVecError, match="for ever"):
            envs.recv(timeout=0)
        envs.send([1, 0], [0, 2])
        with pytest.raises(SafeVecError, match="for ever"):
            envs.recv()
        observations, *_, info = envs.recv(timeout=0)
        assert info["env_id"].tolist() == observations[:, 0].tolist() == [2] and info["steps"].tolist() == [1]
        (tmp_path / "gate").touch()
        assert envs.recv(timeout=60)[4]["env_id"].tolist() == [0]
        with pytest.raises(ValueError, match="timeout must be"):
            envs.recv(timeout=-1)
