"""Emitting a formula's expression as LLVM instructions on one vector of elements."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from ..trace import Expression, Node
from .instructions import ALLOW_FMA, BIT, DOUBLE, FLOAT, call_external, mangle_type, splat

_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_LOGIC = {"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor", "invert": "not_"}
_ORDERED_COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
}
_LLVM_NAMES = {"absolute": "fabs", "power": "pow"}
_LIBM_FUNCTIONS = ("expm1", "log1p", "tanh")
_BIT_FIELD_OPERATIONS = ("exp2_integer", "exponent", "mantissa")


class ExpressionEmitter:
    """Emits the uniform nodes once, in the constructor, and the others in each `emit_results`."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        expression: Expression,
        dtype: np.dtype,
        lanes: int,
        numbers: Sequence[ir.Value],
    ) -> None:
        self.builder = builder
        self.expression = expression
        self.lanes = lanes
        self.float_info = np.finfo(dtype)
        self.vector_type = ir.VectorType(FLOAT if dtype == np.float32 else DOUBLE, lanes)
        self.integer_vector_type = ir.VectorType(ir.IntType(self.float_info.bits), lanes)
        self.values: dict[int, ir.Value] = {}  # by node index
        for index, node in enumerate(expression.nodes):
            if node.op == "number":
                self.values[index] = numbers[node.value]
            elif node.op == "constant":
                self.values[index] = BIT(int(node.value)) if node.boolean else DOUBLE(node.value)
            elif node.uniform:
                self.values[index] = self._emit_node(node, DOUBLE)

    def emit_results(self, arrays: Sequence[ir.Value]) -> list[ir.Value]:
        """Compute one vector of each result from one vector of each array operand."""
        for index, node in enumerate(self.expression.nodes):
            if node.op == "array":
                self.values[index] = arrays[node.value]
            elif not node.uniform:
                self.values[index] = self._emit_node(node, self.vector_type)
        results = (index for index in self.expression.results if index is not None)
        return [self._get_as_float(index, self.vector_type) for index in results]

    def _broadcast_node(self, index: int, value_type: ir.Type) -> ir.Value:
        value = self.values[index]
        if value_type is DOUBLE or not self.expression.nodes[index].uniform:
            return value
        if value.type == DOUBLE:
            value = self.builder.fptrunc(value, value_type.element)
        return splat(self.builder, value, self.lanes)

    def _get_as_float(self, index: int, value_type: ir.Type) -> ir.Value:
        value = self._broadcast_node(index, value_type)
        if self.expression.nodes[index].boolean:
            return self.builder.uitofp(value, value_type)
        return value

    def _get_as_boolean(self, index: int, value_type: ir.Type) -> ir.Value:
        value = self._broadcast_node(index, value_type)
        if self.expression.nodes[index].boolean:
            return value
        return self.builder.fcmp_unordered("!=", value, value_type(None))

    def _emit_node(self, node: Node, value_type: ir.Type) -> ir.Value:
        builder = self.builder
        op = node.op
        if op in _LOGIC:
            conditions = (self._get_as_boolean(index, value_type) for index in node.inputs)
            return getattr(builder, _LOGIC[op])(*conditions)
        if op == "where":
            choices = (self._get_as_float(index, value_type) for index in node.inputs[1:])
            return builder.select(self._get_as_boolean(node.inputs[0], value_type), *choices)
        inputs = [self._get_as_float(index, value_type) for index in node.inputs]
        if op in _ARITHMETIC:
            return getattr(builder, _ARITHMETIC[op])(*inputs, flags=ALLOW_FMA)
        if op in _ORDERED_COMPARISONS:
            return builder.fcmp_ordered(_ORDERED_COMPARISONS[op], *inputs)
        if op == "not_equal":
            return builder.fcmp_unordered("!=", *inputs)
        if op == "negative":
            return builder.fneg(*inputs)
        if op in _BIT_FIELD_OPERATIONS:
            return self._emit_bit_field_operation(op, *inputs)
        if op in _LIBM_FUNCTIONS:
            return call_external(builder, op, value_type, inputs)
        name = f"llvm.{_LLVM_NAMES.get(op, op)}.{mangle_type(value_type)}"
        return call_external(builder, name, value_type, inputs)

    def _emit_bit_field_operation(self, op: str, x: ir.Value) -> ir.Value:
        """2^x for an integer x, or a field of a positive x = mantissa * 2^exponent."""
        builder = self.builder
        mantissa_bits = self.float_info.nmant
        exponent_bias = self.float_info.maxexp - 1

        def to_bits(value: ir.Value) -> ir.Value:
            return builder.bitcast(value, self.integer_vector_type)

        def from_bits(value: ir.Value) -> ir.Value:
            return builder.bitcast(value, self.vector_type)

        def float_constant(value: float) -> ir.Value:
            return self.vector_type([value] * self.lanes)

        # Adding an integer to 2^mantissa_bits puts it in the low bits of the mantissa.
        magic_number = float_constant(2.0**mantissa_bits + exponent_bias)
        shift = self.integer_vector_type([mantissa_bits] * self.lanes)
        if op == "exp2_integer":
            return from_bits(builder.shl(to_bits(builder.fadd(x, magic_number)), shift))
        if op == "exponent":
            biased_exponent = builder.lshr(to_bits(x), shift)
            field = builder.or_(biased_exponent, to_bits(float_constant(2.0**mantissa_bits)))
            return builder.fsub(from_bits(field), magic_number)
        mantissa_mask = self.integer_vector_type([2**mantissa_bits - 1] * self.lanes)
        fraction = builder.and_(to_bits(x), mantissa_mask)
        return from_bits(builder.or_(fraction, to_bits(float_constant(1.0))))
