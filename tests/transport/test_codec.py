import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from safevec._transport.codec import ReplyEncoder, decode
from safevec._transport.messages import Ended, Results, Values
from tests.support import assert_same

numbers = st.one_of(
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    *(arrays.from_dtype(np.dtype(code), allow_nan=False) for code in "?BilfdeH"),
)
any_array = arrays.arrays(
    st.sampled_from(["?", "u1", ">i4", "f2", "f8", "U3"]), arrays.array_shapes(min_dims=0, min_side=0)
)
infos = st.dictionaries(st.text(max_size=3) | st.integers(0, 1), numbers | any_array | st.none(), max_size=4)


def through(*records):
    encoder = ReplyEncoder()
    return decode(bytearray().join(chunk for record in records for chunk in encoder.encode(record)))


@given(st.dictionaries(st.integers(0, 9), st.dictionaries(st.text(max_size=3), numbers), max_size=3), any_array, infos)
def test_records_keep_their_values_and_types(numeric_infos, observation, info):
    records = [
        Ended(1, observation.T, 0.5, True, False, info),
        Results(numeric_infos, {}, {}),
        Results({3: info}, {}, {}),
    ]
    records.append(Values([observation, observation.T]))
    assert_same(through(*records), records)


@pytest.mark.parametrize("order", "CF")
def test_large_arrays_arrive_writable_and_aligned(order):
    array = np.asarray(np.arange(60_000.0).reshape(200, 300), order=order)
    _, (odd, arrived) = through(Results({0: {"a": 1}}, {}, {}), (np.ones(20_001, np.uint8), array))
    np.testing.assert_array_equal(arrived, array)
    assert arrived.flags.writeable and arrived.flags.aligned and odd.sum() == 20_001
