import numpy as np
import pytest
from graphs import run_graph, trace_graph

from nnmod import kernels
from optim.runtime import UntraceableError

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "take_view",
    [
        lambda x: x[1, ::-1, None, 1:3],
        lambda x: x.transpose(2, 0, 1)[1:],
        lambda x: x.reshape(6, 4).T,
        lambda x: np.flip(np.moveaxis(x, 0, -1), 1),
        lambda x: np.broadcast_to(x[:, :1], (2, 5, 4)),
        lambda x: list(x)[1].mT,
    ],
)
def test_views_select_the_same_elements_as_in_numpy(take_view):
    graph = trace_graph(lambda x: kernels.copy(take_view(x)), X)
    np.testing.assert_array_equal(run_graph(graph, X)[0], take_view(X))


@pytest.mark.parametrize(
    "read_values",
    [
        np.sin,
        np.asarray,
        np.sum,
        bool,
        lambda x: x + 1,
        lambda x: X * x,
        lambda x: x.copy(),
        lambda x: x[0, 0, 0],
        lambda x: x[[0, 1]],
        lambda x: x.T.reshape(-1),
        lambda x: x.__setitem__(..., 0),
    ],
)
def test_anything_that_needs_values_stops_the_trace(read_values):
    with pytest.raises(UntraceableError):
        trace_graph(read_values, X)


def test_a_graph_prints_its_reads_and_writes():
    weight = np.ones((5, 4), np.float32)
    graph = trace_graph(lambda x: kernels.add(kernels.matmul(x[1], weight.T), 0.5), X)
    assert str(graph).splitlines() == [
        "inputs %0[2, 3, 4]",
        "  %1[3, 5] = matmul(%0+12[3, 4], $0[4, 5], None, 1, False)",
        "  %2[3, 5] = add(%1[3, 5], 0.5)",
        "outputs %2[3, 5]",
    ]
