"""The converter for an AutoModule: one or a few nodes for each step of its expression graph."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optim.runtime import Shape

from ...autodiff import AutoModule, operations
from ...autodiff.dependencies import Dependencies
from ...autodiff.operations import Step
from ...core.call import Call
from ...trees import iter_leaves, map_arrays
from .graph import END, Graph, Tensor, TensorTree, get_example
from .registry import register

_BATCH_DEPENDENCE = "its computation depends on the batch size or another free axis"

_NODE_TYPES = {
    "absolute": "Abs",
    "add": "Add",
    "arctan": "Atan",
    "ceil": "Ceil",
    "cos": "Cos",
    "divide": "Div",
    "equal": "Equal",
    "exp": "Exp",
    "floor": "Floor",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "log": "Log",
    "logical_and": "And",
    "logical_not": "Not",
    "logical_or": "Or",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "power": "Pow",
    "rint": "Round",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "subtract": "Sub",
    "tanh": "Tanh",
    "where": "Where",
}
_COMPOSITES: dict[str, Callable[..., str]] = {
    "expm1": lambda op, x: op("Sub", op("Exp", x), 1.0),
    "log1p": lambda op, x: op("Log", op("Add", x, 1.0)),
    "not_equal": lambda op, a, b: op("Not", op("Equal", a, b)),
}


@register(AutoModule)
def _convert_auto_module(graph: Graph, module: AutoModule, x: TensorTree) -> TensorTree:
    Dependencies(module, "computeOutput").reject_generators()
    return _ExpressionConverter(graph, module, x).convert_steps()


def _describe_step(step: Step) -> object:
    """All of a step but the shapes, which may depend on the batch size."""
    attributes = {} if step.operation is None else vars(step.operation)
    options = {name: value for name, value in attributes.items() if name != "shape"}
    module_id = id(step.state.module) if isinstance(step.state, Call) else None
    return type(step.operation), options, module_id, step.inputs, step.outputs


class _ExpressionConverter:
    """Evaluates the module at each example batch size, to tell which sizes depend on that."""

    def __init__(self, graph: Graph, module: AutoModule, x: TensorTree) -> None:
        self.graph = graph
        self._inputs: list[Tensor] = list(iter_leaves(x))
        example_indices = range(len(self._inputs[0].examples))
        self._passes = [module._evaluate_graph(get_example(x, i)) for i in example_indices]
        self._evaluation = self._passes[0].evaluation
        first, *others = (list(map(_describe_step, p.evaluation.steps)) for p in self._passes)
        if any(other != first for other in others):
            raise NotImplementedError(_BATCH_DEPENDENCE)
        self._tensors = dict(zip(self._evaluation.inputs, self._inputs, strict=True))

    def convert_steps(self) -> TensorTree:
        for operation, inputs, outputs, state in self._evaluation.steps:
            if isinstance(state, Call):
                output = self.graph.convert(state.module, self._get_tree(inputs, state.argument))
                self._tensors.update(zip(outputs, iter_leaves(output), strict=True))
            else:
                operands = [self.graph.cast(self._get_tensor(i), np.float32) for i in inputs]
                examples = self._get_examples(outputs[0])
                name = _convert_operation(operation, self, operands, examples)
                self._tensors[outputs[0]] = Tensor.create(name, *examples)
        return self._get_tree(self._evaluation.outputs, self._passes[0].output)

    def _get_examples(self, index: int) -> list[np.ndarray]:
        return [np.asarray(forward.graph.values[index]) for forward in self._passes]

    def _get_tree(self, indices: Sequence[int], structure: object) -> Any:
        remaining = iter(indices)
        return map_arrays(lambda _: self._get_tensor(next(remaining)), structure)

    def _get_tensor(self, index: int) -> Tensor:
        if index not in self._tensors:
            examples = self._get_examples(index)
            self._tensors[index] = Tensor.create(self._convert_constant(examples), *examples)
        return self._tensors[index]

    def _convert_constant(self, examples: Sequence[np.ndarray]) -> str:
        """An initializer, or the nodes that repeat or count it to the batch size."""
        op = self.graph.op
        first = examples[0]
        if all(np.array_equal(first, other, equal_nan=True) for other in examples[1:]):
            return self.graph.add_constant(first)
        sizes = zip(*(example.shape for example in examples), strict=True)
        row = first[(*(slice(None if len(set(s)) == 1 else 1) for s in sizes), ...)]
        if all((example == row).all() for example in examples):
            return op("Expand", row, self.convert_shape([x.shape for x in examples]))
        step = float(first.flat[min(1, first.size - 1)])
        if not all(np.array_equal(x.ravel(), step * np.arange(x.size)) for x in examples):
            raise NotImplementedError(_BATCH_DEPENDENCE)
        shape = self.convert_shape([example.shape for example in examples])
        counts = op("Range", np.array(0), op("ReduceProd", shape, keepdims=0), np.array(1))
        floats = op("Cast", counts, to=self.graph.get_element_type(np.float32))
        return op("Reshape", op("Mul", floats, step), shape)

    def convert_shape(self, shapes: Sequence[Shape]) -> object:
        """A shape whose sizes are constant, or proportional to a product of free axes."""
        if len(set(shapes)) == 1:
            return list(shapes[0])
        return self.graph.op("Concat", *map(self._convert_size, np.transpose(shapes)), axis=0)

    def _convert_size(self, sizes: np.ndarray) -> object:
        """A vector of one element, whose value in each example is the entry of `sizes`."""
        if (sizes == sizes[0]).all():
            return [int(sizes[0])]
        op = self.graph.op
        for source in self._inputs:
            free_axes = [axis for axis, size in enumerate(source.shape) if size == -1]
            for axis_count in range(1, len(free_axes) + 1):
                for axes in map(list, itertools.combinations(free_axes, axis_count)):
                    counts = np.array([np.take(x.shape, axes).prod() for x in source.examples])
                    if (sizes * counts[0] == counts * sizes[0]).all():
                        count = op("ReduceProd", op("Gather", op("Shape", source), axes))
                        return op("Div", op("Mul", count, [int(sizes[0])]), [int(counts[0])])
        raise NotImplementedError(_BATCH_DEPENDENCE)


def _convert_program(graph: Graph, operation: operations.Elementwise, x: Sequence[Tensor]) -> str:
    names: list[str] = []
    for operator, inputs, value in operation.program:
        operands = [names[index] for index in inputs]
        if operator == "operand":
            names.append(x[int(value)])
        elif operator == "constant":
            names.append(graph.add_constant(value))
        elif operator in _COMPOSITES:
            names.append(_COMPOSITES[operator](graph.op, *operands))
        else:
            names.append(graph.op(_NODE_TYPES[operator], *operands))
    axes = operation.summed_axes
    return graph.op("ReduceSum", names[-1], axes) if axes else names[-1]


def _convert_slices(graph: Graph, operation: operations.Slice, x: str) -> str:
    for axis, entry in reversed(list(enumerate(operation.selection))):
        if isinstance(entry, int):
            x = graph.op("Gather", x, np.array(entry), axis=axis)
        elif entry != slice(None):
            step = entry.step or 1
            default_start, default_stop = (0, END) if step > 0 else (-1, -END)
            start = default_start if entry.start is None else entry.start
            stop = default_stop if entry.stop is None else entry.stop
            x = graph.op("Slice", x, [start], [stop], [axis], [step])
    return x


def _convert_operation(
    operation: object,
    converter: _ExpressionConverter,
    x: Sequence[Tensor],
    examples: Sequence[np.ndarray],
) -> str:
    graph = converter.graph
    convert_shape = functools.partial(converter.convert_shape, [y.shape for y in examples])
    match operation:
        case operations.Elementwise():
            return _convert_program(graph, operation, x)
        case operations.Maximum(axes=axes):
            return graph.op("ReduceMax", x[0], axes=axes)
        case operations.Reshape():
            is_unchanged = [y.shape for y in examples] == [y.shape for y in x[0].examples]
            return x[0] if is_unchanged else graph.op("Reshape", x[0], convert_shape(), allowzero=1)
        case operations.Transpose(axes=axes):
            return x[0] if list(axes) == sorted(axes) else graph.op("Transpose", x[0], perm=axes)
        case operations.Broadcast():
            return graph.op("Expand", x[0], convert_shape())
        case operations.Slice():
            return _convert_slices(graph, operation, x[0])
        case operations.Concatenate(axis=axis):
            return graph.op("Concat", *x, axis=axis)
        case operations.MatrixProduct():
            return graph.op("MatMul", *x)
        case operations.TakeRows():
            return graph.op("Gather", x[0], graph.cast(x[1], np.int64))
    raise NotImplementedError(f"it uses the operation {type(operation).__name__}")
