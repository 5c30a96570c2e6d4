"""The directional derivative of a formula, as another formula."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optim.runtime import Formula
from optim.runtime.trace import ARRAY, NUMBER, Expression, Traced, trace

# For each input of an operation, (tangent, result, *inputs) -> its term of the result's tangent.
# Comparisons, logic and rounding are absent: their derivative is zero.
_TANGENT_RULES: dict[str, tuple[Callable[..., Traced] | None, ...]] = {
    "add": (lambda t, y, a, b: t, lambda t, y, a, b: t),
    "subtract": (lambda t, y, a, b: t, lambda t, y, a, b: -t),
    "multiply": (lambda t, y, a, b: t * b, lambda t, y, a, b: a * t),
    "divide": (lambda t, y, a, b: t / b, lambda t, y, a, b: -t * y / b),
    "negative": (lambda t, y, a: -t,),
    "absolute": (lambda t, y, a: t * np.sign(a),),
    "sqrt": (lambda t, y, a: np.where(t == 0, 0, t / (2 * y)),),
    "copysign": (lambda t, y, a, b: t * np.sign(a) * np.copysign(1, b), None),
    "sin": (lambda t, y, a: t * np.cos(a),),
    "cos": (lambda t, y, a: -t * np.sin(a),),
    "exp": (lambda t, y, a: t * y,),
    "expm1": (lambda t, y, a: t * (y + 1),),
    "log": (lambda t, y, a: t / a,),
    "log1p": (lambda t, y, a: t / (1 + a),),
    "tanh": (lambda t, y, a: t * (1 - y * y),),
    "power": (
        lambda t, y, a, b: np.where((t == 0) | (b == 0), 0, t * b * np.power(a, b - 1)),
        lambda t, y, a, b: np.where(y == 0, 0, t * y * np.log(a)),
    ),
    "where": (
        None,
        lambda t, y, condition, a, b: np.where(condition, t, 0),
        lambda t, y, condition, a, b: np.where(condition, 0, t),
    ),
}


@dataclasses.dataclass(frozen=True)
class _TangentFunction:
    """`(*operands, *tangents) -> tangents of the results`, with a tangent per active operand.

    With `selects_maxima`, each result's maximum follows the tangents. It then returns the tangents
    at the elements that equal the maximum, and then indicators of those elements.
    """

    function: Callable[..., object]
    kinds: tuple[object, ...]
    active_indices: tuple[int, ...]
    selects_maxima: bool

    def __call__(self, *arguments: Traced) -> tuple[Traced, ...]:
        operand_count, tangent_count = len(self.kinds), len(self.active_indices)
        tangents = arguments[operand_count : operand_count + tangent_count]
        pairs = self._evaluate_results(
            arguments, dict(zip(self.active_indices, tangents, strict=True))
        )
        if not self.selects_maxima:
            return tuple(tangent for _, tangent in pairs)
        maxima = arguments[operand_count + tangent_count :]
        masks = [value == maximum for (value, _), maximum in zip(pairs, maxima, strict=True)]
        selected = [np.where(mask, t, 0) for mask, (_, t) in zip(masks, pairs, strict=True)]
        return (*selected, *masks)

    def _evaluate_results(
        self, operands: tuple[Traced, ...], operand_tangents: dict[int, Traced]
    ) -> list[tuple[Traced, Traced]]:
        expression = trace(self.function, self.kinds, {})
        positions = {
            op: [index for index, kind in enumerate(self.kinds) if kind is expected]
            for op, expected in (("array", ARRAY), ("number", NUMBER))
        }
        tracer = next(iter(operand_tangents.values())).tracer
        values: list[Traced] = []
        tangents: list[Traced | None] = []
        for node in expression.nodes:
            tangent = None
            if node.op in positions:
                position = positions[node.op][node.value]
                value, tangent = operands[position], operand_tangents.get(position)
            elif node.op == "constant":
                value = bool(node.value) if node.boolean else node.value
            else:
                inputs = [values[index] for index in node.inputs]
                value = tracer.apply_operation(node.op, *inputs)
                for rule, index in zip(_TANGENT_RULES.get(node.op, ()), node.inputs, strict=False):
                    if rule is not None and tangents[index] is not None:
                        term = rule(tangents[index], value, *inputs)
                        tangent = term if tangent is None else tangent + term
            values.append(value)
            tangents.append(tangent)
        return [
            (values[index], 0.0 if tangents[index] is None else tangents[index])
            for index in expression.results
            if index is not None
        ]


class TangentFormula(NamedTuple):
    formula: Formula
    used_arguments: tuple[bool, ...]
    """For each argument, False if it is an array that no result depends on."""


@functools.lru_cache(4096)
def create_tangent_formula(
    formula: Formula, kinds: tuple[object, ...], active_indices: tuple[int, ...], maximum_count: int
) -> TangentFormula:
    """The derivative of `formula`, for operands of `kinds` of which `active_indices` vary."""
    function = _TangentFunction(formula.function, kinds, active_indices, maximum_count > 0)
    all_kinds = kinds + (ARRAY,) * (len(active_indices) + maximum_count)
    used_arrays = _find_used_arrays(trace(function, all_kinds, {}))
    ordinals = np.cumsum([kind is ARRAY for kind in all_kinds]) - 1
    used = (k is not ARRAY or i in used_arrays for k, i in zip(all_kinds, ordinals, strict=True))
    return TangentFormula(Formula(function, f"tangent<{formula.name}>"), tuple(used))


def _find_used_arrays(expression: Expression) -> set[int]:
    live = set(expression.results)
    for index in reversed(range(len(expression.nodes))):
        if index in live:
            live.update(expression.nodes[index].inputs)
    nodes = (node for index, node in enumerate(expression.nodes) if index in live)
    return {node.value for node in nodes if node.op == "array"}
