from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

from safevec import SafeVecError
from safevec._transport.casting import as_scalar, cast, fit_shape
from safevec._transport.layout import Leaf


@pytest.mark.parametrize(
    ("value", "dtype", "lost"),
    [
        (0.1, np.float32, None),
        (2.0, np.uint8, None),
        (np.inf, np.float32, None),
        (np.nan, np.float32, None),
        (0.5, np.uint8, 0.5),
        (256, np.uint8, 256),
        (-1, np.uint8, -1),
        (1e300, np.float32, 1e300),
        (70_000, np.float16, 70_000),
        (2, bool, 2),
    ],
)
def test_only_more_than_rounding_counts_as_loss(value, dtype, lost):
    result, found = cast(np.array([value]), np.dtype(dtype))
    assert result.dtype == dtype and found == lost


@pytest.mark.parametrize(
    "value",
    [
        [1, 2],
        (1, 2),
        [[1, 2]],
        np.array([[1], [2]], np.float16),
        torch.tensor([1.0, 2.0], requires_grad=True).bfloat16(),
    ],
)
def test_the_same_numbers_are_accepted_in_any_form(value):
    assert fit_shape(value, Leaf((), (2,), np.dtype("f")), "it").tolist() == [1, 2]


@pytest.mark.parametrize("value", [1.0, np.zeros(3), np.zeros((3, 2)), np.zeros(6), None, "abc", [[1], [1, 2]], 1j])
def test_nothing_is_broadcast_or_rearranged(value):
    with pytest.raises(SafeVecError, match=r"^it "):
        fit_shape(value, Leaf((), (2, 3), np.dtype("f")), "it")


@pytest.mark.parametrize("reward", [Decimal("0.25"), Fraction(1, 4), [Decimal("0.25")]])
def test_a_reward_may_be_a_number_for_which_numpy_has_no_dtype(reward):
    assert as_scalar(reward, "the reward") == 0.25


def test_a_reward_is_exactly_one_number():
    assert as_scalar(np.array([1.5]), "it") == as_scalar(torch.tensor(1.5), "it") == 1.5
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        as_scalar([1, 2], "it")
