"""Faults in each place, for each kind of environment that has several rows."""

import functools

import numpy as np
import pytest

from safevec import SafeParallelVecEnv, SafeVectorEnv
from tests.envs import Fault
from tests.kinds.envs import Party, counters
from tests.supervisor.test_fault_matrix import CAUSES, quick_or_long

DRIVERS = {
    "agents as rows": (SafeVectorEnv, Party),
    "agents by name": (SafeParallelVecEnv, Party),
    "gymnasium batch": (SafeVectorEnv, functools.partial(counters, mode="SameStep")),
    "sb3 batch": (SafeVectorEnv, functools.partial(counters, mode="sb3")),
}
STORY = [("build", 1, 0), ("reset", 1, 1), ("step", 2, 2), ("reset", 2, 3)]  # place, visit, life
CASES = [
    quick_or_long(driver, kind, packed, quick=(kind, packed) == ("segfault", True) and driver != "sb3 batch")
    for driver in DRIVERS
    for kind in CAUSES
    for packed in (False, True)
]


@pytest.mark.parametrize(("driver", "kind", "packed"), CASES)
def test_a_crash_truncates_all_rows_of_its_worker_and_no_other(driver, kind, packed):
    (cls, make), count = DRIVERS[driver], 4 if packed else 2
    faults = [Fault(kind, place, at, (count - 1,), (life,)) for place, at, life in STORY]
    limits = {"step_timeout": 1.0, "start_timeout": 20 if "sb3" in driver else 4} if kind == "hang" else {}
    factories, by_name = [functools.partial(make, *faults)] * count, cls is SafeParallelVecEnv
    with cls(factories, autoreset_mode="SameStep", n_workers=2, spares=0, **limits) as envs:
        zeros, lost = np.zeros(envs.num_envs, int), np.arange(envs.num_envs) >= envs.num_envs // 2

        def step():
            *parts, info = envs.step(dict.fromkeys(envs.possible_agents, zeros) if by_name else zeros)
            assert not info.get("safevec.crash", zeros)[~lost].any()
            return *(part["stays"] if by_name else part for part in parts), info

        envs.reset(seed=0)
        before = step()[0]
        observations, _, terminated, truncated, info = step()
        assert (truncated == lost).all() and (info["safevec.crash"] == lost).all() and not terminated[lost].any()
        finals = [final["stays"] if by_name else final for final in info["final_obs"][lost]]
        np.testing.assert_array_equal(finals, before[lost])
        assert observations[lost][0, 1:3].tolist() == [3, 0]
        assert [("safevec.crash" in step()[4]) for _ in range(5)] == [False] * 3 + [True, False]
        assert envs.restarts == (4 * lost).tolist()
        last = "step" if "batch" in driver else "autoreset"  # a batch resets inside its own step
        assert [report.operation for report in envs.crashes] == ["build", "reset", "step", last]
        assert all(report.cause.startswith(CAUSES[kind]) and report.env == count - 1 for report in envs.crashes)


def test_an_absent_row_stays_absent_in_a_crash_step_and_no_other_does():
    faults = Fault("kill", "step", 7, (0,)), Fault("kill", "step", 4, (0,), (1,))
    with SafeVectorEnv([functools.partial(Party, *faults)], autoreset_mode="SameStep", crash_reward=-1) as envs:
        envs.reset()
        steps = [envs.step([0] * 3) for _ in range(11)]
    for step in (steps[6], steps[10]):  # At the first crash, the second agent had only just left.
        assert step[1].tolist() == [-1, 0, -1]
        assert step[4]["final_info"]["safevec.absent"].tolist() == [False, True, False]
