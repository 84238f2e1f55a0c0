"""Spaces of every kind, for property-based tests."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

_shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
_dtypes = st.sampled_from([np.float32, np.float64, np.float16, np.uint8, np.int16, np.int64])
fixed_spaces = st.one_of(
    st.builds(lambda shape, dtype: spaces.Box(0, 100, shape, dtype), _shapes, _dtypes),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.sampled_from([[2, 3], [[2, 3], [4, 5]]])),
    st.builds(spaces.MultiBinary, st.sampled_from([3, [2, 2]])),
)
LOOSE_SPACES = {
    "text": spaces.Text(6),
    "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    "sequence": spaces.Sequence(spaces.Discrete(3)),
    "one_of": spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
}


def containers_of(parts):
    return st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(st.sampled_from("abc"), parts, min_size=1).map(spaces.Dict),
    )


any_spaces = st.recursive(fixed_spaces | st.sampled_from(list(LOOSE_SPACES.values())), containers_of, max_leaves=5)
