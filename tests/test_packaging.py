"""Each way of installing gives a working command, outside the checkout."""

import platform
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_it_installs_into_an_empty_environment_and_runs_the_demo(form, tmp_path):
    run(sys.executable, "-m", "venv", "empty", cwd=tmp_path)
    source, bin_ = f"git+file://{ROOT}", tmp_path / "empty" / "bin"
    if form != "git":
        run("git", "clone", "-q", ROOT, "checkout", cwd=tmp_path)
        run(sys.executable, "-m", "build", f"--{form}", "--outdir", "dist", "checkout", cwd=tmp_path)
        (source,) = (tmp_path / "dist").iterdir()
        assert "PASSED" in run(sys.executable, "-m", "twine", "check", "--strict", source, cwd=tmp_path)
    run(bin_ / "pip", "install", "-q", "torch==2.13.0", source, cwd=tmp_path)
    assert list((tmp_path / "empty").glob("lib/*/site-packages/safevec/py.typed"))
    assert "Mean return" in run(bin_ / "safevec", "demo", "--steps", "25000", cwd=tmp_path)


def test_the_manuals_short_list_of_dependencies_is_enough(tmp_path):
    run(sys.executable, "-m", "venv", "empty", cwd=tmp_path)
    bin_ = tmp_path / "empty" / "bin"
    commands = [line.split() for line in (ROOT / "docs" / "libraries.md").read_text().splitlines()]
    run("git", "clone", "-q", ROOT, "checkout", cwd=tmp_path)
    for command in [words for words in commands if words[:2] == ["pip", "install"]]:
        run(bin_ / "pip", *command[1:], cwd=tmp_path / "checkout")
    output = run(bin_ / "python", "-m", "tests.job_through_faults", platform.machine(), cwd=tmp_path / "checkout")
    assert "came through" in output
    assert "it is not installed" in run(bin_ / "safevec", "doctor", cwd=tmp_path)
