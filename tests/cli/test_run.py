"""``safevec run`` starts a script again after a fault, and after nothing else."""

import signal
import subprocess
import sys

import pytest

from tests.cli.support import safevec
from tests.support import environ, write_script

COUNTS_ITS_STARTS = """
import faulthandler, os, signal, sys, time
with open("starts", "a") as file:
    file.write("x")
start = os.path.getsize("starts")
print("start", start, *sys.argv[1:], flush=True)
"""


def run(folder, source, *options, expect):
    return safevec(folder, "run", *options, write_script(folder, COUNTS_ITS_STARTS + source), "--help", expect=expect)


@pytest.mark.posix
def test_faults_are_explained_and_the_last_status_is_passed_on(tmp_path):
    source = "[faulthandler._sigsegv, lambda: os.kill(os.getpid(), 9), os.abort, lambda: sys.exit(7)][start - 1]()"
    done = run(tmp_path, source, expect=7)
    assert done.stdout == "".join(f"start {number} --help\n" for number in (1, 2, 3, 4))
    for words in (
        "SIGSEGV. Restart 1",
        "SIGKILL. Restart 2",
        "SIGABRT. Restart 3",
        "line 7 in <module>",
        "likely cause",
    ):
        assert words in done.stderr


@pytest.mark.posix
@pytest.mark.parametrize(
    ("source", "status"), [("os.kill(os.getpid(), 15)", 143), ("import atexit; atexit.register(os.abort)", 134)]
)
def test_a_schedulers_signal_or_a_crash_after_the_end_starts_nothing_again(source, status, tmp_path):
    assert run(tmp_path, source, expect=status).stdout.count("start") == 1


def test_an_exception_ends_it(tmp_path):
    done = run(tmp_path, "1 / 0", expect=1)
    assert done.stdout.count("start") == 1
    assert "ZeroDivisionError" in done.stderr


@pytest.mark.posix
@pytest.mark.parametrize(
    ("source", "options", "starts", "words"),
    [
        ("", (), 5, "died 5 times in a row"),
        ("", ("--max-restarts", "1"), 2, "--max-restarts is 1"),
        ("start < 4 and open(os.environ['SAFEVEC_PROGRESS_FILE'], 'w')\n", (), 8, "died 5 times in a row"),
    ],
)
def test_it_gives_up_on_a_script_that_does_not_get_on(source, options, starts, words, tmp_path):
    done = run(tmp_path, source + "faulthandler._sigsegv()", *options, expect=139)
    assert done.stdout.count("start") == starts
    assert words in done.stderr


@pytest.mark.posix
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGUSR1", 9), ("SIGKILL", -9)])
def test_signals_reach_the_script(name, status, tmp_path):
    if name == "SIGKILL" and sys.platform != "linux":
        pytest.skip("only Linux can end a child with its parent")
    source = "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(9))\nprint('ready', flush=True)\n"
    # Python 3.14 handles a signal that comes during the print only after the next call, so that must be short.
    source += "for _ in range(2000):\n    time.sleep(0.05)"
    command = [sys.executable, "-m", "safevec", "run", write_script(tmp_path, COUNTS_ITS_STARTS + source)]
    with subprocess.Popen(command, cwd=tmp_path, env=environ(), stdout=subprocess.PIPE, start_new_session=True) as job:
        assert [job.stdout.readline().strip() for _ in range(2)] == [b"start 1", b"ready"]
        job.send_signal(getattr(signal, name))
        job.communicate(timeout=30)  # The pipe ends only when the script has.
        assert job.returncode == status
    assert (tmp_path / "starts").read_text() == "x"
