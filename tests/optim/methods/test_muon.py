"""Muon and Lion, against their formulas."""

import numpy as np
import pytest

import nnmod as nn
import optim
from optim.runtime.registry import get_weight_matrices


def orthogonalize_by_svd(matrix):
    """Newton-Schulz iterations act on each singular value separately."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(6, 3), (3, 6), (1, 5), (4, 2, 3, 3)])
@pytest.mark.parametrize(("nesterov", "scaling"), [(True, "original"), (False, "matchAdamW")])
def test_muon_matches_the_svd_and_adamw(shape, nesterov, scaling):
    generator = np.random.default_rng(0)
    x = generator.normal(size=2 + np.prod(shape) + 3)
    is_rest = np.r_[[True] * 2, [False] * np.prod(shape), [True] * 3]
    weight = x[~is_rest].reshape(shape[0], -1)
    rest = x[is_rest]
    rows, columns = weight.shape
    scale = max(1, rows / columns) ** 0.5 if nesterov else 0.2 * max(rows, columns) ** 0.5
    adam_config = {"learningRate": 0.1, "weightDecay": 0.2}
    config = {**adam_config, "shapes": [2, shape, (3,)], "nesterov": nesterov, "scaling": scaling}
    mean = 0
    for gradient in generator.normal(size=(3, x.size)):
        optim.muon(lambda x, g=gradient: (0.0, g), x, config)
        optim.adamw(lambda x, g=gradient[is_rest]: (0.0, g), rest, adam_config)
        matrix = gradient[~is_rest].reshape(weight.shape)
        mean = 0.95 * mean + 0.05 * matrix
        update = orthogonalize_by_svd(0.95 * mean + 0.05 * matrix if nesterov else mean)
        weight = weight * (1 - 0.1 * 0.2) - 0.1 * scale * update
    np.testing.assert_allclose(x[~is_rest], weight.ravel(), atol=1e-10)
    np.testing.assert_allclose(x[is_rest], rest, atol=1e-12)


def test_muon_finds_the_matrices_of_a_model():
    first = nn.Linear(3, 3)
    tied = first.clone("weight", "gradWeight")
    model = nn.Sequential(nn.LookupTable(5, 3), first, tied, nn.SpatialConvolution(2, 4, 3, 3))
    x = model.getParameters()[0]
    assert get_weight_matrices(x) == [(15, 3, 3), (30, 4, 18)]
    assert get_weight_matrices(model[3].getParameters()[0]) == [(0, 4, 18)]
    gradient = np.random.default_rng(0).normal(size=x.size).astype(np.float32)
    expected = x.copy()
    optim.muon(lambda x: (0.0, gradient), expected, {"shapes": [15, (3, 3), 6, (4, 2, 3, 3), 4]})
    optim.muon(lambda x: (0.0, gradient), x)
    np.testing.assert_allclose(x, expected, atol=1e-7)


def test_muon_ignores_the_gradient_of_frozen_elements():
    x = np.array([[-0.0, 1.0], [2.0, 3.0]])
    gradient = np.array([[np.nan, 1.0], [2.0, 0.5]])
    expected = x - 0.1 * np.array([[0, 2], [1, 1]]) * orthogonalize_by_svd(np.nan_to_num(gradient))
    optim.muon(lambda x: (0.0, gradient), x, {"learningRate": 0.1, "learningRates": [0, 2, 1, 1]})
    np.testing.assert_allclose(x, expected, atol=1e-12)
    assert np.signbit(x[0, 0])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "matrices are unknown"),
        ({"shapes": [(2, 2)]}, "4 elements in total, but x has 6"),
        ({"shapes": [(2, -3)]}, r"shapes\[0\] must be an integer"),
        ({"shapes": [6], "scaling": "match_adamw"}, "Did you mean 'matchAdamW'"),
    ],
)
def test_muon_rejects_invalid_shapes_and_options(config, message):
    with pytest.raises(ValueError, match=message):
        optim.muon(lambda x: (0.0, x), np.ones(6), config)


def test_lion_matches_its_formula():
    x = np.array([1.0, -2.0, 0.5])
    expected = x.copy()
    mean = 0
    config = {"learningRate": 0.1, "weightDecay": 0.3}
    for gradient in np.random.default_rng(0).normal(size=(20, 3)):
        optim.lion(lambda x, g=gradient: (0.0, g), x, config)
        expected -= 0.1 * (np.sign(0.9 * mean + 0.1 * gradient) + 0.3 * expected)
        mean = 0.99 * mean + 0.01 * gradient
    np.testing.assert_allclose(x, expected, atol=1e-14)
