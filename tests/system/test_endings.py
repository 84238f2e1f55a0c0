import atexit
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from safevec import CrashLoopError, EpisodePool, SafeVectorEnv
from safevec._system.memory.shared_file import SharedFile
from safevec._system.process.spawn import Surroundings
from safevec._system.process.worker_process import start_process
from safevec._transport.messages import Order
from tests.envs import Counter, Echo, Fault, Gated, Scripted, WithSimulator, hang_holding_the_gil, wait_for_file
from tests.processes import alive, kill_and_wait, wait_until
from tests.support import interrupt_after, long, no_garbage_collection, run_script, started_script

HANGING_TRAINER = """
    from safevec import SafeVectorEnv
    from tests.envs import Fault, WithSimulator

    envs = SafeVectorEnv([lambda: WithSimulator(Fault("hang", "step", envs=(0,)))] * 2)
    envs.reset()
    print(*envs.pids, *envs.get_attr("simulator"), flush=True)
    envs.step([0, 0])
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, long(signal.SIGINT)], ids=["kill -9", "Ctrl-C"])
def test_a_trainers_end_takes_hung_workers_and_their_simulators_along(tmp_path, either_system, ending):
    (tmp_path / "tmp").mkdir()
    with started_script(tmp_path, HANGING_TRAINER, TMPDIR=str(tmp_path / "tmp")) as trainer:
        pids = list(map(int, trainer.stdout.readline().split()))
        assert trainer.stderr.readline() == "last words\n"
        pids += [child.pid for child in psutil.Process(trainer.pid).children(recursive=True)]
        os.killpg(trainer.pid, ending)
        wait_until(lambda: not any(map(alive, pids)), 10)
        assert trainer.stderr.read().count("Traceback") == (ending == signal.SIGINT)
    assert not list((tmp_path / "tmp").iterdir())


def test_exit_without_close_closes_the_environments(tmp_path):
    run_script(
        tmp_path,
        """
        import os, pathlib
        from safevec import SafeVectorEnv
        from tests.envs import Scripted

        envs = SafeVectorEnv([lambda: Scripted(close=pathlib.Path("closed").touch)])
        if os.fork() == 0:
            raise SystemExit  # a fork's exit must leave the workers alone
        os.wait()
        envs.reset()
        assert not os.path.exists("closed") and not envs.crashes
        """,
    )
    assert (tmp_path / "closed").exists()


def test_dropping_environments_in_a_loop_leaks_nothing(either_system):
    def use_and_drop():
        envs = SafeVectorEnv([Counter])
        envs.reset()
        return envs.pids[0]

    use_and_drop()
    gc.collect()
    before = psutil.Process().num_fds()
    with no_garbage_collection():
        pids = [use_and_drop() for _ in range(3)]
        assert not any(map(alive, pids))
    gc.collect()
    assert psutil.Process().num_fds() <= before


def test_what_a_script_drops_ends_at_once_also_after_an_exception_or_a_crash(tmp_path):
    run_script(
        tmp_path,
        """
        import contextlib, gc, logging
        import psutil
        from safevec import EpisodePool, SafeVectorEnv
        from tests.envs import Counter, Fault

        logging.basicConfig(filename="run.log")

        def make():
            return Counter(Fault("segfault", "step", envs=(0,)))

        def use_environments():
            envs = SafeVectorEnv([make])
            envs.reset()
            envs.step([0])
            assert envs.crashes
            with contextlib.suppress(AttributeError):
                envs.get_attr("missing")
            return envs.pids

        def use_pool():
            pool = EpisodePool(make, None, n_workers=1)
            with contextlib.suppress(ZeroDivisionError):
                pool.map(lambda env, policy, task: 1 / task, [0])
            return pool.pids

        if __name__ == "__main__":
            gc.disable()
            for use in (use_environments, use_pool):
                assert not any(map(psutil.pid_exists, use())), use
        """,
    )


def test_what_a_worker_started_dies_with_it_and_nothing_else_does(either_system):
    bystander = subprocess.Popen(["sleep", "600"])
    try:
        with SafeVectorEnv([lambda: WithSimulator(clean_environ=either_system == "linux")] * 2) as envs:
            first, neighbours = envs.get_attr("simulator")
            kill_and_wait(envs.pids[0])
            second = envs.get_attr("simulator")[0]
            assert (alive(first), alive(neighbours), alive(second)) == (False, True, True)
        assert not alive(second) and not alive(neighbours)
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()


def test_a_killed_keeper_is_a_crash_like_any_other():
    with SafeVectorEnv([WithSimulator]) as envs:
        envs.reset()
        (simulator,), worker = envs.get_attr("simulator"), envs.pids[0]
        kill_and_wait(psutil.Process(worker).ppid())
        wait_until(lambda: not alive(worker))
        assert envs.step([0])[4]["safevec.crash"][0]
        assert not alive(simulator)


def test_a_death_is_seen_though_a_fork_holds_the_socket(either_system):
    def fork_and_die(action):
        if os.fork() == 0:
            time.sleep(600)
        os.abort()

    with SafeVectorEnv([lambda: Scripted(step=fork_and_die)]) as envs:
        envs.reset()
        assert envs.step([0])[3][0]
        assert envs.crashes[0].cause == "SIGABRT"


def test_all_workers_are_asked_to_close_at_once(tmp_path):
    def meet(index):
        (tmp_path / str(index)).touch()
        wait_for_file(tmp_path / str(1 - index))
        (tmp_path / f"met {index}").touch()

    envs = SafeVectorEnv([lambda index=index: Scripted(close=lambda: meet(index)) for index in range(2)])
    envs.close()
    envs.close()
    assert len(list(tmp_path.glob("met *"))) == 2 and envs.closed and envs.pids == [None, None]


def test_a_close_that_hangs_warns_and_is_killed():
    envs = SafeVectorEnv([lambda: Scripted(close=hang_holding_the_gil)], close_timeout=0.2)
    pid = envs.pids[0]
    with pytest.warns(UserWarning, match="environment 0 did not close in time.*close_timeout"):
        envs.close()
    assert not alive(pid)


@pytest.mark.parametrize("start", [atexit.register, lambda work: threading.Thread(target=work).start()])
def test_work_that_outlasts_an_environments_close_is_ended_with_a_warning(start):
    envs = SafeVectorEnv([lambda: Scripted(close=lambda: start(threading.Event().wait))], close_timeout=None)
    pid = envs.pids[0]
    with pytest.warns(UserWarning, match="environment 0 had closed, but a thread.*was ended"):
        envs.close()
    assert not alive(pid)


@pytest.mark.parametrize("is_in_a_cycle", [False, True])
def test_an_environments_finaliser_counts_as_part_of_its_close(is_in_a_cycle):
    class SavesForEver(Counter):
        def __init__(self):
            super().__init__()
            self.itself = self if is_in_a_cycle else None

        def __del__(self):
            threading.Event().wait()

    envs = SafeVectorEnv([SavesForEver], close_timeout=1)
    with pytest.warns(UserWarning, match="environment 0 did not close in time.*close_timeout"):
        envs.close()


@pytest.mark.parametrize("is_input_closed", [False, True])
def test_a_program_that_an_environment_feeds_may_finish_its_file_after_close(tmp_path, is_input_closed):
    encoder = "import sys, time; text = sys.stdin.read(); time.sleep(0.1); open('video', 'w').write(text)"

    class Records(Counter):
        def __init__(self):
            super().__init__()
            self.encoder = subprocess.Popen([sys.executable, "-S", "-c", encoder], stdin=subprocess.PIPE, cwd=tmp_path)
            self.encoder.stdin.write(b"frames")

        def close(self):
            if is_input_closed:
                self.encoder.stdin.close()

    SafeVectorEnv([Records]).close()
    assert (tmp_path / "video").read_text() == "frames"


@pytest.mark.parametrize("is_overtaken", [False, True])
def test_a_program_that_outlasts_close_is_ended_with_a_warning(is_overtaken):
    def wait_for_the_close(frame, event, _):
        """As a profiler in a worker, this makes the order to close overtake the end of the start."""
        if event == "call" and frame.f_code.co_name == "receive":
            sys.setprofile(None)
            parent = frame.f_locals["self"]
            while Order.CLOSE not in parent._orders:
                parent.listen()

    class LeavesAServer(Counter):
        def __init__(self):
            super().__init__()
            server = subprocess.Popen([sys.executable, "-c", "import threading; threading.Event().wait()"])
            self.metadata = {**self.metadata, "server": server.pid}
            if is_overtaken:
                sys.setprofile(wait_for_the_close)

    envs = SafeVectorEnv([LeavesAServer])
    server = envs.metadata["server"]
    with pytest.warns(UserWarning, match="went on running, and was ended"):
        envs.close()
    assert not alive(server)


def test_a_worker_busy_with_an_abandoned_call_does_not_hold_up_close(tmp_path):
    envs = SafeVectorEnv([lambda: Gated(tmp_path / "never")], close_timeout=None)
    envs.reset()
    pid = envs.pids[0]
    envs.step_async([1])
    with pytest.warns(UserWarning, match="pending call"):
        envs.close()
    assert not alive(pid) and not envs.crashes


def test_an_exception_in_close_is_raised_after_everything_has_ended():
    envs = SafeVectorEnv([lambda: Counter(Fault("bug", "close"))] * 2)
    pids = envs.pids
    with pytest.raises(KeyError, match="missing"):
        envs.close()
    assert not any(map(alive, pids))


def test_idle_workers_sleep():
    with SafeVectorEnv([Counter] * 2) as envs:
        envs.reset()
        for _ in range(50):
            envs.step([0, 0])
        workers = [psutil.Process(pid) for pid in envs.pids]
        wait_until(lambda: all(worker.status() == psutil.STATUS_SLEEPING for worker in workers))
        switches = [worker.num_ctx_switches() for worker in workers]
        SafeVectorEnv([Counter]).close()  # something that takes a while
        assert [worker.num_ctx_switches() for worker in workers] == switches


def test_an_owner_whose_method_is_the_factory_can_be_collected():
    class Trainer:
        def make(self):
            return Counter()

    trainer = Trainer()
    trainer.envs = SafeVectorEnv([trainer.make])
    (pid,) = trainer.envs.pids
    del trainer
    gc.collect()
    assert not alive(pid)


def shared_files():
    links = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
    return sum("safevec-" in line for line in [*Path("/proc/self/maps").read_text().splitlines(), *links])


@pytest.mark.parametrize("size", [5, 50_000], ids=["small", "large"])
def test_close_unmaps_the_shared_memory_at_once(either_system, size):
    gc.collect()
    with no_garbage_collection():
        before = shared_files()
        for copy in (True, False):
            with SafeVectorEnv([lambda: Echo(2, size=size)], copy=copy, autoreset_mode="SameStep") as envs:
                envs.reset(), envs.get_attr("level")
                results = [envs.step(np.array([action])) for action in (5, 6, 7)]
            assert (shared_files() == before) == copy and results[-1][0][0, 3] == 7
            del results
            assert shared_files() == before
        with SafeVectorEnv([lambda: Echo(gate="never")], close_timeout=0) as envs:
            envs.reset()
            with pytest.raises(KeyboardInterrupt) as kept, interrupt_after(0.05):
                envs.step(np.array([Echo.WAIT]))
        assert shared_files() == before and kept.tb
        with EpisodePool(lambda: Echo(2), lambda observation: 0, 1) as pool:
            pool.collect(1)
        assert shared_files() == before


@pytest.mark.parametrize("ending", ["bug", "crash loop"])
def test_options_that_refer_back_to_the_environments_do_not_keep_them_alive(ending):
    class Trainer:
        def choose(self, *_):
            return {} if self.envs is None else None

    trainer = Trainer()
    trainer.envs, options = None, dict.fromkeys(["restart_on", "restart_seed", "env_vars"], trainer.choose)
    trainer.envs = SafeVectorEnv([Echo], max_consecutive_restarts=0, **options)
    trainer.envs.reset()
    (pid,), reference = trainer.envs.pids, weakref.ref(trainer.envs)
    with pytest.raises(KeyError if ending == "bug" else CrashLoopError):
        trainer.envs.step([Echo.BUG if ending == "bug" else Echo.CRASH])
    del trainer, options
    gc.collect()
    assert reference() is None and not alive(pid)


def test_close_with_a_step_in_flight_reaches_the_environments(tmp_path):
    with SafeVectorEnv([lambda name=name: Scripted(close=(tmp_path / name).touch) for name in "ab"]) as envs:
        envs.reset()
        envs.step_async([0, 0])
        with pytest.warns(UserWarning, match="pending call"):
            envs.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"] and not envs.crashes


def test_a_signal_handler_may_close_in_mid_step():
    def ask_the_trainer_to_stop(action, trainer=os.getpid()):  # noqa: B008
        time.sleep(0.2)
        os.kill(trainer, signal.SIGUSR1)
        hang_holding_the_gil()

    envs = SafeVectorEnv([lambda: Scripted(ask_the_trainer_to_stop)])
    envs.reset()
    previous = signal.signal(signal.SIGUSR1, lambda *_: envs.close(terminate=True))
    try:
        with pytest.raises(RuntimeError, match="it is closed"):
            envs.step([0])
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_process_that_has_only_just_started_can_be_killed_in_a_background_job():
    handler = signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # A shell starts its background jobs like this.
    with closing(SharedFile.create("requests")) as requests:
        try:
            process = start_process("safevec._worker_main:live", Surroundings.capture(), [requests])
        finally:
            signal.signal(signal.SIGQUIT, handler)
        try:
            process.kill()
            wait_until(process.has_exited, 20)
        finally:
            process.release()
