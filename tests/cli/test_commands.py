from pathlib import Path

import pytest

from safevec import __version__
from safevec._cli.main import main
from tests.cli.support import safevec
from tests.support import run_python

LOG = (Path(__file__).parent / "crashes-v1.jsonl").read_text()


def test_help_and_version_load_nothing_heavy(tmp_path):
    done = run_python(tmp_path, "-X", "importtime", "-m", "safevec", "--version")
    assert done.stdout == f"safevec {__version__}\n" and "numpy" not in done.stderr
    assert "doctor" in safevec(tmp_path, "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["doctor", "CartPol-v1"], "Did you mean: `CartPole`"),
        (["doctor", "not an id"], "is not a Gymnasium id"),
        (["doctor", "nowhere:make"], "no module 'nowhere'"),
        (["doctor", "tests.envs:Countr"], "has no function or class 'Countr'"),
        (["bench", "missing.py:make"], "no file 'missing.py'"),
        (["doctor", "--script", "missing.py"], "no file 'missing.py'"),
        (["run", "missing.py"], "no file 'missing.py'"),
        (["crashes", "missing.jsonl"], "No such file"),
        (["crashes", __file__], "is not a safevec crash log"),
    ],
)
def test_a_mistyped_name_gives_one_line(tmp_path, arguments, message):
    (line,) = safevec(tmp_path, *arguments, expect=2).stderr.splitlines()
    assert message in line


def summary(tmp_path, capsys, data, expect=0):
    (tmp_path / "log").write_bytes(data)
    assert main(["crashes", str(tmp_path / "log")]) == expect
    return capsys.readouterr()


def test_crashes_are_grouped_by_cause_and_printed_harmlessly(tmp_path, capsys):
    text = summary(tmp_path, capsys, LOG.encode()).out
    assert text.startswith("3 crashes\n\n2 x SIGSEGV, during step\n  environments: 0, 1\n")
    assert "first 2026-12-25T10:02:51+00:00, last" in text
    assert "1 x ConnectionResetError" in text and "\\x1b[2Jcleared ünï" in text and "\x1b" not in text


@pytest.mark.parametrize(
    "data",
    [
        LOG.encode("utf-8-sig"),
        LOG.encode("utf-16"),
        LOG.replace("\n", "\r\n").encode(),
        LOG.replace("\n", "\r").encode(),
        ("\n" + LOG.replace("\n", " \n\n")).encode(),
        LOG.rstrip().encode(),
        (LOG + LOG[:50]).encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "CR", "blank lines", "no last newline", "cut short"],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, capsys, data):
    printed = summary(tmp_path, capsys, data)
    assert printed.out == summary(tmp_path, capsys, LOG.encode()).out
    assert ("line 4 is cut short" in printed.err) == data.endswith(LOG[:50].encode())


def test_a_newer_format_is_refused_by_name(tmp_path, capsys):
    assert "line 4, has format version 2" in summary(tmp_path, capsys, (LOG + '{"version": 2}').encode(), 2).err


@pytest.mark.long
def test_bench_ends_with_the_line_to_paste(tmp_path):
    text = safevec(tmp_path, "bench", "CartPole-v1", "--n-envs", "2", "--rounds", "1").stdout
    assert all(
        name in text
        for name in ("n_workers=1", "first-ready", "rollout", "SubprocVecEnv", "AsyncVectorEnv", "DummyVecEnv")
    )
    assert text.splitlines()[-1].strip().startswith("venv = SafeSubprocVecEnv([make_env] * 2")


@pytest.mark.long
def test_the_demo_learns_through_segfaults(tmp_path):
    done = safevec(tmp_path, "demo", "--steps", "25000")
    assert "crashed during step: SIGSEGV" in done.stdout + done.stderr and "Mean return" in done.stdout
    assert done.stdout.count("The weights are the same, bit for bit") == 2
