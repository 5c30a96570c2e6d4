"""Assembles the gModule of an ONNX file."""

from pathlib import Path

import numpy as np

from optim.files import PathLike

from ...core.node import Node
from ...kernels.random import getRNGState, setRNGState
from ...layers.containers.graph import gModule
from ..errors import create_load_error
from .builder import GraphBuilder, Value, create_constant
from .initializers import create_initial_values, create_parameter, is_deduplicated
from .lowering import get_supported_kinds, lower_node
from .parser import OnnxGraph, OnnxNode, parse_graph
from .patterns import fuse_layers

# What a lowering raises for attributes, shapes or constants that contradict each other.
_NODE_ERRORS = ArithmeticError, IndexError, TypeError, ValueError


def read_onnx(path: PathLike) -> gModule:
    """The model in the file, in evaluation mode unless it was exported for training."""
    random_state = getRNGState()  # the layers draw initial weights, which are then replaced
    try:
        graph = parse_graph(Path(path), get_supported_kinds())
        fuse_layers(graph)
        return _GraphConverter(graph).create_model()
    except _NODE_ERRORS as error:
        raise create_load_error(path, error, "an ONNX model") from None
    finally:
        setRNGState(random_state)


class _GraphConverter:
    def __init__(self, graph: OnnxGraph) -> None:
        self._graph = graph
        self._builder = GraphBuilder()
        self._values = create_initial_values(graph)
        self._values |= {name: create_constant(array) for name, array in graph.constants.items()}
        for name, dtype in graph.inputs.items():
            self._values[name] = self._builder.add_input(name, dtype, graph.ranks.get(name))
        self._used_names = {*graph.outputs, *(x for node in graph.nodes for x in node.inputs)} - {
            ""
        }

    def _get_operand(self, name: str) -> Value | None:
        value = self._values[name] if name else None
        if value is not None and is_deduplicated(self._graph, value):
            return create_parameter(name, value.array.copy())
        return value

    def _convert_node(self, node: OnnxNode) -> None:
        builder = self._builder
        builder.layer_nodes.clear()
        inputs = list(map(self._get_operand, node.inputs))
        outputs = lower_node(builder, node, inputs, self._graph.opset)
        for position, name in enumerate(node.outputs):
            if position < len(outputs):
                self._values[name] = value = outputs[position]
                value.rank = self._graph.ranks.get(name, value.rank)
            elif name in self._used_names:
                raise ValueError(f"its output {position} ({name!r}) is not supported")
        for index, vertex in enumerate(builder.layer_nodes or [outputs[0].node]):
            if vertex is not None and vertex.name is None:
                vertex.annotate(f"{node.name}_{index}" if index else node.name)

    def _convert_nodes(self) -> None:
        """Raises one ValueError for all nodes that cannot be converted."""
        errors: dict[str, str] = {}  # by cause, for the first node that has it
        for node in self._graph.nodes:
            try:
                self._convert_node(node)
            except _NODE_ERRORS as error:
                errors.setdefault(f"{node.kind}: {error}", f"{node.kind} {node.name!r}: {error}")
                for name in node.outputs:
                    self._values[name] = Value(np.dtype("float32"), node=Node(None))
        if errors:
            raise ValueError("; ".join(errors.values()))

    def _get_output_node(self, name: str) -> Node:
        if name not in self._values:
            raise ValueError(f"no node computes the output {name!r}")
        value = self._values[name]
        if value.dtype.kind == "f":
            return self._builder.get_node(value)
        return self._builder.add_identity(value)

    def create_model(self) -> gModule:
        self._convert_nodes()
        graph = self._graph
        model = gModule([*self._builder.input_nodes], [*map(self._get_output_node, graph.outputs)])
        for attribute, names in (("inputNames", graph.inputs), ("outputNames", graph.outputs)):
            if len(set(names)) == len(names):
                setattr(model, attribute, list(names))
        dtypes = [self._values[name].dtype for name in (*graph.inputs, *graph.outputs)]
        dtypes += [weight.dtype for weight in model.parameters()[0]]
        if np.dtype("float64") in dtypes:
            model.double()
        return model if self._builder.is_training else model.evaluate()
