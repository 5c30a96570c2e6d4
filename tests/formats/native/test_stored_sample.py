"""A file of format version 1 must keep loading, whatever is renamed in the code."""

import numpy as np
import pytest
from torch7_cases import REFERENCE_DIRECTORY, assert_close

import nnmod as nn
import optim


@pytest.fixture(scope="module")
def sample():
    return nn.load(REFERENCE_DIRECTORY / "saved_v1.h5")


def test_modules_reproduce_their_stored_outputs(sample):
    assert len({type(case["module"]) for case in sample["modules"]}) > 150
    for case in sample["modules"]:
        nn.manualSeed(0)  # fractional pooling draws its windows in evaluation mode too
        try:
            assert_close(case["module"].forward(case["input"]), case["output"], 1e-9, "float64")
        except Exception as error:
            error.add_note(f"in the stored {type(case['module']).__name__}")
            raise


def test_training_resumes(sample):
    model, criterion, data, x, state = sample["checkpoint"]["parts"]
    assert model.getParameters()[0] is x and np.shares_memory(model[0].weight, model[3].weight)
    optim.adam(nn.closure(model, criterion, data, data), x, state)
    assert_close(x, sample["checkpoint"]["after"], 1e-4)


def test_plain_data_loads_unchanged(sample):
    expected = [None, True, 2**70, -0.5, float("inf"), "tëxt", b"\0", (1, {2}), {3: np.float32(4)}]
    assert repr(sample["plain"]) == repr(expected)
