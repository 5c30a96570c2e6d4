"""Builds the nodes of a gModule from operations on symbolic values."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from optim.runtime import Array

from ...core.module import Module, get_gradient_name
from ...core.node import Node, NodeTree
from ...layers.shape.shape_of import ShapeOf
from .modules import OnnxInput, OnnxOperator, OnnxParameter
from .operators import OPERATORS
from .operators.views import get_element_type
from .program import ARRAY, INPUT, INPUT_SHAPE, LITERAL, Step, evaluate_operator

MAX_LITERAL_SIZE = 32  # also the largest operand of a constant that is folded while loading
MAX_PROGRAM_LENGTH = 2000
END = 2**63 - 1  # a Slice that stops here runs to the end of its axis

type Operand = Value | float | Sequence[int] | None


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor of the graph.

    - A constant has `array`. A parameter also has `gradient`.
    - A host value is the result of `step` for `inputs`, which are constants and host values. The
      shape of a device value is a host value whose `shape_node` is a ShapeOf.
    - A device value has `node`. Other values get one when a layer needs them as its input.
    """

    dtype: np.dtype
    rank: int | None = None
    name: str | None = None
    array: Any = None
    gradient: Any = None
    step: Step | None = None
    inputs: Sequence[Value | None] = ()
    shape_node: Node | None = None
    node: Node | None = None
    shape: Value | None = None  # the result of `get_shape`

    @property
    def is_parameter(self) -> bool:
        return self.gradient is not None

    @property
    def is_constant(self) -> bool:
        return self.array is not None and not self.is_parameter

    @property
    def is_on_host(self) -> bool:
        return self.is_constant or self.step is not None


def create_constant(values: object, dtype: np.dtype | str | None = None) -> Value:
    array = np.asarray(values, dtype)
    return Value(array.dtype, array.ndim, array=array)


class GraphBuilder:
    def __init__(self) -> None:
        self.input_nodes: list[Node] = []
        self.layer_nodes: list[Node] = []
        """The nodes of the built-in layers, in the order of their creation."""
        self.is_training = False
        """Whether a node of the file is in training mode."""
        self._inputs: list[Value] = []

    def add_input(self, name: str, dtype: np.dtype, rank: int | None) -> Value:
        self.input_nodes.append(node := Node(OnnxInput(rank)).annotate(name))
        self._inputs.append(value := Value(dtype, rank, node=node))
        return value

    def _get_placeholder_node(self) -> Node | None:
        """The source of a node that depends on no input. It conveys the device."""
        return self.get_shape(self._inputs[0]).shape_node

    def get_node(self, value: Value) -> Node:
        """The node that outputs `value` on the device."""
        if value.node is None and value.is_parameter:
            module = OnnxParameter(value.array, value.gradient)
            value.node = Node(module, self._get_placeholder_node()).annotate(value.name or "")
        elif value.node is None:
            value.node = self.add_identity(value)
        return value.node

    def add_identity(self, value: Value) -> Node:
        """A node that outputs `value` in its declared dtype, where that is an integer type."""
        return self._add_operator_node(Step("Identity", value.dtype.name), [value])

    def get_shape(self, value: Value) -> Value:
        if value.array is not None:
            return create_constant(value.array.shape, "int64")
        if value.shape is None and value.is_on_host:
            value.shape = self.apply("Shape", value)
        elif value.shape is None:
            node = Node(ShapeOf(), value.node)
            value.shape = Value(np.dtype("int64"), 1, step=Step(INPUT_SHAPE, "int64"))
            value.shape.shape_node = node
        return value.shape

    def get_size(self, value: Value, axis: int) -> Value:
        """The size of one axis, as a vector of one element."""
        return self.apply("Gather", self.get_shape(value), [axis])

    def get_rank(self, value: Value) -> Value:
        """The number of axes, as a scalar."""
        return self.apply("Squeeze", self.get_shape(self.get_shape(value)))

    def cast(self, value: Value, dtype: np.dtype) -> Value:
        if value.dtype == dtype:
            return value
        if dtype.kind == "b":
            return self.apply("Not", self.apply("Equal", value, 0))
        return self.apply("Cast", value, to=get_element_type(dtype))

    def apply_layer(self, layer: Module, *inputs: Value, **parameters: Value | None) -> Value:
        """Add a built-in layer that has the named `parameters` in place of its own."""
        for name, value in parameters.items():
            if value is not None and value.array.shape != getattr(layer, name).shape:
                raise ValueError(
                    f"expected a {name} of shape {getattr(layer, name).shape}, "
                    f"got {value.array.shape}"
                )
            setattr(layer, name, None if value is None else value.array)
            setattr(layer, get_gradient_name(name), None if value is None else value.gradient)
        dtype = next((value.dtype for value in parameters.values() if value), inputs[0].dtype)
        sources: list[NodeTree] = list(map(self.get_node, inputs))
        self.layer_nodes.append(node := Node(layer, sources if len(inputs) > 1 else sources[0]))
        return Value(dtype, node=node)

    def apply(self, kind: str, /, *operands: Operand, **attributes: object) -> Value:
        """Add one of the `OPERATORS`. A number takes the dtype of the values, a list int64."""
        operator = OPERATORS[kind](**attributes)
        dtypes = [operand.dtype for operand in operands if isinstance(operand, Value)]
        number_dtype = next((dtype for dtype in dtypes if dtype.kind != "b"), np.dtype("int64"))
        inputs: list[Value | None] = []
        for position, operand in enumerate(operands):
            is_host_input = position in operator.host_inputs
            if isinstance(operand, Value) and operand.is_parameter and is_host_input:
                operand = create_constant(operand.array.copy())
            elif isinstance(operand, Sequence):
                operand = create_constant(operand, "int64")
            elif isinstance(operand, int | float):
                operand = create_constant(operand, number_dtype)
            inputs.append(operand)
        present = [value for value in inputs if value is not None]
        dtype = operator.infer_dtype([value.dtype for value in present])
        step = Step(kind, dtype.name, tuple(attributes.items()))
        if not (operator.is_host_evaluable and all(value.is_on_host for value in present)):
            return Value(dtype, node=self._add_operator_node(step, inputs))
        is_small = all(v.is_constant and v.array.size <= MAX_LITERAL_SIZE for v in present)
        if is_small and kind not in ("Expand", "Pad", "Range", "Tile"):  # whose size is unbounded
            arrays = [None if value is None else value.array for value in inputs]
            return create_constant(evaluate_operator(operator, arrays, dtype.name))
        return Value(dtype, step=step, inputs=inputs)

    def _add_operator_node(self, step: Step, inputs: Sequence[Value | None]) -> Node:
        program = _ProgramWriter()
        indices: list[int | None] = []
        for value in inputs:
            if value is None:
                indices.append(None)
            elif value.is_on_host:
                indices.append(program.add_host_value(value))
            else:
                indices.append(program.add_source(INPUT, value.dtype, self.get_node(value)))
        program.steps.append(step._replace(inputs=tuple(indices)))
        sources = program.sources or [self._get_placeholder_node()]
        return Node(OnnxOperator(program.steps, program.constants), list(filter(None, sources)))


class _ProgramWriter:
    """Collects the steps that one operator depends on."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.constants: list[Array] = []
        self.sources: list[Node | None] = []
        self._indices: dict[Value, int] = {}

    def _add_step(self, step: Step) -> int:
        if len(self.steps) >= MAX_PROGRAM_LENGTH:
            raise ValueError(f"its operands take more than {MAX_PROGRAM_LENGTH} steps to compute")
        self.steps.append(step)
        return len(self.steps) - 1

    def add_source(self, kind: str, dtype: np.dtype, node: Node) -> int:
        self.sources.append(node)
        return self._add_step(Step(kind, dtype.name, (("index", len(self.sources) - 1),)))

    def _add_constant(self, array: Array) -> int:
        if array.size <= MAX_LITERAL_SIZE:
            attributes = ("shape", array.shape), ("values", tuple(array.ravel().tolist()))
            return self._add_step(Step(LITERAL, array.dtype.name, attributes))
        self.constants.append(array)
        return self._add_step(Step(ARRAY, array.dtype.name, (("index", len(self.constants) - 1),)))

    def add_host_value(self, root: Value) -> int:
        stack = [root]
        while stack:
            value = stack[-1]
            if pending := [x for x in value.inputs if x is not None and x not in self._indices]:
                stack += pending
                continue
            stack.pop()
            if value in self._indices:
                continue
            if value.step is None:
                index = self._add_constant(value.array)
            elif value.shape_node is not None:
                index = self.add_source(INPUT_SHAPE, value.dtype, value.shape_node)
            else:
                inputs = tuple(None if x is None else self._indices[x] for x in value.inputs)
                index = self._add_step(value.step._replace(inputs=inputs))
            self._indices[value] = index
        return self._indices[root]
