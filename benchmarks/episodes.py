"""EpisodePool beside a Queue pool and a plain loop: ``python -m benchmarks.episodes``."""

import contextlib
import functools
import os
import time

import numpy as np
import psutil
import torch

from benchmarks import workloads
from benchmarks.contender import CORES
from benchmarks.measuring import family, interleaved, print_table, pss_megabytes, ratio, shown, summary
from safevec import EpisodePool

CASES = {"short": (workloads.cartpole, 10, 64), "long": (workloads.halfcheetah, 1000, 8)}  # horizon, episodes a call


class Policy(torch.nn.Module):
    def __init__(self, env, width):
        super().__init__()
        self.discrete = not env.action_space.shape
        sizes = (
            env.observation_space.shape[0],
            width,
            width,
            env.action_space.n if self.discrete else env.action_space.shape[0],
        )
        layers = [torch.nn.Linear(*pair) for pair in zip(sizes, sizes[1:], strict=False)]  # noqa: RUF007
        self.network = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1], torch.nn.Tanh(), layers[2])

    def forward(self, observation):
        output = self.network(observation)
        return torch.multinomial(output.softmax(-1), 1)[0] if self.discrete else output.tanh()

    def update(self):
        self.network[0].bias.data += 1e-6


@torch.no_grad()
def roll_out(env, policy, horizon, seed):
    torch.default_generator.manual_seed(seed)
    observations = [env.reset(seed=seed)[0]]
    actions = []
    rewards = []
    for _ in range(horizon):
        actions.append(policy(torch.from_numpy(observations[-1]).float()).numpy()[()])
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
        if terminated or truncated:
            break
    return np.array(observations), np.array(actions), np.array(rewards)


def queue_worker(tasks, results, own_env, own_policy):
    torch.set_num_threads(1)
    for env, policy, horizon, seed in iter(tasks.get, None):
        results.put(roll_out(env or own_env, policy or own_policy, horizon, seed))


@contextlib.contextmanager
def queue_pool(env, policy, horizon, tuned):
    """Workers that stay, one thread each, numpy results. Each task holds the environment and the policy, unless
    ``tuned``: then workers keep both, and read weights that the learner changes in place under them."""
    context = torch.multiprocessing.get_context("spawn")
    tasks = context.Queue()
    results = context.Queue()
    kept = (env, policy.share_memory())
    sent = (None, None)
    kept, sent = (kept, sent) if tuned else (sent, kept)
    workers = [context.Process(target=queue_worker, args=(tasks, results, *kept), daemon=True) for _ in range(CORES)]
    for worker in workers:
        worker.start()

    def collect(count):
        for seed in range(count):
            tasks.put((*sent, horizon, seed))
        return [results.get(timeout=300) for _ in range(count)]

    yield collect
    for worker in workers:
        worker.kill()
        worker.join()


def episodes_per_second(collect, policy, count, seconds=1.0):
    calls = 0
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        policy.update()
        collect(count)
        calls += 1
    return calls * count / elapsed


def race(case, rounds):
    factory, horizon, count = CASES[case]
    env = factory()
    policy = Policy(env, 1000)
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(EpisodePool(factory, policy))
        collectors = {
            "EpisodePool": lambda count: pool.collect(count, horizon, seed=0),
            "Queue pool": stack.enter_context(queue_pool(factory(), policy, horizon, tuned=False)),
            "Queue pool, only seeds sent": stack.enter_context(queue_pool(factory(), policy, horizon, tuned=True)),
            "plain loop": lambda count: [roll_out(env, policy, horizon, seed) for seed in range(count)],
        }
        for collect in collectors.values():
            collect(count)
        measures = {
            name: functools.partial(episodes_per_second, each, policy, count) for name, each in collectors.items()
        }
        figures = {name: summary(speeds) for name, speeds in interleaved(measures, rounds).items()}
    rows = [
        [
            name,
            shown(own, ",.1f"),
            *(f"{ratio(own, figures[peer])['median']:.2f}" for peer in ("Queue pool", "plain loop")),
        ]
        for name, own in figures.items()
    ]
    title = f"{case}: {factory.__name__}, {count} episodes of at most {horizon} steps a call, on {CORES} cores"
    print_table(title, ["", "episodes/s", "/ Queue pool", "/ plain loop"], rows)
    return figures


def soak(updates=1000, episodes=100):
    policy = Policy(workloads.cartpole(), 1000)
    samples = {}
    with EpisodePool(workloads.cartpole, policy) as pool:
        for update in range(1, updates + 1):
            policy.update()
            pool.collect(episodes, horizon=2)
            if update in (updates // 10, updates // 2, updates):
                tree = family(os.getpid())
                descriptors = sum(map(psutil.Process.num_fds, tree))
                samples[update * episodes] = [round(pss_megabytes(tree), 1), descriptors, len(os.listdir("/dev/shm"))]
    rows = [[f"{done:,}", *sample] for done, sample in samples.items()]
    print_table(f"{updates:,} policy updates", ["episodes", "PSS MB", "descriptors", "files in /dev/shm"], rows)
    return samples


def stream(tasks=100_000):
    """Measure the memory of one long ``as_completed``, whose results have 1 KB each."""
    samples = {}
    with EpisodePool(workloads.cartpole) as pool:
        for done, _ in enumerate(pool.as_completed(lambda env, policy, task: bytes(1000), range(tasks)), 1):
            if done in (tasks // 10, tasks // 2, tasks):
                samples[done] = round(pss_megabytes(family(os.getpid())), 1)
    print_table("as_completed", ["tasks", "PSS MB"], [[f"{done:,}", size] for done, size in samples.items()])
    return samples


def measure(rounds=7):
    torch.set_num_threads(1)
    return {"soak": soak(), "stream": stream(), **{case: race(case, rounds) for case in CASES}}


if __name__ == "__main__":
    measure()
