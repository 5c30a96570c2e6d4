"""Max pooling before a monotonic activation, which leaves the activation fewer elements.

y = f(x)                           m, i = max_pool(x)
p, i = max_pool(y)          =>     p = f(m)
gy = scatter_to_argmax(gp, i)      gm = gradient(m, gp)
gx = gradient(x, gy)               gx = scatter_to_argmax(gm, i)
"""

import dataclasses

from ...kernels.pooling import MAX_POOL, SCATTER_TO_ARGMAX
from ..graph import BufferUses, Graph, Operation, View
from .activations import is_gradient_of, match_activation


def pool_before_activation(graph: Graph) -> Graph:
    """Apply the rewrite wherever nothing else reads y, gy or the indices."""
    uses = BufferUses(graph)
    operations = list(graph.operations)
    rewritten: set[int] = set()
    for index in range(len(operations)):
        replacements = _rewrite_activation(graph.operations, index, uses)
        if replacements and rewritten.isdisjoint(replacements):
            rewritten.update(replacements)
            for position, operation in replacements.items():
                operations[position] = operation
    return dataclasses.replace(graph, operations=operations)


def _rewrite_activation(
    operations: list[Operation], index: int, uses: BufferUses
) -> dict[int, Operation] | None:
    """The operations that change, by index, if the one at `index` starts the pattern."""
    activation = operations[index]
    if activation.is_observed or (match := match_activation(activation, uses)) is None:
        return None
    formula, x = match
    y = activation.outputs[0]
    if y.buffer in uses.graph_outputs or not uses.readers[y.buffer]:
        return None
    pool_index, *other_readers = uses.readers[y.buffer]
    pool = operations[pool_index]
    if pool.primitive is not MAX_POOL or not y.is_same(pool.inputs[0]):
        return None
    pooled, argmax_indices = pool.outputs
    if x.get_layout() != y.get_layout() or argmax_indices.buffer in uses.graph_outputs:
        return None
    maxima = View.allocate(pooled.shape, pooled.dtype, pooled.strides)
    forward = {
        index: dataclasses.replace(
            pool, outputs=(maxima, argmax_indices), inputs=(x, *pool.inputs[1:])
        ),
        pool_index: dataclasses.replace(
            activation, outputs=(pooled,), inputs=(maxima, *activation.inputs[1:])
        ),
    }
    if not uses.readers[argmax_indices.buffer]:
        return None if other_readers else forward

    scatter_index, *other_index_readers = uses.readers[argmax_indices.buffer]
    scatter = operations[scatter_index]
    if other_index_readers or scatter.primitive is not SCATTER_TO_ARGMAX:
        return None
    scattered = scatter.outputs[0]
    gradient_indices = uses.readers[scattered.buffer]
    if len(gradient_indices) != 1 or not set(other_readers) <= set(gradient_indices):
        return None
    gradient = operations[gradient_indices[0]]
    is_matching = (
        is_gradient_of(gradient, formula, x, y)
        and scattered.is_same(gradient.inputs[1])
        and scattered.buffer not in uses.graph_outputs
        and gradient.outputs[0].covers_buffer()
        and gradient.outputs[0].get_layout() == scattered.get_layout()
        and uses.is_assigned_once(pooled.buffer)
    )
    if not is_matching:
        return None
    argument = pooled if formula.gradient_accepts_output else maxima
    pooled_gradient = View.allocate(pooled.shape, pooled.dtype, pooled.strides)
    return forward | {
        scatter_index: dataclasses.replace(
            gradient,
            outputs=(pooled_gradient,),
            inputs=(argument, scatter.inputs[0], *gradient.inputs[2:]),
        ),
        gradient_indices[0]: dataclasses.replace(
            scatter, outputs=gradient.outputs, inputs=(pooled_gradient, argmax_indices)
        ),
    }
