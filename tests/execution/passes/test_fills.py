import numpy as np
import pytest
from graphs import run_graph, trace_graph

from nnmod import kernels
from nnmod.execution.passes.fills import eliminate_fills

X = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
PRODUCT = X.T.astype(float) @ X


def count_filled_elements(graph):
    fills = [op for op in graph.operations if op.primitive.name == "identity"]
    return sum(operation.outputs[0].size for operation in fills)


@pytest.mark.parametrize("product_count", [1, 2])
def test_the_first_product_overwrites_its_part(product_count):
    vector = np.full(10 + 4096 + 5, np.nan, np.float32)

    def compute(x):
        kernels.fill(vector, 0.0)
        for _ in range(product_count):
            kernels.matmul(x.T, x, vector[10:-5].reshape(64, 64), accumulate=True)

    graph = eliminate_fills(trace_graph(compute, X))
    assert count_filled_elements(graph) == 15
    run_graph(graph, X)
    expected = np.concatenate([np.zeros(10), product_count * PRODUCT.ravel(), np.zeros(5)])
    np.testing.assert_allclose(vector, expected, atol=1e-5)


def test_a_part_that_another_operation_touches_first_is_still_filled():
    vector = np.full(4096, np.nan, np.float32)

    def compute(x):
        kernels.fill(vector, 0.0)
        kernels.add_scaled(vector[:64], x[0])
        kernels.matmul(x.T, x, vector.reshape(64, 64), accumulate=True)

    graph = eliminate_fills(trace_graph(compute, X))
    assert count_filled_elements(graph) == 4096
    run_graph(graph, X)
    np.testing.assert_allclose(vector[:64], PRODUCT[0] + X[0], atol=1e-5)
