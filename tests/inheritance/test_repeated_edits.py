"""A top level that writes a file, edits it and reads it back gets the same in every worker, and harms nothing."""

import sys

import pytest

from tests.inheritance.support import in_two_workers
from tests.support import run_script, write_modules

IMPORTS = "import contextlib, fileinput, json, os, pathlib, zipfile\nimport numpy as np\nfile = pathlib.Path('data')\n"
EDITS = {
    "in place": """
file.write_text("2")
with open(file, "r+") as opened:
    old = int(opened.read())
    opened.seek(0)
    opened.write(str(3 * old))
json.VALUE = int(file.read_text())
""",
    "an archive": """
for mode, text in ("w", "1"), ("a", "5"):
    with zipfile.ZipFile(file, mode) as archive:
        archive.writestr(zipfile.ZipInfo(mode), text)
with zipfile.ZipFile(file) as archive:
    json.VALUE = sum(int(archive.read(name)) for name in archive.namelist())
""",
    "through a backup": """
file.write_text("2")
for line in fileinput.input("data", inplace=True):
    print(3 * int(line))
json.VALUE = int(file.read_text())
""",
    "an old file through a backup": """
for line in fileinput.input("data", inplace=True):
    print(line.replace("2", "6"), end="")
json.VALUE = int(file.read_text())
""",
    "by printing": """
with open(file, "w") as opened, contextlib.redirect_stdout(opened):
    print(6)
json.VALUE = int(file.read_text())
""",
    "a memory map": """
file.write_bytes(bytes([2]))
mapped = np.memmap(file, mode="r+")
mapped *= 3
del mapped
json.VALUE = file.read_bytes()[0]
""",
}
KEEP_A_COPY = "import shutil; shutil.copy('data', 'before')"


@pytest.mark.parametrize("home", ["a module", "the script"])
@pytest.mark.parametrize("edit", EDITS)
def test_each_worker_reads_what_it_has_edited(tmp_path, edit, home):
    if (edit, home, sys.platform) == ("a memory map", "the script", "win32"):
        pytest.skip("a rerun may map no file for writing there")
    (tmp_path / "data").write_text("2")
    if home == "a module":
        write_modules(tmp_path, world=IMPORTS + EDITS[edit])
        source = """
            import shutil, safevec, world
            from tests.envs import Echo
            from tests.processes import kill_and_wait

            with safevec.SafeVectorEnv([lambda: world and Echo()], spares=0) as envs:
                shutil.copy("data", "before")
                for _ in range(2):
                    print(*envs.call("run", lambda: world.json.VALUE))
                    kill_and_wait(envs.pids[0])
        """
        values = run_script(tmp_path, source).stdout.split()
    else:
        values, _ = in_two_workers(tmp_path, IMPORTS + EDITS[edit], "json.VALUE", KEEP_A_COPY)
    assert values == ["6", "6"]
    assert (tmp_path / "data").read_bytes() == (tmp_path / "before").read_bytes()
    assert not (tmp_path / "data.bak").exists()


@pytest.mark.posix
@pytest.mark.parametrize(
    "use_a_link",
    [
        "os.symlink('data', 'new'); os.chmod('new', 0o600); os.remove('new')",
        "os.symlink('nowhere', 'new'); os.rename('new', 'other'); os.unlink('other')",
        "os.symlink('.', 'new'); os.replace('new', 'latest')",
        "os.link('data', 'new'); open('new', 'w').close(); os.replace('new', 'latest')",
        "os.mkfifo('new'); os.remove('new')",
        "os.mkdir('new'); os.symlink('../data', 'new/link'); shutil.rmtree('new')",
    ],
)
def test_a_link_that_a_top_level_makes_and_takes_away_is_not_left_and_harms_no_file(tmp_path, use_a_link):
    (tmp_path / "data").touch()
    before = "os.chmod('data', 0o644); open('data', 'w').write('results')"
    _, errors = in_two_workers(tmp_path, f"import os, shutil\n{use_a_link}", "0", before)
    assert {"new", "other"}.isdisjoint(path.name for path in tmp_path.iterdir())
    assert (tmp_path / "data").read_text() == "results"
    assert (tmp_path / "data").stat().st_mode & 0o777 == 0o644
    assert "Warning" not in errors


@pytest.mark.posix
def test_a_link_that_the_trainer_has_removed_and_a_restart_brings_back_gets_a_warning(tmp_path):
    _, errors = in_two_workers(tmp_path, "import os\nos.symlink('nowhere', 'running')", "0", "os.remove('running')")
    assert f"does not have: {tmp_path / 'running'}" in errors


@pytest.mark.parametrize(
    ("opening", "writing"),
    [
        ("with open('log', 'a') as file: os.dup2(file.fileno(), 1)", "os.write(1, b'heard ')"),
        ("file = open('log', 'a'); os.FD = os.dup(file.fileno())", "os.write(os.FD, b'heard ')"),
        ("os.FILE = codecs.open('log.txt', 'w', 'utf-8')", "(os.FILE.write('heard '), os.FILE.flush())"),
    ],
)
def test_what_an_environment_writes_to_a_top_levels_log_arrives_by_any_descriptor(tmp_path, opening, writing):
    top_level = f"import codecs, os\nopen('log', 'a').write('earlier ')\n{opening}"
    in_two_workers(tmp_path, top_level, f"{writing} and 0".replace("os.", "__import__('os')."))
    assert "".join(path.read_text() for path in tmp_path.glob("log*")).count("heard") == 2


@pytest.mark.posix
def test_a_file_that_stands_for_stdout_gets_the_trainers_and_the_workers_prints(tmp_path):
    in_two_workers(tmp_path, "import sys\nsys.stdout = open('log', 'w')", "print('worker', flush=True) or 'trainer'")
    assert sorted((tmp_path / "log").read_text().split()) == ["trainer", "trainer", "worker", "worker"]


@pytest.mark.posix
def test_a_modules_read_only_map_of_the_scripts_file_shows_the_trainers_writes_after_a_restart(tmp_path):
    write_modules(tmp_path, world="import numpy as np\nlevel = np.load('level.npy', mmap_mode='r')")
    top_level = "import numpy as np\nnp.save('level.npy', [0])\nimport world"
    source = f"""{top_level}
if __name__ == "__main__":
    import safevec
    from tests.envs import Echo
    from tests.processes import kill_and_wait

    level = np.load("level.npy", mmap_mode="r+")
    level[0] = 1
    with safevec.SafeVectorEnv([lambda: world and Echo()], spares=0) as envs:
        for _ in range(2):
            envs.reset()
            level[0] += 1
            print(*envs.call("run", lambda: int(world.level[0])))
            kill_and_wait(envs.pids[0])
"""
    assert run_script(tmp_path, source).stdout.split() == ["2", "3"]


@pytest.mark.posix
def test_a_modules_writable_map_of_the_scripts_file_is_shared_or_gets_a_warning(tmp_path):
    world = """
        import numpy as np
        visits = np.load("visits.npy", mmap_mode="r+")
        def visit():
            visits[0] += 1
    """
    write_modules(tmp_path, world=world)
    source = """
import numpy as np, safevec
from tests.envs import Echo
np.save("visits.npy", [0])
import world
if __name__ == "__main__":
    for _ in range(2):
        with safevec.SafeVectorEnv([lambda: world and Echo()], spares=0) as envs:
            envs.call("run", world.visit)
        print(world.visits[0])
"""
    done = run_script(tmp_path, source)
    assert done.stdout.split() == ["1", "1"]
    assert done.stderr.count("visits.npy is dropped") == 1


def test_a_function_that_a_module_has_imported_by_name_during_a_rerun_gets_no_warning(tmp_path):
    world = """
        from atexit import register
        from functools import partial
        from os import listdir
        from os.path import exists
        from sqlite3 import connect
        from numpy import savetxt
        append = partial(open, mode="a")
    """
    write_modules(tmp_path, world=world)
    source = """
import random, safevec, sqlite3, world
from tests.envs import Echo
random.seed(0)
if __name__ == "__main__":
    safevec.SafeVectorEnv([lambda: world and Echo()], spares=0).close()
"""
    assert run_script(tmp_path, source).stderr == ""


RESTARTING = """
    import safevec, world
    from tests.envs import Echo
    from tests.processes import kill_and_wait

    with safevec.SafeVectorEnv([lambda: world and Echo()], spares=0) as envs:
        envs.call("run", lambda: world.report("first"))
        kill_and_wait(envs.pids[0])
        envs.call("run", lambda: world.report("later"))
"""


def test_a_file_that_stays_open_is_rewritten_if_the_environment_seeks(tmp_path):
    world = """
        file = open("status", "w")
        def report(text):
            file.seek(0)
            print(text, file=file, flush=True)
    """
    write_modules(tmp_path, world=world)
    run_script(tmp_path, RESTARTING)
    assert (tmp_path / "status").read_text() == "later\n"


@pytest.mark.posix  # Windows cannot switch an open file to appending.
@pytest.mark.parametrize(
    ("ending", "expected"),
    [("pass", "head\nrow\nrow\nend\n"), ("table.seek(0)", "end\n\nrow\nrow\n")],
    ids=["at the end", "after a seek"],
)
def test_the_trainer_and_its_workers_share_a_table_that_the_script_opens(tmp_path, ending, expected):
    source = f"""
        import string, safevec
        from tests.envs import Echo
        table = open("table.csv", "w", buffering=1)
        print("head", file=table)
        string.add_row = lambda: print("row", file=table)
        if __name__ == "__main__":
            with safevec.SafeVectorEnv([Echo] * 2, spares=0) as envs:
                envs.call("run", lambda: string.add_row())
            {ending}
            print("end", file=table)
    """
    run_script(tmp_path, source)
    assert (tmp_path / "table.csv").read_text() == expected


@pytest.mark.posix
def test_a_tee_keeps_the_prints_of_the_trainer_and_of_its_workers(tmp_path):
    source = """
        import sys, safevec
        from tests.envs import Echo
        class Tee:
            def __init__(self, *streams):
                self.streams = streams
            def write(self, text):
                for stream in self.streams:
                    stream.write(text)
                    stream.flush()
            def flush(self): ...
        sys.stdout = Tee(sys.stdout, open("console.txt", "w"))
        if __name__ == "__main__":
            with safevec.SafeVectorEnv([Echo], spares=0) as envs:
                envs.call("run", lambda: print("step"))
            print("the end")
    """
    run_script(tmp_path, source)
    assert (tmp_path / "console.txt").read_text() == "step\nthe end\n"


@pytest.mark.posix  # Windows cannot truncate a file that the trainer has mapped.
def test_a_memory_map_that_a_restart_cannot_share_gets_a_warning(tmp_path):
    world = """
        import numpy as np
        shared = np.memmap("status", mode="w+", shape=5)
        def report(text):
            shared[:] = list(text.encode())
    """
    write_modules(tmp_path, world=world)
    assert f"writes to {tmp_path / 'status'} is dropped" in run_script(tmp_path, RESTARTING).stderr
    assert (tmp_path / "status").read_text() == "first"
