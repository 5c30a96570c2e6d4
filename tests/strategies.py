"""Hypothesis strategies for arrays."""

import numpy as np
from hypothesis import strategies as st


def shapes(max_rank=4):
    return st.lists(st.sampled_from([1, 2, 3, 8, 17]), max_size=max_rank).map(tuple)


@st.composite
def strided_copies(draw, array):
    """A copy of `array` with its axes in any memory order, some reversed or non-contiguous."""
    array = np.asarray(array)
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in order]
    storage = np.full([array.shape[axis] * abs(steps[axis]) for axis in order], np.nan, array.dtype)
    slices = (slice(None, None, step) for step in steps)
    view = storage.transpose(np.argsort(order))[(*slices, ...)]
    view[...] = array
    return view
