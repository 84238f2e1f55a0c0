import copy
import functools
import os
import threading
import time

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from safevec import CrashLoopError, EpisodePool, SafeVecError, env_context
from safevec._pool.policy_pickler import encode_job
from safevec._pool.tasks import Job
from tests.envs import Counter, Fault, Sampler, strike, wait_for_file
from tests.processes import kill_and_wait
from tests.support import SHARED, assert_same, interrupt_after

pytestmark = pytest.mark.usefixtures("one_torch_thread")


@pytest.fixture(scope="module")
def pool():
    """Shared, so that its workers import torch once."""
    with EpisodePool(lambda: gymnasium.make("CartPole-v1"), None, n_workers=2, env_vars=SHARED) as pool:
        yield pool


def contents(episodes):
    return [
        (each.observations, each.actions, each.rewards, each.terminated, each.truncated, each.seed) for each in episodes
    ]


def sampling_network():
    class Network(torch.nn.Linear):
        def forward(self, observation):
            assert observation.dtype == self.weight.dtype and not torch.is_grad_enabled()
            return torch.distributions.Categorical(logits=super().forward(observation).float()).sample()

    return Network(4, 2)


def test_episodes_equal_a_plain_loops_on_any_number_of_workers(pool):
    pool.policy = network = sampling_network().double()
    episodes = pool.collect(12, seed=3)
    with EpisodePool(lambda: gymnasium.make("CartPole-v1"), network, n_workers=1) as alone:
        assert_same(contents(alone.collect(12, seed=3)), contents(episodes))
    env = gymnasium.make("CartPole-v1")
    torch.manual_seed(5)
    observations = [env.reset(seed=5)[0]]
    for action in episodes[2].actions:
        with torch.no_grad():
            assert action == network(torch.from_numpy(observations[-1]).double())
        observations.append(env.step(action)[0])
    assert_same(episodes[2].observations, np.array(observations))
    assert episodes[2].terminated is True and episodes[2].observations.flags.writeable


def test_seeds_go_on_counting_and_horizon_truncates(pool, capsys):
    pool.policy = None
    seeds = [episode.seed for n, seed in ((2, 10), (0, None), (3, None)) for episode in pool.collect(n, seed=seed)]
    assert seeds == [10, 11, 12, 13, 14]
    (episode,) = pool.collect(1, horizon=3, progress=True)
    assert (len(episode), len(episode.observations), episode.terminated, episode.truncated) == (3, 4, False, True)
    assert episode.returns(0.5).tolist() == [1.75, 1.5, 1] and "1/1" in capsys.readouterr().err


def test_each_call_sees_the_policy_as_it_is_now_even_in_a_restarted_worker(pool):
    class Agent:
        def __init__(self):
            self.network, self.bonus = torch.nn.Linear(300, 300).bfloat16(), 0
            self.device = torch.device("cuda")

    def look(env, agent, task):
        return agent.network.weight.unique().tolist(), agent.bonus, agent.device.type

    pool.policy = agent = Agent()
    for version in range(4):
        agent.network.weight.data.fill_(version)
        agent.bonus = version
        if version == 2:
            kill_and_wait(pool.pids[0])
        assert pool.map(look, range(6)) == [([version], version, "cpu")] * 6


def test_a_policy_that_needs_tensors_gets_them_and_its_state_is_reset(pool):
    class Agent:
        network = torch.nn.Linear(4, 2)

        def reset(self):
            self.calls = 0

        def __call__(self, observation):
            self.network(observation)
            self.calls += 1
            return torch.tensor(self.calls % 3 == 0).long()

    pool.policy = Agent()
    assert [episode.actions.tolist() for episode in pool.collect(6, horizon=4)] == [[0, 0, 1, 0]] * 6


@pytest.mark.long
def test_an_sb3_model_samples_normalises_and_travels_light(pool):
    venv = VecNormalize(DummyVecEnv([lambda: gymnasium.make("CartPole-v1")]))
    pool.policy = model = PPO("MlpPolicy", venv, n_steps=64, n_epochs=1, seed=0).learn(64)
    model.policy.action_net.weight.data *= 100
    (episode,) = pool.collect(1, seed=1)
    torch.manual_seed(1)
    expected = [model.predict(venv.normalize_obs(observation))[0] for observation in episode.observations[:-1]]
    assert episode.actions.tolist() == expected
    pool.policy = hoarder = DQN("MlpPolicy", "CartPole-v1", buffer_size=500_000)
    hoarder.exploration_rate = 1.0
    assert sum(map(len, encode_job(Job(hoarder, None, None)))) < 500_000
    assert_same(contents(pool.collect(4, seed=0)), contents(pool.collect(4, seed=0)))


def test_bulk_results_and_tensors_are_the_callers_own(pool):
    pool.policy = None
    results = pool.map(lambda env, policy, task: (np.full(300_000, task.item()), task * 2), torch.arange(6))
    pool.map(lambda env, policy, task: np.zeros(300_000), range(6))
    for number, (array, tensor) in enumerate(results):
        assert (array == number).all() and array.flags.writeable and tensor == 2 * number and not tensor.is_shared()


def test_tasks_go_to_whichever_worker_is_free(pool, tmp_path):
    def task(env, policy, number):
        (tmp_path / str(number)).touch()
        wait_for_file(tmp_path / ("3" if number == 0 else str(number)))
        return env_context().index

    pool.map(lambda *_: time.sleep(0.05), range(4))
    first, *others = pool.map(task, range(4))
    assert others == [1 - first] * 3


def test_an_exception_leaves_the_pool_usable_and_cancels_the_rest(pool):
    def endless_or_failing(env, policy, task):
        while task:
            env.reset()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        pool.map(endless_or_failing, [1, 0])
    with pytest.raises(KeyboardInterrupt), interrupt_after(0.2):
        pool.map(endless_or_failing, [1, 1, 1])
    assert pool.map(lambda env, policy, task: task, "abc") == ["a", "b", "c"]


def test_bad_input(pool):
    pool.policy = threading.Lock()
    with pytest.raises(SafeVecError, match="can be called with an observation"):
        pool.collect(1)
    with pytest.raises(SafeVecError, match="the policy, or fn, cannot be pickled"):
        pool.map(max, [1])
    pool.policy = None
    with pytest.raises(SafeVecError, match="horizon must be"):
        pool.collect(1, horizon=0)
    with pytest.raises(SafeVecError, match="the result of task 0 cannot be pickled"):
        pool.map(lambda *_: threading.Lock(), [1])


def test_nested_observations_and_actions_are_stacked_by_leaf():
    space = spaces.Dict({"pair": spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]), "text": spaces.Text(3)})
    with EpisodePool(functools.partial(Sampler, space, space), lambda observation: observation, 1) as pool:
        episode = max(pool.collect(5, seed=0), key=len)
    steps = len(episode)
    assert [part.shape for part in episode.observations["pair"]] == [(steps + 1,), (steps + 1, 2)]
    assert_same(episode.actions["pair"][1], episode.observations["pair"][1][:-1])
    assert episode.actions["text"] == episode.observations["text"][:-1]


@pytest.mark.parametrize("kind", ["segfault", "hang", "lost"])
def test_a_crashed_episode_runs_again_with_a_derived_seed(kind):
    with EpisodePool(lambda: Counter(Fault(kind, "step", 13, (0,))), None, 1, step_timeout=1, spares=0) as pool:
        episodes = pool.collect(40, seed=0)
    assert all(episode.observations[:, 2].tolist() == [0, 1, 2, 3, 4, 5] for episode in episodes)
    assert [(number, each.restarts) for number, each in enumerate(episodes) if each.seed != number] == [(2, 1)]
    (report,) = pool.crashes
    assert (report.task, report.old_seeds, report.new_seeds) == (2, (2,), (episodes[2].seed,))


def test_a_task_that_always_crashes_is_named():
    pool = EpisodePool(Counter, None, 2, max_consecutive_restarts=2)
    with pytest.raises(CrashLoopError, match=r"task 7 \(environment \d\) crashed during task: SIGABRT") as caught:
        pool.map(lambda env, policy, task: task == 7 and strike("abort"), range(200))
    assert caught.value.report.task == 7 and len(pool.crashes) == 3
    with pytest.raises(SafeVecError, match="closed"):
        pool.collect(1)


def test_a_long_healthy_task_is_no_hang_and_gets_the_real_environment():
    def long_episode(env, policy, task):
        env.reset()
        clone = copy.deepcopy(env)
        for _ in range(30):
            time.sleep(0.05)
            clone.step(0)
        return type(env).__name__, env.steps

    with EpisodePool(Counter, None, 1, step_timeout=0.8) as pool:
        assert pool.map(long_episode, [0]) == [("Counter", 0)] and not pool.crashes


def test_recycling_replaces_workers_between_episodes():
    with EpisodePool(Counter, None, 1, recycle_after=2) as pool:
        pids = pool.map(lambda *_: os.getpid(), range(5))
    assert pids[0] == pids[1] != pids[2] == pids[3] != pids[4] and not pool.crashes


def test_a_policy_that_names_the_environments_class_leaves_its_globals_alone():
    class Mine(Counter):
        GREEDY = 1

        def __init__(self):
            global SIMULATOR
            SIMULATOR = [7]
            super().__init__()

        def observe(self):
            return super().observe() * 0 + SIMULATOR[0]

        def close(self):
            self.reset()  # back to the home pose

    with EpisodePool(Mine, lambda observation: Mine.GREEDY, 1) as pool:
        assert (pool.collect(1)[0].observations == 7).all()


@pytest.mark.long
def test_an_abandoned_task_that_never_steps_is_not_waited_for(tmp_path):
    with EpisodePool(Counter, None, 2) as pool:
        with pytest.raises(ZeroDivisionError):
            pool.map(lambda env, policy, task: 1 / task and wait_for_file(tmp_path / "never", 600), [1, 0])
        assert len(pool.collect(2)) == 2 and not pool.crashes


def test_any_tensor_is_a_task(pool):
    base = torch.arange(6.0).reshape(2, 3)
    tasks = [
        torch.ones(1, 3)[:, 0],
        base.T,
        base[0, 0],
        base[:0],
        base[:1, :1].expand(2, 2),
        base > 2,
        base.to_sparse(),
    ]
    tasks += [
        (base * 1j).conj(),
        (base * 1j).conj().imag[:1, 1],
        base.bfloat16()[:, 1],
        base.clone().requires_grad_() * 2,
    ]
    pool.policy = None
    for sent, returned in zip(tasks, pool.map(lambda env, policy, task: task, tasks), strict=True):
        torch.testing.assert_close(returned, sent.detach(), rtol=0, atol=0)


def test_a_policy_that_remembers_a_gpu_by_name_runs_on_the_cpu(pool):
    device = "cuda:1"

    class Agent(torch.nn.Linear):
        DEVICE = "cuda"

        def forward(self, observation):
            assert self.label == "cuda"
            for name in (self.device, self.DEVICE, self.config["device"], device):
                observation = observation.to(name)
            return super().forward(observation).argmax()

    pool.policy = agent = Agent(4, 2)
    agent.device, agent.label, agent.config = "cuda", "cuda", {"device": "cuda:0"}
    assert len(pool.collect(2, horizon=3)) == len(pool.collect(2, horizon=3)) == 2 and agent.device == "cuda"


def test_options_that_a_pool_ignores_are_named():
    with pytest.warns(UserWarning, match="ignores copy, crash_reward, replay_methods"):
        EpisodePool(Counter, None, 1, crash_reward=-1, copy=False, replay_methods=["a"]).close()
