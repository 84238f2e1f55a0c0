"""What macOS, Windows, gVisor, qemu and CUDA do differently, met with their real errors where the system is absent."""

import errno
import inspect
import mmap
import os
import platform
import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from safevec import SafeVecError, SafeVectorEnv
from safevec._system.memory.shared_file import SharedFile
from tests.envs import Echo, WithSimulator
from tests.processes import alive, kill_and_wait, wait_until
from tests.support import run_script, started_script

INT_MAX = 2**31 - 1


@pytest.mark.linux
def test_simulators_are_found_though_psutil_raises_for_other_processes_as_on_macos(monkeypatch):
    read_environ = psutil.Process.environ
    refused = []

    def environ_as_on_macos(process):
        if process.pid in (1, os.getppid()):
            refused.append(process.pid)
            raise SystemError("<built-in function proc_environ> returned a result with an exception set")
        return read_environ(process)

    monkeypatch.setenv("SAFEVEC_PORTABLE", "1")
    monkeypatch.setattr(psutil.Process, "environ", environ_as_on_macos)
    with SafeVectorEnv([WithSimulator], spares=0) as envs:
        (simulator,) = envs.get_attr("simulator")
        kill_and_wait(envs.pids[0])
        envs.reset()
        assert not alive(simulator)
    assert refused


@pytest.mark.posix
def test_a_message_of_over_2_gb_travels_in_pieces_that_macos_takes(monkeypatch):
    pieces = []

    def transfer_as_on_macos(size, offset):
        """Only the sizes are noted, so that the test needs no real memory."""
        if size > INT_MAX:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        pieces.append((offset, offset + size))
        return size

    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: transfer_as_on_macos(len(data), offset))
    monkeypatch.setattr(os, "preadv", lambda fd, into, offset: transfer_as_on_macos(len(into[0]), offset))
    message = memoryview(mmap.mmap(-1, INT_MAX + 10))
    with closing(SharedFile.create("test")) as file:
        for transfer in (file.write, file.read_into):
            pieces.clear()
            transfer(5, message)
            starts, ends = zip(*pieces, strict=True)
            assert (*starts, 5 + len(message)) == (5, *ends)


def test_a_worker_that_dies_before_it_reads_its_orders_is_explained(monkeypatch):
    """The orders are too long for a pipe, so writing them fails: with EPIPE on POSIX, and with errno 22 on Windows."""
    monkeypatch.setattr(sys, "argv", ["train.py", "x" * 1_000_000])
    monkeypatch.setenv("PYTHONIOENCODING", "no-such-encoding")  # Python cannot start with this.
    with pytest.raises(SafeVecError, match="exit code 1"):
        SafeVectorEnv([Echo])


@pytest.mark.linux
def test_a_schedulers_warning_is_no_crash_where_proc_lists_no_handlers_as_under_gvisor(tmp_path):
    namespace = ["unshare", "-m", *(["-r"] if os.getuid() else [])]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    source = f"""
        import os, pathlib, signal, subprocess, sys

        if len(sys.argv) == 1:
            os.execvp("unshare", [*{namespace}, sys.executable, __file__, "inside"])
        status = pathlib.Path(f"/proc/{{os.getpid()}}/status")
        lines = [line for line in status.read_text().splitlines(True) if not line.startswith("Sig")]
        pathlib.Path("status").write_text("".join(lines))
        subprocess.run(["mount", "--bind", "status", status], check=True)
        assert "SigCgt" not in status.read_text()

        from safevec import SafeVectorEnv
        from tests.envs import Echo

        signal.signal(signal.SIGUSR1, lambda *_: None)
        with SafeVectorEnv([Echo], spares=0, rerun_main=False) as envs:
            envs.reset()
            print(envs.pids[0], flush=True)
            sys.stdin.readline()
            print(envs.step([5])[1].tolist(), len(envs.crashes))
    """
    with started_script(tmp_path, source) as trainer:
        worker = psutil.Process(int(trainer.stdout.readline()))
        wait_until(lambda: worker.status() == psutil.STATUS_SLEEPING)
        worker.send_signal(signal.SIGUSR1)
        assert trainer.communicate("\n", timeout=30)[0] == "[5.0] 0\n"


@pytest.mark.linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter names x86's system call")
def test_simulators_end_where_the_subreaper_is_refused_as_under_qemu(tmp_path):
    source = """
        import ctypes, errno, struct
        from safevec import SafeVectorEnv
        from tests.envs import WithSimulator
        from tests.processes import alive, kill_and_wait

        LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
        PRCTL, SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVS, SET_SECCOMP = 157, 36, 38, 22
        # This seccomp filter makes that one call fail, in this process and in all that it starts.
        instructions = [
            (LOAD, 0, 0, 0),
            (JUMP_IF_EQUAL, 0, 3, PRCTL),
            (LOAD, 0, 0, 16),
            (JUMP_IF_EQUAL, 0, 1, SET_CHILD_SUBREAPER),
            (RETURN, 0, 0, 0x0005_0000 | errno.EINVAL),
            (RETURN, 0, 0, 0x7FFF_0000),
        ]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
        assert prctl(SET_SECCOMP, 2, struct.pack("HP", len(instructions), ctypes.addressof(code)), 0, 0) == 0
        assert prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0) == -1

        with SafeVectorEnv([WithSimulator], spares=0) as envs:
            (first,) = envs.get_attr("simulator")
            kill_and_wait(envs.pids[0])
            (second,) = envs.get_attr("simulator")
            print(alive(first), alive(second))
        print(alive(second))
    """
    assert run_script(tmp_path, source).stdout == "False True\nFalse\n"


def seed_for_cuda():
    """Return the seed that CUDA's generator has, or will get when CUDA starts."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.initial_seed()
    queued, _ = torch.cuda._lazy_seed_tracker.manual_seed_all_cb
    return inspect.getclosurevars(queued).nonlocals["seed"]


@pytest.mark.long
def test_each_life_of_a_worker_seeds_cuda_as_it_seeds_the_cpu():
    def seeds():
        import torch

        return torch.initial_seed(), seed_for_cuda()

    with SafeVectorEnv([Echo], seed=3, spares=0) as envs:
        assert envs.call("run", seeds) == ((3, 3),)
        kill_and_wait(envs.pids[0])
        ((for_cpu, for_cuda),) = envs.call("run", seeds)
    assert for_cpu != 3
    assert for_cuda == for_cpu
