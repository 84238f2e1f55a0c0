"""Records and mailboxes, in a real shared file."""

from contextlib import closing

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from safevec._adapters.gymnasium_infos import InfoBatcher
from safevec._system.memory.shared_file import SharedFile
from safevec._transport.codec import ReplyEncoder
from safevec._transport.layout import Layout
from safevec._transport.records import PICKLED, RecordWriter
from safevec._transport.table import FROM_RESET, TERMINATED, Table, TablePlan
from safevec._vector.batch import Batch
from tests.support import assert_same

ROWS = 5
numbers = st.one_of(
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    *(arrays.from_dtype(np.dtype(code), allow_nan=False) for code in [*"?BlfdeH", "i4"]),
)
any_array = arrays.arrays(
    st.sampled_from(["?", "u1", ">i4", "f2", "f8", "U3"]), arrays.array_shapes(min_dims=0, min_side=0)
)
values = st.recursive(
    numbers | any_array | any_array.map(np.transpose) | st.none(),
    lambda inner: st.dictionaries(st.text(max_size=3) | st.integers(0, 1), inner, max_size=4),
    max_leaves=6,
)
# Few keys, so that rows often share them, with the same type or another.
small = st.sampled_from([1, 2.5, True, np.float32(0.5), np.True_, np.ones(2), np.ones(2, int), "text", None])
infos = st.dictionaries(st.sampled_from(["a", "b", "c", "final_obs"]), small, max_size=3).flatmap(
    lambda flat: st.just(flat) | st.dictionaries(st.sampled_from("ab"), small).map(lambda inner: {"in": inner, **flat})
)


@pytest.fixture(scope="module")
def table():
    with closing(SharedFile.create("test")) as file:
        yield Table(
            file, TablePlan((1,) * ROWS, Layout(spaces.Box(0, 1, (2,))), Layout(spaces.Discrete(2)), False, False)
        )


@pytest.fixture(scope="module")
def writer(table):
    return RecordWriter(table.records, ReplyEncoder().encode)


def keys_in_order(value):
    return [(key, keys_in_order(part)) for key, part in value.items()] if isinstance(value, dict) else None


@given(st.lists(st.dictionaries(st.text(max_size=3), values, min_size=1, max_size=4), min_size=ROWS, max_size=ROWS))
@example([{"a": 2**70}, {"a": 1}, {"'}\n": {}}, {"b": np.uint8(1), "c": np.ones((2, 3))}, {"d": np.ones(3000)}])
def test_records_keep_their_values_types_and_order(table, writer, records):
    for box, record in enumerate(records):
        writer.write(box, record, "")
    arrived = Batch.of_slot(table, 0, None, True).infos({"extra": 1})
    assert_same(arrived, [{**record, "extra": 1} for record in records])
    assert list(map(keys_in_order, arrived)) == [keys_in_order({**record, "extra": 1}) for record in records]


def test_numbers_and_small_arrays_are_not_pickled_and_are_the_readers_own(table, writer):
    writer.write(0, {"x": 0.5, "mask": np.ones(9, bool), "episode": {"r": np.float32(1), "l": 3}}, "")
    first = table.records.read(0, {})
    writer.write(0, {"x": 1.5, "mask": np.zeros(9, bool), "episode": {"r": np.float32(2), "l": 4}}, "")
    assert table.records.schema_ids[0] > PICKLED and first["mask"].all() and first["mask"].flags.owndata


@settings(max_examples=300)
@given(
    st.lists(infos, min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(0, 2), st.integers(-4, 2)), min_size=ROWS, max_size=ROWS),
)
def test_batched_infos_are_gymnasiums_whatever_keys_come_and_go(table, writer, kinds, rows):
    reference, expected = VectorEnv(), {}
    reference.num_envs = ROWS
    table.records.schema_ids[:] = 0
    try:
        for row, (own, final) in enumerate(rows):
            table.flags[row] = (TERMINATED | FROM_RESET) * (final >= 0)
            for box, info in [(row, kinds[own % len(kinds)]), (table.final_infos_at + row, kinds[final % len(kinds)])]:
                info and writer.write(box, info, "")
            if final >= 0:
                # The keys are in the order of AsyncVectorEnv, which SyncVectorEnv does not share.
                last = {"final_info": kinds[final % len(kinds)], "final_obs": table.final_observation(row)}
                reference._add_info(expected, last, row)
            reference._add_info(expected, kinds[own % len(kinds)], row)
    except (TypeError, ValueError):  # Gymnasium cannot batch these
        return
    if any("final_obs" in kind for kind in kinds) and any(final >= 0 for _, final in rows):
        return  # the user's key and Gymnasium's would collide
    batched = InfoBatcher(ROWS).of_step(Batch.of_slot(table, 0, None, True), same_step=True)
    assert_same(batched, expected)
    assert keys_in_order(batched) == keys_in_order(expected)


@settings(max_examples=30)
@given(
    st.lists(st.lists(st.sampled_from([0, 1, 2111, 2112, 65_535, 65_537, 300_000]), max_size=3), min_size=3, max_size=3)
)
def test_mailboxes_hold_messages_of_any_size_side_by_side(table, sizes):
    luck = np.random.default_rng(0)
    messages = [[luck.bytes(size) for size in own] for own in sizes]
    for box, chunks in enumerate(messages):
        table.mailboxes.write(box, chunks[:1])
    for box, chunks in enumerate(messages):
        table.mailboxes.append(box, chunks[1:])
    assert [table.mailboxes.read(box) for box in range(3)] == list(map(b"".join, messages))


@pytest.mark.parametrize("order", "CF")
def test_large_arrays_arrive_writable_and_aligned(table, writer, order):
    array = np.asarray(np.arange(60_000.0).reshape(200, 300), order=order)
    writer.write(0, {"odd": np.ones(20_001, np.uint8), "array": array}, "")
    odd, arrived = table.records.read(0, {}).values()
    np.testing.assert_array_equal(arrived, array)
    assert arrived.flags.writeable and arrived.flags.aligned and odd.sum() == 20_001
