"""Runs of elementwise operations as formulas, and their symbolic derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from optim.runtime import Formula
from optim.runtime.trace import COMPARISONS, Traced

LOGICAL_OPERATORS = frozenset({"logical_and", "logical_or", "logical_not"})
BOOLEAN_OPERATORS = COMPARISONS | LOGICAL_OPERATORS
STEP_OPERATORS = frozenset({"floor", "ceil", "rint", "sign"})
MAX_CACHED_FORMULAS = 1024
ARCTAN_TERM_COUNT = 11  # the series' error at tan(pi / 16) is below float64's rounding


class Instruction(NamedTuple):
    """A NumPy function of earlier instructions, or an "operand" or "constant" given by `value`."""

    operator: str
    inputs: tuple[int, ...] = ()
    value: float = 0


type Program = tuple[Instruction, ...]
"""Instructions in topological order. The last one is the result."""


def compute_arctan(x: Traced) -> Traced:
    """Formulas have no arctan: reduce to |t| <= 1, halve the angle twice, and sum the series."""
    is_large = abs(x) > 1
    t = np.where(is_large, -1 / x, x)
    for _ in range(2):
        t = t / (1 + np.sqrt(1 + t * t))
    series: Traced = 0.0
    for term in reversed(range(ARCTAN_TERM_COUNT)):
        series = 1 / (2 * term + 1) - t * t * series
    return 4 * t * series + np.where(is_large, np.sign(x) * (np.pi / 2), 0.0)


def _evaluate_program(program: Program, operands: Sequence[Traced]) -> list[Traced]:
    values: list[Traced] = []
    for operator, inputs, value in program:
        if operator == "operand":
            values.append(operands[int(value)])
        elif operator == "constant":
            values.append(value)
        else:
            function = compute_arctan if operator == "arctan" else getattr(np, operator)
            values.append(function(*(values[index] for index in inputs)))
    return values


def _differentiate_base(g: Traced, y: Traced, base: Traced, exponent: Traced) -> Traced:
    if isinstance(exponent, float):
        if exponent in (0, 1):
            return g * exponent
        return g * exponent * (y / base if exponent < 0 else base ** (exponent - 1))
    return np.where(exponent == 0, 0.0, g * exponent * base ** (exponent - 1))


def _select_larger(g: Traced, own: Traced, other: Traced) -> Traced:
    return np.where(own < other, 0.0, np.where(own == other, 0.5 * g, g))


type _Rule = Callable[..., Traced]
"""(the result's gradient, the result, *inputs) -> the gradient of one input."""

# These rules keep a zero gradient zero, whatever the inputs are.
_SELECTING_RULES: dict[str, tuple[_Rule | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "negative": (lambda g, y, x: -g,),
    "absolute": (lambda g, y, x: np.where(x == 0, 0.0, np.where(x < 0, -g, g)),),
    "maximum": (
        lambda g, y, a, b: _select_larger(g, a, b),
        lambda g, y, a, b: _select_larger(g, b, a),
    ),
    "minimum": (
        lambda g, y, a, b: _select_larger(g, b, a),
        lambda g, y, a, b: _select_larger(g, a, b),
    ),
    "where": (
        None,
        lambda g, y, condition, a, b: np.where(condition, g, 0.0),
        lambda g, y, condition, a, b: np.where(condition, 0.0, g),
    ),
}
_SCALING_RULES: dict[str, tuple[_Rule | None, ...]] = {
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    "power": (
        _differentiate_base,
        lambda g, y, base, exponent: np.where(base == 0, 0.0, g * y * np.log(base)),
    ),
    "sqrt": (lambda g, y, x: 0.5 * g / y,),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * np.exp(x),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sin": (lambda g, y, x: g * np.cos(x),),
    "cos": (lambda g, y, x: -g * np.sin(x),),
    "arctan": (lambda g, y, x: g / (1 + x * x),),
}
_RULES = _SELECTING_RULES | _SCALING_RULES

OPERATORS = frozenset(_RULES) | BOOLEAN_OPERATORS | STEP_OPERATORS


def _find_dependent_instructions(program: Program, positions: Sequence[int]) -> set[int]:
    """The instructions that have a derivative with respect to the operands at `positions`."""
    dependent: set[int] = set()
    for index, (operator, inputs, value) in enumerate(program):
        rules = zip(_RULES.get(operator, ()), inputs, strict=False)
        is_source = operator == "operand" and value in positions
        if is_source or any(rule and source in dependent for rule, source in rules):
            dependent.add(index)
    return dependent


@functools.lru_cache(MAX_CACHED_FORMULAS)
def is_differentiable(program: Program, position: int) -> bool:
    """Whether a gradient reaches the operand at `position`."""
    return len(program) - 1 in _find_dependent_instructions(program, [position])


@functools.lru_cache(MAX_CACHED_FORMULAS)
def get_output_formula(program: Program) -> Formula:
    """The formula of the program's operands."""
    return Formula(lambda *operands: _evaluate_program(program, operands)[-1], "expression")


@functools.lru_cache(MAX_CACHED_FORMULAS)
def get_gradient_formula(program: Program, positions: tuple[int, ...]) -> Formula:
    """From (*operands, the result's gradient) to the gradients of the operands at `positions`."""
    dependent = _find_dependent_instructions(program, positions)
    sources = [program.index(Instruction("operand", (), position)) for position in positions]

    def compute_gradients(*operands: Traced) -> Traced:
        values = _evaluate_program(program, operands)
        gradients = {len(program) - 1: operands[-1]}
        for index, (operator, inputs, _) in reversed(list(enumerate(program))):
            gradient = gradients.get(index)
            for rule, source in zip(_RULES.get(operator, ()), inputs, strict=False):
                if gradient is None or rule is None or source not in dependent:
                    continue
                term = rule(gradient, values[index], *(values[i] for i in inputs))
                if operator in _SCALING_RULES:
                    # 0 * inf must be 0 on the unselected side of a `where`. Testing only for a zero
                    # gradient would also discard its tangent in a Hessian product.
                    term = np.where((gradient == 0) & (term != term), 0.0, term)
                gradients[source] = gradients[source] + term if source in gradients else term
        results = tuple(gradients[source] for source in sources)
        return results if len(results) > 1 else results[0]

    return Formula(compute_gradients, "expression_gradient")
