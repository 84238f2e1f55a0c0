"""A run of plain steps goes past the queues. Whatever else then happens must find its way back to them."""

import functools
import multiprocessing
import random

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from safevec import SafeSubprocVecEnv, SafeVectorEnv
from safevec._transport import spin
from tests.envs import Counter, Fault, Gated, Sampler, Scripted
from tests.support import alive, assert_same, interrupt_after, kill_and_wait

pytestmark = pytest.mark.skipif(not spin.may_spin(2), reason="nothing spins on this machine")
ZEROS = np.zeros(2, int)


@pytest.fixture(autouse=True)
def spinning_always_pays(monkeypatch):
    """Otherwise a busy machine would keep these tests off the path that they are for."""
    monkeypatch.setattr(spin, "_MOST_SKIPPED", 0)
    monkeypatch.setattr(spin, "_BUDGET", 0.2)


def on_express(venv):
    return venv._lockstep._express is not None


def board(venv):
    """Step until the express has taken a step, and return the last observations."""
    venv.reset()
    for _ in range(50):
        observations = venv.step(ZEROS)[0]
        if on_express(venv):
            return observations
    pytest.fail("the express never formed")


@pytest.mark.parametrize("shape", [(3,), (3000,)], ids=["small", "too large for the channel's page"])
def test_it_gives_the_same_numbers(shape):
    factories = [lambda: Sampler(spaces.Box(0, 1, shape))] * 4
    theirs, rides = DummyVecEnv(factories), 0
    with SafeSubprocVecEnv(factories, n_workers=2) as ours:
        ours.seed(1), theirs.seed(1)
        assert_same(ours.reset(), theirs.reset())
        for number in range(300):
            actions = np.arange(4).astype([np.int64, np.int8][number // 20 % 2]) % 2
            got, expected = ours.step(actions), theirs.step(actions)
            for info in expected[3]:
                info["TimeLimit.truncated"] = bool(info["TimeLimit.truncated"])
            assert_same((got[0], got[2], list(got[3])), (expected[0], expected[2], expected[3]))
            assert got[1].tolist() == expected[1].tolist() and list(ours.reset_infos) == theirs.reset_infos
            rides += on_express(ours)
    assert rides > 50


@pytest.mark.parametrize("kind", ["segfault", "hang", "lost"])
def test_a_crash_is_a_truncation_at_the_last_good_observation(kind):
    factory = functools.partial(Counter, Fault(kind, "step", at=20), length=100)
    with SafeSubprocVecEnv([factory] * 2, step_timeout=2, spares=0) as venv:
        venv.reset()
        assert sum(venv.step(ZEROS) and on_express(venv) for _ in range(19)) > 5
        observations, _, dones, infos = venv.step(ZEROS)
        assert dones.tolist() == [False, True] and observations[:, 2].tolist() == [20, 0]
        assert (infos[1]["terminal_observation"][2], infos[1]["steps"], infos[1]["safevec.crash"]) == (19, 19, True)
        assert [venv.step(ZEROS)[0][:, 2].tolist() for _ in range(3)] == [[21, 1], [22, 2], [23, 3]]


def test_a_kill_between_two_steps_is_one_too():
    with SafeSubprocVecEnv([functools.partial(Counter, length=100)] * 2, spares=0) as venv:
        before = board(venv)
        kill_and_wait(venv.pids[1])
        observations, _, dones, infos = venv.step(ZEROS)
        assert dones.tolist() == [False, True] and observations[0, 2] == before[0, 2] + 1
        assert (infos[1]["terminal_observation"] == before[1]).all()


def test_an_exception_is_raised_and_no_step_is_taken_twice():
    with SafeSubprocVecEnv([functools.partial(Counter, Fault("bug", "step", at=20), length=100)] * 2) as venv:
        venv.reset()
        assert sum(venv.step(ZEROS) and on_express(venv) for _ in range(19)) > 5
        with pytest.raises(KeyError, match="missing"):
            venv.step(ZEROS)
        assert venv.get_attr("steps") == [20, 19]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_worker_may_retire(mode):
    factories = [functools.partial(Counter, length=6)] * 2
    with SafeVectorEnv(factories, autoreset_mode=mode, recycle_after=1, spares=0) as envs:
        envs.reset()
        expected = [1, 2, 3, 4, 5, 6, 0] if mode == "NextStep" else [1, 2, 3, 4, 5, 0]
        pids = set()
        for _ in range(2):
            pids.update(envs.pids)
            assert [envs.step(ZEROS)[0][1, 2] for _ in expected] == expected
        assert len(pids) == 4 and not envs.crashes


def test_it_does_not_repeat_a_step_of_first_ready_batches():
    with SafeVectorEnv([functools.partial(Counter, length=100)] * 4, n_workers=2) as envs:
        envs.reset()
        envs.step(np.zeros(4, int))
        envs.async_reset()
        envs.recv()
        envs.send(ZEROS, [0, 2])
        with pytest.raises(ValueError, match="seed"):
            envs.reset(seed=-1)
        assert envs.step(np.zeros(4, int))[0][:, 2].tolist() == [2, 1, 2, 1]


def test_a_last_step_that_an_exception_swallowed_is_not_shown_at_the_next_crash():
    faults = Fault("abort", "reset", 2), Fault("bug", "reset", lives=(1,)), Fault("abort", "step", 3, lives=(1,))
    with SafeVectorEnv([functools.partial(Counter, *faults)] * 2, autoreset_mode="SameStep", spares=0) as envs:
        envs.reset()
        with pytest.raises(KeyError):
            for _ in range(5):
                envs.step(ZEROS)
        _, _, terminated, truncated, info = [envs.step(ZEROS) for _ in range(4)][-1]
        assert (terminated[1], truncated[1], info["final_obs"][1][:3].tolist()) == (False, True, [1, 1, 2])


def test_a_late_reply_is_not_taken_for_the_next(tmp_path):
    with SafeVectorEnv([functools.partial(Gated, tmp_path / "gate")] * 2) as envs:
        steps = board(envs)[0, 2]
        envs.step_async(np.array([0, 1]))
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.01)
        (tmp_path / "gate").touch()
        assert envs.step(ZEROS)[0][:, 2].tolist() == [steps + 2] * 2


def test_close_with_a_step_in_flight_reaches_the_environments(tmp_path):
    factories = [functools.partial(Scripted, close=(tmp_path / name).touch) for name in "ab"]
    with SafeSubprocVecEnv(factories) as venv:
        board(venv)
        pids = venv.pids
        venv.step_async(ZEROS)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
    assert not any(map(alive, pids)) and not venv.crashes


def test_after_ctrl_c_every_environment_has_taken_the_same_steps():
    luck, rides = random.Random(0), 0
    with SafeSubprocVecEnv([functools.partial(Counter, length=10**9)] * 2, step_timeout=20) as venv:
        for number in range(200):
            board(venv)
            with pytest.raises(KeyboardInterrupt), interrupt_after(luck.uniform(0.0005, 0.002)):
                while True:
                    venv.step(ZEROS)
            rides += on_express(venv)
            if number % 2:
                first, second = venv.step(ZEROS)[0][:, 2]
                assert venv.get_attr("steps") == [first, second]
        assert rides > 50 and not venv.crashes
