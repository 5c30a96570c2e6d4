"""Kernels that are recorded once and replayed on new values."""

import numpy as np
import pytest
from graphs import compile_function, count_callbacks, get_counts
from numpy.testing import assert_allclose, assert_array_equal

import nnmod as nn
from nnmod import kernels
from nnmod.core.cache import get_cache
from optim.runtime import portable

KEYS = np.array([[0, 2, 2], [1, 2, 0]])


def is_replayed(model):
    graphs = get_cache(model).get_graphs()
    return get_counts(model)[1] > 0 and not any(map(count_callbacks, graphs))


def test_replay_reads_new_input():
    x = np.ones(1000)

    def halve_ten_times():
        y = x
        for _ in range(10):
            y = kernels.multiply(y, np.full(1, 0.5))
        return y

    replay, y = compile_function(halve_ten_times)
    x[:] = 2048
    replay()
    assert (y == 2).all()


def test_dtype_conversion_is_repeated_at_each_replay():
    integers = np.ones(2, int)
    replay, product = compile_function(lambda: kernels.multiply(np.ones(2), integers))
    integers[:] = 3
    replay()
    assert product.tolist() == [3, 3]


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_integer_copies_are_replayed(dtype):
    x = np.zeros((2, 3, 4), dtype)
    replay, joined = compile_function(
        lambda: kernels.concatenate([kernels.reshape(x.T, (-1,)), x[0, 1]], 0)
    )
    x[...] = np.iinfo(dtype).max - np.arange(24).reshape(x.shape)
    replay()
    assert_array_equal(joined, np.concatenate([x.T.ravel(), x[0, 1]]))


def create_embedding_model():
    nn.manualSeed(0)
    lookup = nn.Sequential(nn.Narrow(-1, 1, 2), nn.LookupTable(3, 4, 0).scaleGradByFreq())
    return nn.Sequential(lookup, nn.LSTM(4, 2), nn.Select(-2, -1), nn.BatchNormalization(2))


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float32"])
def test_embedding_and_lstm_are_replayed(dtype):
    model = create_embedding_model().double()
    reference = create_embedding_model().double()
    criterion = nn.MSECriterion()
    for keys in (KEYS.astype(dtype), (2 - KEYS).astype(dtype)):
        actual = nn.closure(model, criterion, keys, np.eye(2))(model.getParameters()[0])
        with portable():
            feval = nn.closure(reference, criterion, keys, np.eye(2))
            expected = feval(reference.getParameters()[0])
        assert_allclose(np.hstack(actual), np.hstack(expected), atol=1e-9)
    assert is_replayed(model)


@pytest.mark.parametrize("invalid_key", [3, -1, 2**62, 1.5, np.nan])
@pytest.mark.parametrize("use_closure", [False, True])
def test_replay_raises_the_same_error_for_an_invalid_index(invalid_key, use_closure):
    criterion = nn.MSECriterion()

    def run_model(model, keys):
        if use_closure:
            return nn.closure(model, criterion, keys, np.eye(2))(model.getParameters()[0])[0]
        return model.forward(keys)

    def copy_state(model):
        gradients = (gradient.ravel() for gradient in model.parameters()[1])
        return np.hstack([model[3].running_mean, *gradients])

    model = create_embedding_model()
    valid_keys = KEYS.astype(type(invalid_key))
    invalid_keys = np.where(KEYS == 0, invalid_key, valid_keys)
    expected_result = run_model(model, valid_keys)
    expected_state = copy_state(model)
    messages = []
    for network in (model, create_embedding_model()):
        with pytest.raises(ValueError, match=r"^Sequential.0. Sequential.1. LookupT") as error:
            run_model(network, invalid_keys)
        messages.append(str(error.value))
    assert get_counts(model)[0] == 1
    assert messages[0] == messages[1]
    assert "from 0 to 2" in messages[0]
    assert_array_equal(copy_state(model), expected_state)
    assert_array_equal(run_model(model, valid_keys), expected_result)


def test_index_and_one_hot_are_replayed_and_validated():
    model = nn.Sequential(nn.Index(1), nn.OneHot(3))
    for columns in ([0, 1], [2, 2]):
        assert_array_equal(model.forward([KEYS, np.array(columns)]), np.eye(3)[KEYS[:, columns]])
    assert is_replayed(model)
    with pytest.raises(ValueError, match=r"Sequential.1. OneHot: got the index 3"):
        model.forward([KEYS + 1, np.array([0, 1])])
    with pytest.raises(ValueError, match=r"Sequential.0. Index: got the index 5"):
        model.forward([KEYS, np.array([0, 5])])


def test_big_endian_indices_and_max_norm_are_correct_without_replay():
    table = nn.LookupTable(3, 2, maxNorm=1.0)
    table.weight[...] = [3, 4]
    for key in range(3):
        assert_allclose(table.forward(np.array([key])), [[0.6, 0.8]], rtol=1e-6)
    one_hot = nn.OneHot(3)
    for keys in (KEYS, 2 - KEYS):
        assert_array_equal(one_hot.forward(keys.astype(">i4")), np.eye(3)[keys])
