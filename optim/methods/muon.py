"""Muon for weight matrices, with AdamW for the other parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ..formulas import update_formula, vector_formula
from ..freezing import merge_trainable
from ..problem import Feval, evaluate_objective, get_state_vector
from ..runtime import Array, Shape, namespace
from ..runtime.registry import WeightMatrix, get_weight_matrices
from ..tables import BelowOne, Flag, NonNegative, PositiveInt, Table, create_choice_validator
from ..validation import require_count
from .first_order import (
    FLUSH_THRESHOLDS,
    FirstOrderSchema,
    StepOptions,
    StepResult,
    add_decay,
    apply_step,
    update_average,
)

_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_MIN_NORM = 1e-7


def _require_shapes(name: str, value: object) -> tuple[Shape, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"{name} must be a list such as [(20, 10), (20,)], got {value!r:.40}")
    return tuple(
        tuple(require_count(f"{name}[{index}]", size) for size in np.atleast_1d(shape).tolist())
        for index, shape in enumerate(value)
    )


@dataclass(frozen=True)
class Options(StepOptions):
    momentum: BelowOne = 0.95
    nesterov: Flag = True
    nsSteps: PositiveInt = 5
    scaling: Annotated[str, create_choice_validator("original", "matchAdamW")] = "original"
    shapes: Annotated[tuple[Shape, ...] | None, _require_shapes] = None
    adamScale: NonNegative = 1.0
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.999
    epsilon: NonNegative = 1e-8


_SCHEMA = FirstOrderSchema("muon", Options, "t", "m", "v")
_METHOD = _SCHEMA.method


def muon(
    feval: Feval, x: Array, config: Table | None = None, state: Table | None = None
) -> StepResult:
    """One Muon step (Jordan et al., 2024) for each weight matrix, and an AdamW step for the rest.

        m <- momentum * m + (1 - momentum) * g
        u  = orthogonalize(momentum * m + (1 - momentum) * g)     (of m without nesterov)
        x <- x - learningRate * (scale * u + weightDecay * x)

    `orthogonalize` is `nsSteps` Newton-Schulz iterations, which move the singular values near 1.
    `scale` is sqrt(max(1, rows / columns)), or 0.2 * sqrt(max(rows, columns)) with the `scaling`
    "matchAdamW". For the other elements, scale * u is `adamScale` times the direction of `adamw`.

    A model's flat vector knows its matrices. For another vector, `shapes` lists the shapes of the
    consecutive arrays in it. One with two or more axes is a matrix of shape[0] rows.

    Updates x in place, and returns x and [the loss before the step].
    """
    options, state, step, operands = _SCHEMA.begin_step(x, config, state)
    matrices = _find_matrices(x, options.shapes)
    loss, gradient = evaluate_objective(_METHOD, feval, x)
    if (rates := operands[1]) is not None:  # a frozen element must not affect its matrix's update
        gradient = merge_trainable(gradient, 0.0, rates)
    gradient = gradient.reshape(-1)
    mean = get_state_vector(_METHOD, state, "m", x).reshape(-1)
    mean_square = get_state_vector(_METHOD, state, "v", x).reshape(-1)
    direction = namespace(x).empty_like(gradient)
    threshold = FLUSH_THRESHOLDS[x.itemsize]

    variance_correction = math.sqrt(1 - options.beta2 ** (step + 1))
    correction = options.adamScale * variance_correction / (1 - options.beta1 ** (step + 1))
    constants = options.beta1, options.beta2, options.epsilon * variance_correction, correction
    for span in _find_gaps(matrices, x.size):
        outputs = direction[span], mean[span], mean_square[span]
        _compute_adam_direction(gradient[span], *outputs[1:], *constants, threshold, out=outputs)

    for offset, rows, columns in matrices:
        span = slice(offset, offset + rows * columns)
        update = direction[span]
        momentum_operands = mean[span], options.momentum, options.nesterov, threshold
        _compute_momentum(gradient[span], *momentum_operands, out=(update, mean[span]))
        if options.scaling == "original":
            scale = math.sqrt(max(1, rows / columns))
        else:
            scale = 0.2 * math.sqrt(max(rows, columns))
        update = update.reshape(rows, columns)
        namespace(x).multiply(_orthogonalize_matrix(update, options.nsSteps), scale, out=update)

    _apply_update(x, direction.reshape(x.shape), *operands, out=x)
    state["t"] = step + 1
    return x, [loss]


def _find_matrices(x: Array, shapes: Sequence[Shape] | None) -> Sequence[WeightMatrix]:
    if shapes is None:
        if (registered := get_weight_matrices(x)) is not None:
            return registered
        if x.ndim < 2:
            raise ValueError(
                f"{_METHOD}: x is not the vector that a model's getParameters() returned, so its "
                'matrices are unknown; list its arrays in config, as in "shapes": [(20, 10), (20,)]'
            )
        shapes = [x.shape]
    matrices = []
    offset = 0
    for shape in shapes:
        size = math.prod(shape)
        if len(shape) > 1 and size:
            matrices.append(WeightMatrix(offset, shape[0], size // shape[0]))
        offset += size
    if offset != x.size:
        raise ValueError(f"{_METHOD}: shapes has {offset} elements in total, but x has {x.size}")
    return matrices


def _find_gaps(matrices: Sequence[WeightMatrix], size: int) -> list[slice]:
    """The ranges of a vector of `size` elements that belong to no matrix."""
    starts = [0, *(offset + rows * columns for offset, rows, columns in matrices)]
    stops = [*(matrix.offset for matrix in matrices), size]
    return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


def _orthogonalize_matrix(matrix: Array, step_count: int) -> Array:
    if matrix.shape[0] > matrix.shape[1]:  # the transpose has the smaller Gram matrix
        return _orthogonalize_matrix(matrix.T, step_count).T
    xp = namespace(matrix)
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / xp.maximum(xp.linalg.norm(matrix), _MIN_NORM)
    diagonal = xp.arange(len(matrix))
    for _ in range(step_count):
        gram = matrix @ matrix.T
        polynomial = quintic * (gram @ gram.T) + cubic * gram
        polynomial[diagonal, diagonal] += linear
        matrix = polynomial @ matrix
    return matrix


@vector_formula
def _compute_momentum(
    gradient: Array, mean: Array, momentum: float, nesterov: bool, threshold: float
) -> tuple[Array, Array]:
    mean = update_average(mean, gradient, momentum, threshold)
    return (momentum * mean + (1 - momentum) * gradient if nesterov else mean), mean


@vector_formula
def _compute_adam_direction(
    gradient: Array,
    mean: Array,
    mean_square: Array,
    beta1: float,
    beta2: float,
    epsilon: float,
    correction: float,
    threshold: float,
) -> tuple[Array, Array, Array]:
    mean = update_average(mean, gradient, beta1, threshold)
    mean_square = update_average(mean_square, gradient * gradient, beta2, threshold)
    return correction * mean / (np.sqrt(mean_square) + epsilon), mean, mean_square


@update_formula
def _apply_update(
    x: Array,
    direction: Array,
    rate: float,
    rates: Array | None,
    decay: float | None,
    decay_factors: Array | None,
    l1: bool,
) -> Array:
    return apply_step(x, add_decay(direction, x, decay, decay_factors, l1), rate, rates)
