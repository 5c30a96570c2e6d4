import numpy as np
import pytest
from graphs import get_names, run_graph, trace_graph

import nnmod as nn
from nnmod import kernels
from nnmod.execution.passes.activation_gradients import compute_gradients_from_outputs
from nnmod.execution.passes.pooling_order import pool_before_activation

X = np.random.default_rng(0).normal(size=(2, 1, 4, 4))
WINDOWS = [kernels.create_pooling_windows(4, 2, 2)] * 2


def run_activation_and_pooling(layer, x):
    y = layer.function(x)
    pooled, argmax_indices = kernels.max_pool(y, WINDOWS)
    return pooled, layer.gradient(x, kernels.scatter_to_argmax(pooled, argmax_indices, (4, 4))), y


@pytest.mark.parametrize("layer", [nn.ReLU, nn.Tanh])
def test_the_activation_and_its_gradient_move_to_the_pooled_array(layer):
    graph = trace_graph(lambda x: run_activation_and_pooling(layer, x)[:2], X)
    rewritten = pool_before_activation(graph)
    assert get_names(rewritten) == ["max_pool", "formula", "formula", "scatter_to_argmax"]
    assert [op.outputs[0].size for op in rewritten.operations] == [8, 8, 8, 32]
    for actual, expected in zip(run_graph(rewritten, X), run_graph(graph, X), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-14)


def test_nothing_moves_if_the_activation_is_an_output_or_is_not_monotonic():
    for function in (
        lambda x: run_activation_and_pooling(nn.ReLU, x),
        lambda x: run_activation_and_pooling(nn.Abs, x)[:2],
    ):
        graph = trace_graph(function, X)
        assert pool_before_activation(graph).operations == graph.operations


@pytest.mark.parametrize(("layer", "reads_output"), [(nn.ReLU, True), (nn.Tanh, False)])
def test_only_a_gradient_that_accepts_the_output_reads_it(layer, reads_output):
    graph = trace_graph(lambda x, g: [layer.function(x), layer.gradient(x, g)], X, X)
    rewritten = compute_gradients_from_outputs(graph)
    forward, backward = rewritten.operations
    assert (backward.inputs[0] == forward.outputs[0]) == reads_output
    np.testing.assert_array_equal(run_graph(rewritten, X, -X)[1], run_graph(graph, X, -X)[1])
