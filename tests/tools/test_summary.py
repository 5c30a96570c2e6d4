from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnmod as nn


def test_shapes_parameters_flops_and_memory():
    convolution = nn.SpatialConvolution(2, 4, 3, 3)
    model = nn.Sequential(convolution, nn.ReLU(), nn.View(48), nn.Linear(48, 5))
    convolution.name = "conv1"
    result = nn.summary(nn.freeze(model, "conv1"), (7, 2, 5, 6))
    assert [(row.outputShape, row.parameters, row.flops) for row in result.rows] == [
        ((7, 5), 0, 0),
        ((7, 4, 3, 4), 76, 2 * 7 * 48 * 18),
        ((7, 4, 3, 4), 0, 0),
        ((7, 48), 0, 0),
        ((7, 5), 245, 2 * 7 * 48 * 5),
    ]
    assert (result.parameters, result.frozenParameters, result.parameterBytes) == (321, 76, 1284)
    assert result.outputBytes == 4 * 7 * (3 * 48 + 5)
    assert "conv1: SpatialConvolution" in str(result) and "15,456" in str(result)


@pytest.mark.parametrize(
    "module, shape, products",
    [
        (nn.LSTM(3, 4), (2, 5, 3), 2 * 5 * 7 * 16),
        (nn.SpatialFullConvolution(2, 3, 4, 4, 2, 2), (2, 5, 5), 25 * 2 * 3 * 16),
        (nn.SpatialConvolution(4, 6, 1, 1, groups=2), (4, 3, 3), 9 * 6 * 2),
        (nn.Bilinear(3, 4, 2), [(6, 3), (6, 4)], 6 * 24),
        (nn.MM(True, False), [(3, 2), (3, 4)], 24),
        (nn.LookupTable(9, 4), (2, 3), 0),
    ],
)
def test_flop_count_per_layer(module, shape, products):
    assert nn.summary(module, shape).flops == 2 * products


def test_shared_layer_parameters_are_counted_once():
    layer = nn.Linear(3, 3)
    result = nn.summary(nn.Sequential(layer, nn.Sequential(layer)), 3)
    assert [(row.depth, row.parameters) for row in result.rows] == [(0, 0), (1, 12), (1, 0), (2, 0)]
    assert (result.parameters, result.flops) == (12, 36)


def test_model_and_random_state_are_unchanged():
    model = nn.Sequential(nn.BatchNormalization(3), nn.Dropout(stochasticInference=True))
    flat = model.getParameters()[0]
    x = np.arange(6.0).reshape(2, 3)
    output = model.forward(x)
    before = model[0].running_mean.copy(), nn.getRNGState(), model.backward(x, output)
    nn.summary(model, (5, 3))
    after = model[0].running_mean, nn.getRNGState(), model.backward(x, output)
    np.testing.assert_equal(after, before)
    assert model[1].train and model.getParameters()[0] is flat


def test_shape_error_names_the_layer():
    with pytest.raises(ValueError, match=r"Sequential\[0\] Linear"):
        nn.summary(nn.Sequential(nn.Linear(3, 2)), (1, 4))


def test_user_class_named_like_a_built_in_base_class():
    class Convolution(nn.Module):
        def updateOutput(self, input):
            return input

    assert nn.summary(nn.Sequential(Convolution()), (1, 3)).flops == 0


def test_weights_that_forward_renormalizes_are_unchanged():
    table = nn.LookupTable(3, 4, maxNorm=0.01)
    expected = table.weight.copy()
    nn.summary(table, (1, 2))
    np.testing.assert_array_equal(table.weight, expected)


def test_single_sample_is_not_treated_as_a_batch():
    model = nn.Sequential(nn.SoftMax(), nn.Mean(0))
    assert nn.summary(model, (2, 3, 4)).rows[0].outputShape == (3, 4)


def test_concurrent_summaries_are_independent():
    model = nn.Sequential(nn.Linear(3, 2), nn.Dropout(stochasticInference=True))
    state = nn.getRNGState()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda size: nn.summary(model, (size, 3)), range(1, 17)))
    assert [result.rows[-1].outputShape for result in results] == [(n, 2) for n in range(1, 17)]
    np.testing.assert_equal(nn.getRNGState(), state)
