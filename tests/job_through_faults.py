"""The main job, through faults, with no pytest and no torch. Its argument is the machine that it must be running on."""

import functools
import importlib.util
import platform
import sys

import numpy as np
import psutil

import safevec
from tests.envs import Counter, Fault, WithSimulator


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def truncates(kind):
    factory = functools.partial(WithSimulator, Fault(kind, "step", 2))
    with safevec.SafeVectorEnv([factory] * 2, step_timeout=5 if kind == "hang" else 60, spares=0) as envs:
        envs.reset(seed=0)
        simulators = envs.get_attr("simulator")
        truncations = [envs.step([0, 0])[3].tolist() for _ in range(3)]
        assert truncations == [[False, False], [False, True], [False, False]]
        assert list(map(is_running, simulators)) == [True, False]
        simulators = envs.get_attr("simulator")
    assert not any(map(is_running, simulators))


def resumes_and_loads():
    import gymnasium

    factories = [functools.partial(gymnasium.make, "CartPole-v1")] * 2
    calm = gymnasium.vector.SyncVectorEnv(factories)
    calm.reset(seed=0)
    with safevec.SafeVectorEnv(factories, n_workers=1, on_crash="resume", spares=0) as envs:
        envs.reset(seed=0)
        for step in range(300):
            if step == 100:
                psutil.Process(envs.pids[0]).kill()
            if step == 200:
                envs.load_state_dict(envs.state_dict())
            np.testing.assert_array_equal(envs.step([0, 1])[0], calm.step([0, 1])[0])
        assert [report.resumed for report in envs.crashes] == [True]


def collects():
    with safevec.EpisodePool(functools.partial(Counter, Fault("abort", "step", envs=(0,))), n_workers=1) as pool:
        assert [episode.restarts for episode in pool.collect(2)] == [1, 0]


if __name__ == "__main__":
    assert platform.machine() == sys.argv[1]
    assert importlib.util.find_spec("torch") is None
    exec("from safevec import *")
    for kind in ("segfault", "kill", "hang", "lost"):
        truncates(kind)
    resumes_and_loads()
    collects()
    print("The job came through every fault.")
