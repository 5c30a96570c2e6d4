"""Layers that reduce one axis, or divide by its norm."""

import math
from typing import ClassVar

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from ...core.checks import expect_shape, validate_axis, validate_float, validate_integer
from ...core.module import Module
from ..activation.arithmetic import raise_to_power, specialize_exponent
from ..axes import insert_unit_axis, select_along_axis, validate_optional_integer

__all__ = ["Max", "Mean", "Min", "Normalize", "Sum"]


def _compute_key(x: Array, ordering: str) -> Array:
    """The value whose maximum selects an element."""
    return {"max": x, "min": -x, "magnitude": abs(x)}[ordering]


_key_formula = formula(_compute_key)


@formula
def _route_to_argmax(grad: Array, priorities: Array, selected: Array) -> Array:
    return np.where(priorities == selected, grad, 0)


@formula
def _mask_priorities(x: Array, max_key: Array, priorities: Array, ordering: str) -> Array:
    return np.where((_compute_key(x, ordering) == max_key) | np.isnan(x), priorities, 0)


def _compute_max_key(x: Array, axis: int, ordering: str) -> Array:
    if not x.shape[axis]:
        raise ValueError(f"axis {axis} of {x.shape} is empty")
    return _key_formula.max(x, ordering, axis=axis)


def _find_first_argmax(x: Array, max_key: Array, axis: int, ordering: str) -> tuple[Array, Array]:
    """Decreasing priorities along `axis`, and that of the first element whose key is `max_key`."""
    # Consecutive bit patterns stay distinct on axes too long for float32 to count.
    bits = np.arange(x.shape[axis], 0, -1, dtype=np.int32) + np.float32(1).view(np.int32)
    priorities = kernels.constant(bits.view(np.float32), x).reshape(-1, *[1] * (x.ndim - axis - 1))
    return priorities, _mask_priorities.max(x, max_key, priorities, ordering, axis=axis)


class Reduction(Module):
    """The base of layers that reduce the axis `dimension` to one element."""

    takes = "array"
    replayable = True
    nInputDims: int | None = None
    squeeze = True

    def __init__(self, dimension: int = 0, nInputDims: int | None = None) -> None:
        self.dimension = validate_integer(self, "dimension", dimension, None)
        self.nInputDims = validate_optional_integer(self, "nInputDims", nInputDims)

    def _reduce_axis(self, input: Array, axis: int) -> Array:
        """The result, with `axis` kept at size 1."""
        raise NotImplementedError

    def _expand_gradient(self, input: Array, gradOutput: Array, axis: int) -> Array:
        """The input's gradient, from a `gradOutput` with `axis` kept at size 1."""
        raise NotImplementedError

    def updateOutput(self, input: Array) -> Array:
        axis = validate_axis(self.dimension, input.ndim, self.nInputDims)
        output = self._reduce_axis(input, axis)
        if self.squeeze and input.ndim > 1:
            output = select_along_axis(output, axis, 0)
        self.output = output
        return output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        axis = validate_axis(self.dimension, input.ndim, self.nInputDims)
        if gradOutput.ndim < input.ndim:
            gradOutput = insert_unit_axis(gradOutput, axis)
        self.gradInput = self._expand_gradient(input, gradOutput, axis)
        return self.gradInput


class Sum(Reduction):
    """y = the sum of x along `dimension`, or with `sizeAverage` the mean.

    The output lacks that axis, unless `squeeze` is False or it is the only one. With `nInputDims`,
    the number of axes in a sample, `dimension` counts after the batch axes.
    """

    sizeAverage = False

    def __init__(
        self,
        dimension: int = 0,
        nInputDims: int | None = None,
        sizeAverage: bool = False,
        squeeze: bool = True,
    ) -> None:
        super().__init__(dimension, nInputDims)
        self.sizeAverage = sizeAverage
        self.squeeze = squeeze

    def _reduce_axis(self, input: Array, axis: int) -> Array:
        total = kernels.reduce_sum(input, axis)
        return kernels.divide(total, input.shape[axis]) if self.sizeAverage else total

    def _expand_gradient(self, input: Array, gradOutput: Array, axis: int) -> Array:
        if self.sizeAverage:
            gradOutput = kernels.divide(gradOutput, input.shape[axis])
        return kernels.copy(gradOutput, kernels.empty_like(input))


class Mean(Sum):
    """y = the mean of x along `dimension`. Axes are as in Sum."""

    sizeAverage = True

    def __init__(self, dimension: int = 0, nInputDims: int | None = None) -> None:
        super().__init__(dimension, nInputDims, sizeAverage=True)


class ExtremumReduction(Reduction):
    """The base of Max and Min."""

    _ordering: ClassVar[str]

    def _reduce_axis(self, input: Array, axis: int) -> Array:
        self._saved = _compute_max_key(input, axis, self._ordering)
        return _key_formula(self._saved, self._ordering)  # the key function is its own inverse

    def _expand_gradient(self, input: Array, gradOutput: Array, axis: int) -> Array:
        argmax = _find_first_argmax(input, self._saved, axis, self._ordering)
        return _route_to_argmax(gradOutput, *argmax, out=kernels.empty_like(input))


class Max(ExtremumReduction):
    """y = the maximum of x along `dimension`, with axes as in Sum. A tie selects the first."""

    _ordering = "max"


class Min(ExtremumReduction):
    """y = the minimum of x along `dimension`, with axes as in Sum. A tie selects the first."""

    _ordering = "min"


@formula
def _clamp_below(x: Array, minimum: float) -> Array:
    return np.maximum(x, minimum)


@formula
def _raise_scaled(x: Array, scale: Array, p: float | str) -> Array | float:
    # `scale` is the largest magnitude, so no power overflows.
    return raise_to_power(abs(x) / scale, p)


@formula
def _compute_projection_terms(x: Array, grad: Array, norm: Array) -> Array:
    return x / norm * grad


@formula
def _compute_norm(
    total: Array, scale: Array, eps: float, minimum: float, p: float | str, inverse_p: float | str
) -> Array:
    scaled_eps = np.where(eps == 0, 0, eps / raise_to_power(scale, p))
    return np.maximum(scale * raise_to_power(total + scaled_eps, inverse_p), minimum)


@formula
def _compute_p_norm_gradient(
    x: Array, grad: Array, norm: Array, projection: Array, p_minus_one: float | str
) -> Array:
    slope = np.where(x == 0, 0, np.sign(x) * raise_to_power(abs(x) / norm, p_minus_one))
    return (grad - slope * projection) / norm


@formula
def _compute_max_norm_gradient(
    x: Array, grad: Array, norm: Array, projection: Array, priorities: Array, selected: Array
) -> Array:
    return (grad - np.where(priorities == selected, np.sign(x) * projection, 0)) / norm


class Normalize(Module):
    """y = x / (sum(|x|^p) + eps)^(1 / p), for (D,) or each row of (N, D).

    For p = np.inf, y = x / (max(|x|) + eps).
    """

    takes = "array"
    replayable = True

    def __init__(self, p: float, eps: float = 1e-10) -> None:
        self.p = validate_float(self, "p", p, 0)
        self.eps = validate_float(self, "eps", eps, 0)
        if self.p == 0:
            raise ValueError(f"Normalize: p must be positive, got {p}")

    def updateOutput(self, input: Array) -> Array:
        expect_shape(input, ("N", "D"), ("D",))
        max_magnitude = _compute_max_key(input, input.ndim - 1, "magnitude")
        if math.isinf(self.p):
            norm = kernels.add(max_magnitude, self.eps)
        else:
            min_norm = max(self.eps ** (1 / self.p), float(np.finfo(input.dtype).tiny))
            scale = _clamp_below(max_magnitude, min_norm)
            p = specialize_exponent(self.p)
            total = _raise_scaled.sum(input, scale, p, axis=-1)
            norm = _compute_norm(
                total, scale, self.eps, min_norm, p, specialize_exponent(1 / self.p)
            )
        self._saved = max_magnitude, norm
        self.output = kernels.divide(input, norm)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        max_magnitude, norm = self._saved
        projection = _compute_projection_terms.sum(input, gradOutput, norm, axis=-1)
        operands = input, gradOutput, norm, projection
        if math.isinf(self.p):
            argmax = _find_first_argmax(input, max_magnitude, input.ndim - 1, "magnitude")
            self.gradInput = _compute_max_norm_gradient(*operands, *argmax)
        else:
            self.gradInput = _compute_p_norm_gradient(*operands, specialize_exponent(self.p - 1))
        return self.gradInput

    def _format_details(self) -> str:
        return f"({self.p:.0f})" if self.p % 1 == 0 else f"({self.p:f})"
