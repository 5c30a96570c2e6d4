"""The CUDA C of a formula's expression. Node i is the variable `v{i}`."""

import math
from collections.abc import Callable

import numpy as np

from ..trace import Expression, Node

_OPERATORS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "greater": "{} > {}",
    "greater_equal": "{} >= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "bitwise_and": "(bool){} && (bool){}",
    "bitwise_or": "(bool){} || (bool){}",
    "bitwise_xor": "(bool){} != (bool){}",
    "invert": "!(bool){}",
    "store": "{}",  # rounds to T, as an array between two formulas would
    "where": "(bool){} ? {} : {}",
}
_C_FUNCTION_NAMES = {"absolute": "fabs", "power": "pow"}

# Each reduction's initial value and combining function. As in NumPy, a maximum propagates NaN.
REDUCTIONS = {"sum": (0.0, "combine_sum"), "max": (-math.inf, "combine_max")}
REDUCTION_DEFINITIONS = """
__device__ inline T combine_sum(T a, T b) { return a + b; }
__device__ inline T combine_max(T a, T b) { return b > a || b != b ? b : a; }
"""


def format_literal(value: float) -> str:
    if math.isfinite(value):
        return repr(value)
    return f"__longlong_as_double({np.float64(value).view(np.int64)}LL)"


def format_operation(
    node: Node, dtype: np.dtype, format_input: Callable[[int], str] = "v{}".format
) -> str:
    """The value of a node that is neither a load nor a reduction."""
    if node.op == "constant":
        return format_literal(node.value)
    if node.op == "number":
        return f"number{node.value}"
    inputs = [f"({'double' if node.uniform else 'T'}){format_input(i)}" for i in node.inputs]
    if node.op in _OPERATORS:
        return _OPERATORS[node.op].format(*inputs)
    suffix = "f" if dtype == np.float32 and not node.uniform else ""
    return f"{_C_FUNCTION_NAMES.get(node.op, node.op)}{suffix}({', '.join(inputs)})"


def get_c_type(node: Node) -> str:
    return "bool" if node.boolean else "double" if node.uniform else "T"


def format_statements(expression: Expression, dtype: np.dtype, uniform: bool) -> str:
    """Definitions of the uniform nodes, or of the others for the element `x{array}[k]`."""
    lines = []
    for index, node in enumerate(expression.nodes):
        if node.uniform == uniform:
            value = f"x{node.value}[k]" if node.op == "array" else format_operation(node, dtype)
            lines.append(f"const {get_c_type(node)} v{index} = {value};")
    return "\n".join(lines)


def format_unrolled_loop(count: str, statements: str) -> str:
    """A loop over `k`. Unrolling keeps the arrays that it indexes in registers."""
    return f"#pragma unroll\nfor (int k = 0; k < {count}; k++) {{\n{statements}\n}}"


def count_operand_arrays(expression: Expression) -> int:
    return sum(node.op == "array" for node in expression.nodes)


def get_result_nodes(expression: Expression) -> list[int]:
    return [result for result in expression.results if result is not None]


def format_fields(expression: Expression, integer_names: list[str]) -> str:
    """Pointers to the operand arrays and the results, the integers, and the scalar operands."""
    array_count = count_operand_arrays(expression) + len(get_result_nodes(expression))
    fields = [f"T* p{i};" for i in range(array_count)]
    fields += [f"long long {name};" for name in integer_names]
    fields += [f"double number{node.value};" for node in expression.nodes if node.op == "number"]
    return " ".join(fields)
