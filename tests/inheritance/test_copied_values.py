"""What the stock classes would share with a worker, and safevec copies, gets a warning."""

import contextlib
import re
import warnings
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
import torch
from gymnasium.utils import EzPickle

from safevec._inheritance.factories import PickledFactories
from tests.support import run_script, write_modules


def capture(data):
    PickledFactories([lambda: data], [range(1)], passes_descriptors=False)


def test_a_captured_block_of_shared_memory_gets_a_warning():
    with contextlib.closing(SharedMemory(create=True, size=8)) as block:
        block.unlink()
        view = np.frombuffer(block.buf)
        with pytest.warns(UserWarning, match="ndarray that lies in shared memory"):
            PickledFactories([view.sum], [range(1)], passes_descriptors=False)
        del view


def test_a_captured_writable_map_or_shared_network_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="memmap that lies in shared memory or in a writable file"):
        capture(np.memmap(tmp_path / "scores", mode="w+", shape=3))
    with pytest.warns(UserWarning, match="that lies in shared memory"):
        capture(torch.nn.Linear(1, 1).share_memory())


def test_a_captured_environment_that_a_pickle_builds_anew_gets_a_warning():
    with pytest.warns(UserWarning, match="an environment that is already built, of the class EzPickle"):
        capture(EzPickle())


def test_data_that_nobody_else_can_change_gets_no_warning(tmp_path):
    np.save(tmp_path / "prices", np.ones(3))
    maps = [np.load(tmp_path / "prices.npy", mmap_mode=mode) for mode in "rc"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        capture([*maps, np.ones(3), torch.nn.Linear(1, 1)])


def test_a_function_that_is_sent_with_the_scripts_generator_gets_a_warning(tmp_path):
    source = """
        import numpy as np, safevec
        from tests.envs import Echo

        rng = np.random.default_rng(0)

        class Task:
            def goal(self):
                return rng.random()

        with safevec.SafeVectorEnv([Echo], spares=0) as envs:
            envs.set_attr("sampler", lambda: np.random.rand())
            envs.set_attr("task", Task())
    """
    errors = run_script(tmp_path, source).stderr
    assert "what was passed to 'task' uses the script's random generator `rng`" in errors
    assert "'sampler'" not in errors


def test_a_registered_class_that_uses_what_each_process_makes_anew_gets_a_warning(tmp_path):
    source = """
        import os
        import gymnasium, numpy as np, safevec
        from tests.envs import Echo

        UNSEEDED = np.random.default_rng()
        SEEDED = np.random.default_rng(0)
        LOG = f"{os.getpid()}.csv"
        UNUSED = os.getpid()

        class Task(Echo):
            def describe(self):
                return UNSEEDED.random(), SEEDED.random(), LOG

        gymnasium.register("Task-v0", Task)

        if __name__ == "__main__":
            gymnasium.envs.registry["Task-v0"].kwargs["length"] = 4
            safevec.SafeVectorEnv([lambda: gymnasium.make("Task-v0")], spares=0).close()
    """
    assert re.findall(r"`(.*?)`", run_script(tmp_path, source).stderr) == ["LOG", "UNSEEDED"]


def test_a_single_dispatch_function_of_the_script_reaches_the_workers(tmp_path):
    source = """
        import functools, safevec
        from tests.envs import Echo

        @functools.singledispatch
        def size(value):
            return size([value]) - 1

        @size.register
        def _(value: list):
            return len(value)

        with safevec.SafeVectorEnv([lambda: Echo(size([1, 2]) + size(None))], spares=0) as envs:
            print(*envs.get_attr("length"))
    """
    assert run_script(tmp_path, source).stdout.split() == ["2"]


def test_a_modules_object_that_the_scripts_factory_changes_gets_a_warning(tmp_path):
    config = """
        CHANGED, READ, SHADOWED, PREPARED, ONLY_THE_SCRIPTS, WALL = {}, {}, {}, {}, {}, object()
        def describe():
            return CHANGED, READ, SHADOWED, PREPARED, WALL
    """
    write_modules(tmp_path, config=config)
    source = """
        import safevec
        from config import CHANGED as settings, ONLY_THE_SCRIPTS, PREPARED, READ, SHADOWED, WALL
        from tests.envs import Echo

        def make(SHADOWED=None):
            settings["gravity"] = READ.get("gravity", PREPARED)
            ONLY_THE_SCRIPTS.update(length=3)
            if SHADOWED is WALL:
                SHADOWED.clear()
            return Echo()

        def main():
            PREPARED["gravity"] = 1.6
            safevec.SafeVectorEnv([make], spares=0).close()

        main()
    """
    assert re.findall(r"changes `(\w+)`, or", run_script(tmp_path, source).stderr) == ["WALL", "settings"]


def test_a_captured_object_that_its_module_knows_by_identity_gets_a_warning(tmp_path):
    world = """
        import dataclasses, enum

        class Terrain:
            pass

        @dataclasses.dataclass(frozen=True)
        class Size:
            cells: int

        Mode = enum.Enum("Mode", "EASY")
        AUTO, ICE, MUD, SETTINGS, SMALL, EASY = object(), Terrain(), Terrain(), Terrain(), Size(3), Mode.EASY
        NOT_CAPTURED = object()
        FRICTION = {ICE: 0.1, SMALL: 1, EASY: 2}

        def describe(value):
            return value is AUTO, value in (MUD, NOT_CAPTURED), SETTINGS is None
    """
    write_modules(tmp_path, world=world)
    source = """
        import safevec, world
        from tests.envs import Echo

        captured = [world.AUTO, world.ICE, world.MUD, world.SETTINGS, world.SMALL, world.EASY]
        safevec.SafeVectorEnv([lambda: Echo(len([*captured, world.NOT_CAPTURED]))], spares=0).close()
    """
    assert re.findall(r"captures `world.(\w+)`", run_script(tmp_path, source).stderr) == ["AUTO", "ICE", "MUD"]
