import os

import numpy as np
import pytest

from safevec import SafeSubprocVecEnv
from safevec._system.affinity import home_cores, on_core
from tests.envs import Scripted

CORES = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


def test_workers_get_homes_only_where_each_has_a_core():
    assert home_cores(len(CORES)) == CORES
    assert home_cores(len(CORES) + 1) is None and home_cores(2 * len(CORES)) is None


def test_a_process_is_tied_to_its_core_only_meanwhile():
    assert on_core(CORES[1], lambda: os.sched_getaffinity(0)) == {CORES[1]}
    assert on_core(CORES[-1] + 1, lambda: os.sched_getaffinity(0)) == os.sched_getaffinity(0) == set(CORES)


def test_an_environment_never_sees_the_tie():
    def step(action):
        return np.zeros(2, np.float32), 0.0, False, False, {"cores": sorted(os.sched_getaffinity(0))}

    with SafeSubprocVecEnv([lambda: Scripted(step)] * 2) as venv:
        venv.reset()
        assert all(info["cores"] == CORES for _ in range(200) for info in venv.step([0, 0])[3])
