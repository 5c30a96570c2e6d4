"""Decides which initializers are parameters. An ONNX file does not record that."""

import re

import numpy as np

from .builder import Value, create_constant
from .operators import OPERATORS
from .parser import OnnxGraph, OnnxNode
from .patterns import LINEAR

# The input positions that hold a layer's weights.
_WEIGHT_POSITIONS = {
    "BatchNormalization": (1, 2),
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "Gemm": (1, 2),
    "GroupNormalization": (1, 2),
    "GRU": (1, 2, 3),
    "InstanceNormalization": (1, 2),
    "LayerNormalization": (1, 2),
    "LSTM": (1, 2, 3),
    "MatMul": (1,),
    "PRelu": (1,),
    "RMSNormalization": (1,),
    "RNN": (1, 2, 3),
    LINEAR: (1, 2),
}
# Those that hold settings or statistics, besides the `host_inputs` of an operator.
_SETTING_POSITIONS = {
    "BatchNormalization": (3, 4),
    "Clip": (1, 2),
    "Dropout": (1, 2),
    "OneHot": (1, 2),
    "Upsample": (1,),
}
_MASK_MAGNITUDE = 1e4  # additive attention masks hold at least this
# PyTorch's and nnmod's names for the arrays that are not parameters, but may derive from one.
_DERIVED_NAME = re.compile(r"val_\d+|.*:constant_\d+")
_EXPLICIT_NAME = re.compile(r".*:(parameter|fixed)_\d+")  # nnmod's for all others


def create_initial_values(graph: OnnxGraph) -> dict[str, Value]:
    """A constant or a parameter for each initializer."""
    weights = set()
    settings = set()
    transposed = {}  # whether the first use is as the transpose of a Linear's weight
    for node in reversed(graph.nodes):
        for position, name in enumerate(node.inputs):
            is_alias = node.kind in ("Identity", "Transpose")
            if _is_weight(graph, node, position) or (is_alias and node.outputs[0] in weights):
                weights.add(name)
                transposed[name] = not is_alias and _is_transposed_weight(node)
            elif _is_setting(node, position) or (
                node.kind not in ("Shape", "Size") and node.outputs[0] in settings
            ):
                settings.add(name)
    values = {}
    for name, array in graph.initializers.items():
        is_trainable = name in weights or (name not in settings and _is_learned(name, array))
        if match := _EXPLICIT_NAME.fullmatch(name):
            is_trainable = match[1] == "parameter"
        if array.dtype.kind == "f" and array.size and is_trainable:
            is_transposed = transposed.get(name) and array.ndim == 2
            values[name] = create_parameter(name, array.T.copy().T if is_transposed else array)
        else:
            values[name] = create_constant(array)
    return values


def create_parameter(name: str | None, array: np.ndarray) -> Value:
    return Value(array.dtype, array.ndim, name, array, np.zeros_like(array))


def is_deduplicated(graph: OnnxGraph, value: Value) -> bool:
    """Whether `value` may stand for several parameters: PyTorch stores equal tensors once."""
    if graph.producer != "pytorch" or not value.is_parameter:
        return False
    first = value.array.flat[0]
    is_vector = value.array.size == max(value.array.shape, default=1)
    return is_vector and first in (0, 0.25, 1) and bool((value.array == first).all())


def _is_weight(graph: OnnxGraph, node: OnnxNode, position: int) -> bool:
    if node.kind.endswith("Normalization") and _DERIVED_NAME.fullmatch(node.inputs[position]):
        array = graph.initializers.get(node.inputs[position])
        if array is not None and (array == (position == 1)).all():  # the layer is not affine
            return False
    if node.kind == "Gather":
        table = graph.initializers.get(node.inputs[0])
        return position == 0 and table is not None and table.ndim == 2
    return position in _WEIGHT_POSITIONS.get(node.kind, ())


def _is_transposed_weight(node: OnnxNode) -> bool:
    return node.kind in ("Gemm", "MatMul", LINEAR) and not node.attributes.get("transB")


def _is_setting(node: OnnxNode, position: int) -> bool:
    if node.kind in OPERATORS and position in OPERATORS[node.kind].host_inputs:
        return True
    return position in _SETTING_POSITIONS.get(node.kind, ())


def _is_learned(name: str, array: np.ndarray) -> bool:
    """Whether an initializer outside a layer is a parameter, not a scalar, a mask or a constant."""
    if array.dtype.kind != "f" or _DERIVED_NAME.fullmatch(name):
        return False
    if array.size == 1:
        return array.ndim > 0 or name.endswith(("weight", "bias"))
    return bool((abs(array) < _MASK_MAGNITUDE).all())
