"""A top level that runs again may ask git a question, but may not have it change anything."""

import shutil
import subprocess

import pytest

from safevec._inheritance.rerun.questions import only_asks_git
from tests.inheritance.support import in_two_workers

needs_git = pytest.mark.skipif(shutil.which("git") is None, reason="git is not installed")
AUTHOR = ["-c", "user.name=test", "-c", "user.email=test"]


def git(folder, *arguments):
    return subprocess.check_output(["git", *AUTHOR, *arguments], cwd=folder, text=True).strip()


@pytest.fixture
def commit(tmp_path):
    """Make the test's folder a repository, and return the hash of its one commit."""
    git(tmp_path, "init")
    git(tmp_path, "commit", "--allow-empty", "--message", "first")
    return git(tmp_path, "rev-parse", "HEAD")


@needs_git
@pytest.mark.parametrize(
    "question",
    ["subprocess.check_output(['git', 'rev-parse', 'HEAD'], text=True)", "os.popen('git log -1 --format=%H').read()"],
)
def test_a_function_goes_on_to_its_settings_after_it_has_asked_git(tmp_path, commit, question):
    top_level = f"""
import os, string, subprocess
def set_up():
    string.commit = {question}.strip()
    string.gravity = 2
set_up()
"""
    lines, errors = in_two_workers(tmp_path, top_level, "f'{string.commit} {string.gravity}'")
    assert lines == [f"{commit} 2"] * 2
    assert "Warning" not in errors


@needs_git
def test_a_commit_is_not_made_again(tmp_path, commit):
    top_level = f"import subprocess\nsubprocess.call(['git', *{AUTHOR}, 'commit', '--allow-empty', '-m', 'log'])"
    in_two_workers(tmp_path, top_level, "0")
    assert git(tmp_path, "rev-list", "--count", f"{commit}..HEAD") == "1"


@pytest.mark.parametrize(
    ("command", "is_a_question"),
    [
        (["/usr/bin/git", "-C", "/project", "describe", "--always", "--dirty"], True),
        (["git", "branch", "--show-current"], True),
        (["/bin/sh", "-c", "git status --porcelain 2>/dev/null"], True),
        ('C:\\Windows\\cmd.exe /c "git rev-parse HEAD"', True),
        (["git", "branch", "experiment"], False),
        (["git", "stash"], False),
        (["git", "diff", "--output=changes.patch"], False),
        (["/bin/sh", "-c", "git diff > changes.patch"], False),
        (["/bin/sh", "-c", "git status && rm results.csv"], False),
        (["/bin/sh", "-c", "git status\nrm results.csv"], False),
        (["legit", "status"], False),
    ],
)
def test_only_a_command_that_changes_nothing_is_a_question(command, is_a_question):
    assert only_asks_git("subprocess.Popen", (None, command, None, None)) is is_a_question
