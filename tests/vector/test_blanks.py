import numpy as np
import pytest
import torch

from safevec._vector.blanks import Blanks

LIKE = np.empty((4, 100), np.float32)


def address(array):
    return array.ctypes.data


def test_memory_is_used_again_once_it_is_dropped():
    blanks = Blanks(LIKE)
    first = blanks.take()
    assert (first.shape, first.dtype, first.flags.writeable) == (LIKE.shape, LIKE.dtype, True)
    first[:], place = 7, address(first)
    del first
    again = blanks.take()
    assert address(again) == place and (again == 7).all()


@pytest.mark.parametrize(
    "keep",
    [lambda array: array, lambda array: array[1].T[5:], memoryview, torch.as_tensor, lambda array: array.view("i4")],
    ids=["itself", "slice", "memoryview", "tensor", "view"],
)
def test_it_is_not_while_anything_refers_to_it(keep):
    blanks = Blanks(LIKE)
    first = blanks.take()
    first[:] = 0
    kept = keep(first)
    del first
    for _ in range(4):
        blanks.take()[:] = 1
    assert not any(np.ravel(kept.tolist()))
