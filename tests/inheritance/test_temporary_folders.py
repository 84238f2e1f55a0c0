"""A top level that runs again finds its files in a temporary folder, by whichever of its names it looks."""

import pytest

from tests.inheritance.support import in_two_workers
from tests.support import write_modules

TOP_LEVEL = """
import os, pathlib, string, tempfile, world
{making}
FOLDER = {folder}
LEVEL = pathlib.Path(FOLDER) / "level"
LEVEL.write_text("hills")
string.found = [os.listdir({folder}), LEVEL.read_text()]
"""


@pytest.mark.parametrize(
    ("making", "folder"),
    [
        ("HOLDER = tempfile.TemporaryDirectory()", "HOLDER.name"),
        ("CONFIG = {'folder': tempfile.mkdtemp()}", "CONFIG['folder']"),
        ("", "world.FOLDER"),
        ("NAME = tempfile.mkdtemp()", "NAME"),
    ],
    ids=["an object", "a dict", "another module", "a string"],
)
def test_a_path_stays_in_the_folder_that_it_was_made_from(tmp_path, monkeypatch, making, folder):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    project = tmp_path / "project"
    project.mkdir()
    write_modules(project, world="import tempfile\nFOLDER = tempfile.mkdtemp()")
    lines, _ = in_two_workers(project, TOP_LEVEL.format(making=making, folder=folder), "string.found")
    assert lines == ["[['level'], 'hills']"] * 2
