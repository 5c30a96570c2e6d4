import numpy as np
from graphs import get_names, run_graph, trace_graph

from nnmod import kernels
from nnmod.execution.passes.fusion import fuse_elementwise

X = np.linspace(-1, 1, 12).reshape(3, 4)


def test_a_chain_becomes_one_operation_that_stores_only_its_result():
    graph = trace_graph(lambda x: kernels.subtract(kernels.add(kernels.multiply(x, 3), x), 1), X)
    fused = fuse_elementwise(graph)
    assert get_names(fused) == ["multiply+add+subtract"]
    assert len(fused.operations[0].outputs) == 1
    np.testing.assert_allclose(run_graph(fused, X)[0], 4 * X - 1)
    assert len(fuse_elementwise(graph, min_size=13).operations) == 3


def test_an_intermediate_with_another_reader_is_stored_in_the_same_pass():
    def compute(x):
        scaled = kernels.multiply(x, 3)
        return kernels.add(scaled, 1), kernels.matmul(scaled, x.T)

    fused = fuse_elementwise(trace_graph(compute, X))
    assert get_names(fused) == ["multiply+add", "matmul"]
    shifted, product = run_graph(fused, X)
    np.testing.assert_allclose(shifted, 3 * X + 1)
    np.testing.assert_allclose(product, 3 * X @ X.T)


def test_a_formula_fuses_into_a_reduction():
    fused = fuse_elementwise(
        trace_graph(lambda x: kernels.reduce_sum(kernels.multiply(x, x), 0), X)
    )
    assert get_names(fused) == ["multiply+identity.sum"]
    np.testing.assert_allclose(run_graph(fused, X)[0], (X * X).sum(0, keepdims=True))


def test_a_truth_value_is_forwarded_as_a_number():
    is_positive = kernels.formula(lambda x: x > 0)
    fused = fuse_elementwise(trace_graph(lambda x: kernels.subtract(is_positive(x), 2), X))
    assert len(fused.operations) == 1
    np.testing.assert_array_equal(run_graph(fused, X)[0], (X > 0) - 2)


def test_a_result_that_is_read_at_other_indices_is_not_fused():
    def compute(x):
        scaled = kernels.multiply(x, 3)
        return kernels.add(scaled, scaled[::-1])

    fused = fuse_elementwise(trace_graph(compute, X))
    assert get_names(fused) == ["multiply", "add"]


def test_a_producer_does_not_move_past_a_write_to_its_input():
    state = np.ones((3, 4))

    def compute(x):
        product = kernels.multiply(x, state)
        kernels.fill(state, 5.0)
        return kernels.add(product, 1)

    np.testing.assert_allclose(run_graph(fuse_elementwise(trace_graph(compute, X)), X)[0], X + 1)
