"""When safevec itself runs a script again, every setting holds, and no file is harmed."""

import contextlib
import os
import re
import sqlite3
import textwrap

import pytest

from tests.inheritance.support import in_two_workers
from tests.support import run_python, run_script, write_modules, write_script

HARMS = """
    shutil.rmtree("out/tree")
    os.makedirs("out/tree")
    os.remove("out/removed")
    Path("out/unlinked").unlink()
    Path("out/written").write_text("")
    with open("out/opened", "w") as file:
        file.write("new")
    with open("out/updated", "r+") as file:
        file.truncate(0)
    with open("out/appended", "a") as file:
        file.write("again")
    os.close(os.open("out/low", os.O_WRONLY | os.O_TRUNC))
    os.truncate("out/cut", 0)
    os.rename("out/moved", "out/elsewhere")
    with tempfile.NamedTemporaryFile(dir="out", delete=False) as file:
        file.write(b"new")
    os.replace(file.name, "out/replaced")
    shutil.copy(__file__, "out/copied")
    np.save("out/array.npy", np.zeros(2))
    logging.basicConfig(filename="out/log", filemode="w")
"""
NAMES = (
    "tree/deep cache/old removed unlinked written opened updated appended low cut moved replaced copied array.npy log"
)


def test_python_code_that_is_run_again_harms_no_file_and_its_settings_hold(tmp_path):
    cleaner = "import shutil; shutil.rmtree('out/cache', ignore_errors=True)"
    write_modules(tmp_path, simlib="G = LOG = None", cleaner=cleaner)
    source = f"""
import io, logging, os, pickle, shutil, tempfile
from pathlib import Path
import numpy as np
import cleaner, simlib, safevec
from tests.envs import Echo
from tests.processes import kill_and_wait
from tests.support import run_python, write_script

class Note:
    pass

def fill():
    os.makedirs("out/tree", exist_ok=True)
    os.makedirs("out/cache", exist_ok=True)
    for name in {NAMES.split()} + ["raw", "kept open"]:
        Path("out", name).write_text("precious")

def setup():{HARMS}
    simlib.G, simlib.LOG = 1.6, open("out/kept open", "w", buffering=100)
    simlib.LOG.write("header")

def stubborn():
    io.FileIO("out/raw", "w").close()
    simlib.OTHER = 1

if __name__ == "__main__":
    fill()
setup()
stubborn()
os.system("echo ran>> runs")

if __name__ == "__main__":
    simlib.LOG.flush()
    logging.disable()
    with safevec.SafeVectorEnv([Echo], spares=1) as envs:
        fill()
        note = pickle.dumps(Note())
        for _ in range(2):
            kill_and_wait(envs.pids[0])
            print(*envs.call("run", lambda: (simlib.G, type(pickle.loads(note)).__name__))[0])
        envs.call("run", lambda: print(" later", file=simlib.LOG, end="", flush=True))
"""
    done = run_script(tmp_path, source)
    assert done.stdout == "1.6 Note\n" * 2 and (tmp_path / "runs").read_text() == "ran\n"
    contents = {
        path.relative_to(tmp_path / "out").as_posix(): path for path in (tmp_path / "out").rglob("*") if path.is_file()
    }
    expected = {**dict.fromkeys([*NAMES.split(), "raw", "elsewhere"], "precious"), "kept open": "precious later"}
    assert {name: path.read_text() for name, path in contents.items()} == expected
    assert done.stderr.count("statements were cut short") == 1 and "out/raw" in done.stderr


def test_rerun_main_true_is_literal_at_a_restart_too(tmp_path):
    source = textwrap.dedent("""
        import os, shutil, safevec
        from tests.envs import Echo

        shutil.rmtree("out", ignore_errors=True)
        if __name__ == "__main__":
            with safevec.SafeVectorEnv([Echo], rerun_main=True, spares=0) as envs:
                os.mkdir("out")
                envs.reset(), envs.step([Echo.CRASH])
    """)
    run_script(tmp_path, source)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("factory", ["lambda: gymnasium.make('World-v0')", "lambda: __import__('world').Echo()"])
def test_a_restart_spares_the_files_of_a_module_that_is_first_imported_by_the_factory(tmp_path, factory):
    world = """
        import io, os, shutil
        import numpy as np
        from tests.envs import Echo
        shutil.rmtree("episodes", ignore_errors=True)
        os.makedirs("episodes")
        open("returns.csv", "w").close()
        np.savetxt("map.txt", [1])
        io.FileIO("raw", "w").close()
    """
    write_modules(tmp_path, world=world)
    source = f"""
        import pathlib, gymnasium, safevec
        from tests.processes import kill_and_wait
        gymnasium.register("World-v0", "world:Echo", disable_env_checker=True)
        with safevec.SafeVectorEnv([{factory}]) as envs:
            for name in ("episodes/first", "returns.csv", "map.txt", "raw"):
                pathlib.Path(name).write_text("precious")
            kill_and_wait(envs.pids[0])
            envs.reset()
    """
    errors = run_script(tmp_path, source).stderr
    for name in ("episodes/first", "returns.csv", "map.txt", "raw.before-restart-1"):
        assert (tmp_path / name).read_text() == "precious"
    assert "a module overwrites raw" in errors


@pytest.mark.posix
def test_a_top_level_reads_its_database_and_renews_its_link_with_no_warning(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        database.executescript("create table settings (gravity); insert into settings values (1.6)")
    top_level = """
import os, sqlite3, string
database = sqlite3.connect("runs.db")
database.execute("create table if not exists settings (gravity)")
string.gravity = database.execute("select gravity from settings").fetchall()[0][0]
if os.path.islink("latest"):
    os.unlink("latest")
os.symlink("runs.db", "latest")
"""
    lines, errors = in_two_workers(tmp_path, top_level, "string.gravity")
    assert lines == ["1.6"] * 2
    assert "Warning" not in errors


def test_the_top_level_finds_the_typed_arguments_and_leaves_the_trainers_lists(tmp_path):
    source = """
        import random, sys
        def take_argument():
            return sys.argv.pop(1)
        SEED = int(take_argument())
        random.seed(SEED)
        sys.path.insert(0, "first")

        if __name__ == "__main__":
            import safevec
            from tests.envs import Echo

            sys.path.insert(0, "second")
            probe = lambda: (sys.modules["__main__"].SEED, sys.argv[1:], sys.path[:2], sys.path.count("first"))
            with safevec.SafeVectorEnv([Echo], spares=0) as envs:
                print(*envs.call("run", probe))
    """
    done = run_python(tmp_path, "-X", "utf8", write_script(tmp_path, source), 7, "--headless")
    assert done.stdout.strip() == "(7, ['--headless'], ['second', 'first'], 1)"


def test_a_top_level_that_only_reads_the_arguments_finds_those_of_the_main_block(tmp_path):
    source = """
        import random, sys
        ARGUMENTS = sys.argv[1:]
        random.seed(0)

        if __name__ == "__main__":
            import safevec
            from tests.envs import Echo

            sys.argv[1:] = ["--gravity", "5"]
            with safevec.SafeVectorEnv([Echo], spares=0) as envs:
                print(*envs.call("run", lambda: sys.modules["__main__"].ARGUMENTS))
    """
    assert run_script(tmp_path, source).stdout.strip() == "['--gravity', '5']"


SCRATCH = """
import os, pathlib, sys
import numpy as np
def build(number):
    path = pathlib.Path("{name}")
    {write}
    return int(path.read_text())
MODELS = [build(1), build(22)]
"""
WRITERS = {
    "at once": "path.write_text(str(number))",
    "by appending": "path.write_text('0'); print(number, file=path.open('a'), flush=True)",
    "by a rename": "pathlib.Path(f'{os.getpid()}').write_text(str(number)); os.replace(f'{os.getpid()}', path)",
    "by numpy": "np.savetxt(path, [number], '%d')",
}


@pytest.mark.parametrize(
    ("writer", "name"), [("at once", "scratch.json"), *((each, "scratch.csv") for each in WRITERS)]
)
def test_a_scratch_file_is_read_back_and_gets_a_warning_if_native_code_may_read_it(tmp_path, writer, name):
    top_level = SCRATCH.format(name=name, write=WRITERS[writer])
    outputs, stderr = in_two_workers(tmp_path, top_level, "sys.modules['__main__'].MODELS")
    assert outputs == ["[1, 22]"] * 2
    assert int((tmp_path / name).read_text()) == 22
    assert (f"{name}, which the trainer has overwritten" in stderr) == name.endswith(".csv")


def test_a_folder_that_the_top_level_clears_and_refills_gets_a_warning(tmp_path):
    top_level = """
import os, shutil, uuid
import numpy as np
shutil.rmtree("levels", ignore_errors=True)
os.makedirs("levels")
np.save(f"levels/{uuid.uuid4()}", [1])
np.savetxt(f"levels/{uuid.uuid4()}", [1])
"""
    _, stderr = in_two_workers(tmp_path, top_level, "None")
    assert re.search(r"folders that the trainer does not have: \S+\.npy, \S+\. Move", stderr)


@pytest.mark.parametrize(("name", "read"), [("weights.txt", "np.loadtxt('weights.txt')"), ("scene.xml", "")])
def test_a_file_that_the_main_block_overwrites_gets_a_warning_if_a_library_may_have_read_it(tmp_path, name, read):
    top_level = f"""
import numpy as np
for name in ("{name}", "unread.txt"):
    np.savetxt(name, [1])
{read}
if __name__ == "__main__":
    for name in ("{name}", "unread.txt"):
        np.savetxt(name, [7])
"""
    _, stderr = in_two_workers(tmp_path, top_level, "None")
    assert re.findall(r"([\w.]+), which the trainer has overwritten", stderr) == [name]


def test_a_file_that_the_trainer_has_removed_and_a_restart_brings_back_gets_a_warning(tmp_path):
    top_level = """
import os, pathlib, tempfile
pathlib.Path("level").write_text("held out")
pathlib.Path(f"own-{os.getpid()}").write_text("each process has one")
with tempfile.TemporaryDirectory(dir=".") as folder:
    pathlib.Path(folder, "scene").write_text("scratch")
"""
    _, stderr = in_two_workers(tmp_path, top_level, "None", before="os.remove('level')")
    assert f"folders that the trainer does not have: {tmp_path / 'level'}. Move" in stderr


@pytest.mark.parametrize(
    ("top_level", "before", "left"),
    [
        ("os.makedirs(f'runs/{len(glob.glob(\"runs/*\"))}/videos')", "pass", "runs/1"),
        ("pathlib.Path('RUNNING').touch()", "os.remove('RUNNING')", "RUNNING"),
        ("open('RUNNING', 'w').close()", "os.remove('RUNNING')", "RUNNING"),
    ],
)
def test_an_empty_folder_or_marker_that_only_a_rerun_makes_gets_a_warning(tmp_path, top_level, before, left):
    _, stderr = in_two_workers(tmp_path, f"import glob, os, pathlib\nglob.SETTING = 1\n{top_level}", "None", before)
    assert f"the trainer does not have: {tmp_path / left}. Move" in stderr


def test_the_folders_and_markers_that_the_trainer_has_too_get_no_warning(tmp_path):
    top_level = """
import os, pathlib, tempfile, time
RUN = f"runs/{time.time()}"
os.makedirs(f"{RUN}/videos")
pathlib.Path(RUN, "RUNNING").touch()
open(os.devnull, "w").close()
tempfile.TemporaryFile(dir=".").close()
"""
    _, stderr = in_two_workers(tmp_path, top_level, "None")
    assert "Warning" not in stderr


def test_a_variable_that_the_main_block_replaces_through_globals_keeps_its_first_value_in_a_rerun(tmp_path):
    top_level = """
import json
mode = "EASY".lower()
json.mode = mode
if __name__ == "__main__":
    globals().update(mode="hard")
"""
    assert in_two_workers(tmp_path, top_level, "json.mode")[0] == ["easy", "easy"]


CACHE = """
import glob, os, pathlib, shutil, subprocess, sys
import numpy as np
def can_open(path):
    try:
        open(path).close()
    except FileNotFoundError:
        return False
    return True
def look():
    folder = pathlib.Path("cache")
    file = folder / "maps" / "one.txt"
    walked = [name for _, _, names in os.walk(folder) for name in names]
    tests = [os.path.exists(folder), file.exists(), os.path.isfile(file), can_open(file)]
    return [*tests, walked, len(glob.glob("cache/*/*")), "cache" in os.listdir()]
def fill():
    os.makedirs("cache/maps", exist_ok=True)
    with open("cache/maps/one.txt", "a") as file:
        file.write("1")
"""
GONE = [False, False, False, False, [], 0, False]
EMPTY = [True, False, False, False, [], 0, True]
FILLED = [True, True, True, True, ["one.txt"], 1, True]


@pytest.mark.parametrize(
    ("removal", "found"),
    [
        ("shutil.rmtree('cache')", GONE),
        ("os.rename('cache', 'earlier')", GONE),
        ("os.remove('cache/maps/one.txt')", EMPTY),
    ],
)
def test_what_the_top_level_removes_is_gone_for_it_until_it_is_written_again(tmp_path, removal, found):
    (tmp_path / "cache/maps").mkdir(parents=True)
    (tmp_path / "cache/maps/one.txt").write_text("stale")
    top_level = f"""{CACHE}
{removal}
SEEN = [look()]
fill()
SEEN += [look(), pathlib.Path("cache/maps/one.txt").read_text()]
"""
    outputs, stderr = in_two_workers(tmp_path, top_level, "(sys.modules['__main__'].SEEN, look())")
    assert outputs == [str(([found, FILLED, "1"], FILLED))] * 2
    assert (tmp_path / "cache/maps/one.txt").read_text() == "1"
    assert "Warning" not in stderr


REFILLS = {
    "by a program": "subprocess.run([sys.executable, '-c', 'import maker; maker.fill()'])",
    "by a rename": "os.rename('built', 'cache')",
    "by a copy": "shutil.copytree('built', 'cache', copy_function=shutil.copy)",
    "by links": "shutil.copytree('built', 'cache', copy_function=os.link)",
    "by a staging folder": "shutil.copytree('built', 'new', copy_function=shutil.copy); os.rename('new', 'cache')",
}


@pytest.mark.parametrize("refill", REFILLS)
def test_a_removed_folder_is_found_again_however_it_is_refilled(tmp_path, refill):
    write_modules(tmp_path, maker=CACHE)
    (tmp_path / "built/maps").mkdir(parents=True)
    (tmp_path / "built/maps/one.txt").write_text("1")
    top_level = f"""{CACHE}
shutil.rmtree("cache", ignore_errors=True)
{REFILLS[refill]}
SEEN = look()
"""
    outputs, stderr = in_two_workers(tmp_path, top_level, "sys.modules['__main__'].SEEN")
    assert outputs == [str(FILLED)] * 2
    assert not (tmp_path / "new").exists()
    assert "Warning" not in stderr


def test_a_copy_in_a_rerun_changes_neither_the_content_nor_the_mode_nor_the_time_of_a_file(tmp_path):
    (tmp_path / "template").write_text("blank")
    (tmp_path / "template").chmod(0o444)
    active = tmp_path / "active"
    active.write_text("precious")
    os.utime(active, (1e9, 1e9))
    before = active.stat()
    in_two_workers(tmp_path, "import shutil\nif __name__ != '__main__': shutil.copy2('template', 'active')", "None")
    assert active.read_text() == "precious"
    assert active.stat().st_mode == before.st_mode
    assert active.stat().st_mtime == before.st_mtime


def test_a_removed_file_is_found_again_once_native_code_has_written_it(tmp_path):
    top_level = f"""{CACHE}
import ctypes
fill()
os.remove("cache/maps/one.txt")
native = ctypes.cdll.msvcrt if os.name == "nt" else ctypes.CDLL(None)
native.fopen.restype = ctypes.c_void_p
native.fclose(ctypes.c_void_p(native.fopen(b"cache/maps/one.txt", b"w")))
SEEN = look()
"""
    assert in_two_workers(tmp_path, top_level, "sys.modules['__main__'].SEEN")[0] == [str(FILLED)] * 2


@pytest.mark.parametrize(
    ("seeding", "suffix", "is_warned"),
    [
        ("random.seed(0)", "random.randint(0, 999)", True),
        ("generator = random.Random(0)", "generator.choice('abc')", True),
        ("random.seed(0)", "1", False),
        ("pass", "random.randint(0, 999)", False),
    ],
)
def test_a_statement_that_is_cut_short_before_a_seeded_draw_gets_a_warning(tmp_path, seeding, suffix, is_warned):
    top_level = f"import random, subprocess\n{seeding}\nRUN = subprocess.getoutput('echo abc') + str({suffix})"
    _, errors = in_two_workers(tmp_path, top_level, "0")
    assert ("line 3: it starts another program" in errors) is is_warned


def test_a_program_that_is_asked_in_a_try_gives_the_trainers_answer_with_no_warning(tmp_path):
    top_level = """
import string, subprocess, sys
try:
    COMMIT = subprocess.check_output([sys.executable, "-c", "print(7, end='')"], text=True)
except Exception:
    COMMIT = "unknown"
string.commit = COMMIT
"""
    outputs, stderr = in_two_workers(tmp_path, top_level, "string.commit")
    assert outputs == ["7"] * 2
    assert "Warning" not in stderr


def test_a_pool_of_threads_loads_its_data_again_and_harms_no_file(tmp_path):
    top_level = """
import os, pathlib, string
from concurrent.futures import ThreadPoolExecutor
def load(number, factor):
    pathlib.Path("loaded by").write_text(str(os.getpid()))
    return number * factor
with ThreadPoolExecutor(1) as pool:
    string.data = list(pool.map(load, range(3), [2, 2, 2], timeout=60))
"""
    lines, errors = in_two_workers(tmp_path, top_level, "string.data", before="print(os.getpid())")
    assert lines == [(tmp_path / "loaded by").read_text(), "[0, 2, 4]", "[0, 2, 4]"]
    assert "cut short" not in errors


def test_an_environments_module_prints_in_each_worker_though_the_script_has_wrapped_print(tmp_path):
    write_modules(tmp_path, world="print('loaded')")
    source = """
        import builtins, functools
        builtins.print = functools.partial(print, flush=True)
        print("starting")
        import safevec, world
        from tests.envs import Echo

        if __name__ == "__main__":
            safevec.SafeVectorEnv([lambda: world and Echo()] * 2, spares=0).close()
    """
    assert run_script(tmp_path, source).stdout.split() == ["starting", "loaded", "loaded", "loaded"]
