"""BatchNorm, MVN and LRN."""

import math
from typing import Self

import numpy as np

from optim.runtime import Array, formula

from ... import kernels
from ... import layers as nn
from ...core.checks import expect_shape
from ...core.module import Module
from ..registry import BuildResult, Layer, register
from ..schema import get_enum_name, get_optional, is_train_phase
from .activation import create_gate, create_scaling, create_shift
from .fork_normalization import create_nvcaffe_batch_norm, is_nvcaffe_batch_norm
from .pooling import expect_images


@formula
def _update_decayed_sum(total: Array, value: Array, correction: float, decay: float) -> Array:
    return decay * total + correction * value


@formula
def _divide_by_count(total: Array, count: Array) -> Array:
    return np.where(count == 0, 0, total / count)


class BatchNorm(nn.BatchNormalization):
    """Caffe's batch normalization of each channel of (N, C, ...), without a weight or bias.

        y = (x - mean) / sqrt(variance + eps)

    The running statistics are stored as the decayed sums `meanSum` and `varianceSum`, to be divided
    by `count`. `useGlobalStats` chooses between them and the batch's statistics; if it is None, the
    mode does. After `nn.freeze` the running statistics are always used.
    """

    affine = False
    bufferNames = ("meanSum", "varianceSum", "count")

    def __init__(
        self, channels: int, eps: float, fraction: float, useGlobalStats: bool | None
    ) -> None:
        self.eps = eps
        self.fraction = fraction
        self.useGlobalStats = useGlobalStats
        self.meanSum: Array = np.zeros(channels, np.float32)
        self.varianceSum: Array = np.zeros(channels, np.float32)
        self.count: Array = np.zeros(1, np.float32)

    @property
    def running_mean(self) -> Array:  # type: ignore[override]
        return _divide_by_count(self.meanSum, self.count)

    @property
    def running_var(self) -> Array:  # type: ignore[override]
        return _divide_by_count(self.varianceSum, self.count)

    def reset(self, stdv: float | None = None) -> Self:
        for total in (self.meanSum, self.varianceSum, self.count):
            total.fill(0)
        return self

    def _as_batch(self, x: Array) -> Array:
        expect_shape(x, ("N", len(self.meanSum), *x.shape[2:]))
        return x

    def _uses_batch_statistics(self, batch: Array) -> bool:
        if self._is_frozen() or not batch.size:
            return False
        return self.train if self.useGlobalStats is None else not self.useGlobalStats

    def _update_running_statistics(self, mean: Array, variance: Array, count: int) -> None:
        correction = count / (count - 1) if count > 1 else 1.0
        _update_decayed_sum(self.meanSum, mean, 1.0, self.fraction, out=self.meanSum)
        _update_decayed_sum(
            self.varianceSum, variance, correction, self.fraction, out=self.varianceSum
        )
        _update_decayed_sum(self.count, 1.0, 1.0, self.fraction, out=self.count)

    def _format_details(self) -> str:
        return f"({len(self.meanSum)})"


@formula
def _compute_variance_terms(x: Array, mean: Array, inverse_count: float) -> Array:
    return inverse_count * (x - mean) ** 2


@formula
def _compute_covariance_terms(x: Array, grad: Array, mean: Array, inverse_count: float) -> Array:
    return inverse_count * grad * (x - mean)


@formula
def _compute_mvn_gain(variance: Array, eps: float) -> Array:
    return 1 / (np.sqrt(variance) + eps)


@formula
def _center_and_scale(x: Array, mean: Array, gain: Array) -> Array:
    return (x - mean) * gain


@formula
def _compute_mvn_gradient(
    x: Array,
    grad: Array,
    mean: Array,
    variance: Array,
    gain: Array,
    grad_mean: Array,
    covariance: Array,
) -> Array:
    slope = np.where(variance > 0, gain * covariance / np.sqrt(variance), 0)
    return gain * (grad - grad_mean - (x - mean) * slope)


class MVN(Module):
    """Caffe's mean-variance normalization over the axes from `start` on.

    y = (x - mean) / (standard deviation + eps), or y = x - mean without `normalizeVariance`.
    """

    takes = "array"
    replayable = True

    def __init__(self, start: int, normalizeVariance: bool, eps: float) -> None:
        self.start = start
        self.normalizeVariance = normalizeVariance
        self.eps = eps

    def _get_reduction(self, input: Array) -> tuple[tuple[int, ...], float]:
        """The reduced axes, and one over their number of elements."""
        return tuple(range(self.start, input.ndim)), 1 / math.prod(input.shape[self.start :])

    def updateOutput(self, input: Array) -> Array:
        axes, inverse_count = self._get_reduction(input)
        mean = kernels.multiply.sum(input, inverse_count, axis=axes)
        if self.normalizeVariance:
            variance = _compute_variance_terms.sum(input, mean, inverse_count, axis=axes)
            gain = _compute_mvn_gain(variance, self.eps)
            self._saved = mean, variance, gain
            self.output = _center_and_scale(input, mean, gain)
        else:
            self.output = kernels.subtract(input, mean)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        axes, inverse_count = self._get_reduction(input)
        grad_mean = kernels.multiply.sum(gradOutput, inverse_count, axis=axes)
        if self.normalizeVariance:
            mean, variance, gain = self._saved
            covariance = _compute_covariance_terms.sum(
                input, gradOutput, mean, inverse_count, axis=axes
            )
            self.gradInput = _compute_mvn_gradient(
                input, gradOutput, mean, variance, gain, grad_mean, covariance
            )
        else:
            self.gradInput = kernels.subtract(gradOutput, grad_mean)
        return self.gradInput


@register("BatchNorm")
def build_batch_norm(layer: Layer) -> BuildResult:
    if is_nvcaffe_batch_norm(layer):
        return create_nvcaffe_batch_norm(layer), [layer.shape]
    options = layer.spec.batch_norm_param
    shape = layer.shape
    rates = [get_optional(spec, "lr_mult") for spec in layer.spec.param]
    # Three `param` entries mark an older definition, whose multipliers Caffe sets to 0.
    if any(rates) and len(rates) != 3:
        raise ValueError(f"BatchNorm's blobs are statistics, so lr_mult must be 0, got {rates}")
    is_training = is_train_phase(layer.spec)
    phase_default = None if is_training is None else not is_training
    module = BatchNorm(
        shape[1] if len(shape) > 1 else 1,
        options.eps,
        options.moving_average_fraction,
        get_optional(options, "use_global_stats", phase_default),
    )
    for name in module.bufferNames:
        layer.blob(module, name)
    if len(shape) == 1:
        return nn.Sequential(nn.Unsqueeze(1), module, nn.Select(1, 0)), [shape]
    return module, [shape]


@register("MVN")
def build_mvn(layer: Layer) -> BuildResult:
    options = layer.spec.mvn_param
    start = 1 if options.across_channels else 2
    return MVN(start, options.normalize_variance, options.eps), [layer.shape]


@register("LRN")
def build_lrn(layer: Layer) -> BuildResult:
    expect_images(layer)
    options = layer.spec.lrn_param
    size = options.local_size
    if size % 2 == 0:
        raise ValueError(f"local_size must be odd, got {size}")
    if get_enum_name(options, "norm_region") == "ACROSS_CHANNELS":
        return nn.SpatialCrossMapLRN(size, options.alpha, options.beta, options.k), [layer.shape]
    mean = nn.SpatialAveragePooling(size, size, 1, 1, size // 2, size // 2)
    module = create_gate(
        nn.Square(), mean, create_scaling(options.alpha), create_shift(1), nn.Power(-options.beta)
    )
    return module, [layer.shape]
