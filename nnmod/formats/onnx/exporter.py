"""Converts a model to an ONNX graph and writes it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from optim.files import PathLike, atomic_write
from optim.plotting import escape_control_characters
from optim.runtime import is_array

from ...core.axes import run_with_axis_roles
from ...core.module import Module
from ...tools.introspection import get_unique_modules
from ...trees import is_table, iter_leaves
from .graph import Graph, Tensor
from .inputs import InputShape, iter_example_inputs
from .names import prune_model, select_outputs, validate_input_names, validate_output_names
from .registry import find_converter

if TYPE_CHECKING:
    import onnx

OPSET = 17
MAX_BYTES = 2**31 - 2**24  # protobuf's limit for a message, less a margin for field headers
FIXED_BATCH_ADVICE = ". inputShape includes the batch; if that is fixed, pass dynamicBatch=False"
_FREE_AXIS_ADVICE = ". If that layer needs a fixed size, give the size in place of None"


def export(
    model: Module,
    path: PathLike,
    inputShape: InputShape,
    dynamicBatch: bool = True,
    outputs: str | Sequence[str] | None = None,
) -> None:
    """Write what `model` computes after `evaluate()` as an ONNX file, in float32.

    `inputShape` includes the batch, as in (1, 3, 224, 224), and is a list of shapes for a table.
    None frees an axis, so (1, 3, None, None) accepts images of any size. An example array may
    replace a shape, and an integer array keeps its dtype. The file accepts any batch size, unless
    `dynamicBatch` is false. The model is not changed. One ValueError lists all unsupported layers;
    `nnmod.formats.onnx.register` adds converters.

    `outputs` names the Caffe blobs, DagNN variables or layers to export instead of the model's
    output. Nodes and inputs that they do not depend on are omitted.
    """
    get_unique_modules(model)  # raises unless `model` is a module
    output_names = None if outputs is None else validate_output_names(outputs)
    if output_names is not None:
        is_list = is_table(inputShape) and all(is_table(x) or is_array(x) for x in inputShape)
        model = prune_model(model, output_names, len(inputShape) if is_list else 1)
    graph, input_tensors, output_tensors = _convert_model(model, inputShape, dynamicBatch)
    _reject_unsupported_layers(graph)
    validate_input_names(model, graph)
    named_outputs = select_outputs(model, graph, output_tensors, output_names)
    if output_names is not None:
        _, used_names = _remove_unused_nodes(graph.nodes, list(named_outputs.values()))
        input_tensors = [x for x in input_tensors if x in used_names]
    content = _serialize_model(graph, type(model).__name__, input_tensors, named_outputs)
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def _convert_model(
    model: Module, shape: InputShape, dynamic_batch: bool
) -> tuple[Graph, list[Tensor], list[Tensor]]:
    """The graph with its inputs and outputs, for the first example inputs that the model takes."""
    failures: list[tuple[int, str, Exception]] = []
    for inputs in iter_example_inputs(model, shape, dynamic_batch):
        input_tensors = list(iter_leaves(inputs.tree))
        graph = Graph(inputs.batch_sizes)
        clone = model.clone().cpu().float().evaluate()
        for module in get_unique_modules(clone):
            if find_converter(module) is None:
                graph.record_unsupported(module)
        try:
            with np.errstate(all="ignore"):
                outputs = run_with_axis_roles(None, (), graph.convert, clone, inputs.tree)
        except (TypeError, ValueError, IndexError) as error:
            _reject_unsupported_layers(graph)
            shapes = ", ".join(str(list(tensor.examples[0].shape)) for tensor in input_tensors)
            advice = FIXED_BATCH_ADVICE if dynamic_batch else ""
            advice = _FREE_AXIS_ADVICE if inputs.has_free_axes else advice
            message = f"cannot export the model, which fails on inputs such as {shapes}: {error}"
            failures.append((len(graph.nodes), message + advice, error.with_traceback(None)))
        else:
            return graph, input_tensors, list(iter_leaves(outputs))
    # The attempt that converted the most layers shows the cause; the others had unsuitable sizes.
    _, message, cause = max(failures, key=lambda failure: failure[0])
    raise ValueError(message) from cause


def _reject_unsupported_layers(graph: Graph) -> None:
    descriptions = []
    for description, layers in graph.unsupported.items():
        names = ", ".join(filter(None, layers.values()))
        descriptions.append(
            f"{description} ({escape_control_characters(names)})" if names else description
        )
    if descriptions:
        raise ValueError(
            f"cannot export these layers to ONNX: {'; '.join(descriptions)}. "
            "Replace them, or add converters with nnmod.formats.onnx.register"
        )


def _describe_value(graph: Graph, name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    shape: list[int | str | None] = []
    for axis, sizes in enumerate(zip(*(example.shape for example in tensor.examples), strict=True)):
        if len(set(sizes)) == 1:
            shape.append(sizes[0])
        else:  # axes that share a name would have to be equal
            shape.append("N" if sizes == graph.batch_sizes else f"{name}_{axis}")
    if tensor in graph.data_dependent_axes:
        shape[graph.data_dependent_axes[tensor]] = f"{name}_count"
    element_type = graph.get_element_type(tensor.dtype)
    return graph.onnx.helper.make_tensor_value_info(name, element_type, shape)


def _remove_unused_nodes(
    nodes: list[onnx.NodeProto], output_names: list[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the outputs depend on, and the names of all the values that those read."""
    used_names = set(output_names)
    used_nodes = []
    for node in reversed(nodes):
        if used_names.intersection(node.output):
            used_names.update(node.input)
            used_nodes.append(node)
    return used_nodes[::-1], used_names


def _serialize_model(
    graph: Graph, graph_name: str, inputs: list[Tensor], outputs: dict[str, Tensor]
) -> bytes:
    helper = graph.onnx.helper
    outputs = {f"{name}:output" if name in inputs else name: y for name, y in outputs.items()}
    nodes = graph.nodes + [helper.make_node("Identity", [y], [name]) for name, y in outputs.items()]
    nodes, used_names = _remove_unused_nodes(nodes, list(outputs))
    constants = {name: array for name, array in graph.constants.values() if name in used_names}
    byte_count = sum(node.ByteSize() for node in nodes) + sum(
        4 * array.size if array.dtype.kind == "f" else array.nbytes for array in constants.values()
    )
    if byte_count > MAX_BYTES:
        raise ValueError(
            f"cannot export the model: it needs {byte_count:,} bytes, and an ONNX file holds at "
            "most 2 GB"
        )
    graph_proto = helper.make_graph(
        nodes,
        graph_name,
        [_describe_value(graph, x, x) for x in inputs],
        [_describe_value(graph, name, y) for name, y in outputs.items()],
    )
    model_proto = helper.make_model_gen_version(
        graph_proto, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="nnmod"
    )
    for name, array in constants.items():
        stored = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        model_proto.graph.initializer.append(graph.onnx.numpy_helper.from_array(stored, name))
    content = model_proto.SerializeToString()
    graph.onnx.checker.check_model(content, full_check=True)
    return content
