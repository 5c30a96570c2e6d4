"""An expression graph, which is evaluated while it is built, since children determine shapes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from optim.runtime import Array, Shape, is_array, to_host
from optim.runtime.arrays import SymbolicArray, SymbolicScalar

from .. import kernels
from ..core.arrays import as_array
from ..core.axes import NO_ROLES, AxisRoles, get_array_roles, set_array_roles
from ..core.call import Call
from ..core.module import Module
from ..kernels.memory import get_allocation_id
from ..trees import iter_leaves, map_arrays
from .formulas import BOOLEAN_OPERATORS, LOGICAL_OPERATORS, Instruction, Program
from .operations import Elementwise, Operation, Step
from .symbol import Symbol

# Beyond these, a run is split: compile time and register pressure grow with a formula's size.
MAX_FUSED_OPERATIONS = 96
MAX_FUSED_ARRAYS = 8

# The exponents that formulas expand into products. Other numbers are run-time operands, so that
# a new value compiles no new kernel.
_CONSTANT_EXPONENTS = frozenset({-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4})
_CHEAP_OPERATORS = BOOLEAN_OPERATORS | {"add", "subtract", "multiply", "negative", "where"}


class ExpressionGraph:
    """The values and steps of one forward pass, in the dtype and on the device of `like`."""

    def __init__(self, like: Array, checks_batch_axis: bool = False) -> None:
        self.like = like
        self.dtype = like.dtype
        self.checks_batch_axis = checks_batch_axis
        self.values: list[Array | float] = []
        self.steps: list[Step] = []
        self.parameter_allocation_ids: set[int] = set()

    # Values

    def _store_value(self, value: Array | float) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def add_array(self, array: Array, roles: AxisRoles = NO_ROLES) -> Symbol:
        """A symbol that reads `array` in place, at each replay."""
        symbol = Symbol(self, array.shape, roles, array.dtype.kind == "b")
        symbol.array = array
        symbol.value_index = self._store_value(array)
        return symbol

    def add_arrays(self, tree: object) -> Any:
        """The symbols for a tree of arrays, with the axis roles of the current pass."""
        return map_arrays(lambda array: self.add_array(array, get_array_roles(array)), tree)

    def to_symbol(self, value: object) -> Symbol:
        """`value` itself, or a constant for a number or an array that is not an attribute."""
        if isinstance(value, Symbol):
            if value.graph is not self:
                raise ValueError(f"got {value!r}, which belongs to another call")
            return value
        if isinstance(value, SymbolicScalar):
            return self.add_array(kernels.fill(kernels.empty((), self.like), value))  # type: ignore[arg-type]
        if is_array(value) and not isinstance(value, SymbolicArray):
            if get_allocation_id(value) in self.parameter_allocation_ids:
                raise TypeError(
                    f"a parameter of shape {value.shape} was not read through self, so it would "
                    "get no gradient; keep parameters in attributes, lists or dicts of self"
                )
            value = to_host(value)
        array = as_array(np.asarray(value))
        symbol = self.add_array(kernels.constant(array, self.like))
        symbol.is_boolean = array.dtype.kind == "b"
        return symbol

    def evaluate_symbol(self, symbol: Symbol, keeps_integers: bool = False) -> Array:
        """The array of `symbol`, which is computed now if it was deferred."""
        if symbol.array is None:
            result = self.evaluate_run(symbol)
            symbol.array = result.array
            symbol.value_index = result.value_index
            symbol.operands = ()
        assert symbol.array is not None
        if not (keeps_integers and symbol.array.dtype.kind != "f"):
            return self._convert_value(symbol.value_index)
        return symbol.array

    def _convert_value(self, index: int) -> Any:
        value = self.values[index]
        if not isinstance(value, float):
            value = self.values[index] = kernels.convert_like(value, self.like)
        return value

    def evaluate_tree(self, tree: object) -> tuple[Any, tuple[int, ...]]:
        """The arrays of a tree of symbols, with their axis roles, and their value indices."""
        symbols = map_arrays(self.to_symbol, tree)

        def evaluate_leaf(symbol: Symbol) -> Array:
            array = self.evaluate_symbol(symbol, keeps_integers=True)
            set_array_roles(array, symbol.roles)
            return array

        arrays = map_arrays(evaluate_leaf, symbols)
        return arrays, tuple(symbol.value_index for symbol in iter_leaves(symbols))

    # Steps

    def _add_step(self, operation: Operation, inputs: Sequence[int], roles: AxisRoles) -> Symbol:
        output, state = operation.forward(*map(self._convert_value, inputs))
        symbol = self.add_array(output, roles)
        self.steps.append(Step(operation, tuple(inputs), (symbol.value_index,), state))
        return symbol

    def apply_operation(
        self, operation: Operation, inputs: Sequence[Symbol], roles: AxisRoles = NO_ROLES
    ) -> Symbol:
        for symbol in inputs:
            self.evaluate_symbol(symbol)
        result = self._add_step(operation, [symbol.value_index for symbol in inputs], roles)
        result.is_boolean = operation.selects_elements and inputs[0].is_boolean
        return result

    def call_module(self, module: Module, error_prefix: str, input: object) -> Any:
        arrays, input_indices = self.evaluate_tree(input)
        call = Call(module, arrays, error_prefix)
        output = self.add_arrays(call.output)
        output_indices = tuple(symbol.value_index for symbol in iter_leaves(output))
        self.steps.append(Step(None, input_indices, output_indices, call))
        return output

    # Elementwise operations

    def apply_elementwise(self, operator: str, *arguments: object) -> Symbol:
        """A deferred symbol, which joins the runs of its operands."""
        operands = tuple(
            float(value) if isinstance(value, int | float | np.number) else self.to_symbol(value)
            for value in arguments
        )
        symbols = [operand for operand in operands if isinstance(operand, Symbol)]
        shapes = [symbol.shape for symbol in symbols]
        shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
        is_boolean = operator in BOOLEAN_OPERATORS or (
            operator == "where" and all(getattr(x, "is_boolean", False) for x in operands[1:])
        )
        result = Symbol(self, shape, self.merge_roles(symbols, len(shape)), is_boolean)
        result.operator = operator
        result.operands = operands
        for symbol in symbols:
            # Such as exp(weight), which would be computed again for each sample.
            if symbol.size < result.size and any(
                node.array is None and node.operator not in _CHEAP_OPERATORS
                for node in _collect_run(symbol)
            ):
                self.evaluate_symbol(symbol)
        run = _collect_run(result)
        array_count = sum(node.array is not None for node in run)
        if array_count > MAX_FUSED_ARRAYS or len(run) - array_count > MAX_FUSED_OPERATIONS:
            for symbol in symbols:
                self.evaluate_symbol(symbol)
        return result

    def evaluate_run(self, root: Symbol, summed_axes: Shape = ()) -> Symbol:
        """Compute `root`, or its sum, with one formula."""
        builder = _ProgramBuilder()
        program = builder.build_program(root)
        inputs = [
            x.value_index if isinstance(x, Symbol) else self._store_value(x)
            for x in builder.operands
        ]
        return self._add_step(Elementwise(program, root.shape, summed_axes), inputs, root.roles)

    # Axis roles

    def merge_roles(self, symbols: Iterable[Symbol], rank: int) -> AxisRoles:
        """The roles of a result of `rank` axes that `symbols` broadcast to."""
        merged = NO_ROLES
        for symbol in symbols:
            if symbol.roles == NO_ROLES:
                continue
            offset = rank - symbol.ndim
            roles = symbol.roles.map_axes(offset.__add__)
            class_axis = roles.class_axis if merged.class_axis is None else merged.class_axis
            if merged.batch_axis is None and roles.batch_size is not None:
                merged = roles
            elif roles.batch_axis not in (None, merged.batch_axis):
                self.reject_mixing("broadcasting", roles)
            merged = merged.with_class_axis(class_axis)
        return merged

    def reject_mixing(self, description: str, roles: AxisRoles) -> None:
        """Raise ValueError for an operation that combines the samples of a batch."""
        if self.checks_batch_axis:
            raise ValueError(
                f"{description} along axis {roles.batch_axis} would mix the {roles.batch_size} "
                "samples of the batch, so the result would differ from that of each sample alone; "
                "count axes from the end, or set mixesSamples = True in the class"
            )

    def reject_batch_axis(self, description: str, symbol: Symbol, axes: Sequence[int]) -> None:
        if symbol.roles.batch_axis in axes:
            self.reject_mixing(description, symbol.roles)


def _collect_run(root: Symbol) -> list[Symbol]:
    """The deferred symbols that `root` depends on and their operands, in topological order."""
    return list(_extend_run({}, root).values())


def _extend_run(run: dict[int, Symbol], symbol: Symbol) -> dict[int, Symbol]:
    # Not a nested function, whose reference cycle would keep the arrays until a collection.
    for operand in symbol.operands:
        if isinstance(operand, Symbol) and id(operand) not in run:
            _extend_run(run, operand)
    run[id(symbol)] = symbol
    return run


class _ProgramBuilder:
    """Translates a run into a program, with explicit conversions between booleans and floats."""

    def __init__(self) -> None:
        self.operands: list[Symbol | float] = []
        self._instructions: list[Instruction] = []
        self._indices: dict[int, int] = {}  # by the id of a symbol

    def build_program(self, root: Symbol) -> Program:
        for symbol in _collect_run(root):
            is_operand = symbol.array is not None
            index = self._add_operand(symbol) if is_operand else self._add_operation(symbol)
            self._indices[id(symbol)] = index
        self._convert_type(self._indices[id(root)], to_boolean=False)
        return tuple(self._instructions)

    def _add_instruction(self, operator: str, *inputs: int, value: float = 0) -> int:
        self._instructions.append(Instruction(operator, inputs, value))
        return len(self._instructions) - 1

    def _add_constant(self, value: float) -> int:
        return self._add_instruction("constant", value=value)

    def _add_operand(self, operand: Symbol | float) -> int:
        self.operands.append(operand)
        return self._add_instruction("operand", value=len(self.operands) - 1)

    def _add_operation(self, symbol: Symbol) -> int:
        operator = symbol.operator
        inputs = []
        for position, operand in enumerate(symbol.operands):
            if isinstance(operand, Symbol):
                index = self._indices[id(operand)]
            elif (operator, position) == ("power", 1) and operand in _CONSTANT_EXPONENTS:
                index = self._add_constant(operand)
            else:
                index = self._add_operand(operand)
            is_condition = operator in LOGICAL_OPERATORS or (operator, position) == ("where", 0)
            inputs.append(self._convert_type(index, is_condition))
        return self._add_instruction(operator, *inputs)

    def _convert_type(self, index: int, to_boolean: bool) -> int:
        if (self._instructions[index].operator in BOOLEAN_OPERATORS) == to_boolean:
            return index
        zero = self._add_constant(0.0)
        if to_boolean:
            return self._add_instruction("not_equal", index, zero)
        return self._add_instruction("where", index, self._add_constant(1.0), zero)
