import json
import logging

import pytest

from safevec import SafeVectorEnv
from safevec._reports import crash_log, hints
from safevec._supervisor import watchdog
from tests.envs import Counter, Fault, Gated
from tests.support import ROOT, run_script


def crash_once(words="last words", **options):
    with SafeVectorEnv(
        [lambda: Counter(Fault("segfault", "step", words=words))] * 2, seed=0, spares=0, **options
    ) as envs:
        envs.reset()
        envs.step([0, 0])
        return envs.crashes[0]


def test_a_report_is_visible_by_default_and_names_the_scripts_line(tmp_path):
    done = run_script(
        tmp_path,
        """
        import faulthandler, os, gymnasium, safevec

        class Mine(gymnasium.Wrapper):
            def step(self, action):
                os.write(2, b"GL says no\\n")
                faulthandler._sigsegv()

        envs = safevec.SafeVectorEnv([lambda: Mine(gymnasium.make("CartPole-v1"))])
        envs.reset(seed=8)
        envs.step([0])
        """,
    )
    assert done.stderr.count("safevec: environment 0 crashed during step: SIGSEGV") == 1
    assert f'File "{tmp_path / "train.py"}", line 7 in step' in done.stderr and "seed 8 -> " in done.stderr
    assert done.stderr.count("GL says no") == 2  # as it came, and in the report


def test_each_crash_is_logged_once_and_appended_as_one_line(tmp_path, caplog):
    path = tmp_path / "new folder" / "crashes.jsonl"
    report = crash_once("ünï\x1b[2J %s\ncode", crash_log=path)
    path.write_bytes(path.read_bytes() + b'{"version": 1, "cut sh')
    crash_once(crash_log=str(path))
    entries, unreadable = crash_log.read(str(path))
    assert (len(entries), unreadable) == (2, [2])
    assert (entries[0]["version"], entries[0]["stderr"]) == (1, "ünï\x1b[2J %s\ncode\n")
    assert entries[0]["new_seeds"] == list(report.new_seeds) and entries[0]["old_seeds"] == [1]
    assert [(record.name, record.levelno) for record in caplog.records] == [("safevec", logging.WARNING)] * 2
    assert "ünï\\x1b[2J %s" in caplog.messages[0] and "\x1b" not in str(report)


def test_the_log_still_has_the_fields_of_format_1(tmp_path):
    crash_once(crash_log=tmp_path / "log")
    stored = (ROOT / "tests" / "cli" / "crashes-v1.jsonl").read_text().splitlines()[0]
    assert json.loads((tmp_path / "log").read_text()).keys() >= json.loads(stored).keys()


@pytest.mark.parametrize("path", ["/dev/full", "/proc/no/such/folder", "/"])
@pytest.mark.linux
def test_a_log_that_cannot_be_written_never_ends_training(path, caplog):
    assert crash_once(crash_log=path).cause == "SIGSEGV"
    assert "cannot write crash_log" in caplog.text


@pytest.mark.parametrize(
    ("cause", "operation", "stderr", "expected"),
    [
        ("SIGKILL", "step", "", "out of memory"),
        ("SIGABRT", "step", "terminate called after throwing an instance of 'std::bad_alloc'", "ran out of memory"),
        ("SIGABRT", "build", "GLFWError: X11: The DISPLAY environment variable is missing", "no display"),
        ("SIGSEGV", "render", "", "graphics driver"),
        ("exit code 1", "build", "bind: Address already in use", "port is in use"),
        ("UnityWorkerInUseException: worker 0", "build", "", "port is in use"),
        ("SIGABRT", "step", "OMP: Error #15: Initializing libomp.so", "Two OpenMP runtimes"),
        ("time-out after 300 s", "build", "", "start_timeout"),
    ],
)
def test_known_causes_get_a_hint(cause, operation, stderr, expected):
    assert expected in hints.hint_for(cause, operation, stderr)


def test_a_hint_comes_from_the_workers_output_and_only_when_known():
    assert crash_once("Error: unable to open display :0").hint == hints.NO_DISPLAY
    assert crash_once().hint is None


def test_a_long_step_is_warned_of_with_its_stack_and_goes_on(tmp_path, monkeypatch, caplog):
    class OpensTheGate(logging.Handler):
        def emit(self, record):
            (tmp_path / "gate").touch()

    monkeypatch.setattr(watchdog, "WARN_AFTER", 0.3)
    with SafeVectorEnv([lambda: Gated(tmp_path / "gate")], step_timeout=None) as envs:
        envs.reset()
        monkeypatch.setattr(logging.getLogger("safevec"), "handlers", [OpensTheGate()])
        assert envs.step([1])[1][0] == 1 and not envs.crashes
    assert "environment 0 has been in one step" in caplog.text and "in wait_for_file" in caplog.text
