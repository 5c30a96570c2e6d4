"""Parses and validates an ONNX file, and returns its graph as plain Python objects."""

import dataclasses
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.extras import require
from optim.validation import prefix_errors

from .operators.base import validate_size
from .operators.views import get_dtype
from .tensors import TensorReader

if TYPE_CHECKING:
    import onnx

MAX_NODE_COUNT = 100_000
_MAX_INFERENCE_SIZE = 64  # shape inference gets only the shape of a larger initializer
_DEFAULT_DOMAINS = ("", "ai.onnx")


@dataclasses.dataclass(eq=False)
class OnnxNode:
    kind: str
    name: str
    inputs: list[str]
    """An omitted input is the empty string, as is an omitted output."""
    outputs: list[str]
    attributes: dict[str, Any]


@dataclasses.dataclass
class OnnxGraph:
    nodes: list[OnnxNode]
    inputs: dict[str, np.dtype]
    outputs: list[str]
    initializers: dict[str, np.ndarray]
    constants: dict[str, np.ndarray]
    """The outputs of Constant nodes, which are not among `nodes`."""
    ranks: dict[str, int]
    """Those that are declared for the inputs, or follow from them."""
    opset: int
    producer: str


def parse_graph(path: Path, supported_kinds: Collection[str]) -> OnnxGraph:
    onnx = require("onnx", extra="onnx")
    decode_error = require("google.protobuf.message", extra="onnx").DecodeError
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except decode_error:
        raise ValueError("the file is truncated or damaged") from None
    graph = model.graph
    opset = _get_opset(model)
    _reject_unsupported_operators(graph.node, supported_kinds)
    if graph.sparse_initializer:
        raise ValueError("sparse initializers are not supported")
    reader = TensorReader(path)
    initializers = {}
    for tensor in graph.initializer:
        with prefix_errors(f"the initializer {tensor.name!r}: "):
            initializers[tensor.name] = reader.read_tensor(tensor)
    inputs = {x.name: _get_input_dtype(x) for x in graph.input if x.name not in initializers}
    outputs = [output.name for output in graph.output]
    if not inputs or not outputs:
        raise ValueError(f"the graph has {len(inputs)} inputs and {len(outputs)} outputs")
    nodes = [_convert_node(node, index, reader) for index, node in enumerate(graph.node)]
    ranks = _validate_and_infer_ranks(model, initializers)
    constants = {n.outputs[0]: _get_constant(n) for n in nodes if n.kind == "Constant"}
    nodes = [node for node in nodes if node.kind != "Constant"]
    return OnnxGraph(
        nodes, inputs, outputs, initializers, constants, ranks, opset, model.producer_name
    )


def _get_opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS]
    if not model.HasField("graph") or not model.opset_import:
        raise ValueError("the file is truncated or damaged: it lacks a graph or an opset")
    return max(versions, default=0)


def _reject_unsupported_operators(
    nodes: Collection[onnx.NodeProto], supported_kinds: Collection[str]
) -> None:
    if len(nodes) > MAX_NODE_COUNT:
        raise ValueError(f"it has {len(nodes):,} nodes, and the limit is {MAX_NODE_COUNT:,}")
    kinds = {
        node.op_type if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in nodes
    }
    if unsupported := sorted(kinds - {*supported_kinds, "Constant"}):
        raise ValueError(f"these operators are not supported: {', '.join(unsupported)}")


def _get_input_dtype(value: onnx.ValueInfoProto) -> np.dtype:
    with prefix_errors(f"the input {value.name!r}: "):
        if not value.type.HasField("tensor_type"):
            raise ValueError("only tensors are supported, not sequences, maps or optional values")
        return get_dtype(value.type.tensor_type.elem_type)


def _convert_node(node: onnx.NodeProto, index: int, reader: TensorReader) -> OnnxNode:
    onnx = require("onnx", extra="onnx")

    def convert_value(value: object) -> object:
        if isinstance(value, list):
            return tuple(map(convert_value, value))
        if isinstance(value, onnx.TensorProto):
            return reader.read_tensor(value)
        return value.decode() if isinstance(value, bytes) else value

    name = node.name or f"{node.op_type}_{index}"
    attributes = {}
    for attribute in node.attribute:
        with prefix_errors(f"{node.op_type} {name!r}: {attribute.name}: "):
            attributes[attribute.name] = convert_value(onnx.helper.get_attribute_value(attribute))
        if attribute.t.data_location == attribute.t.EXTERNAL:  # which the checker would look for
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(attributes[attribute.name]))
    return OnnxNode(node.op_type, name, list(node.input), list(node.output), attributes)


def _get_constant(node: OnnxNode) -> np.ndarray:
    match list(node.attributes.items()):
        case [("value", array)]:
            return array
        case [("value_float" | "value_floats", values)]:
            return np.array(values, np.float32)
        case [("value_int" | "value_ints", values)]:
            return np.array(values, np.int64)
    raise ValueError(f"Constant {node.name!r}: {list(node.attributes)} is not supported")


def _validate_and_infer_ranks(
    model: onnx.ModelProto, initializers: dict[str, np.ndarray]
) -> dict[str, int]:
    """Check the nodes against their schemas. This removes the weights from `model`."""
    onnx = require("onnx", extra="onnx")
    graph = model.graph
    inputs = [value for value in graph.input if value.name not in initializers]
    for name in ("initializer", "input", "output", "value_info"):
        graph.ClearField(name)
    model.ClearField("functions")
    model.ir_version = onnx.IR_VERSION
    graph.name = "graph"
    graph.input.extend(inputs)
    for name, array in initializers.items():
        if array.size <= _MAX_INFERENCE_SIZE:
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        else:
            element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, array.shape))
    unranked = [x.type.tensor_type for x in graph.input if not x.type.tensor_type.HasField("shape")]
    try:
        for tensor_type in unranked:  # which runtimes accept, but the checker does not
            tensor_type.shape.SetInParent()
        onnx.checker.check_model(model)
        for tensor_type in unranked:
            tensor_type.ClearField("shape")
        inferred = onnx.shape_inference.infer_shapes(model).graph
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"the graph is invalid: {' '.join(str(error).split())}") from None
    return _collect_ranks([*inferred.input, *inferred.value_info])


def _collect_ranks(values: Iterable[onnx.ValueInfoProto]) -> dict[str, int]:
    ranks = {}
    for value in values:
        if value.type.tensor_type.HasField("shape"):
            sizes = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
            with prefix_errors(f"the value {value.name!r}: "):
                validate_size(sizes)
            ranks[value.name] = len(sizes)
    return ranks
