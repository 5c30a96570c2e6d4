"""Reading the structure of an ONNX file."""

from pathlib import Path
from typing import Any

from optim.extras import require

from ..caffe.schema import import_protobuf


def read_onnx_graph(path: Path) -> Any:
    """The file's GraphProto, without external data. Raises ValueError if it has none."""
    onnx = require("onnx", extra="onnx")
    try:
        graph = onnx.load(path, load_external_data=False).graph
    except import_protobuf("message").DecodeError:
        graph = onnx.GraphProto()
    if not graph.output:
        raise ValueError(f"{path} is truncated, damaged, or not an ONNX model")
    return graph


def describe_onnx_file(path: Path) -> list[str]:
    """One line for each input, node and output."""
    format_value = require("onnx", extra="onnx").helper.printable_value_info
    graph = read_onnx_graph(path)
    return [
        *(f"input {format_value(value)}" for value in graph.input),
        *(
            f"{', '.join(node.output)} = {node.op_type}({', '.join(node.input)})"
            for node in graph.node
        ),
        *(f"output {format_value(value)}" for value in graph.output),
    ]
