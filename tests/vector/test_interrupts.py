"""Ctrl-C at a random moment, many times over."""

import random
import time

import numpy as np
import pytest

from safevec import EpisodePool, SafeSubprocVecEnv, SafeVectorEnv
from tests.envs import Counter
from tests.support import interrupt_after


def interrupt(luck, work):
    deadline = time.monotonic() + 30
    with pytest.raises(KeyboardInterrupt), interrupt_after(luck.uniform(0.001, 0.004)):
        while time.monotonic() < deadline:
            work()


@pytest.mark.parametrize("n_workers", [1, 3])
def test_environments_are_usable_after_it(either_system, n_workers):
    luck, actions = random.Random(0), np.zeros(3, int)
    with SafeSubprocVecEnv([Counter] * 3, n_workers=n_workers, step_timeout=20) as venv:
        venv.reset()
        for number in range(150):
            interrupt(luck, lambda: (venv.step(actions), venv.get_attr("level")))
            if number % 2:
                assert venv.env_method("set_level", number) == [number] * 3
                venv.step(actions)
            assert venv.reset()[:, [0, 2]].tolist() == [[0, 0], [1, 0], [2, 0]]
            assert venv.step(actions)[0][:, 2].tolist() == [1, 1, 1]
        assert not venv.crashes


def test_first_ready_batches_are_usable_after_it():
    luck = random.Random(0)
    with SafeVectorEnv([Counter] * 4, n_workers=2, batch_size=2, step_timeout=20) as envs:
        envs.async_reset()
        for _ in range(100):
            interrupt(luck, lambda: envs.send([0, 0], envs.recv()[4]["env_id"]))
            envs.async_reset()
            observations, *_, info = envs.recv()
            assert observations[:, 0].tolist() == info["env_id"].tolist() and not observations[:, 2].any()
            envs.send([0, 0], info["env_id"])
        assert not envs.crashes


def test_a_pool_is_usable_after_it_and_no_old_result_turns_up():
    luck = random.Random(0)
    with EpisodePool(Counter, None, n_workers=2, step_timeout=20) as pool:
        for number in range(100):
            interrupt(luck, lambda: pool.map(lambda env, policy, task: "old", range(20)))
            assert pool.map(lambda env, policy, task: task, [number] * 20) == [number] * 20
        assert not pool.crashes
