"""Users' scripts, run as users run them."""

import multiprocessing
import os
import sys
import textwrap
import threading

import gymnasium
import pytest

from safevec import SafeVectorEnv
from safevec._system.host import usable_cores
from tests.envs import Counter, Scripted
from tests.processes import kill_and_wait
from tests.support import run_python, run_script, write_script

UNGUARDED = """
    import enum, functools, sys, gymnasium, safevec

    print("top level")

    @functools.lru_cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    class Mood(enum.Enum):
        GOOD = 1

    class Note:
        made = 0

    class Oops(Exception):
        pass

    class Mine(gymnasium.Env):
        observation_space = gymnasium.spaces.Discrete(99)
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            Note.made += 1
            return fibonacci(10), {"note": Note(), "mood": Mood.GOOD}

        def step(self, action):
            raise Oops

        def made(self, note):
            return isinstance(note, Note) and Note.made

    gymnasium.register("ByName-v0", "__main__:Mine")
    gymnasium.register("ByClass-v0", Mine)
    envs = safevec.SafeVectorEnv([Mine, lambda: gymnasium.make("ByName-v0"), lambda: gymnasium.make("ByClass-v0")])
    method = Mine.reset
    observations, info = envs.reset()
    assert all(type(note) is Note for note in info["note"]) and info["mood"][0] is Mood.GOOD
    assert Note.made == 0 and Mine.reset is method
    assert envs.call("made", Note()) == (1, 1, 1)
    try:
        envs.step([0, 0, 0])
    except Oops:
        print(observations.tolist())
"""


@pytest.mark.parametrize("way", ["script", "module", "stdin", "-c"])
def test_no_guard_is_needed_and_the_scripts_own_things_work(tmp_path, way):
    source = textwrap.dedent(UNGUARDED)
    arguments = {
        "script": [write_script(tmp_path, source)],
        "module": ["-m", "train"],
        "stdin": ["-"],
        "-c": ["-c", source],
    }
    assert run_python(tmp_path, *arguments[way], input=source).stdout == "top level\n[55, 55, 55]\n"


def test_a_notebook_works_and_its_lost_assignments_are_warned_of(tmp_path):
    write_script(tmp_path, "GRAVITY = 9.8", "simlib.py")
    cells = ["import simlib", "simlib.GRAVITY = 1.6", textwrap.dedent(UNGUARDED)]
    code = (
        "from IPython.core.interactiveshell import InteractiveShell as Shell\n"
        f"for cell in {cells!r}: Shell.instance().run_cell(cell, store_history=True).raise_error()"
    )
    done = run_python(tmp_path, "-c", code, env={**os.environ, "IPYTHONDIR": str(tmp_path)})
    assert done.stdout == "top level\n[55, 55, 55]\n" and "`simlib.GRAVITY` changes an imported module" in done.stderr


def gravity_script(top="", guarded=True, inside="pass", option=""):
    return "\n".join(
        [
            "import simlib, safevec",
            "from tests.envs import Counter",
            top,
            "if __name__ == '__main__':" if guarded else "if True:",
            f"    {inside}",
            f"    envs = safevec.SafeVectorEnv([Counter], {option})",
            "    look = lambda: (simlib.GRAVITY, __import__('__main__').__name__ == '__mp_main__')",
            "    print(*envs.call('run', look)[0])",
        ]
    )


@pytest.mark.parametrize(
    ("settings", "printed", "warned_line"),
    [
        ({}, "9.8 False", None),
        ({"top": "simlib.GRAVITY = 1.6"}, "1.6 True", None),
        ({"top": "simlib.GRAVITY = 1.6", "guarded": False}, "9.8 False", 3),
        ({"inside": "simlib.GRAVITY = 1.6"}, "9.8 False", 5),
        ({"top": "simlib.GRAVITY = 1.6", "option": "rerun_main=False"}, "9.8 False", None),
        ({"option": "rerun_main=True"}, "9.8 True", None),
        ({"top": "import moon", "guarded": False}, "1.6 False", None),
    ],
)
def test_what_a_script_sets_is_never_lost_in_silence(tmp_path, settings, printed, warned_line):
    write_script(tmp_path, "GRAVITY = 9.8", "simlib.py")
    write_script(tmp_path, "import simlib; simlib.GRAVITY = 1.6", "moon.py")
    done = run_script(tmp_path, gravity_script(**settings))
    assert done.stdout.strip() == printed
    assert f"train.py, line {warned_line}: `simlib.GRAVITY`" in done.stderr if warned_line else done.stderr == ""


def test_running_an_unguarded_script_again_is_refused_with_the_fix(tmp_path):
    write_script(tmp_path, "GRAVITY = 9.8", "simlib.py")
    done = run_script(tmp_path, gravity_script(guarded=False, option="rerun_main=True"), expect=1)
    assert "Put that code under `if __name__ == '__main__':`" in done.stderr


def test_a_restart_sees_the_first_starts_world_and_warns_of_changed_code(tmp_path, monkeypatch):
    module = write_script(tmp_path, "from tests.envs import Counter\nmake = lambda: Counter()", "editable.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STAGE", "first")
    settings = {"length": 3}
    with SafeVectorEnv([lambda: (__import__("editable"), Counter(**settings))[1]]) as envs:
        monkeypatch.chdir("/")
        monkeypatch.setenv("STAGE", "later")
        settings["length"] = 4
        os.utime(module, (0, 0))
        kill_and_wait(envs.pids[0])
        with pytest.warns(UserWarning, match=r"editable\.py has changed on disk"):
            assert envs.get_attr("length") == (3,)
        assert envs.call("run", lambda: (os.getcwd(), os.environ["STAGE"])) == ((str(tmp_path), "first"),)


def test_workers_import_no_torch_though_a_registration_needs_it(monkeypatch):
    import torch

    spec = gymnasium.envs.registration.EnvSpec("Heavy-v0", lambda: torch.zeros(1))
    unpicklable = gymnasium.envs.registration.EnvSpec("Odd-v0", "a:B", kwargs={"lock": threading.Lock()})
    monkeypatch.setitem(gymnasium.registry, "Heavy-v0", spec)
    monkeypatch.setitem(gymnasium.registry, "Odd-v0", unpicklable)
    with SafeVectorEnv([Counter]) as envs:
        assert envs.call("run", lambda: "torch" in sys.modules) == (False,)
        with pytest.raises(TypeError, match="the registration of 'Odd-v0' cannot be pickled"):
            envs.call("run", lambda: gymnasium.make("Odd-v0"))


def test_thread_pools_get_a_fair_share_unless_the_user_chose(monkeypatch):
    def pools(**options):
        with SafeVectorEnv([Counter], **options) as envs:
            names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMPI_COMM_WORLD_RANK")
            return envs.call("run", lambda: tuple(map(os.environ.get, names)))[0]

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    assert pools() == (str(usable_cores()), str(usable_cores()), None)
    assert pools(env_vars={"OMP_NUM_THREADS": 7}) == ("7", None, None)


@pytest.mark.linux
def test_environments_may_have_children_who_are_not_pinned(either_system):
    def with_a_child():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(os.sched_getaffinity, (0,))

    with SafeVectorEnv([Counter] * usable_cores(), n_workers="auto") as envs:
        assert set(map(frozenset, envs.call("run", with_a_child))) == {frozenset(os.sched_getaffinity(0))}


@pytest.mark.linux
def test_factories_may_capture_multiprocessing_objects_across_restarts():
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        event, queue, builds, table = context.Event(), context.SimpleQueue(), context.Value("i", 0), manager.dict()

        def factory():
            event.set()
            builds.value += 1
            queue.put(builds.value)
            table[builds.value] = True
            return Scripted()

        with SafeVectorEnv([factory]) as envs:
            kill_and_wait(envs.pids[0])
            envs.reset()
        assert (event.is_set(), queue.get(), queue.get(), sorted(table.keys())) == (True, 1, 2, [1, 2])


@pytest.mark.parametrize("api", ["0.21", "0.26"])
def test_old_gym_environments_are_converted(api):
    def factory():
        import gym

        class Old(gym.Env):
            observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(2)

            def seed(self, seed):
                self.seeded = seed

            def reset(self):
                return self.seeded

            def step(self, action):
                return 2, 1.0, True, {"TimeLimit.truncated": True}

        class Newer(Old):
            def reset(self, *, seed=None, options=None):
                return seed, {}

            def step(self, action):
                return 2, 1.0, False, True, {}

        return Old() if api == "0.21" else Newer()

    with SafeVectorEnv([factory]) as envs:
        assert envs.reset(seed=5)[0].tolist() == [5] and envs.single_observation_space == gymnasium.spaces.Discrete(9)
        assert [array[0] for array in envs.step([0])[:4]] == [2, 1.0, False, True]
