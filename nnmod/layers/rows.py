"""What Linear and related layers share: row-wise layers, row normalization, index validation."""

import numpy as np

from optim.runtime import Array, formula, namespace

from .. import kernels
from ..core.checks import expect_shape
from ..core.devices import copy_into
from ..core.joint import JointModule
from ..kernels.random import generator

FLOAT32_EXACT_LIMIT = 1 << 24  # float32 represents every integer below this


def as_rows(x: Array) -> Array:
    """(..., D) as (N, D)."""
    return x if x.ndim == 2 else kernels.reshape(x, (-1, x.shape[-1]))


class RowWise(JointModule):
    """The base of layers from (..., D) to (..., K). A subclass handles only (N, D) and (N, K)."""

    takes = "array"
    replayable = True

    def _get_input_size(self) -> int:
        raise NotImplementedError

    def _forward_rows(self, rows: Array) -> Array:
        raise NotImplementedError

    def _backward_rows(
        self, rows: Array, grad: Array, scale: float | None, needs_input_gradient: bool
    ) -> Array | None:
        """`backpropagate` for the input `rows` and the output gradient `grad`."""
        raise NotImplementedError

    def updateOutput(self, input: Array) -> Array:
        expect_shape(input, (..., self._get_input_size()))
        output = self._forward_rows(as_rows(input))
        self.output = kernels.reshape(output, (*input.shape[:-1], output.shape[1]))
        return self.output

    def backpropagate(
        self, input: Array, gradOutput: Array, scale: float | None, needed: bool
    ) -> Array | None:
        grad_rows = self._backward_rows(as_rows(input), as_rows(gradOutput), scale, needed)
        return None if grad_rows is None else kernels.reshape(grad_rows, input.shape)


def initialize_normal(array: Array, stdv: float) -> None:
    """Fill `array` with normal values of mean 0 and standard deviation `stdv`."""
    copy_into(array, generator.standard_normal(array.shape, array.dtype) * stdv)


def format_linear_details(input_size: int | str, output_size: int, bias: Array | None) -> str:
    return f"({input_size} -> {output_size})" + (" without bias" if bias is None else "")


def accumulate_bias_gradient(gradBias: Array | None, grad: Array, scale: float) -> None:
    """Add `scale` times the sum of `grad` over its first axis, if the layer has a bias."""
    if gradBias is not None:
        total = grad if len(grad) == 1 else kernels.reduce_sum(grad, 0)
        kernels.add_scaled(gradBias, total[0], scale)


@formula
def _compute_inverse_norm(square_sum: Array, square_eps: float, norm_eps: float) -> Array:
    return 1 / (np.sqrt(square_sum + square_eps) + norm_eps)


@formula
def _remove_radial_component(grad: Array, unit: Array, radial: Array, inverse_norm: Array) -> Array:
    return (grad - unit * radial) * inverse_norm


def normalize_rows(x: Array, square_eps: float = 0.0, norm_eps: float = 0.0) -> tuple[Array, Array]:
    """Each row divided by sqrt(sum of squares + square_eps) + norm_eps, and the (N, 1) factors."""
    inverse_norm = _compute_inverse_norm(kernels.multiply.sum(x, x, axis=1), square_eps, norm_eps)
    return kernels.multiply(x, inverse_norm), inverse_norm


def normalize_rows_backward(grad: Array, unit: Array, inverse_norm: Array) -> tuple[Array, Array]:
    """The gradient of `normalize_rows`, and the (N, 1) component of `grad` along each row."""
    radial = kernels.multiply.sum(grad, unit, axis=1)
    return _remove_radial_component(grad, unit, radial, inverse_norm), radial


def _describe_invalid_index(values: Array, count: int, first: int, noun: str) -> str | None:
    """The error message for the first invalid index, or None if all are valid."""
    if values.size == 0:
        return None
    stop = first + count
    minimum = values.min().item()
    maximum = values.max().item()
    is_fractional = namespace(values).rint(values) != values if values.dtype.kind == "f" else None
    if not first <= minimum <= maximum < stop or (
        is_fractional is not None and is_fractional.any()
    ):
        is_invalid = (values < first) | (values >= stop)
        if is_fractional is not None:
            is_invalid |= is_fractional
        invalid = values[is_invalid][0]
        hint = "; if yours count from 1, subtract 1" if invalid == stop else ""
        return (
            f"got the {noun} {invalid}, but it must be an integer from {first} to {stop - 1}{hint}"
        )
    if values.dtype == np.float32 and max(maximum, -minimum) >= FLOAT32_EXACT_LIMIT:
        return (
            f"the {noun} {maximum:.0f} may have been rounded, as float32 is exact only below "
            f"{FLOAT32_EXACT_LIMIT}; give integers, or use double()"
        )
    return None


def checked_indices(values: Array, count: int, first: int = 0, what: str = "index") -> Array:
    """`values` as int64. Raises ValueError unless each is one of `count` integers from `first`.

    `what` is the noun that the error message uses for a value.
    """
    start = first
    stop = first + count
    if values.dtype == np.float32:
        start = max(start, 1 - FLOAT32_EXACT_LIMIT)
        stop = min(stop, FLOAT32_EXACT_LIMIT)
    return kernels.as_indices(values, start, stop, _describe_invalid_index, count, first, what)


def sum_by_index(rows: Array, indices: Array, count: int) -> Array:
    """(..., count, D), whose row i is the sum of the `rows` with the index i."""
    sums = kernels.zeros((*rows.shape[:-2], count, rows.shape[-1]), rows)
    kernels.add_rows(sums, indices, rows)
    return sums
