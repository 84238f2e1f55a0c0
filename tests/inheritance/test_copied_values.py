"""What the stock classes would share with a worker, and safevec copies, gets a warning."""

import contextlib
import warnings
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
import torch

from safevec._inheritance.factories import PickledFactories
from tests.support import run_script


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
