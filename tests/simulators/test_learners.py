"""A real multi-agent simulator, and a learner that takes plain environments."""

import functools
import os
from importlib.util import find_spec
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest

from safevec import SafeEnv, SafeParallelVecEnv, SafeSubprocVecEnv
from tests.kinds.plain import compare_by_name, compare_rows
from tests.processes import kill_and_wait

pytestmark = pytest.mark.simulators


@pytest.fixture
def junctions(monkeypatch):
    import sumo

    monkeypatch.setenv("SUMO_HOME", sumo.SUMO_HOME)
    folder = Path(find_spec("sumo_rl").origin).parent / "nets" / "2x2grid"

    def make():
        import sumo_rl
        from pettingzoo.utils import AgentSelector

        sumo_rl.environment.env.agent_selector = AgentSelector  # its release uses PettingZoo's former name
        files = {"net_file": str(folder / "2x2.net.xml"), "route_file": str(folder / "2x2.rou.xml")}
        return sumo_rl.parallel_env(**files, num_seconds=60, sumo_seed=1, sumo_warnings=False)

    return make


def test_sumo_rl_equals_a_plain_loop(junctions):
    assert (
        compare_by_name(junctions, 2, 16)[1]
        == compare_rows(SafeSubprocVecEnv([junctions] * 2), junctions, 2, 16)[1]
        == 2
    )


def test_sumo_rl_survives_its_simulators_death(junctions):
    with SafeParallelVecEnv([junctions] * 2) as envs:
        envs.reset(seed=0)
        actions = dict.fromkeys(envs.possible_agents, np.zeros(2, int))
        kill_and_wait(psutil.Process(envs.pids[1]).children(recursive=True)[-1].pid)
        assert all(own.tolist() == [False, True] for own in envs.step(actions)[3].values())
        assert not any(own.any() for _ in range(2) for own in envs.step(actions)[3].values())
        assert envs.restarts == [0, 1] and envs.pids[1] != os.getpid()


def test_tianshou_collects_through_a_kill():
    from tianshou.algorithm.algorithm_base import RandomActionPolicy
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv

    safe = [SafeEnv(functools.partial(gymnasium.make, "CartPole-v1")) for _ in range(2)]
    envs, buffer = DummyVectorEnv([lambda env=env: env for env in safe]), VectorReplayBuffer(400, 2)
    collector = Collector(RandomActionPolicy(safe[0].action_space), envs, buffer)
    collector.reset()
    collector.collect(n_step=10, random=True)
    kill_and_wait(safe[1].pids[0])
    collector.collect(n_step=200, random=True)
    envs.close()
    assert len(buffer) == 210 and buffer.truncated.sum() == 1 and [env.restarts for env in safe] == [[0], [1]]
