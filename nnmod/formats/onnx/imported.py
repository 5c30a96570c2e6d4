"""Converters for the modules of an imported ONNX graph. Shape arithmetic becomes nodes again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optim.runtime import Array

from ...core.module import Module
from ...layers.shape.shape_of import ShapeOf
from ...trees import Table
from ..onnx_reader.modules import OnnxInput, OnnxLogSoftMax, OnnxOperator, OnnxParameter
from ..onnx_reader.operators import OPERATORS
from ..onnx_reader.operators.indexing import Pad
from ..onnx_reader.operators.reductions import Reduction
from ..onnx_reader.program import ARRAY, INPUT, INPUT_SHAPE, LITERAL, Step, evaluate_steps
from .exporter import OPSET
from .graph import Graph, Tensor, get_example
from .registry import register
from .shapes import order_pads


@register(OnnxInput)
def _convert_input(graph: Graph, module: Module, x: Tensor) -> str:
    return x


@register(OnnxParameter)
def _convert_parameter(graph: Graph, module: OnnxParameter, x: Tensor) -> str:
    return graph.add_constant(module.weight)


@register(OnnxLogSoftMax)
def _convert_log_softmax(graph: Graph, module: OnnxLogSoftMax, x: Tensor) -> str:
    return graph.op("LogSoftmax", x, axis=module.dimension)


@register(ShapeOf)
def _convert_shape_of(graph: Graph, module: Module, x: Tensor) -> str:
    return graph.op("Shape", x)


def _get_exported_dtype(dtype: np.dtype | str) -> np.dtype:
    return np.dtype("float32" if np.dtype(dtype).kind == "f" else dtype)


def _add_cast(graph: Graph, name: str, source: np.dtype | str, target: np.dtype | str) -> str:
    if _get_exported_dtype(source) == (dtype := _get_exported_dtype(target)):
        return name
    return graph.op("Cast", name, to=graph.get_element_type(dtype))


def _add_constant_node(graph: Graph, array: Array) -> str:
    """Unlike an initializer, it does not become a parameter when the file is loaded."""
    tensor = graph.onnx.numpy_helper.from_array(array.astype(_get_exported_dtype(array.dtype)))
    return graph.op("Constant", value=tensor)


def _add_operator(
    graph: Graph, step: Step, names: list[Any], arrays: Sequence[Any], dtype: str
) -> str:
    """Translate from the latest opset. `arrays` are examples, and `dtype` is the first input's."""
    operator = step.create_operator()
    attributes = {
        name: value
        for name, value in step.attributes
        if value != getattr(OPERATORS[step.kind], name, None)
    }
    if step.kind == "Cast":
        return _add_cast(graph, names[0], dtype, step.dtype)
    if step.kind == "MaxPoolIndices":
        return graph.op("MaxPool", *names, outputs=2, **attributes)[1]
    if step.kind in ("GatherND", "ScatterND"):  # which take only int64 in opset 17
        names[1] = graph.op("Cast", names[1], to=graph.get_element_type("int64"))
    if step.kind == "TopK":
        count = graph.op("Reshape", names[1], [1])
        return graph.op("TopK", names[0], count, outputs=2, **attributes)[1]
    if isinstance(operator, Reduction) and step.kind != "ReduceSum":
        if not (axes := operator.get_axes(arrays[0].ndim, (*arrays, None)[1])):
            return graph.op("Abs", names[0]) if step.kind == "ReduceL2" else names[0]
        exported_dtype = "int32" if dtype == "bool" else dtype  # which opset 17 cannot reduce
        x = _add_cast(graph, names[0], dtype, exported_dtype)
        y = graph.op(step.kind, x, axes=axes, keepdims=operator.keepdims)
        return _add_cast(graph, y, exported_dtype, dtype)
    if isinstance(operator, Pad) and len(names) > 3:
        pads = order_pads(operator.get_amounts(arrays[0].ndim, arrays[1], arrays[3]))
        names = [names[0], pads, names[2]]
    if set(attributes.get("dilations", ())) == {1}:
        del attributes["dilations"]
    known_names = graph.onnx.defs.get_schema(step.kind, OPSET).attributes
    if newer_names := sorted(attributes.keys() - known_names.keys()):
        raise NotImplementedError(f"opset {OPSET} has no {step.kind} with {', '.join(newer_names)}")
    return graph.op(step.kind, *names, outputs=1, **attributes)


@register(OnnxOperator)
def _convert_operator(graph: Graph, module: OnnxOperator, x: Table) -> str:
    steps = module._get_steps()
    arrays = evaluate_steps(steps[:-1], get_example(x), module.constants)
    names: list[str] = []
    for index, step in enumerate(steps):
        if step.kind == INPUT:
            tensor = x[step.get_attribute("index")]
            names.append(_add_cast(graph, tensor, tensor.dtype, step.dtype))
        elif step.kind == INPUT_SHAPE:
            names.append(x[step.get_attribute("index")])
        elif step.kind in (ARRAY, LITERAL):
            names.append(_add_constant_node(graph, arrays[index]))
        else:
            operands = [None if source is None else names[source] for source in step.inputs]
            examples = [None if source is None else arrays[source] for source in step.inputs]
            dtype = steps[step.inputs[0] or 0].dtype
            names.append(_add_operator(graph, step, operands, examples, dtype))
    return _add_cast(graph, names[-1], steps[-1].dtype, graph.expected.dtype)
