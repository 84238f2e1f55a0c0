import collections
import contextlib
import functools
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from safevec import SafeVecError, SafeVectorEnv, env_context
from tests.envs import Counter, Fault, Gated, Sampler, wait_for_file
from tests.processes import wait_until
from tests.support import assert_same, long


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("n_workers", [2, long(5)])
def test_each_environment_has_the_trajectory_that_it_has_alone(mode, n_workers):
    factory = functools.partial(
        Sampler, spaces.Dict({"box": spaces.Box(0, 1, (2,)), "text": spaces.Text(4)}), spaces.Discrete(99)
    )
    twins = [SyncVectorEnv([factory], autoreset_mode=mode) for _ in range(5)]
    expected = [(twin.reset(seed=env)[0], [0], [False], [False], {}) for env, twin in enumerate(twins)]
    turns, luck = collections.Counter(), np.random.default_rng(0)
    with SafeVectorEnv([factory] * 5, batch_size=2, autoreset_mode=mode, n_workers=n_workers) as envs:
        envs.async_reset(seed=0)

        def take_a_turn():
            observations, rewards, terminated, truncated, info = envs.recv()
            actions = luck.integers(99, size=2)
            for row, env in enumerate(info["env_id"]):
                own, *outcome, own_info = expected[env]
                assert (observations["box"][row] == own["box"][0]).all() and observations["text"][row] == own["text"][0]
                assert [rewards[row], terminated[row], truncated[row]] == [part[0] for part in outcome]
                for key in own_info.keys() & {"action", "final_obs"}:
                    assert_same(info[key][row], own_info[key][0])
                expected[env] = twins[env].step(actions[row : row + 1])
                turns[env] += 1
            envs.send(actions[::-1], info["env_id"][::-1])

        while min(turns[env] for env in range(5)) < 30:  # so none is starved
            take_a_turn()


def serve(envs, slow=None):
    result = envs.recv()
    ids = result[4]["env_id"]
    envs.send((ids == slow).astype(int), ids)
    return result


def test_a_slow_environment_holds_up_no_other(tmp_path):
    with SafeVectorEnv([lambda: Gated(tmp_path / "gate")] * 3, batch_size=2) as envs:
        envs.async_reset()
        wait_until(lambda: 0 in serve(envs, slow=0)[4]["env_id"])
        assert {env for _ in range(50) for env in serve(envs)[4]["env_id"]} == {1, 2}
        (tmp_path / "gate").touch()
        wait_until(lambda: 0 in serve(envs)[4]["env_id"])


@pytest.mark.parametrize("kind", ["segfault", "hang"])
def test_recovery_happens_in_the_background(tmp_path, kind):
    def factory():
        if env_context().restarts:
            (tmp_path / "rebuilding").touch()
            wait_for_file(tmp_path / "gate")
        return Counter(Fault(kind, "step", 2))

    with SafeVectorEnv([factory] * 2, batch_size=1, step_timeout=1) as envs:
        envs.async_reset()
        wait_until(lambda: serve(envs) and (tmp_path / "rebuilding").exists())
        assert {serve(envs)[4]["env_id"][0] for _ in range(50)} == {0}
        (tmp_path / "gate").touch()
        observations, _, _, truncated, info = wait_until(lambda: (result := serve(envs))[4]["env_id"][0] and result)
        assert observations[0, :3].tolist() == [1, 0, 1] and truncated[0] and info["safevec.crash"][0]


def test_an_exception_leaves_the_others_going():
    with SafeVectorEnv([lambda: Counter(Fault("bug", "step"))] * 2, batch_size=1) as envs:
        envs.async_reset()
        with pytest.raises(KeyError):
            wait_until(lambda: not serve(envs))
        assert serve(envs)[4]["env_id"].tolist() == [0] and envs.get_attr("level") == (0, 0)


def test_misuse_is_refused_and_changes_nothing():
    with SafeVectorEnv([Counter] * 3, batch_size=2, n_workers=1) as envs:
        with pytest.raises(SafeVecError, match="Call async_reset"):
            envs.recv()
        envs.async_reset()
        assert envs.recv()[4]["env_id"].tolist() == [0, 1]
        for ids, message in [
            ([0, 3], "no environment 3"),
            ([0, -1], "no environment -1"),
            ([0, 0], "0 is in env_ids twice"),
            ([0, 2], "2 is still busy"),
            ([0.0, 1.0], "list of integers"),
            ([0], "got 2 for 1"),
        ]:
            with pytest.raises(SafeVecError, match=message):
                envs.send([0, 0], ids)
        with pytest.raises(SafeVecError, match="wait for ever"):
            envs.recv()
        with pytest.raises(SafeVecError, match="cannot be mixed"):
            envs.step([0, 0, 0])
        envs.send([0, 0], [0, 1])
        assert envs.recv()[4]["env_id"].tolist() == [2, 0]
        envs.reset()
        assert envs.step([0, 0, 0])[0][:, 2].tolist() == [1, 1, 1]


def test_a_step_after_first_ready_batches_is_one_of_all():
    with SafeVectorEnv([functools.partial(Counter, length=100)] * 4, n_workers=2) as envs:
        envs.async_reset()
        envs.recv()
        envs.send([0, 0], [0, 2])
        with pytest.raises(ValueError, match="seed"):
            envs.reset(seed=-1)
        assert envs.step(np.zeros(4, int))[0][:, 2].tolist() == [2, 1, 2, 1]


@pytest.mark.long
@pytest.mark.linux
def test_a_stopped_worker_is_never_waited_for():
    """Others are served between the request for its stack and its end."""
    with SafeVectorEnv([Counter] * 2, batch_size=1, step_timeout=1, spares=0) as envs:
        envs.async_reset()
        os.kill(envs.pids[1], signal.SIGSTOP)
        status, served = Path(f"/proc/{envs.pids[1]}/status"), 0
        while not envs.crashes:
            serve(envs)
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                served += int(re.search(r"ShdPnd:\s*(\w+)", status.read_text())[1], 16) > 0
        assert served > 5 and envs.crashes[0].cause.startswith("time-out")
