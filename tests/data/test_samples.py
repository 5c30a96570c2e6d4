"""Datasets that are indexed by sample."""

import numpy as np
import pytest

from nnmod import data


class Squares:
    def __init__(self):
        self.buffer = np.zeros(2)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.buffer[:] = index
        return self.buffer, index**2


def test_samples_are_stacked_even_from_a_reused_buffer():
    inputs, targets = data.asDataset(Squares()).getBatch([3, 1])
    assert (inputs.tolist(), targets.tolist()) == ([[3, 3], [1, 1]], [9, 1])
    assert data.meanStd(Squares())[0].tolist() == [2, 2]


def test_sample_may_be_a_table_or_have_no_target():
    inputs, targets = data.SampleDataset([([np.ones(2), np.ones(3)], 1)]).getBatch([0, 0])
    assert ([array.shape for array in inputs], targets.tolist()) == ([(2, 2), (2, 3)], [1, 1])
    for sample in (np.ones(2), (np.ones(2),), [1.0, 1.0]):
        inputs, targets = data.SampleDataset([sample]).getBatch([0])
        assert (inputs.shape, targets) == ((1, 2), None)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ((np.ones(3), 0), r"sample 1 has the shapes \[\(3,\), \(\)\]"),
        ({"x": 1}, r"list\[1\]: expected \(input, target\) of real numbers, got dict"),
        ((1, 2, 3), "got 3 values"),
    ],
)
def test_invalid_sample_is_named(sample, message):
    with pytest.raises((TypeError, ValueError), match=message):
        data.SampleDataset([(np.ones(2), 0), sample]).getBatch([0, 1])
