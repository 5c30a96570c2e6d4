"""The implementation of the layers that normalize each sample by its own statistics."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from optim.runtime import Array, Formula, Shape, formula, is_array

from ... import kernels
from ...core.joint import JointModule
from ...trees import map_arrays

MIN_VECTORIZED_CHANNELS = 16  # fewer would not fill a vector register in channels-last order


@formula
def _compute_deviations(x: Array, shift: Array) -> tuple[Array, Array]:
    return x - shift, (x - shift) ** 2


@formula
def _compute_moments(
    shift: Array, deviation_sum: Array, square_sum: Array, count: float, eps: float
) -> tuple[Array, Array]:
    """The mean and the inverse standard deviation, from the sums of `_compute_deviations`."""
    offset = deviation_sum / count
    return shift + offset, 1 / np.sqrt(np.maximum(square_sum / count - offset**2, 0) + eps)


@formula
def _compute_inverse_rms(square_sum: Array, count: float, eps: float) -> Array:
    return 1 / np.sqrt(square_sum / count + eps)


def _standardize_values(x: Array, mean: Array | None, inverse_std: Array) -> Array:
    return (x if mean is None else x - mean) * inverse_std


@formula
def _normalize_input(
    x: Array, mean: Array | None, inverse_std: Array, weight: Array | None, bias: Array | None
) -> Array:
    result = _standardize_values(x, mean, inverse_std)
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


@formula
def compute_gradient_terms(
    x: Array, grad: Array, mean: Array | None, inverse_std: Array, weight: Array | None
) -> tuple[Array, Array]:
    """`weight * grad`, and its product with the standardized input."""
    grad = grad if weight is None else grad * weight
    return grad, grad * _standardize_values(x, mean, inverse_std)


@formula
def _compute_input_gradient(
    x: Array,
    grad: Array,
    mean: Array | None,
    inverse_std: Array,
    weight: Array | None,
    grad_sum: Array,
    product_sum: Array,
    inverse_count: float,
) -> Array:
    correction = _standardize_values(x, mean, inverse_std) * product_sum
    correction = correction if mean is None else correction + grad_sum
    return inverse_std * ((grad if weight is None else grad * weight) - inverse_count * correction)


class StatisticsLayout(NamedTuple):
    """Which elements of an input share their statistics, and where the parameters lie in it."""

    parameter_axes: Shape
    reduced_axes: Shape
    group_size: int = 1
    """This many adjacent indices along the one parameter axis also share their statistics."""

    def count_elements(self, x: Array) -> int:
        """The number of elements that each statistic is computed from, at least 1."""
        return max(self.group_size * math.prod(x.shape[axis] for axis in self.reduced_axes), 1)

    def get_broadcast_axes(self, x: Array) -> Shape:
        """The axes along which the parameters are repeated."""
        return tuple(axis for axis in range(x.ndim) if axis not in self.parameter_axes)

    def align_parameter(self, parameter: Array | None, x: Array) -> Array | None:
        if parameter is None:
            return None
        return np.expand_dims(parameter, self.get_broadcast_axes(x))

    def _has_narrow_pixels(self, x: Array) -> bool:
        """Whether `x` holds channels-last images with too few channels to vectorize over."""
        axis = self.parameter_axes[0]
        is_image = len(self.reduced_axes) > 1 and axis not in self.reduced_axes
        is_narrow = 1 < x.shape[axis] < MIN_VECTORIZED_CHANNELS
        return is_image and is_narrow and x.strides[axis] == x.itemsize

    def tile_operands(self, x: Array, *operands: object) -> tuple[object, ...]:
        """`x` and `operands`. For narrow pixels, per-channel arrays are repeated along a row.

        A formula can then loop over a whole row of pixels as one contiguous axis.
        """

        def tile_operand(operand: Any) -> object:
            if not is_array(operand) or operand.shape[-1] == x.shape[-1]:
                return operand
            return kernels.copy(operand, kernels.empty_like(x, (*operand.shape[:-1], x.shape[-1])))

        return x, *(map(tile_operand, operands) if self._has_narrow_pixels(x) else operands)

    def sum_terms(self, terms: Formula, x: Array, *operands: object) -> Any:
        """The sums of `terms(x, *operands)` over the reduced axes."""
        if not self._has_narrow_pixels(x):
            return terms.sum(x, *operands, axis=self.reduced_axes)
        rows = terms.sum(*self.tile_operands(x, *operands), axis=self.reduced_axes[:-1])
        return map_arrays(lambda sums: kernels.reduce_sum(sums, x.ndim - 1), rows)

    def pool_groups(self, sums: Array) -> Array:
        """Replace each channel's sum by the total of its group.

        Expanding the totals again keeps the channel axis whole in the passes over the input, so
        that they vectorize in channels-last order too.
        """
        if self.group_size == 1:
            return sums
        groups = kernels.reshape(sums, (sums.size // self.group_size, self.group_size))
        totals = kernels.copy(kernels.reduce_sum(groups, 1), kernels.empty(groups.shape, sums))
        return totals.reshape(sums.shape)


class Standardization(JointModule):
    """The base of layers that compute y = weight * (x - mean) / sqrt(variance + eps) + bias.

    A subclass chooses the elements that the mean and the biased variance are taken over.
    """

    takes = "array"
    replayable = True
    hasWeightMatrices = False
    _subtracts_mean: ClassVar[bool] = True
    eps: float
    weight: Array | None = None
    bias: Array | None = None
    gradWeight: Array | None = None
    gradBias: Array | None = None

    def _get_layout(self, input: Array) -> StatisticsLayout:
        """Validate the shape of `input`, and describe its axes."""
        raise NotImplementedError

    def _get_variance_epsilon(self) -> float:
        return self.eps

    def _create_parameters(self, shape: Shape, has_weight: bool, has_bias: bool) -> None:
        if has_weight:
            self.addParameter("weight", shape)
        if has_bias:
            self.addParameter("bias", shape)
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        """Restore the initial weight and bias, which are not random."""
        if self.weight is not None:
            self.weight.fill(1)
        if self.bias is not None:
            self.bias.fill(0)
        return self

    def _compute_statistics(self, x: Array, layout: StatisticsLayout) -> tuple[Array | None, Array]:
        """The mean and the inverse standard deviation, by the corrected two-pass algorithm."""
        count = layout.count_elements(x)
        eps = self._get_variance_epsilon()
        if not self._subtracts_mean:
            square_sum = layout.pool_groups(layout.sum_terms(kernels.multiply, x, x))
            return None, _compute_inverse_rms(square_sum, count, eps)
        shift = layout.pool_groups(layout.sum_terms(kernels.multiply, x, 1 / count))
        sums = map(layout.pool_groups, layout.sum_terms(_compute_deviations, x, shift))
        return _compute_moments(shift, *sums, count, eps)

    def updateOutput(self, input: Array) -> Array:
        layout = self._get_layout(input)
        statistics = self._compute_statistics(input, layout)
        weight = layout.align_parameter(self.weight, input)
        bias = layout.align_parameter(self.bias, input)
        self._saved = layout, statistics
        self.output = _normalize_input(*layout.tile_operands(input, *statistics, weight, bias))
        return self.output

    def backpropagate(
        self, input: Array, gradOutput: Array, scale: float | None, needed: bool
    ) -> Array | None:
        layout, statistics = self._saved
        operands = input, gradOutput, *statistics
        weight = layout.align_parameter(self.weight, input)
        broadcast_axes = layout.get_broadcast_axes(input)
        # If the weight is constant along the reduced axes, one pass serves both gradients.
        channel_sums = None
        if set(layout.reduced_axes) <= set(broadcast_axes):
            channel_sums = layout.sum_terms(compute_gradient_terms, *operands, None)
        if scale is not None and self.gradWeight is not None:
            if channel_sums is None:
                totals = compute_gradient_terms.sum(*operands, None, axis=broadcast_axes)
            else:
                totals = [kernels.reduce_sum(sums, broadcast_axes) for sums in channel_sums]
            for gradient, total in zip((self.gradBias, self.gradWeight), totals, strict=True):
                if gradient is not None:
                    kernels.add_scaled(gradient, total.squeeze(broadcast_axes), scale)
        if not needed:
            return None
        if channel_sums is None:
            weighted_sums = layout.sum_terms(compute_gradient_terms, *operands, weight)
        elif weight is None:
            weighted_sums = channel_sums
        else:
            weighted_sums = [kernels.multiply(sums, weight) for sums in channel_sums]
        group_sums = map(layout.pool_groups, weighted_sums)
        inverse_count = 1 / layout.count_elements(input)
        tiled_operands = layout.tile_operands(*operands, weight, *group_sums)
        return _compute_input_gradient(*tiled_operands, inverse_count)
