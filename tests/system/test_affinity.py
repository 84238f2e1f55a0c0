import os

import numpy as np
import pytest

from safevec import SafeSubprocVecEnv
from safevec._system.affinity import homes, tied_to_core
from safevec._transport import tallies
from tests.envs import Scripted

CORES = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


def test_workers_get_homes_only_where_each_core_can_have_as_many():
    assert homes(len(CORES)) == [(core, False) for core in CORES]
    assert homes(2 * len(CORES)) == [(core, True) for core in CORES] * 2
    assert homes(len(CORES) + 1) is None


def test_only_workers_with_quick_steps_go_to_a_shared_core():
    rows = np.zeros((3, tallies.COLUMNS))
    rows[:, tallies.TIMED_STEPS], rows[:, tallies.STEP_SECONDS] = (1000, 1000, 0), (0.01, 1, 0)
    assert [tallies.are_quick(rows[own]) for own in ([0], [0, 1], [2])] == [True, False, False]


def test_a_process_is_tied_to_its_core_only_meanwhile():
    with tied_to_core(CORES[1]):
        assert os.sched_getaffinity(0) == {CORES[1]}
    assert os.sched_getaffinity(0) == set(CORES)
    with tied_to_core(CORES[-1] + 1):
        assert os.sched_getaffinity(0) == set(CORES)


@pytest.mark.parametrize("count", [2, 4])
def test_an_environment_never_sees_the_tie(count):
    def step(action):
        return np.zeros(2, np.float32), 0.0, False, False, {"cores": sorted(os.sched_getaffinity(0))}

    with SafeSubprocVecEnv([lambda: Scripted(step)] * count) as venv:
        venv.reset()
        assert all(info["cores"] == CORES for _ in range(200) for info in venv.step([0] * count)[3])
