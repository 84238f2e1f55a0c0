"""What real simulators do in a worker: watchdogs, large calls, scene files, and odd interfaces."""

import _thread
import functools
import os
import signal
import threading
import time
import tracemalloc

import numpy as np
import psutil
import pytest

from safevec import SafeSubprocVecEnv, SafeVecError, SafeVectorEnv, env_context
from tests.envs import Echo, Scripted, wait_for_file
from tests.processes import kill_and_wait, wait_until
from tests.support import WINDOWS, run_script


def test_an_environments_own_watchdog_can_interrupt_it(tmp_path):
    def watched(interrupt):
        threading.Timer(0.05, interrupt).start()
        try:
            wait_for_file(tmp_path / "never")
        except KeyboardInterrupt:
            return "interrupted"

    ways = [_thread.interrupt_main, lambda: signal.raise_signal(signal.SIGINT)]
    if not WINDOWS:
        ways.append(lambda: os.kill(os.getpid(), signal.SIGINT))
        ways.append(lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    with SafeVectorEnv([Echo], step_timeout=30) as envs:
        for interrupt in ways:
            assert envs.call("run", functools.partial(watched, interrupt)) == ("interrupted",)


@pytest.mark.posix
def test_an_environment_that_hangs_in_python_is_closed_before_its_worker_is_killed(tmp_path):
    def make():
        session = tmp_path / f"session {env_context().restarts}"
        session.touch()
        return Scripted(step=lambda action: wait_for_file(tmp_path / "never"), close=session.unlink)

    with SafeVectorEnv([make], step_timeout=1, spares=0) as envs:
        envs.reset()
        envs.step([0])
        assert envs.crashes[0].cause.startswith("time-out")
        assert [path.name for path in tmp_path.iterdir()] == ["session 1"]


def test_a_restarted_worker_does_not_grow_with_each_file_that_it_creates(tmp_path):
    def growth_from_creating_files():
        wait_until(lambda: time.time() > psutil.Process().create_time() + 2)  # Its very first files are remembered.
        paths = [str(tmp_path / f"frame {number}") for number in range(2000)]
        tracemalloc.start()
        for path in paths:
            open(path, "w").close()
        # `open` itself leaves up to a few thousand names in Python's cache of attribute lookups.
        elsewhere = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, __file__)])
        return sum(trace.size for trace in elsewhere.traces)

    with SafeVectorEnv([Echo], spares=0) as envs:
        kill_and_wait(envs.pids[0])
        (grown_by,) = envs.call("run", growth_from_creating_files)
    assert grown_by < 20_000


@pytest.mark.posix
def test_a_small_job_runs_under_a_limit_on_the_size_of_files(tmp_path):
    source = """
        import resource
        from safevec import SafeVectorEnv
        from tests.envs import Echo

        resource.setrlimit(resource.RLIMIT_FSIZE, (20 * 2**20, 20 * 2**20))
        with SafeVectorEnv([Echo] * 8, n_workers=1) as envs:
            envs.reset()
            print(len(envs.call("echo", "x" * 100_000)[7]), envs.step([1] * 8)[1].sum())
    """
    assert run_script(tmp_path, source).stdout == "100000 8.0\n"


@pytest.mark.linux
def test_memory_that_a_large_call_needed_is_given_back():
    with SafeVectorEnv([Echo]) as envs:
        worker = psutil.Process(envs.pids[0])
        before = worker.memory_info().shared
        envs.call("echo", np.ones(50_000_000, np.uint8))
        for _ in range(100):
            envs.call("echo", 1)
        assert worker.memory_info().shared < before + 10_000_000


def test_a_file_that_each_build_writes_alike_is_not_copied(tmp_path):
    def make():
        (tmp_path / "scene.xml").write_text("<scene/>")
        return Echo(length=1)

    with SafeVectorEnv([make], recycle_after=1, autoreset_mode="SameStep", spares=0) as envs:
        envs.reset()
        first = envs.pids
        for _ in range(2):
            envs.step([0])
        assert envs.pids != first
    assert [path.name for path in tmp_path.iterdir()] == ["scene.xml"]


def test_a_factory_that_fails_only_when_packed_gets_a_hint():
    def only_one_in_a_process():
        if env_context().index:
            raise RuntimeError("the simulator is running already")
        return Echo()

    with pytest.raises((RuntimeError, SafeVecError)) as caught:
        SafeVectorEnv([only_one_in_a_process] * 2, n_workers=1)
    assert "n_workers" in f"{caught.value} {getattr(caught.value, '__notes__', '')} {caught.value.__cause__}"


@pytest.mark.long
def test_supersuits_vector_survives_a_crash_though_it_cannot_be_seeded():
    pytest.importorskip("mpe2", "1.2")

    def make(count):
        import supersuit
        from mpe2 import simple_spread_v4

        one = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
        return supersuit.concat_vec_envs_v1(one, count, base_class="stable_baselines3")

    with SafeSubprocVecEnv([functools.partial(make, 2)], spares=0) as venv:
        venv.reset()
        kill_and_wait(venv.pids[0])
        assert [venv.step(np.zeros(6, int))[2].tolist() for _ in range(2)] == [[True] * 6, [False] * 6]
