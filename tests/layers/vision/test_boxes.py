"""Non-maximum suppression, against a scalar loop."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nnmod.layers.vision.boxes import select_top_indices, suppress_non_maxima


def compute_overlap(first, second, pixel_size):
    def compute_area(left, top, right, bottom):
        return max(right - left + pixel_size, 0) * max(bottom - top + pixel_size, 0)

    intersection = compute_area(*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:]))
    return intersection and intersection / (
        compute_area(*first) + compute_area(*second) - intersection
    )


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    box_count=st.sampled_from([0, 1, 20, 150]),
    threshold=st.sampled_from([0.0, 0.3, 0.8]),
    pixel_size=st.integers(0, 1),
    max_count=st.sampled_from([None, 0, 7]),
    decay=st.sampled_from([1.0, 0.9]),
)
def test_suppression_matches_a_scalar_loop(box_count, threshold, pixel_size, max_count, decay):
    rng = np.random.default_rng(box_count)
    starts = rng.integers(0, 8, (box_count, 2))
    boxes = np.hstack([starts, starts + rng.integers(-2, 12, starts.shape)]).astype(np.float64)
    actual = suppress_non_maxima(boxes, threshold, pixel_size, max_count, decay)
    rows = boxes.tolist()
    expected = []
    for index, box in enumerate(rows):
        if all(compute_overlap(box, rows[other], pixel_size) <= threshold for other in expected):
            expected.append(index)
            threshold *= decay if threshold > 0.5 else 1
    assert actual.tolist() == expected[:max_count]


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0, np.nan]), max_size=8), st.integers(0, 9))
def test_top_indices_are_the_start_of_a_stable_sort(scores, count):
    expected = sorted(range(len(scores)), key=lambda i: np.nan_to_num(-scores[i], nan=9))[:count]
    assert select_top_indices(np.array(scores), count).tolist() == expected
