from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from nnmod import kernels
from optim.runtime import portable


@given(
    batch_shape=st.sampled_from([(), (1,), (3,)]),
    row_count=st.integers(0, 9),
    width=st.sampled_from([0, 1, 5, 70]),
    index_list=st.lists(st.integers(-2, 10) | st.sampled_from([-(2**63), 2**63 - 1]), max_size=30),
    order=st.sampled_from("CF"),
    use_reference=st.booleans(),
)
def test_take_and_add_match_a_loop_for_any_indices(
    batch_shape, row_count, width, index_list, order, use_reference
):
    rng = np.random.default_rng(len(index_list))
    indices = np.array(index_list, np.int64)
    table = rng.normal(size=(*batch_shape, row_count, width)).copy(order)
    rows = rng.normal(size=(*batch_shape, len(indices), width))
    skipped_row = 1
    expected_rows = np.zeros_like(rows)
    expected_table = table.copy()
    for position, index in enumerate(index_list):
        if 0 <= index < row_count:
            expected_rows[..., position, :] = table[..., index, :]
            expected_table[..., index, :] += 0.5 * rows[..., position, :] * (index != skipped_row)
    with portable() if use_reference else nullcontext():
        assert_array_equal(kernels.take_rows(table, indices), expected_rows)
        kernels.add_rows(table, indices, rows, 0.5, skipped_row)
    assert_array_equal(table, expected_table)


def test_parallel_add_accumulates_in_index_order():
    rng = np.random.default_rng(0)
    indices = rng.integers(0, 7, 3000)
    rows = rng.normal(size=(3000, 64)).astype(np.float32)
    actual, expected = np.zeros((2, 7, 64), np.float32)
    np.add.at(expected, indices, rows)
    kernels.add_rows(actual, indices, rows)
    assert_array_equal(actual, expected)


@pytest.mark.parametrize("width", [1, 50])
def test_tasks_that_span_tables_take_every_row(width):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(9, 7, width))
    indices = rng.integers(0, 7, 1001)
    assert_array_equal(kernels.take_rows(table, indices), table[:, indices])
