"""Batch normalization (Ioffe and Szegedy, 2015). Caffe's and MatConvNet's variants subclass it."""

import math
from typing import Any, ClassVar, Self

import numpy as np

from optim.runtime import Array, Shape, formula

from ... import kernels
from ...core.checks import expect_shape, validate_float, validate_integer
from ...core.devices import copy_into
from ...core.joint import JointModule
from ...core.multipliers import get_frozen_names, get_named_parameters
from ...kernels.random import generator
from ..spatial import broadcast_per_channel, get_non_channel_axes

__all__ = ["BatchNormalization", "SpatialBatchNormalization", "VolumetricBatchNormalization"]

MIN_IMAGE_SIZE = 64  # positions


@formula
def _compute_deviations(x: Array, shift: Array) -> tuple[Array, Array]:
    return x - shift, (x - shift) ** 2


@formula
def _compute_moments(
    shift: Array, deviation_sum: Array, square_sum: Array, count: float
) -> tuple[Array, Array]:
    """The mean and the biased variance, from the sums of `_compute_deviations`."""
    offset = deviation_sum / count
    return shift + offset, np.maximum(square_sum / count - offset**2, 0)


@formula
def _update_average(average: Array, value: Array, correction: float, momentum: float) -> Array:
    return (1 - momentum) * average + momentum * correction * value


@formula
def _compute_gain(variance: Array, weight: Array | float, eps: float) -> tuple[Array, Array]:
    inverse_std = 1 / np.sqrt(variance + eps)
    return inverse_std, inverse_std * weight


@formula
def _normalize_input(x: Array, mean: Array, gain: Array, bias: Array | float) -> Array:
    return (x - mean) * gain + bias


@formula
def _compute_parameter_terms(
    x: Array, grad: Array, mean: Array, inverse_std: Array
) -> tuple[Array, Array]:
    """The summands of the bias gradient and of the weight gradient."""
    return grad, grad * (x - mean) * inverse_std


@formula
def _compute_input_gradient(
    x: Array,
    grad: Array,
    mean: Array,
    inverse_std: Array,
    gain: Array,
    grad_bias: Array,
    grad_weight: Array,
    inverse_count: float,
) -> Array:
    return gain * (grad - inverse_count * (grad_bias + (x - mean) * inverse_std * grad_weight))


@formula
def _compute_variance_term(means: Array, variances: Array, mean: Array, weight: float) -> Array:
    return weight * (variances + (means - mean) ** 2)


def _compute_moments_along(batch: Array, subsample: Array, axes: Shape) -> tuple[Array, Array]:
    """The mean and the biased variance over `axes`, in little more than one pass.

    Values are first shifted by the mean of `subsample`, which avoids cancellation.
    """
    count, subsample_count = (math.prod(x.shape[a] for a in axes) for x in (batch, subsample))
    shift = kernels.multiply.sum(subsample, 1 / subsample_count, axis=axes)
    return _compute_moments(shift, *_compute_deviations.sum(batch, shift, axis=axes), count)


def _compute_batch_statistics(batch: Array) -> tuple[Array, Array]:
    """Each channel's mean and biased variance.

    Those of large images are combined from each image's own, which need no other image.
    """
    axes = get_non_channel_axes(batch)
    if math.prod(batch.shape[2:]) < MIN_IMAGE_SIZE:
        return _compute_moments_along(batch, batch[:: max(1, len(batch) // 8)], axes)
    means, variances = _compute_moments_along(batch, batch[:, :, ::8], axes[1:])
    mean = kernels.multiply.sum(means, 1 / len(batch), axis=0)
    return mean, _compute_variance_term.sum(means, variances, mean, 1 / len(batch), axis=0)


class BatchNormalization(JointModule):
    """Normalizes each feature of (N, nOutput) by its mean and variance over the batch.

        y = weight * (x - mean) / sqrt(variance + eps) + bias

    Training uses the batch's statistics, and moves `running_mean` and `running_var` (the unbiased
    variance) towards them by `momentum`. The running statistics are used, and left unchanged, in
    evaluation mode, after `nn.freeze`, and when the batch has only one value per feature, which
    has no variance. Without `affine` there is no weight or bias.
    """

    takes = "array"
    replayable = True
    bufferNames: tuple[str, ...] = ("running_mean", "running_var")
    axes: ClassVar[str] = ""
    weight: Array | None = None
    bias: Array | None = None
    gradWeight: Array | None = None
    gradBias: Array | None = None

    frozen: bool | None = None
    """Whether the statistics are frozen. If None, they are when all parameters are frozen."""

    def __init__(
        self, nOutput: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True
    ) -> None:
        channel_count = validate_integer(self, "nOutput", nOutput)
        self.eps = validate_float(self, "eps", eps, 0)
        self.momentum = validate_float(self, "momentum", momentum, 0, 1)
        self.affine = affine
        self.running_mean: Array = np.zeros(channel_count, np.float32)
        self.running_var: Array = np.ones(channel_count, np.float32)
        if affine:
            self.addParameter("weight", (channel_count,))
            self.addParameter("bias", (channel_count,))
        self.reset()

    def reset(self, stdv: float | None = None) -> Self:
        """Draw weights uniformly from [0, 1), as Torch7 does; reset the bias and statistics."""
        if self.weight is not None:
            copy_into(self.weight, generator.random(len(self.weight)))
        if self.bias is not None:
            self.bias.fill(0)
        self.running_mean.fill(0)
        self.running_var.fill(1)
        return self

    def _mark_frozen(self, frozen: bool) -> None:
        """Record that the whole layer was frozen or unfrozen. `nn.setMultipliers` calls this."""
        # With parameters, their multipliers decide, so that unfreezing one of them takes effect.
        self.frozen = None if get_named_parameters(self) else frozen

    def _is_frozen(self) -> bool:
        if self.frozen is not None:
            return self.frozen
        frozen_count = len(get_frozen_names(self))
        return frozen_count > 0 and frozen_count == len(get_named_parameters(self))

    def _uses_batch_statistics(self, batch: Array) -> bool:
        return self.train and batch.size > batch.shape[1] and not self._is_frozen()

    def _update_running_statistics(self, mean: Array, variance: Array, count: int) -> None:
        """`mean` and the biased `variance` are vectors, computed from `count` values each."""
        correction = count / (count - 1)
        _update_average(self.running_mean, mean, 1.0, self.momentum, out=self.running_mean)
        _update_average(self.running_var, variance, correction, self.momentum, out=self.running_var)

    def _as_batch(self, x: Array) -> Array:
        sample = (len(self.running_mean), *self.axes)
        if self.train and not self._is_frozen():
            expect_shape(x, ("N", *sample))
        else:
            expect_shape(x, ("N", *sample), sample)
        return x[None] if x.ndim == len(sample) else x

    def _broadcast_per_channel(self, vector: Array | None, default: float = 0.0) -> Any:
        """A parameter as (1, C, 1, ...), or `default` if the layer has none."""
        return default if vector is None else broadcast_per_channel(vector, len(self.axes) + 2)

    def updateOutput(self, input: Array) -> Array:
        batch = self._as_batch(input)
        uses_batch_statistics = self._uses_batch_statistics(batch)
        if uses_batch_statistics:
            mean, variance = _compute_batch_statistics(batch)
            count = batch.size // batch.shape[1]
            self._update_running_statistics(mean.reshape(-1), variance.reshape(-1), count)
        else:
            mean = broadcast_per_channel(self.running_mean, batch.ndim)
            variance = broadcast_per_channel(self.running_var, batch.ndim)
        weight = self._broadcast_per_channel(self.weight, 1.0)
        inverse_std, gain = _compute_gain(variance, weight, self.eps)
        output = _normalize_input(batch, mean, gain, self._broadcast_per_channel(self.bias))
        self._saved = uses_batch_statistics, mean, inverse_std, gain
        self.output = output if input.ndim == batch.ndim else output[0]
        return self.output

    def backpropagate(
        self, input: Array, gradOutput: Array, scale: float | None, needed: bool
    ) -> Array | None:
        used_batch_statistics, mean, inverse_std, gain = self._saved
        is_batch = input.ndim == mean.ndim
        batch = input if is_batch else input[None]
        grad = gradOutput if is_batch else gradOutput[None]
        grad_bias, grad_weight = _compute_parameter_terms.sum(
            batch, grad, mean, inverse_std, axis=get_non_channel_axes(batch)
        )
        if scale is not None and self.gradBias is not None:
            kernels.add_scaled(self.gradBias, grad_bias.reshape(-1), scale)
        if scale is not None and self.gradWeight is not None:
            kernels.add_scaled(self.gradWeight, grad_weight.reshape(-1), scale)
        if not needed:
            return None
        if used_batch_statistics:
            inverse_count = batch.shape[1] / batch.size
            return _compute_input_gradient(
                batch, grad, mean, inverse_std, gain, grad_bias, grad_weight, inverse_count
            )
        gradInput = kernels.multiply(grad, gain)
        return gradInput if is_batch else gradInput[0]

    def _format_details(self) -> str:
        return f" ({len(self.axes) + 2}D) ({len(self.running_mean)})"


class SpatialBatchNormalization(BatchNormalization):
    """Batch normalization of each channel of (N, nOutput, H, W), over N, H and W.

    In training, a batch of one image is normalized by that image's statistics.
    """

    axes = "HW"


class VolumetricBatchNormalization(BatchNormalization):
    """Batch normalization of each channel of (N, nOutput, T, H, W), over N, T, H and W."""

    axes = "THW"
