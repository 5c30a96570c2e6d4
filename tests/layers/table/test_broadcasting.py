"""Table arithmetic and MM on shapes that broadcast."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numpy.testing import assert_allclose

import nnmod as nn
from nnmod.core.axes import run_batched
from optim.runtime import portable

OPERATIONS = {
    nn.CAddTable: np.add,
    nn.CSubTable: np.subtract,
    nn.CMulTable: np.multiply,
    nn.CDivTable: np.divide,
    nn.CMaxTable: np.maximum,
    nn.CMinTable: np.minimum,
}
SHAPE_PAIRS = mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3)


def assert_matches_numpy(module, function, shapes):
    random = np.random.default_rng(0)
    operands = [random.uniform(1, 2, shape) for shape in shapes]
    with portable():
        assert_allclose(module.double().forward(operands), function(*operands))
        assert nn.Jacobian.testJacobian(module, operands) < 1e-6


@pytest.mark.parametrize("layer_class", OPERATIONS)
@settings(max_examples=10, derandomize=True, deadline=None)
@given(shapes=SHAPE_PAIRS.filter(lambda shapes: shapes.result_shape))
def test_arithmetic_broadcasts_as_numpy_does(layer_class, shapes):
    assert_matches_numpy(layer_class(), OPERATIONS[layer_class], shapes.input_shapes)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(shapes=SHAPE_PAIRS)
def test_matrix_product_broadcasts_its_leading_axes(shapes):
    left, right = shapes.input_shapes
    assert_matches_numpy(nn.MM(True), lambda a, b: a.mT @ b, [(*left, 2, 1), (*right, 2, 3)])


def test_broadcasting_that_mixes_samples_is_rejected():
    inputs = [np.ones((2, 2, 3)), np.ones((2, 3))]
    with pytest.raises(ValueError, match="would mix the samples"):
        run_batched(nn.CAddTable().forward, inputs)
