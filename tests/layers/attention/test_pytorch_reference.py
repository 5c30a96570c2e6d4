"""Outputs, gradients and the order of the parameters against PyTorch's stored results."""

import numpy as np
import pytest
from transformer_cases import CASES, REFERENCE_PATH, create_values, draw_inputs

from nnmod.trees import iter_leaves


@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients_match_pytorch(name):
    module = CASES[name][0]().double()
    parameters, gradient = module.getParameters()
    parameters[:] = create_values(parameters.size, 1)
    inputs = draw_inputs(name)
    input = inputs if len(inputs) > 1 else inputs[0]
    output = module.forward(input)
    pairs = zip(
        inputs, iter_leaves(module.backward(input, create_values(output.shape, 2))), strict=True
    )
    arrays = [output, *(grad for x, grad in pairs if x.dtype != bool), gradient]
    with np.load(REFERENCE_PATH) as expected:
        np.testing.assert_allclose(np.concatenate(arrays, None), expected[name], 1e-9, 1e-10)
