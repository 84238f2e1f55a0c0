"""Copies to a device, straight from the table. With no GPU, the same code copies to the CPU."""

import functools
import io

import numpy as np
import pytest
import torch

from safevec import SafeVectorEnv
from safevec._adapters import tensors
from tests.envs import Echo

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
LARGE = functools.partial(Echo, 3, size=100_000)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(tensors, "tensors_on", lambda device: tensors.DeviceTensors(torch.device(device)))
    return request.param


def test_tensors_are_the_users_own_and_equal_the_arrays(device):
    runs = []
    for target in (device, None):
        with SafeVectorEnv([LARGE] * 2, n_workers=1, device=target, spares=0) as envs:
            runs.append([envs.reset()[:1], *(envs.step(np.array([step, 9]))[:4] for step in range(6))])
            envs.step(np.array([1, 2]))[0][:] = 0
            envs.reset()[0][:] = -1
            runs[-1].append(envs.step(np.array([Echo.CRASH, 0]))[:4])
            envs.async_reset()
            runs[-1].append(envs.recv()[:4])
    for ours, theirs in zip(*runs, strict=True):
        torch.save(ours, io.BytesIO())
        for tensor, array in zip(ours, theirs, strict=True):
            assert tensor.device.type == device
            np.testing.assert_array_equal(tensor.cpu().numpy(), array, strict=True)


@needs_cuda
def test_the_table_is_pinned_until_close_and_a_refusal_leaves_cuda_usable():
    with SafeVectorEnv([LARGE] * 2, device="cuda", copy=False) as envs:
        column = envs._steps._table.observations[0]
        assert torch.from_numpy(column).is_pinned()
        again = tensors.tensors_on("cuda")
        again.pin([column])  # CUDA refuses memory that is registered already
        assert again.observations(np.ones(3)).sum().item() == 3
    assert not torch.from_numpy(column).is_pinned()
