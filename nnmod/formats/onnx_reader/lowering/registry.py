"""The lowering function for each operator, and the differences between opsets."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ..builder import GraphBuilder, Value, create_constant
from ..operators import OPERATORS
from ..parser import OnnxNode
from ..patterns import LINEAR

type Lowering = Callable[..., Value | Sequence[Value]]
"""`lower(builder, *inputs, **attributes)`. Its keyword-only parameters are the supported
attributes, and `opset` and `output_count` if it needs them."""

_LOWERINGS: dict[str, Lowering] = {}

# Before it, these had other semantics. Other such operators are rejected for their attributes.
_MIN_OPSET = 7
_OPERATORS_CHANGED_AT_MIN_OPSET = ("BatchNormalization", "Dropout", "PRelu", "Tile", "Upsample")

# Attributes of older opsets that have become inputs: their position and dtype.
_FORMER_ATTRIBUTES: dict[str, dict[str, tuple[int, str]]] = {
    "Clip": {"min": (1, "float32"), "max": (2, "float32")},
    "Dropout": {"ratio": (1, "float32")},
    "Pad": {"pads": (1, "int64"), "value": (2, "float32")},
    "Slice": {"starts": (1, "int64"), "ends": (2, "int64"), "axes": (3, "int64")},
    "Split": {"split": (1, "int64")},
    "Squeeze": {"axes": (1, "int64")},
    "TopK": {"k": (1, "int64")},
    "Unsqueeze": {"axes": (1, "int64")},
    "Upsample": {"scales": (1, "float32")},
}


def register_lowering[Function: Lowering](*kinds: str) -> Callable[[Function], Function]:
    def add_lowering(function: Function) -> Function:
        _LOWERINGS.update(dict.fromkeys(kinds, function))
        return function

    return add_lowering


def get_supported_kinds() -> set[str]:
    """The operators that a file may have, besides Constant."""
    return (_LOWERINGS.keys() | OPERATORS.keys()) - {LINEAR, "MaxPoolIndices"}


def _get_attribute_names(kind: str) -> set[str]:
    """A lowering that takes `**attributes` passes them on to the operator."""
    parameters = inspect.signature(_LOWERINGS[kind]).parameters if kind in _LOWERINGS else {}
    names = {name for name, entry in parameters.items() if entry.kind is entry.KEYWORD_ONLY}
    if not parameters or "attributes" in parameters:
        operator_class: Any = OPERATORS[kind]
        names |= {field.name for field in dataclasses.fields(operator_class)}
    return names


def lower_node(
    builder: GraphBuilder, node: OnnxNode, inputs: list[Value | None], opset: int
) -> Sequence[Value]:
    """The values of the node's leading outputs."""
    attributes = dict(node.attributes)
    former = _FORMER_ATTRIBUTES.get("Squeeze" if node.kind.startswith("Reduce") else node.kind, {})
    for name, (position, dtype) in former.items():
        if name in attributes:
            inputs += [None] * (position + 1 - len(inputs))
            inputs[position] = create_constant(attributes.pop(name), dtype)
    if opset < _MIN_OPSET and node.kind in _OPERATORS_CHANGED_AT_MIN_OPSET:
        raise ValueError(f"its opset is {opset}, below {_MIN_OPSET}; use onnx.version_converter")
    names = _get_attribute_names(node.kind)
    if unsupported := sorted(attributes.keys() - names):
        raise ValueError(f"these attributes are not supported: {', '.join(unsupported)}")
    if node.kind not in _LOWERINGS:
        return [builder.apply(node.kind, *inputs, **attributes)]
    context = {"opset": opset, "output_count": len(node.outputs)}
    attributes |= {name: value for name, value in context.items() if name in names}
    outputs = _LOWERINGS[node.kind](builder, *inputs, **attributes)
    return [outputs] if isinstance(outputs, Value) else outputs
