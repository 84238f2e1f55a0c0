"""A top level that runs again goes on after a refused call, but only where nothing has to be invented for that."""

import pytest

from tests.inheritance.support import in_two_workers
from tests.support import write_modules

TOP_LEVEL = """
import os, string, subprocess, sys
from subprocess import call
PROGRAM = [sys.executable, "-c", "open('runs', 'a').write('x')"]
string.levels = []
def set_up():
    for level in range(3):
{line}
        string.levels.append(level)
set_up()
"""


def levels_after(folder, line, imports=""):
    indented = "\n".join(" " * 8 + each for each in line.splitlines())
    return in_two_workers(folder, imports + TOP_LEVEL.format(line=indented), "string.levels")


@pytest.mark.parametrize(
    "line",
    [
        "os.system('echo x>> runs')",
        "subprocess.run(PROGRAM, check=True)",
        "subprocess.check_call(PROGRAM)",
        "call(PROGRAM)",
    ],
)
def test_a_function_goes_on_after_a_program_whose_result_it_does_not_use(tmp_path, line):
    lines, errors = levels_after(tmp_path, line)
    assert lines == ["[0, 1, 2]"] * 2
    assert (tmp_path / "runs").read_text().count("x") == 3
    assert "it starts another program, was refused that, and went on without it" in errors


@pytest.mark.simulators
def test_a_function_goes_on_after_a_native_writer(tmp_path):
    line = "cv2.imwrite(f'{level} {os.getpid()}.png', numpy.zeros((2, 2), 'uint8'))"
    lines, _ = levels_after(tmp_path, line, imports="import cv2, numpy")
    assert lines == ["[0, 1, 2]"] * 2
    assert len(list(tmp_path.glob("*.png"))) == 3


@pytest.mark.parametrize(
    "line",
    [
        "if call(PROGRAM) != 0: continue",
        "try: subprocess.check_call(['no such program'])\nexcept OSError: continue",
        "subprocess.run(PROGRAM, stdout=open('output', 'w'))",
    ],
    ids=["its result", "its error", "its output"],
)
def test_no_outcome_of_a_program_is_invented(tmp_path, line):
    lines, errors = levels_after(tmp_path, line)
    assert lines == ["[]"] * 2
    assert "it starts another program" in errors


def test_a_file_that_the_program_makes_again_is_found(tmp_path):
    line = "if os.path.exists('runs'): os.remove('runs')\ncall(PROGRAM)\nlevel = open('runs').read()"
    lines, _ = levels_after(tmp_path, line)
    assert lines == ["['x', 'x', 'x']"] * 2


@pytest.mark.parametrize(
    ("before", "after", "is_warned"),
    [
        ("", "shutil.rmtree('maps', ignore_errors=True)", True),
        ("", "for name in glob.glob('maps/*'): os.remove(name)", True),
        pytest.param("", "os.system('rm -r maps')", True, marks=pytest.mark.posix),
        ("shutil.rmtree('maps', ignore_errors=True)", "[0].remove(0)", False),
    ],
    ids=["a folder", "each file", "by a program", "only beforehand"],
)
def test_a_program_is_named_if_the_top_level_then_deletes_files(tmp_path, before, after, is_warned):
    top_level = f"""
import glob, os, shutil, string, subprocess, sys
{before}
subprocess.run([sys.executable, "-c", "import os; os.mkdir('maps'); open('maps/first', 'w')"])
vars(string).update(maps=len(glob.glob("maps/*")))
{after}
"""
    lines, errors = in_two_workers(tmp_path, top_level, "string.maps")
    assert lines == ["0" if is_warned else "1"] * 2
    assert ("line 4: it starts another program" in errors) == is_warned


def test_the_scripts_patch_of_such_a_function_holds(tmp_path):
    lines, _ = in_two_workers(tmp_path, "import os\nos.system = lambda command: 'patched'\n", "os.system('exit')")
    assert lines == ["patched"] * 2


def test_a_module_that_imports_such_a_function_by_name_can_use_it_later_with_no_warning(tmp_path):
    write_modules(tmp_path, tools="from os import system\nfrom subprocess import call")
    lines, errors = in_two_workers(tmp_path, "import string, tools\nstring.gravity = 2\n", "tools.system('exit 0')")
    assert lines == ["0"] * 2
    assert "Warning" not in errors
