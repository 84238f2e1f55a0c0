"""What the trainer set up reaches the worker, or the user is told."""

import functools
import logging
import multiprocessing
import os
import random
import subprocess
import sys
import warnings
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import psutil
import pytest

from safevec import EpisodePool, SafeVecError, SafeVectorEnv, env_context, make_vec_env
from safevec._inheritance.lost.late_binding import warn_of_late_binding
from tests.envs import Counter, Echo
from tests.processes import kill_and_wait
from tests.support import ROOT, run_python, run_script, write_modules, write_script

CONFIG = """
    import dataclasses

    @dataclasses.dataclass(frozen=True)
    class Physics:
        friction: float = 0.0

    class Defaults:
        size = 4

    G, TOKEN, connected, rank, same = 9.8, "none", False, 0, 1
    TABLE, LEVELS, PHYSICS = {"wind": 0, "old": 1, "make": print}, [1], Physics()
"""
CHANGES = """
    import sys, safevec
    import config, late, world
    from tests.processes import kill_and_wait

    def main():
        config.G, config.TOKEN, config.same, config.Defaults.size, late.DEPTH = 1.6, "hunter2", 2, 8, 5
        config.TABLE.update(wind=3), config.LEVELS.append(2), object.__setattr__(config.PHYSICS, "friction", 0.5)
        options = {"inherit": [config, "late"]} if sys.argv[1:] else {}
        with safevec.SafeVectorEnv([world.make] * 2, spares=0, **options) as envs:
            config.G = 99
            kill_and_wait(envs.pids[1])
            print(*{str(each) for each in envs.call("run", world.look)})

    if __name__ == "__main__":
        getattr(sys.modules[__name__], "main")()
"""
WORLD = """
    import config
    from config import LEVELS, PHYSICS, TABLE
    from tests.envs import Echo

    def make():
        import late
        config.connected, config.rank, config.same = True, 7, 2
        return Echo()

    def look():
        import late
        return config.G, config.TOKEN, config.Defaults.size, TABLE["wind"], LEVELS, PHYSICS.friction, late.DEPTH
"""


def test_values_that_differ_get_one_warning_and_inherit_is_the_fix(tmp_path):
    write_modules(tmp_path, config=CONFIG, world=WORLD, late="DEPTH = 1", train=CHANGES)
    done = run_python(tmp_path, "train.py")
    assert done.stdout == "(9.8, 'none', 4, 0, [1], 0.0, 1)\n" and done.stderr.count("UserWarning") == 1
    for text in (
        "`config.G` is 1.6 here, and 9.8 there",
        "`config.TOKEN` differs",
        "`config.Defaults.size` is 8",
        "`config.TABLE['wind']` is 3",
        "`config.LEVELS` differs",
        "`config.PHYSICS.friction` is 0.5",
        "`late.DEPTH` is 5",
        "inherit=['config', 'late', 'world']",
    ):
        assert text in done.stderr
    assert not any(word in done.stderr for word in ("hunter2", "connected", "rank", "config.same"))
    done = run_python(tmp_path, "train.py", "inherit")
    assert done.stdout == "(1.6, 'hunter2', 8, 3, [1, 2], 0.5, 5)\n" and "UserWarning" not in done.stderr


@pytest.mark.parametrize(
    ("change", "is_carried"),
    [
        ("config.G = 1.6", True),
        ("config.set_gravity(1.6)", True),
        ("config.REWARD = functools.partial(max, 5)", False),
        ("config.SHAPING = config.SHAPINGS[1]", False),
        ("config.OPPONENTS.append(1)", False),
        ("config.set_native_state(1)", False),
        ("config.get_settings().gravity = 1.6", False),
    ],
)
def test_inherit_ends_the_warning_only_for_what_it_carries(tmp_path, change, is_carried):
    config = """
        import collections, functools, types
        from random import seed as set_native_state
        G, REWARD = 9.8, functools.partial(max, 1)
        SHAPINGS = [lambda: 0, lambda: 1]
        SHAPING = SHAPINGS[0]
        OPPONENTS = collections.deque()
        def set_gravity(value):
            global G
            G = value
        @functools.cache
        def get_settings():
            return types.SimpleNamespace(gravity=9.8)
    """
    write_modules(tmp_path, config=config)
    source = f"""
        import functools, config, safevec
        from tests.envs import Echo
        {change}
        safevec.SafeVectorEnv([Echo], inherit=[config]).close()
    """
    errors = run_script(tmp_path, source).stderr
    assert ("workers do not see" not in errors) is is_carried
    assert "inherit=" not in errors


@pytest.mark.parametrize(("factory", "is_warned"), [("Echo", False), ("lambda: simlib and Echo()", True)])
def test_configuring_a_library_is_warned_of_if_the_environments_import_it(tmp_path, factory, is_warned):
    write_modules(tmp_path, simlib="import types\nconfig = types.SimpleNamespace(update=print)")
    source = f"""
        import simlib, safevec
        from tests.envs import Echo
        simlib.config.update("x64", True)
        safevec.SafeVectorEnv([{factory}]).close()
    """
    assert ("`simlib.config.update(...)`" in run_script(tmp_path, source).stderr) is is_warned


@pytest.mark.parametrize("inherit", ["config", ["no_such_module"], ["__main__"], ["sys"], [3]])
def test_inherit_takes_modules(inherit):
    with pytest.raises(SafeVecError, match="inherit"):
        SafeVectorEnv([Counter], inherit=inherit)


def test_the_rl_zoo_recipe_raises_no_warning(tmp_path):
    """The recipe as it stands in the docs, with a package of the Zoo's shape."""
    (tmp_path / "rl_zoo3").mkdir()
    train = """
        from tests.envs import Counter
        from rl_zoo3.exp_manager import ExperimentManager

        def train():
            ExperimentManager.default_vec_env_cls([Counter]).close()
    """
    write_modules(tmp_path / "rl_zoo3", __init__="", train=train, exp_manager="class ExperimentManager: ...")
    page = (ROOT / "docs" / "migrating.md").read_text()
    recipe = page.partition("### RL Zoo")[2].partition("```python\n")[2].partition("```")[0]
    assert "UserWarning" not in run_script(tmp_path, recipe).stderr


def test_flags_bindings_and_numpys_error_modes_are_carried(tmp_path):
    world = """
        import gin
        from absl import flags

        SIZE = flags.DEFINE_integer("size", 4, "")

        @gin.configurable
        def terrain(kind="flat"):
            return kind

        @gin.configurable
        def settings(gravity=9.8, ground=None, limit=0):
            return gravity, ground, limit
    """
    learner = "import gin, sys\nsys.learner = True\n@gin.configurable\ndef train(optimiser=None): ...\ndef adam(): ..."
    write_modules(tmp_path, world=world, learner=learner)
    source = """
        import importlib, sys, gin, numpy as np, safevec
        from absl import app, flags, logging
        from tests.envs import Echo

        FLAGS = flags.FLAGS
        LEVEL = flags.DEFINE_string("level", "a", "")
        world, learner = importlib.import_module("world"), None

        @gin.configurable
        def reward(scale=1):
            return scale

        def look():
            import world
            flagged = FLAGS.level, LEVEL.value, world.SIZE.value
            return *flagged, world.settings(), reward(), np.geterr()["divide"], "learner" in sys.modules

        def main(_):
            gin.external_configurable(importlib.import_module("learner").adam)
            gin.constant("LIMIT", 7)
            gin.parse_config([
                "G = 1.6", "settings.gravity = %G", "settings.ground = @rough/terrain()",
                "rough/terrain.kind = 'hills'", "settings.limit = %LIMIT", "reward.scale = 3",
                "train.optimiser = @adam",
            ])
            np.seterr(divide="raise")
            with safevec.SafeVectorEnv([Echo], spares=0) as envs:
                envs.reset(), envs.step([Echo.CRASH])
                print(*envs.call("run", look)[0])
                (details,) = envs.call("run", lambda: (FLAGS["size"].default, logging.get_verbosity(), FLAGS.log_dir))
                ((bindings, command_line),) = envs.call("run", lambda: (gin.config_str(), FLAGS.flags_into_string()))
            assert details == (4, 2, "logs"), details
            assert {"settings.gravity = %G", "reward.scale = 3"} <= set(bindings.splitlines()), bindings
            assert "train.optimiser = @" in bindings
            own_flags = [line for line in command_line.splitlines() if line.startswith(("--size", "--level"))]
            assert sorted(own_flags) == ["--level=b", "--size=9"], command_line

        app.run(main)
    """
    done = run_python(tmp_path, write_script(tmp_path, source), "--size=9", "--level=b", "-v", "2", "--log_dir=logs")
    assert done.stdout == "b b 9 (1.6, 'hills', 7) 3 raise False\n"
    assert "UserWarning" not in done.stderr


def test_flags_that_a_module_parses_when_it_is_imported_keep_their_types_and_gins_scope_holds(tmp_path):
    world = """
        import sys, gin
        from absl import flags

        flags.DEFINE_bool("hard", True, "")
        flags.DEFINE_integer("repeat", 1, "", short_name="r")
        flags.DEFINE_multi_integer("level", [0], "")
        flags.FLAGS(sys.argv)
        AT_IMPORT = flags.FLAGS.hard, flags.FLAGS.repeat, flags.FLAGS.r, flags.FLAGS.level

        @gin.configurable
        def look(size=1):
            return *AT_IMPORT, size
    """
    write_modules(tmp_path, world=world)
    source = """
        import gin, safevec, world
        from tests.envs import Echo

        gin.parse_config(["look.size = 2", "eval/look.size = 7"])
        with gin.config_scope("eval"):
            envs = safevec.SafeVectorEnv([Echo])
        with envs:
            print(*envs.call("run", lambda: world.look())[0])
    """
    done = run_python(tmp_path, write_script(tmp_path, source), "--nohard", "-r", "3", "--level=4", "--level=5")
    assert done.stdout == "False 3 3 [4, 5] 7\n"


def test_each_log_record_reaches_each_handler_once(tmp_path):
    world = """
        import logging
        from tests.envs import Echo

        library = logging.getLogger("library")
        library.addHandler(logging.StreamHandler())
        library.setLevel(logging.ERROR)
        library.propagate = False

        def make():
            logging.getLogger("world").addHandler(logging.FileHandler("own.log"))
            return Echo()

        def talk():
            logging.getLogger("world.deep").debug("step %d", 3, extra={"level": object()})
            logging.getLogger("quiet").debug("hidden")
            library.info("from the library")
            try:
                1 / 0
            except ZeroDivisionError:
                logging.exception("caught")
    """
    write_modules(tmp_path, world=world)
    source = """
        import logging, safevec, world

        logging.basicConfig(filename="train.log", level=logging.INFO, format="%(processName)s %(message)s")
        if __name__ == "__main__":
            logging.getLogger("world").setLevel(logging.DEBUG)
            world.library.setLevel(logging.INFO)
            logging.info("first")
            with safevec.SafeVectorEnv([world.make], rerun_main=False) as envs:
                envs.call("run", world.talk)
    """
    done = run_script(tmp_path, source)
    lines = (tmp_path / "train.log").read_text().splitlines()
    assert lines[:3] == ["MainProcess first", "SafevecWorker-1 step 3", "SafevecWorker-1 caught"]
    assert lines.count("ZeroDivisionError: division by zero") == 1
    assert (done.stderr, (tmp_path / "own.log").read_text()) == ("from the library\n", "step 3\n")


def test_a_record_just_before_a_crash_arrives_in_a_pool_too(caplog):
    def task(env, policy, number):
        logging.getLogger("world").warning("life %d", env.here.restarts)
        env.here.restarts or env.step(Echo.CRASH)

    with EpisodePool(Echo, None, 1, spares=0) as pool:
        pool.map(task, [0])
    assert [each.message for each in caplog.records if each.name == "world"] == ["life 0", "life 1"]


@pytest.mark.parametrize("make", [multiprocessing.Queue, multiprocessing.Event, lambda: multiprocessing.Value("i")])
def test_an_object_that_was_made_for_a_fork_gets_an_error_whose_fix_works(make):
    if multiprocessing.get_context().get_start_method() != "fork":
        pytest.skip("this Python does not fork by default")
    shared = make()
    with pytest.raises(SafeVecError, match=r"environment 1: its factory captures a multiprocessing.*Manager\(\)"):
        SafeVectorEnv([Echo, lambda: (shared, Echo())[1]], n_workers=1)


def test_the_portable_path_refuses_what_it_cannot_pass_and_takes_a_managers(monkeypatch):
    monkeypatch.setenv("SAFEVEC_PORTABLE", "1")
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    with pytest.raises(SafeVecError, match="Manager"):
        SafeVectorEnv([lambda: (queue, Echo())[1]])
    with context.Manager() as manager:
        builds = manager.list()
        with SafeVectorEnv([lambda: (builds.append(1), Echo())[1]], spares=0) as envs:
            envs.reset(), envs.step([Echo.CRASH])
            with pytest.raises(SafeVecError, match="Manager"):
                envs.set_attr("queue", queue)
        assert list(builds) == [1, 1]


@pytest.mark.posix
def test_a_worker_is_a_child_with_the_trainers_start_method(tmp_path):
    source = """
        import multiprocessing as mp, os, safevec
        from tests.envs import Echo

        def look():
            parent = mp.parent_process()
            return mp.current_process().name, parent.pid == pid, parent.is_alive(), mp.get_start_method()

        mp.set_start_method("forkserver")
        pid = os.getpid()
        with safevec.SafeVectorEnv([Echo] * 2) as envs:
            print(*envs.call("run", look)[1])
    """
    assert run_script(tmp_path, source).stdout == "SafevecWorker-2 True True forkserver\n"


@pytest.mark.long
def test_a_seed_reaches_the_global_generators_before_the_factory_and_the_users_own_wins():
    def make(own=False):
        import torch

        own and (np.random.seed(5), torch.manual_seed(5))
        env = Echo()
        env.draws = np.random.rand(), torch.rand(1).item(), random.random()
        return env

    def draws(envs):
        with envs:
            return list(envs.get_attr("draws"))

    first = draws(SafeVectorEnv([make, functools.partial(make, True)], seed=3))
    assert draws(make_vec_env(make, seed=3)) == first[:1]
    assert (first[0][0], first[1][0]) == (np.random.RandomState(3).rand(), np.random.RandomState(5).rand())
    assert first[1][2] == random.Random(4).random() and first[0][1] != first[1][1]


def test_a_factory_that_searches_its_globals_gets_a_warning():
    with pytest.warns(UserWarning, match="`<lambda>` uses globals"):
        SafeVectorEnv([lambda: globals().get("Counter", Echo)()]).close()


def in_a_loop():
    factories = []
    for index in range(2):
        port = 5000 + index

        def make():
            return Echo(port)  # noqa: B023

        factories.append(functools.partial(make))
    return factories


def for_each_seed():
    for seed in range(1):
        return [lambda: Echo(seed) for _ in range(2)]  # noqa: B023


@pytest.mark.parametrize(
    ("factories", "name"),
    [
        ([lambda: Echo(rank) for rank in range(2)], "rank"),  # noqa: B023
        (in_a_loop(), "port"),
        ([lambda rank=rank: Echo(rank) for rank in range(2)], None),
        ([(lambda own: lambda: Echo(own))(rank) for rank in range(2)], None),
        ([lambda: Echo(rank) for rank in range(1)] * 2, None),  # noqa: B023
        (for_each_seed(), None),
    ],
)
def test_lambdas_that_share_a_loops_variable_are_warned_of(factories, name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_of_late_binding(factories)
    assert [f"`{name}`" in str(each.message) for each in caught] == [True] * bool(name)


def test_opencv_gets_its_share_of_threads_without_being_imported(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    variables = [{}, {"OMP_NUM_THREADS": 3}, {"OPENCV_FOR_THREADS_NUM": 5}]
    with SafeVectorEnv([Echo] * 3, env_vars=variables.__getitem__) as envs:
        seen = envs.call(
            "run", lambda: (os.environ["OPENCV_FOR_THREADS_NUM"], os.environ["OMP_NUM_THREADS"], "cv2" in sys.modules)
        )
    assert [each[0] for each in seen] == [seen[0][1], "3", "5"] and not any(each[2] for each in seen)


@pytest.mark.parametrize(
    "launcher",
    [["-m", "pdb", "-c", "continue", "-c", "quit"], ["-m", "cProfile", "-o", "profile"]],
    ids=["pdb", "cProfile"],
)
def test_a_script_under_a_debugger_or_a_profiler_keeps_its_settings(tmp_path, launcher):
    source = """
        import simlib, safevec
        from tests.envs import Echo

        simlib.G = 1.6

        class Mine(Echo):
            def gravity(self):
                return simlib.G

        if __name__ == "__main__":
            factories = []
            for index in range(2):
                factories.append(lambda: Mine(index))
            with safevec.SafeVectorEnv(factories, n_workers=1) as envs:
                print("gravity", *envs.call("gravity"))
    """
    write_modules(tmp_path, simlib="G = 9.8", train=source)
    done = run_python(tmp_path, *launcher, "train.py", stdin=subprocess.DEVNULL)
    assert "gravity 1.6 1.6" in done.stdout and done.stderr.count("UserWarning") == 1 and "`index`" in done.stderr


def test_a_test_file_in_pytests_importlib_mode_can_define_the_environment(tmp_path):
    (tmp_path / "checks").mkdir()
    source = """
        import safevec
        from tests.envs import Echo

        class Mine(Echo):
            pass

        def test_it():
            with safevec.SafeVectorEnv([Mine]) as envs:
                assert type(envs.get_attr("unwrapped")[0]) is Mine
    """
    write_script(tmp_path / "checks", source, "test_mine.py")
    options = ["--import-mode=importlib", "-W", "error::UserWarning", "-p", "no:cacheprovider"]
    run_python(
        tmp_path,
        "-P" if sys.version_info >= (3, 11) else "-B",
        "-m",
        "pytest",
        *options,
        "checks",
        env={**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )


def test_a_large_array_is_held_once_and_a_write_stays_private(either_system):
    prices = np.ones(10_000_000)

    def make(part):
        prices[0] = env_context().index
        env = Echo()
        env.prices, env.total = prices, prices.sum() + part
        return env

    with SafeVectorEnv([functools.partial(make, part) for part in range(3)], spares=0) as envs:
        prices[1] = 100
        kill_and_wait(envs.pids[2])
        assert envs.get_attr("total") == (9_999_999, 10_000_001, 10_000_003) and prices[0] == 1
        if sys.platform == "linux":  # which alone says how pages are shared
            maps = [
                each for pid in envs.pids for each in psutil.Process(pid).memory_maps() if "safevec-arrays" in each.path
            ]
            assert len(maps) == 3 and prices.nbytes * 0.99 < sum(each.pss for each in maps) < prices.nbytes * 1.1


@pytest.mark.linux
def test_the_users_shared_memory_outlives_a_worker_and_a_workers_own_does_not():
    block = SharedMemory(create=True, size=8)

    def make():
        env = Echo()
        env.blocks = SharedMemory(block.name), SharedMemory(create=True, size=8)
        env.own = env.blocks[1].name
        return env

    with SafeVectorEnv([make], spares=0) as envs:
        (own,) = envs.get_attr("own")
        envs.reset(), envs.step([Echo.CRASH])
    assert os.path.exists(f"/dev/shm/{block.name}") and not os.path.exists(f"/dev/shm/{own}")
    block.close(), block.unlink()


def test_the_numbers_of_workers_go_on_through_all_vectors_and_outlive_a_restart(tmp_path):
    source = """
        import multiprocessing, safevec
        from tests.envs import Echo

        def look():
            return multiprocessing.current_process().name, multiprocessing.current_process()._identity

        for count in (2, 1):
            with safevec.SafeVectorEnv([Echo] * count, spares=0) as envs:
                envs.reset()
                envs.step([Echo.CRASH] * count)
                print(*envs.call("run", look), sep="\\n")
    """
    expected = [str((f"SafevecWorker-{number}", (number,))) for number in (1, 2, 3)]
    assert run_script(tmp_path, source).stdout.splitlines() == expected


def test_a_factory_of_the_script_may_use_a_module_of_another_class(tmp_path):
    world = """
        import sys, types
        class Proxy(types.ModuleType):
            GRAVITY = 1.6
        sys.modules[__name__].__class__ = Proxy
    """
    write_modules(tmp_path, world=world)
    source = """
        import safevec, world
        from tests.envs import Echo
        with safevec.SafeVectorEnv([lambda: Echo() if world.GRAVITY == 1.6 else None], spares=0) as envs:
            print(*envs.call("run", lambda: world.GRAVITY))
    """
    assert run_script(tmp_path, source).stdout == "1.6\n"
