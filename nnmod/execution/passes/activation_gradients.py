"""Computing an activation's gradient from its output, so that its input is freed earlier."""

import dataclasses

from ..graph import BufferUses, Graph
from .activations import is_gradient_of, match_activation


def compute_gradients_from_outputs(graph: Graph) -> Graph:
    """Replace `gradient(x, g)` by `gradient(f(x), g)` where the two are equal, as for ReLU.

    The next layer keeps f(x) for its own backward pass anyway.
    """
    uses = BufferUses(graph)
    operations = list(graph.operations)
    for index, operation in enumerate(graph.operations):
        if (match := match_activation(operation, uses)) is None:
            continue
        formula, x = match
        for reader_index in uses.readers[x.buffer] if formula.gradient_accepts_output else ():
            reader = operations[reader_index]
            if reader_index > index and is_gradient_of(reader, formula, x):
                inputs = (operation.outputs[0], *reader.inputs[1:])
                operations[reader_index] = dataclasses.replace(reader, inputs=inputs)
    return dataclasses.replace(graph, operations=operations)
