"""What Windows does in its own way. This is the quick part of `make test-windows` that CI runs."""

import ctypes
import functools
import os
import socket
import subprocess
import sys
import tempfile

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from safevec import EpisodePool, SafeEnv, SafeVectorEnv, env_context
from tests.envs import Counter, Fault, Scripted, WithSimulator
from tests.processes import alive, kill_and_wait, wait_until
from tests.resuming.envs import Walk
from tests.resuming.runs import compare_with_kills
from tests.support import WINDOWS, environ, started_script, write_script

pytestmark = pytest.mark.skipif(not WINDOWS, reason="for Windows")


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("segfault", "SIGSEGV"), ("abort", "SIGABRT"), ("sys_exit", "exit code 4"), ("hang", "time-out")],
)
def test_a_fault_is_survived_and_explained_and_ends_the_simulator(kind, cause):
    with SafeEnv(functools.partial(WithSimulator, Fault(kind, "step", envs=(0,))), step_timeout=2, spares=0) as env:
        simulator = env.get_wrapper_attr("simulator")
        assert env.reset() and alive(simulator)
        assert env.step(0)[4]["safevec.crash"] and not alive(simulator)
        (report,), simulator = env.crashes, env.get_wrapper_attr("simulator")
    assert report.cause.startswith(cause) and "in strike" in report.stack and "last words" in report.stderr
    assert not alive(simulator)


def read_nothing(action):
    ctypes.string_at(0)


def jump_to_nothing(action):
    """In a thread of the system's, where ctypes cannot catch it."""
    kernel = ctypes.WinDLL("kernel32")
    kernel.WaitForSingleObject(kernel.CreateThread(None, 0, ctypes.c_void_p(8), None, 0, None), -1)


@pytest.mark.parametrize(("step", "cause"), [(read_nothing, "OSError"), (jump_to_nothing, "0xC0000005")])
def test_an_access_violation_is_a_crash_with_a_name_and_a_hint(step, cause):
    with SafeEnv(functools.partial(Scripted, step), spares=0) as env:
        assert env.reset() and env.step(0)[3]
    (report,) = env.crashes
    assert cause in report.cause and "access violation" in report.cause and "segfault" in report.hint
    assert step.__name__ in report.stack


def test_a_killed_trainer_leaves_no_process(tmp_path):
    source = """
        import sys, safevec
        from tests.envs import WithSimulator

        env = safevec.SafeEnv(WithSimulator)
        print(env.pids[0], env.get_wrapper_attr("simulator"), flush=True)
        sys.stdin.readline()
    """
    with started_script(tmp_path, source) as trainer:
        pids = list(map(int, trainer.stdout.readline().split()))
        assert len(pids) == 2 and all(map(alive, pids))
        trainer.kill()
        wait_until(lambda: not any(map(alive, pids)))


def test_a_worker_prints_on_a_console(tmp_path):
    source = """
        import sys, safevec
        from tests.envs import Scripted

        def step(action):
            print("caf\\xe9 \\u20ac"), print("caf\\xe9 \\u20ac", file=sys.stderr)
            sys.exit(5)

        with safevec.SafeEnv(lambda: Scripted(step)) as env:
            env.reset(), env.step(0)
        (report,) = env.crashes
        sys.exit(not (sys.stderr.isatty() and report.cause == "exit code 5" and "\\u20ac" in report.stderr))
    """
    command = [sys.executable, write_script(tmp_path, source)]
    assert (
        subprocess.run(command, env=environ(), creationflags=subprocess.CREATE_NEW_CONSOLE, timeout=100).returncode == 0
    )


def test_large_messages_outlive_their_worker_in_no_file():
    def make():
        frame, info = table[:600].copy(), {"large": table}
        return Scripted(
            lambda _: (frame, 0, False, False, info), lambda: (frame, {}), spaces.Box(0, 9e9, (600,), np.int64)
        )

    table, before = np.arange(10**6), set(os.listdir(tempfile.gettempdir()))
    with SafeEnv(make, spares=0) as env:
        assert env.reset() and env.step(0)
        kill_and_wait(env.pids[0])
        assert (env.step(0)[4]["large"] == table).all()
        assert not [name for name in set(os.listdir(tempfile.gettempdir())) - before if "safevec" in name]


def bind():
    env = Counter()
    env.server = socket.create_server(("127.0.0.1", env_context().port))
    env.port = env_context().port
    return env


def test_ports_are_leased_across_vectors_and_lives():
    with SafeVectorEnv([bind] * 2, n_workers=1, spares=0) as envs, SafeEnv(bind) as other:
        ports = [*envs.get_attr("port"), other.get_wrapper_attr("port")]
        kill_and_wait(envs.pids[0])
        assert len({*ports, *envs.get_attr("port")}) == 5


def test_a_kill_is_resumed_and_a_pool_collects():
    assert len(compare_with_kills([Walk] * 2, 12, (9,), n_workers=1)) == 1
    with EpisodePool(functools.partial(Counter, Fault("segfault", "step", envs=(0,))), None, 1) as pool:
        assert [episode.restarts for episode in pool.collect(2)] == [1, 0]


@pytest.mark.long
def test_more_than_64_workers():
    with SafeVectorEnv([functools.partial(Counter, Fault("segfault", "step", envs=(65,)))] * 66, spares=0) as envs:
        envs.reset()
        assert envs.step(np.zeros(66, int))[3].nonzero()[0].tolist() == [65]
        assert len(psutil.Process().children()) >= 66
