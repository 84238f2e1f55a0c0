"""They are handed out without a copy by the trainer, and must still behave as the user's own."""

import functools
import os

import numpy as np
import pytest
import torch

from safevec import SafeSubprocVecEnv
from safevec._transport.table import LOANS
from tests.envs import Echo
from tests.processes import kill_and_wait


@pytest.fixture
def venv():
    with SafeSubprocVecEnv([functools.partial(Echo, size=20_000)] * 2, n_workers=1, spares=0) as venv:
        venv.reset()
        yield venv


def step(venv, action):
    return venv.step(np.full(2, action))[0]


def test_whatever_refers_to_one_keeps_it_as_it_was(venv):
    keeps = [
        lambda array: array,
        lambda array: array.T[3::5].T[:, :0],
        memoryview,
        torch.as_tensor,
        lambda array: array.view("i8"),
    ]
    for keep in keeps:
        array = step(venv, 1)
        address, kept = array.ctypes.data, keep(array)
        del array
        assert address not in [step(venv, 2).ctypes.data for _ in range(LOANS + 1)]
        del kept
        assert step(venv, 3).ctypes.data == address  # and only then is its memory used again


def test_a_learner_may_keep_them_all(venv):
    kept = [step(venv, action) for action in range(3 * LOANS)]
    assert all((array[:, 3::5] == action).all() and array.flags.writeable for action, array in enumerate(kept))


def test_writing_to_one_changes_no_crash_step(venv):
    step(venv, 7)[:] = 0
    kill_and_wait(venv.pids[0])
    assert (venv.step(np.zeros(2, int))[3][0]["terminal_observation"][3::5] == 7).all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.posix
def test_a_fork_has_its_own(venv):
    dropped, kept = step(venv, 7), step(venv, 8)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        kept[:] = 0
        os.read(reader, 1)
        os._exit(int((dropped[:, 3::5] != 7).any()))
    del dropped
    assert [step(venv, 9)[1, -2] for _ in range(LOANS)] == [9] * LOANS
    os.write(writer, b"!")
    assert os.waitpid(child, 0)[1] == 0 and (kept[:, 3::5] == 8).all()
    os.close(reader), os.close(writer)
