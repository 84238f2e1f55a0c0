"""A restarted worker that reads a file which was edited during the run says so."""

import pytest

from tests.support import run_script, write_modules

SCRIPT = """
import json, pathlib, shutil, time
import safevec
from tests.envs import Echo
from tests.processes import kill_and_wait, wait_until
{top_level}

def make_env():
    {factory}
    return Echo()

def edit(path, now):
    {edit}
    found = path.lstat()
    return max(found.st_mtime, found.st_ctime) > now  # A file's clock is coarser than this one.

if __name__ == "__main__":
    with {vector_env} as envs:
        now = time.time()
        wait_until(lambda: edit(pathlib.Path("gravity.json"), now))
        for _ in range(2):
            kill_and_wait(envs.pids[0])
            envs.reset()
"""
READ = "json.loads(pathlib.Path('gravity.json').read_text())"
PLAIN = "safevec.SafeVectorEnv([make_env], spares=0)"


def warnings_of(folder, top_level="", factory="pass", vector_env=PLAIN, edit="path.write_text('1.6')"):
    (folder / "gravity.json").write_text("9.8")
    (folder / "moon.json").write_text("1.6")
    write_modules(folder, world=f"import json, pathlib\nGRAVITY = {READ}")
    source = SCRIPT.format(top_level=top_level, factory=factory, vector_env=vector_env, edit=edit)
    return run_script(folder, source).stderr


@pytest.mark.parametrize(
    "reader",
    [
        {"top_level": f"json.GRAVITY = {READ}"},
        {"factory": "import world"},
        {"factory": READ, "vector_env": "safevec.SafeVectorEnv([make_env] * 2, n_workers=1, spares=1)"},
    ],
    ids=["the script", "a module", "a packed factory in a spare"],
)
def test_an_edited_file_gets_one_warning(tmp_path, reader):
    assert warnings_of(tmp_path, **reader).count(f"has read {tmp_path / 'gravity.json'}, which changed") == 1


@pytest.mark.posix
@pytest.mark.parametrize("edit", ["shutil.copy2('moon.json', path)", "path.unlink(); path.symlink_to('moon.json')"])
def test_a_file_that_is_replaced_by_an_older_one_gets_the_warning_too(tmp_path, edit):
    assert "gravity.json, which changed" in warnings_of(tmp_path, factory=READ, edit=edit)


def test_files_that_the_environment_has_made_for_itself_get_no_warning(tmp_path):
    factory = """import subprocess, sys
    maze = pathlib.Path("maze.txt")
    maze.exists() or maze.write_text("made once, by the first worker")
    maze.read_text()
    with open("builds", "a") as file:
        file.write("one more")
    pathlib.Path("builds").read_text()
    subprocess.run([sys.executable, "-c", "open('port', 'w').write('1')"], check=True)
    pathlib.Path("port").read_text()
    __import__("psutil").virtual_memory()"""
    assert "Warning" not in warnings_of(tmp_path, factory=factory)


@pytest.mark.parametrize(("then", "warnings"), [("pass", 1), ("importlib.reload(world)", 0)])
def test_a_module_that_is_edited_between_two_vector_environments_gets_a_warning(tmp_path, then, warnings):
    write_modules(tmp_path, world="def reward(): return 1", learner="def loss(): return 1")
    source = f"""
        import importlib, pathlib, learner, safevec, world
        from tests.envs import Echo

        def train():
            learner.loss()
            safevec.SafeVectorEnv([lambda: world and Echo()] * 2, spares=0).close()

        train()
        train()
        pathlib.Path("world.py").write_text("def reward(): return 20")
        pathlib.Path("learner.py").write_text("def loss(): return 20")
        {then}
        train()
    """
    errors = run_script(tmp_path, source).stderr
    assert errors.count("world.py has changed on disk since the trainer") == errors.count("has changed") == warnings
