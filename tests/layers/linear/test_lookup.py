"""LookupTable: index validation, padding and norm limits."""

import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn
from nnmod.layers.rows import checked_indices

X = np.random.default_rng(0).normal(size=(5, 4))
KEYS = np.array([[0, 2, 2], [1, 2, 0]])


@pytest.mark.parametrize("invalid", [4, -1, 1.5, np.nan, np.inf, np.uint64(2**63)])
def test_invalid_index_error_names_value_and_range(invalid):
    with pytest.raises(ValueError, match=rf"LookupTable: got the index {invalid}, .* from 0 to 3"):
        nn.LookupTable(4, 2).forward(np.array([0, invalid], type(invalid)))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "float32", "float64"])
def test_indices_of_any_numeric_dtype_are_accepted(dtype):
    table = nn.LookupTable(300, 2)
    np.testing.assert_array_equal(table.forward(KEYS.astype(dtype)), table.weight[KEYS])


def test_indices_beyond_float32_precision_are_rejected():
    with pytest.raises(ValueError, match="give integers"):
        checked_indices(np.array([2**24 + 1], np.float32), 2**25)


def test_closure_gradient_through_lookup_table_and_lstm():
    model = nn.Sequential(nn.LookupTable(3, 4), nn.LSTM(4, 2), nn.Select(-2, -1)).double()
    parameters = model.getParameters()[0]
    criterion = nn.MSECriterion()
    for keys in (KEYS, 2 - KEYS):
        actual = nn.closure(model, criterion, keys, X[:2, :2])(parameters)[1].copy()
        gradOutput = criterion.backward(model.forward(keys), X[:2, :2])
        assert_close(actual, nn.Jacobian.forward(model, keys, True) @ gradOutput.ravel(), 1e-8)


def test_padding_row_gets_no_gradient_even_from_nan():
    table = nn.LookupTable(3, 1, 2).scaleGradByFreq()
    table.forward(KEYS)
    table.backward(KEYS, np.where(KEYS == 2, np.nan, [[1.0], [3.0]])[..., None])
    np.testing.assert_array_equal(table.gradWeight, [[2], [3], [0]])


@pytest.mark.parametrize("p", [1, 3, np.inf])
def test_max_norm_rescales_only_accessed_rows_above_the_limit(p):
    table = nn.LookupTable(3, 2, None, 1.0, p)
    table.weight[...] = [[3, -4], [0.1, 0.2], [5, 5]]
    table.forward(np.array([0, 1, 0]))
    first = np.array([3, -4]) / np.linalg.norm([3, -4], p)
    assert_close(table.weight, np.array([first, [0.1, 0.2], [5, 5]]), 1e-6)


@pytest.mark.parametrize("configure", [nn.Module.evaluate, nn.freeze])
def test_max_norm_keeps_weight_when_evaluating_or_frozen(configure):
    table = nn.LookupTable(2, 2, maxNorm=1.0)
    table.weight[...] = [[3, -4], [0.5, 0]]
    configure(table)
    assert_close(table.forward(np.array([0, 1])), np.array([[0.6, -0.8], [0.5, 0]]), 1e-6)
    np.testing.assert_array_equal(table.weight, [[3, -4], [0.5, 0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LookupTable(4, 2, 4), "paddingValue"),
        (lambda: nn.LookupTable(4, 2).setNormType(0), "normType"),
    ],
)
def test_invalid_call_is_rejected(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def build_shared_embedding(is_tied_to_output):
    """A model that uses one large table twice, and optionally as its output layer too."""
    table = nn.LookupTable(40_000, 4, paddingValue=1)
    head = nn.Linear(4, 40_000 if is_tied_to_output else 3, bias=False)
    if is_tied_to_output:
        head.share(table, "weight", "gradWeight")
    model = nn.Sequential(nn.ParallelTable(table, table), nn.CMulTable(), head)
    nn.setMultipliers(model, table, learningRate=0.5)
    return model


@pytest.mark.parametrize("is_tied_to_output", [False, True])
def test_sparse_backward_update_equals_the_dense_steps(is_tied_to_output):
    model = build_shared_embedding(is_tied_to_output)
    reference = model.clone()
    parameters, gradient = model.getParameters()
    gradient.fill(7)
    for keys in ([KEYS, KEYS[::-1]], [KEYS + 9, KEYS]):
        gradOutput = np.cos(reference.forward(keys)) / 100
        reference.zeroGradParameters()
        reference.backward(keys, gradOutput)
        reference.updateParameters(0.1)
        model.forward(keys)
        model.backwardUpdate(keys, gradOutput, 0.1)
        assert_close(parameters, reference.getParameters()[0], 1e-5)
    assert (gradient == 7).all()


def test_backward_update_of_a_large_table_never_writes_its_gradient():
    table = nn.LookupTable(40_000, 4)
    expected = table.weight.copy()
    np.subtract.at(expected, KEYS.ravel(), 0.5)
    table.gradWeight.flags.writeable = False
    table.backwardUpdate(KEYS, np.ones_like(table.forward(KEYS)), 0.5)
    assert_close(table.weight, expected, 1e-6)
