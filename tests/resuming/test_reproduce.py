"""``recordings=`` and ``safevec reproduce``."""

import functools
import pickletools
import shlex
import zipfile

import pytest

from safevec import EpisodePool, SafeEnv, SafeVectorEnv
from safevec._replay.archive import MOST_FILES
from tests.envs import Counter, Fault
from tests.processes import kill_and_wait
from tests.resuming.envs import Fragile, Walk
from tests.support import WINDOWS, long, run_python, run_script

SCRIPT = """
import faulthandler, gymnasium, numpy as np
from safevec import make_vec_env

class Falls(gymnasium.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        if result[2] and self.get_wrapper_attr("armed") and TABLE[-1]:
            faulthandler._sigsegv()
        return result

TABLE = np.ones(200_000)
gymnasium.register("Own-v0", lambda **kw: gymnasium.make("CartPole-v1", **kw).unwrapped)
options = {"recordings": "faults", "name": "a/b", "n_workers": 1}
venv = make_vec_env("Own-v0", 2, monitor_dir="logs", wrapper_class=Falls, vec_env_kwargs=options)
venv.set_attr("armed", False)
venv.reset()
[venv.step([1, 0]) for _ in range(25)]
venv.set_attr("armed", True, [1])
while not venv.crashes:
    venv.step([1, 0])
print(venv.crashes[0].recording, venv.crashes[0].episode_step)
"""


def reproduce(folder, *arguments, expect):
    done = run_python(folder, "-m", "safevec", "reproduce", *arguments, expect=expect)
    return done.stdout + done.stderr


def test_a_crash_comes_again_without_the_script_and_harms_no_file(tmp_path):
    path, steps = run_script(tmp_path, SCRIPT).stdout.split()
    (tmp_path / "train.py").unlink()
    logs = {file: file.read_bytes() for file in (tmp_path / "logs").iterdir()}
    output = reproduce(tmp_path, path, "--video", "last.mp4", expect=1)
    assert f"came again, at: step {int(steps) + 1}" in output and "SIGSEGV" in output and "differ" not in output
    assert (tmp_path / "last.mp4").stat().st_size > 1000
    assert "exists already" in reproduce(tmp_path, path, "--video", "last.mp4", expect=2)
    assert "in step" in reproduce(tmp_path, path, "--in-process", expect=3 if WINDOWS else -11)
    assert logs == {file: file.read_bytes() for file in (tmp_path / "logs").iterdir()}
    content = zipfile.ZipFile(path).read("content.pickle")
    assert b"safevec._" not in content and "STACK_GLOBAL" not in [code.name for code, *_ in pickletools.genops(content)]


@pytest.mark.parametrize(("kind", "words"), [("bug", "KeyError"), long("hang", "hung for 1 s")])
def test_an_exception_and_a_hang_come_again(kind, words, tmp_path):
    with SafeEnv(functools.partial(Fragile, kind), recordings=tmp_path, step_timeout=1) as env:
        env.reset(options={"offset": 5})
        env.step(1)
        try:
            path = env.step(9) and env.crashes[0].recording
        except KeyError as error:
            path = shlex.split(error.__notes__[-1])[-1]
    output = reproduce(tmp_path, path, expect=1)
    assert words in output and "at: step 2" in output


@pytest.mark.parametrize(
    ("place", "at", "words"),
    [
        long("build", 1, "build"),
        long("reset", 1, "reset"),
        ("reset", 2, "step 3"),
        long("render", 1, "a call"),
        long("close", 1, "close"),
    ],
)
def test_a_crash_in_each_place_comes_again(place, at, words, tmp_path):
    with SafeVectorEnv(
        [functools.partial(Counter, Fault("abort", place, at), length=2)] * 2, recordings=tmp_path
    ) as envs:
        envs.reset()
        [envs.step([0, 0]) for _ in range(3)]
        envs.render()
    assert f"came again, at: {words}" in reproduce(tmp_path, envs.crashes[0].recording, expect=1)


@pytest.mark.long
def test_a_fault_that_does_not_come_again_and_files_that_are_no_recording(tmp_path):
    with SafeEnv(functools.partial(Walk, "entropy"), recordings=tmp_path / "new") as env:
        env.reset()
        env.step(1)
        kill_and_wait(env.pids[0])
        env.step(1)
    (path,) = (tmp_path / "new").iterdir()
    output = reproduce(tmp_path, path, expect=0)
    assert "did not come again" in output and "at step 1: the reward" in output
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-50])
    with zipfile.ZipFile(tmp_path / "later", "w") as archive:
        archive.writestr("header.json", '{"format": "safevec recording", "version": 3}')
    for name, words in [
        ("cut", "cut short"),
        (__file__, "not a safevec"),
        ("later", "Upgrade"),
        ("none", "cannot read"),
    ]:
        assert words in reproduce(tmp_path, name, expect=2)


def test_files_are_bounded_and_a_folder_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / "mine").write_text("kept")
    for folder, words in [(tmp_path, "only the latest"), (tmp_path / "mine", "cannot write")]:
        with SafeEnv(functools.partial(Fragile, "bug"), recordings=folder) as env, pytest.warns(match=words):
            for _ in range(MOST_FILES + 2):
                env.reset(options={"offset": 5})
                pytest.raises(KeyError, env.step, 9)
    assert len(list(tmp_path.iterdir())) == MOST_FILES + 1 and (tmp_path / "mine").read_text() == "kept"
    with pytest.raises(ValueError, match="takes no recordings"):
        EpisodePool(Walk, None, recordings=tmp_path)
