"""A real two-node cluster. `make test-ray` runs this in a network namespace with loopback alone."""

import contextlib
import functools
import os
import socket

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from safevec import EpisodePool, SafeEnv, SafeSubprocVecEnv, SafeVecError, SafeVectorEnv, env_context
from safevec._system.host import usable_cores
from tests.envs import Counter, Echo, Fault, Gated, Sampler, Scripted, WithSimulator
from tests.kinds.envs import Party, counters
from tests.kinds.plain import compare_by_name, compare_rows
from tests.processes import alive, wait_until
from tests.resuming.envs import Walk
from tests.resuming.runs import compare_with_kills
from tests.support import ROOT, assert_same, environ, recipe, run_python, run_script, started_script, write_script
from tests.sweep import sweep
from tests.vector import test_model, test_signals


def on_ray(test):
    isolated = [name for _, name in socket.if_nameindex()] == ["lo"]
    return pytest.mark.ray(pytest.mark.skipif(not isolated, reason="Ray runs only with loopback alone")(test))


@pytest.fixture(scope="module")
def cluster():
    import ray
    from ray.cluster_utils import Cluster

    os.environ["PYTHONPATH"] = str(ROOT)
    # With this, Ray hides all GPUs from an actor that reserves none, as its older versions always do.
    os.environ["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] = "1"
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 4, "include_dashboard": False})
    cluster.add_node(num_cpus=4, num_gpus=2)
    ray.init(cluster.address)
    cluster.wait_for_nodes()
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def nodes_of(envs):
    return envs._supervisor.nodes()


def test_without_ray_the_error_has_the_install_command(tmp_path):
    code = "import sys, safevec; sys.modules['ray'] = None; safevec.SafeVectorEnv([dict], backend='ray')"
    assert "pip install 'safevec[ray]'" in run_python(tmp_path, "-c", code, expect=1).stderr


@on_ray
def test_the_same_numbers_as_the_local_back_end_in_writable_arrays(cluster):
    import ray

    space = spaces.Dict({"frame": spaces.Box(0, 255, (200, 200, 3), np.uint8), "text": spaces.Text(4)})
    factories, runs = [functools.partial(Sampler, space, spaces.Box(-1, 1, (2,)))] * 5, []
    for backend in ("local", "ray"):
        with SafeVectorEnv(factories, autoreset_mode="SameStep", n_workers=3, backend=backend) as envs:
            envs.action_space.seed(0)
            run = [envs.reset(seed=0), *(envs.step(envs.action_space.sample()) for _ in range(15))]
            runs.append([*run, envs.reset(options={"reset_mask": np.arange(5) % 2 == 0})])
            nodes = set(nodes_of(envs))
    assert_same(*runs)
    finals = [final for step in runs[1][1:-1] for final in step[4].get("final_obs", ()) if final is not None]
    assert all(each["frame"].flags.writeable for each in [runs[1][1][0], *finals]) and finals
    assert len(nodes) == 2 and ray.is_initialized()


@on_ray
def test_a_step_is_one_call_for_each_node(cluster):
    with SafeSubprocVecEnv([Counter] * 6, backend="ray") as venv:
        venv.reset()
        nodes = list(venv._supervisor.backend._nodes.values())
        before = sum(node.exchanges for node in nodes)
        for _ in range(50):
            venv.step(np.zeros(6, int))
        assert len(nodes) == 2 and 100 <= sum(node.exchanges for node in nodes) - before < 150


@on_ray
@pytest.mark.parametrize("kind", ["segfault", "hang", "lost"])
def test_crashes_are_recovered_and_reported_as_they_are_locally(cluster, kind):
    runs = []
    for backend in ("local", "ray"):
        faults = Fault(kind, "step", 2), Fault(kind, "reset", 2, lives=(1,))
        factory = lambda faults=faults: (env_context().port, Counter(*faults))[1]  # noqa: E731
        with SafeSubprocVecEnv([factory] * 2, backend=backend, seed=0, step_timeout=2) as venv:
            runs.append(
                [
                    venv.reset(),
                    *([*step[:3], [dict(i) for i in step[3]]] for step in map(venv.step, np.zeros((9, 2), int))),
                ]
            )
    assert_same(*runs)
    assert [report.operation for report in venv.crashes] == ["step", "autoreset"]
    report = venv.crashes[0]
    assert report.node and "in strike" in report.stack and report.stderr == "last words\n"
    assert None not in report.new_ports != report.old_ports


@on_ray
def test_first_ready_batches_cross_nodes(cluster, tmp_path):
    with SafeVectorEnv([lambda: Gated(tmp_path / "gate")] * 4, batch_size=2, backend="ray") as envs:
        envs.async_reset()
        turns = np.zeros(4, int)
        while turns[1:].min() < 20 or not turns[0]:
            observations, *_, info = envs.recv()
            ids = info["env_id"]
            assert (observations[:, 0] == ids).all() and (observations[:, 2] == turns[ids]).all()
            turns[ids] += 1
            envs.send((ids == 0).astype(int), ids)
        assert turns[0] == 1
        (tmp_path / "gate").touch()


@on_ray
def test_policy_updates_cross_nodes(cluster):
    policy = torch.nn.Linear(200, 200)
    with EpisodePool(Counter, policy, 2, backend="ray") as pool:
        for version in range(3):
            policy.weight.data.fill_(version)
            assert pool.map(lambda env, policy, task: policy.weight.unique().tolist(), range(8)) == [[version]] * 8
        with pytest.raises(ZeroDivisionError):
            pool.map(lambda env, policy, task: 1 / task, range(8))
        pool.policy = None
        assert all(episode.observations.flags.writeable for episode in pool.collect(4))


@on_ray
def test_resources_are_reserved_and_given_back(cluster):
    import ray

    with SafeVectorEnv([Counter] * 8, n_workers="auto", backend="ray", resources={"GPU": 0.5}) as envs:
        assert sorted(envs.call("run", lambda: os.environ["CUDA_VISIBLE_DEVICES"])) == ["0"] * 4 + ["1"] * 4
        wait_until(lambda: "GPU" not in ray.available_resources())
        os.kill(envs.pids[0], 9)
        envs.reset()
    wait_until(lambda: ray.available_resources().get("GPU") == 2)


@on_ray
def test_a_request_that_cannot_be_met_says_what_is_missing(cluster):
    with pytest.raises(SafeVecError, match="licence: 2 x 1 needed, 0 in all"):
        SafeVectorEnv([Counter] * 2, backend="ray", resources={"CPU": 1, "licence": 1}, start_timeout=3)


@on_ray
def test_a_module_that_a_node_lacks_points_to_runtime_env(cluster, tmp_path, monkeypatch):
    write_script(tmp_path, "def make(): ...", "only_here.py")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SafeVecError, match=r"No module named 'only_here'.*runtime_env"):
        SafeVectorEnv([__import__("only_here").make], backend="ray")


@on_ray
def test_a_killed_trainer_leaves_nothing_on_any_node(cluster, tmp_path):
    source = f"""
        import ray, safevec
        from tests.envs import Fault, WithSimulator

        ray.init({cluster.address!r}, log_to_driver=False)
        envs = safevec.SafeVectorEnv([lambda: WithSimulator(Fault("hang", "step"))] * 2, backend="ray")
        envs.reset()
        simulators = envs.get_attr("simulator")
        envs.step_async([0, 0])
        print(*envs.pids, *simulators, flush=True)
        envs.step_wait()
    """
    with started_script(tmp_path, source) as trainer:
        pids = list(map(int, trainer.stdout.readline().split()))
        assert len(pids) == 4 and all(map(alive, pids))
        trainer.kill()
        wait_until(lambda: not any(map(alive, pids)), 30)


@pytest.fixture
def doomed(cluster):
    import ray

    node = cluster.add_node(num_cpus=16)
    cluster.wait_for_nodes()
    yield node
    cluster.remove_node(node)
    wait_until(lambda: not any(each["Alive"] and each["NodeID"] == node.node_id for each in ray.nodes()), 90)


@on_ray
@pytest.mark.parametrize("resources", [None, {"CPU": 1}])
def test_ppo_finishes_through_the_loss_of_a_node(doomed, resources, one_torch_thread):
    class KillsTheNode(BaseCallback):
        def _on_step(self):
            if self.n_calls == 40:
                raylet = psutil.Process(doomed.all_processes["raylet"][0].process.pid)
                for process in [raylet, *raylet.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):  # a keeper was quicker
                        process.kill()
            return True

    with SafeSubprocVecEnv([lambda: gymnasium.make("CartPole-v1")] * 4, backend="ray", resources=resources) as venv:
        lost = [env for env, node in enumerate(nodes_of(venv)) if node.startswith(doomed.node_id[:8])]
        model = PPO("MlpPolicy", venv, n_steps=64, n_epochs=1).learn(512, KillsTheNode())
        assert lost and model.num_timesteps == 512 and np.flatnonzero(venv.restarts).tolist() == lost
        assert not any(node.startswith(doomed.node_id[:8]) for node in nodes_of(venv))
    assert all(doomed.node_id[:8] in str(report) and report.new_seeds for report in venv.crashes)


@on_ray
def test_a_node_that_falls_silent_is_given_up_before_ray_notices(cluster, monkeypatch):
    monkeypatch.setattr("safevec._backends.ray.backend._LONGEST_SILENCE", 4)
    with SafeSubprocVecEnv([Counter] * 2, backend="ray", spares=0) as venv:
        venv.reset()
        (_, silent), worker = nodes_of(venv), venv.pids[1]
        agent = next(each for each in psutil.Process(worker).parents() if "NodeAgent" in each.cmdline()[0])
        agent.suspend()
        assert venv.step(np.zeros(2, int))[2].tolist() == [False, True]
        (report,) = venv.crashes
        assert report.node == silent not in nodes_of(venv) and "has not answered" in str(report)
        wait_until(lambda: not alive(worker) and not alive(agent.pid), 60)


@on_ray
def test_a_node_that_is_only_slow_to_answer_is_kept(cluster, monkeypatch):
    with SafeSubprocVecEnv([lambda: WithSimulator(Fault("abort", "step"))] * 2, backend="ray", spares=0) as venv:
        venv.reset()
        monkeypatch.setattr("safevec._backends.ray.backend._LONGEST_SILENCE", 0)
        for _ in range(20):
            venv.step(np.zeros(2, int))
        assert [report.cause for report in venv.crashes] == ["SIGABRT"]


@on_ray
def test_the_example_in_the_docs(cluster):
    assert recipe("ray.md", "Several machines")["observations"].shape == (8, 4)


@on_ray
def test_after_a_signal_at_any_point_the_next_call_answers_its_own_arguments(cluster):
    with SafeVectorEnv([functools.partial(Echo, 3)] * 4, n_workers=2, autoreset_mode="SameStep", backend="ray") as envs:
        envs.reset()
        for operation in (test_signals.step, test_signals.call):
            sweep(functools.partial(operation, envs), lambda hit: test_signals.check_everything(envs))


@on_ray
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_every_row_is_what_the_model_says(cluster, mode, tmp_path):
    test_model.play(mode, 2, 5, tmp_path, backend="ray", max_concurrency=1 if mode == "NextStep" else None)


@on_ray
def test_agents_batches_and_one_environment(cluster):
    twin = functools.partial(Party, placed=False)
    assert compare_rows(SafeSubprocVecEnv([twin] * 3, n_workers=2, backend="ray"), twin, 3, 12)[1] == 9
    assert compare_by_name(functools.partial(twin, mixed=True), 2, 12, same_step=True, backend="ray")[1] == 6
    factories, runs = [functools.partial(counters, Fault("kill", "step", 6), mode="Disabled")] * 2, []
    for backend in ("local", "ray"):
        with SafeVectorEnv(factories, autoreset_mode="SameStep", seed=0, backend=backend) as envs:
            runs.append([envs.reset(), *(envs.step([0] * 6) for _ in range(9)), envs.step([0] * 3, [3, 4, 5])])
            assert envs.restarts == [0, 0, 0, 1, 1, 1]
    assert_same(*runs)
    with SafeEnv(functools.partial(Counter, Fault("kill", "step", 1, (0,))), backend="ray") as env:
        env.reset()
        assert env.step(0)[4]["safevec.crash"] and env.reset()[0][1] == 1


@on_ray
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_kills_are_resumed(cluster, mode):
    assert len(compare_with_kills([Walk] * 4, 20, (3, 7, 16), autoreset_mode=mode, n_workers=2, backend="ray")) == 3


@on_ray
def test_a_lost_node_is_resumed_and_a_checkpoint_moves_to_one_machine(cluster, tmp_path):
    node = cluster.add_node(num_cpus=64)
    cluster.wait_for_nodes()
    options = {"backend": "ray", "on_crash": "resume", "recordings": tmp_path}
    with SafeSubprocVecEnv([Walk] * 3, **options) as venv, SafeSubprocVecEnv([Walk] * 3, n_workers=1) as twin:
        venv.reset()
        [venv.step([1, 2, 3]) for _ in range(10)]
        twin.load_state_dict(state := venv.state_dict())
        cluster.remove_node(node)
        steps = [venv.step([4, 5, 6]) for _ in range(9)]
        assert_same(steps, [twin.step([4, 5, 6]) for _ in range(9)])
        assert venv.crashes and all(each.resumed and os.path.exists(each.recording) for each in venv.crashes)
        assert [(each.steps, each.episodes, each.memory > 0) for each in venv.stats()] == [(19, 2, True)] * 3
        venv.load_state_dict(state)
        assert_same(venv.step([4, 5, 6]), steps[0])


@on_ray
def test_workers_get_their_share_of_threads_and_only_the_gpus_that_they_reserved(cluster):
    def seen(**options):
        with SafeVectorEnv([Counter], backend="ray", **options) as envs:
            return envs.call(
                "run", lambda: [os.environ.get(name) for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")]
            )

    assert seen()[0][1] == os.environ.get("CUDA_VISIBLE_DEVICES")
    assert seen(resources={"CPU": 1}) == ([os.environ.get("OMP_NUM_THREADS", str(usable_cores())), ""],)
    assert seen(resources={"GPU": 1}, env_vars={"OMP_NUM_THREADS": 7}) in [(["7", gpu],) for gpu in "01"]


@on_ray
def test_a_break_in_the_connection_to_a_node_is_no_crash(tmp_path):
    source = """
        import numpy as np, ray, safevec
        from tests.envs import Echo

        ray.init("local", num_cpus=2, include_dashboard=False)
        with safevec.SafeVectorEnv([Echo] * 2, backend="ray") as envs:
            envs.reset()
            steps = [envs.step(np.array([1, 2]))[0][:, 2].tolist() for _ in range(60)]
            print(steps == [[step, step] for step in range(1, 61)], len(envs.crashes))
    """
    # Ray's own switch: it drops some requests, and some replies to requests that were carried out.
    failures = '{"CoreWorkerService.grpc_client.PushTask":{"num_failures":6,"req_failure_prob":15,"resp_failure_prob":15,"in_flight_failure_prob":0}}'  # noqa: E501
    assert "True 0" in run_script(tmp_path, source, env=environ(RAY_testing_rpc_failure=failures)).stdout


@on_ray
def test_a_rollout_crosses_nodes_with_strings_and_lists_of_actions(cluster):
    def step(action):
        return np.full(2, action, np.float32), 0.0, action == 3, False, {"sent": type(action).__name__}

    rollouts = []
    for backend in ("local", "ray"):
        factory = functools.partial(Scripted, step, lambda: (np.zeros(2, np.float32), {}))
        with SafeVectorEnv([factory] * 4, n_workers=3, autoreset_mode="SameStep", backend=backend) as envs:
            envs.reset()
            rollouts.append(vars(envs.rollout(lambda observations, index: (sum(index) % 5).tolist(), 12)))
            assert [each.operation for each in envs.stats()] == ["idle"] * 4
    assert_same(*rollouts)
    assert rollouts[1]["infos"][0]["sent"][0] == "int"


@on_ray
def test_a_task_that_keeps_crashing_costs_only_itself(cluster):
    with EpisodePool(Counter, n_workers=2, max_consecutive_restarts=1, backend="ray") as pool:
        results = dict(pool.as_completed(lambda env, policy, task: task or os.abort(), range(4), errors="return"))
    assert "SIGABRT" in str(results.pop(0))
    assert results == {1: 1, 2: 2, 3: 3}
