"""What a scheduler does to a whole job is no crash."""

import os
import signal
import time

import psutil
import pytest

from safevec import SafeVectorEnv
from tests.envs import Echo
from tests.processes import alive, wait_until
from tests.support import started_script


def job(trainer):
    return [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children(recursive=True)]


def test_a_job_that_is_stopped_and_continued_has_no_time_out(tmp_path):
    source = """
        import safevec
        from tests.envs import Echo

        with safevec.SafeVectorEnv([lambda: Echo(gate="gate")], step_timeout=2) as envs:
            envs.reset()
            envs.step_async([Echo.WAIT])
            print(flush=True)
            print(envs.step_wait()[1][0], len(envs.crashes))
    """
    with started_script(tmp_path, source) as trainer:
        trainer.stdout.readline()
        switches = psutil.Process(trainer.pid).num_ctx_switches().voluntary
        wait_until(lambda: psutil.Process(trainer.pid).num_ctx_switches().voluntary > switches + 1)  # it has looked
        processes, until = job(trainer), time.monotonic() + 2.5
        [process.suspend() for process in processes]
        wait_until(lambda: time.monotonic() > until)
        processes[0].resume()  # first, so that it sees the worker as it left it
        switches = processes[0].num_ctx_switches().voluntary
        wait_until(lambda: processes[0].num_ctx_switches().voluntary > switches + 1)
        (tmp_path / "gate").touch()
        [process.resume() for process in processes[1:]]
        assert trainer.stdout.readline() == "-1.0 0\n"


def test_signals_to_every_process_are_no_crash_when_the_trainer_handles_them(tmp_path, either_system):
    source = """
        import signal, sys, safevec
        from tests.envs import Echo

        def once(number, frame):
            signal.signal(number, signal.SIG_DFL)

        signal.signal(signal.SIGUSR1, once)
        with safevec.SafeVectorEnv([Echo] * 2, spares=1) as envs:
            envs.reset()
            signal.signal(signal.SIGTERM, lambda *_: None)
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            print(flush=True)
            sys.stdin.readline()
            print(envs.step([5, 5])[1].tolist(), len(envs.crashes))
    """
    with started_script(tmp_path, source) as trainer:
        trainer.stdout.readline()
        processes = [each for each in job(trainer) if "resource_tracker" not in str(each.cmdline())]
        wait_until(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in processes))
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGUSR2):
            [process.send_signal(number) for process in processes]
        assert trainer.communicate("\n", timeout=30)[0] == "[5.0, 5.0] 0\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_one_that_the_trainer_does_not_handle_is_a_crash(number):
    before = signal.signal(number, signal.SIG_DFL)
    try:
        with SafeVectorEnv([Echo], spares=0) as envs:
            envs.reset()
            os.kill(pid := envs.pids[0], number)
            wait_until(lambda: not alive(pid))
            assert envs.step([0])[3][0] and envs.crashes[0].cause == number.name
    finally:
        signal.signal(number, before)


def test_environments_are_closed_when_the_trainer_is_killed_while_a_fork_of_it_lives(tmp_path, either_system):
    source = """
        import os, pathlib, sys, safevec
        from tests.envs import Scripted

        envs = safevec.SafeVectorEnv([lambda: Scripted(close=pathlib.Path("closed").touch)])
        envs.reset()
        if os.fork() == 0:
            print(flush=True)
        sys.stdin.read()
    """
    with started_script(tmp_path, source) as trainer:
        trainer.stdout.readline()
        trainer.kill()
        wait_until((tmp_path / "closed").exists, 10)
