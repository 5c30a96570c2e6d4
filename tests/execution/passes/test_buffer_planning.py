import itertools

import numpy as np
from graphs import trace_graph
from hypothesis import given
from hypothesis import strategies as st

from nnmod import kernels
from nnmod.execution.graph import Graph, Operation, View
from nnmod.execution.passes.buffer_planning import plan_buffers
from nnmod.kernels.primitive import Primitive

X = np.ones((16, 16), np.float32)


def test_a_chain_of_products_needs_two_intermediates_at_any_length():
    def compute(x):
        for _ in range(20):
            x = kernels.matmul(x, X)
        return x

    plan = plan_buffers(trace_graph(compute, X))
    assert (plan.work_nbytes, plan.result_nbytes) == (3 * X.nbytes, X.nbytes)


def test_a_formula_overwrites_an_operand_that_it_reads_last():
    def compute(x):
        for _ in range(20):
            x = kernels.add(x, 1)
        return x

    assert plan_buffers(trace_graph(compute, X)).work_nbytes == 2 * X.nbytes


def test_a_transposed_operand_is_not_overwritten():
    def compute(x):
        y = kernels.add(x, 1)
        return kernels.reduce_sum(kernels.add(y, y.T))

    assert plan_buffers(trace_graph(compute, X)).work_nbytes == 3 * X.nbytes


@given(
    st.lists(st.tuples(st.integers(0, 700), st.sets(st.integers(1, 9), max_size=3)), max_size=40)
)
def test_buffers_that_are_live_together_never_overlap(steps):
    views, operations, last_uses = [], [], {}
    for index, (size, distances) in enumerate(steps):
        sources = [index - distance for distance in distances if distance <= index]
        views.append(View.allocate((size,), np.dtype(np.float32)))
        operations.append(
            Operation(Primitive("test"), (views[-1],), tuple(views[i] for i in sources))
        )
        last_uses.update(dict.fromkeys([index, *sources], index))
    plan = plan_buffers(Graph(operations, [], []))
    ranges = [(start := plan.locations[v.buffer].offset, start + v.nbytes) for v in views]
    assert all(stop <= plan.work_nbytes for _, stop in ranges)
    for earlier, later in itertools.combinations(range(len(views)), 2):
        if last_uses[earlier] >= later:
            (start, stop), (other_start, other_stop) = ranges[earlier], ranges[later]
            assert max(start, other_start) >= min(stop, other_stop)
