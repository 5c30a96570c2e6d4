import numpy as np
from graphs import get_names, run_graph, trace_graph

from nnmod import kernels
from nnmod.execution.passes.dead_code import eliminate_dead_code

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_an_unread_chain_is_removed():
    def compute(x):
        kernels.matmul(kernels.multiply(x, 2), x.T)
        return kernels.add(x, 1)

    graph = eliminate_dead_code(trace_graph(compute, X))
    assert get_names(graph) == ["add"]
    np.testing.assert_array_equal(run_graph(graph, X)[0], X + 1)


def test_a_write_to_an_external_array_is_retained():
    total = np.zeros((2, 3), np.float32)
    graph = trace_graph(lambda x: kernels.add_scaled(total, kernels.multiply(x, 2)), X)
    run_graph(eliminate_dead_code(graph), X)
    np.testing.assert_array_equal(total, 2 * X)


def test_an_external_write_that_is_overwritten_unread_is_removed():
    total = np.ones((2, 3), np.float32)

    def compute(x):
        backup = kernels.copy(total)
        kernels.add_scaled(total, kernels.multiply(x, 2))
        kernels.copy(backup, total)

    assert get_names(eliminate_dead_code(trace_graph(compute, X))) == ["identity", "identity"]


def test_an_external_write_that_is_read_before_it_is_overwritten_is_retained():
    state = np.ones((2, 3), np.float32)

    def compute(x):
        kernels.copy(x, state)
        result = kernels.add(state[1], 1)
        kernels.fill(state, 0.0)
        return result

    (result,) = run_graph(eliminate_dead_code(trace_graph(compute, X)), X)
    assert result.tolist() == [4, 5, 6]
