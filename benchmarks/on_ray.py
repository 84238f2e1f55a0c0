"""The Ray back end on two nodes of this machine: ``scripts/loopback-only python -m benchmarks.on_ray``."""

import contextlib
import os
import socket

import numpy as np

from benchmarks import workloads
from benchmarks.contender import CORES, repeat
from benchmarks.measuring import ROOT, interleaved, print_table, ratio, shown, summary
from safevec import SafeVectorEnv


class OneEnv:
    def __init__(self, work):
        self.env = workloads.factory(work)()
        self.env.reset()

    def step(self, action):
        result = self.env.step(action)
        return (self.env.reset()[0], *result[1:]) if result[2] or result[3] else result


def race(ray, work, count, n_workers, with_actors, rounds=7):
    actions = np.arange(count) % 2
    with contextlib.ExitStack() as stack:
        steps = {}
        for backend in ("ray", "local"):
            envs = stack.enter_context(
                SafeVectorEnv([workloads.factory(work)] * count, n_workers=n_workers, backend=backend)
            )
            envs.reset()
            steps[f"safevec, {backend}"] = lambda envs=envs: len(envs.step(actions)[1])
        if with_actors:
            actors = [ray.remote(num_cpus=0)(OneEnv).remote(work) for _ in range(count)]
            steps["an actor for each"] = lambda: len(
                ray.get([each.step.remote(int(action)) for each, action in zip(actors, actions, strict=True)])
            )
        for step in steps.values():
            step()
        measures = {name: lambda step=step: np.divide(*repeat(step)(1.0)) for name, step in steps.items()}
        figures = {name: summary(speeds) for name, speeds in interleaved(measures, rounds).items()}
    rows = [[name, shown(own), f"{ratio(figures['safevec, ray'], own)['median']:.2f}"] for name, own in figures.items()]
    print_table(f"{work} x {count}", ["", "steps/s", "safevec on Ray / this"], rows)


if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("Ray contacts outside addresses when it starts. Run this through scripts/loopback-only.")
    import ray
    from ray.cluster_utils import Cluster

    os.environ["PYTHONPATH"] = str(ROOT)
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": max(1, CORES // 2), "include_dashboard": False})
    cluster.add_node(num_cpus=max(1, CORES // 2))
    ray.init(cluster.address, log_to_driver=False)
    cluster.wait_for_nodes()
    try:
        race(ray, "waiting", 16, None, with_actors=False)
        race(ray, "cartpole", 64, "auto", with_actors=True)
    finally:
        ray.shutdown()
        cluster.shutdown()
