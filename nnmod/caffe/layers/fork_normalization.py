"""Normalize of SSD, BN of SegNet and PSPNet, and NVCaffe's BatchNorm with a scale and a bias."""

import numpy as np

from optim.runtime import Array, Shape, formula

from ... import kernels
from ... import layers as nn
from ...core.module import Module
from ...formats.matconvnet.modules import BatchOnlyNormalization
from ..registry import BuildResult, Layer, chain_modules, register
from ..schema import Message, create_message, get_enum_name, get_optional
from .dense import create_elementwise_parameter
from .pooling import expect_images

_SEGNET_FIELDS = {"scale_filler", "shift_filler", "bn_mode"}
_PSPNET_FIELDS = {"slope_filler", "bias_filler", "momentum", "eps", "frozen"}
_SEGNET_EPS = 1e-9
_NVCAFFE_MIN_EPS = 1e-5
_NVCAFFE_WARMUP_COUNT = 2


@formula
def _compute_inverse_norm(square_sum: Array, eps: float) -> Array:
    return 1 / np.sqrt(square_sum + eps)


@formula
def _compute_l2_gradient(x: Array, grad: Array, inverse_norm: Array, projection: Array) -> Array:
    return inverse_norm * (grad - x * inverse_norm * inverse_norm * projection)


class L2Normalize(Module):
    """y = x / sqrt(sum(x^2) + eps) for (N, C, ...), summed over C, or over each whole sample."""

    takes = "array"
    replayable = True

    def __init__(self, acrossSpatial: bool, eps: float) -> None:
        self.acrossSpatial = acrossSpatial
        self.eps = eps

    def get_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(1, rank)) if self.acrossSpatial else (1,)

    def updateOutput(self, input: Array) -> Array:
        square_sum = kernels.multiply.sum(input, input, axis=self.get_axes(input.ndim))
        self._saved = _compute_inverse_norm(square_sum, self.eps)
        self.output = kernels.multiply(input, self._saved)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        projection = kernels.multiply.sum(input, gradOutput, axis=self.get_axes(input.ndim))
        self.gradInput = _compute_l2_gradient(input, gradOutput, self._saved, projection)
        return self.gradInput


@formula
def _update_average(average: Array, value: Array, warmup: Array, momentum: float) -> Array:
    return np.where(warmup > 0, value, (1 - momentum) * average + momentum * value)


@formula
def _count_down(count: Array) -> Array:
    return np.maximum(count - 1, 0)


class AffineBatchNorm(nn.BatchNormalization):
    """Batch normalization of inputs with `rank` axes, whose running variance is the biased one.

    The next `warmup` batches replace the running statistics instead of moving them. `reserved` is
    a blob of NVCaffe's files that no computation reads.
    """

    bufferNames = ("running_mean", "running_var", "reserved", "warmup")

    def __init__(self, channels: int, rank: int, eps: float, momentum: float, warmup: int) -> None:
        super().__init__(channels, eps, momentum)
        self.axes = "X" * (rank - 2)  # type: ignore[misc]
        self.reserved: Array = np.ones(1, np.float32)
        self.warmup: Array = np.full(1, warmup, np.float32)

    def _update_running_statistics(self, mean: Array, variance: Array, count: int) -> None:
        for average, value in ((self.running_mean, mean), (self.running_var, variance)):
            _update_average(average, value, self.warmup, self.momentum, out=average)
        _count_down(self.warmup, out=self.warmup)


def _get_scale_filler(options: Message) -> Message:
    return get_optional(options, "scale_filler", create_message("Filler", value=1))


def _get_channel_count(layer: Layer) -> int:
    return layer.shape[layer.axis(1)]


@register("Normalize")
def build_normalize(layer: Layer) -> BuildResult:
    options = layer.spec.norm_param
    channel_count = _get_channel_count(layer)
    shape: Shape = () if options.channel_shared else (channel_count,)
    filler = _get_scale_filler(options)
    scale = create_elementwise_parameter(layer, "weight", filler, layer.shape, shape, 1)
    return nn.Sequential(L2Normalize(options.across_spatial, options.eps), scale), [layer.shape]


@register("BN")
def build_bn(layer: Layer) -> BuildResult:
    """SegNet's form has 2 blobs and PSPNet's 4. Fields, or else blob counts, distinguish them."""
    fields = {field.name for field, _ in layer.spec.bn_param.ListFields()}
    if fields & _SEGNET_FIELDS and fields & _PSPNET_FIELDS:
        raise ValueError(
            f"bn_param mixes SegNet's {sorted(fields & _SEGNET_FIELDS)} and "
            f"PSPNet's {sorted(fields & _PSPNET_FIELDS)}"
        )
    is_segnet = fields & _SEGNET_FIELDS or (
        not fields & _PSPNET_FIELDS and len(layer.stored_shapes) == 2
    )
    return (_create_segnet_bn if is_segnet else _create_pspnet_bn)(layer), [layer.shape]


def _create_segnet_bn(layer: Layer) -> Module:
    options = layer.spec.bn_param
    shape = (1, _get_channel_count(layer), 1, 1)
    module: Module
    scale: Module
    shift: Module
    if get_enum_name(options, "bn_mode") == "LEARN":
        expect_images(layer)
        module = scale = shift = BatchOnlyNormalization(shape[1], _SEGNET_EPS)
    else:
        broadcast_shape = (*shape[:2], *(1,) * (len(layer.shape) - 2))
        scale = nn.CMul(*broadcast_shape)
        shift = nn.CAdd(*broadcast_shape)
        module = chain_modules(scale, shift)
    layer.blob(scale, "weight", options.scale_filler, shape)
    layer.blob(shift, "bias", options.shift_filler, shape)
    return module


def _create_pspnet_bn(layer: Layer) -> Module:
    options = layer.spec.bn_param
    shape = (1, _get_channel_count(layer), 1, 1)
    module = AffineBatchNorm(shape[1], len(layer.shape), options.eps, 1 - options.momentum, 0)
    module.frozen = options.frozen
    module.running_var.fill(options.frozen)
    layer.blob(module, "weight", options.slope_filler, shape)
    layer.blob(module, "bias", options.bias_filler, shape)
    layer.blob(module, "running_mean", shape=shape)
    layer.blob(module, "running_var", shape=shape)
    params = layer.spec.param
    for index in range(2 if options.frozen else 0):
        param = params[index] if index < len(params) else params.add()
        param.lr_mult = 0
        param.decay_mult = 0
    return module


def is_nvcaffe_batch_norm(layer: Layer) -> bool:
    options = layer.spec.batch_norm_param
    has_filler = options.HasField("scale_filler") or options.HasField("bias_filler")
    return options.scale_bias or has_filler or len(layer.stored_shapes) == 5


def create_nvcaffe_batch_norm(layer: Layer) -> Module:
    options = layer.spec.batch_norm_param
    module = AffineBatchNorm(
        _get_channel_count(layer),
        len(layer.shape),
        max(options.eps, _NVCAFFE_MIN_EPS),
        1 - options.moving_average_fraction,
        _NVCAFFE_WARMUP_COUNT,
    )
    module.frozen = options.use_global_stats
    module.running_var.fill(0)
    for name in ("running_mean", "running_var", "reserved"):
        layer.blob(module, name)
    layer.blob(module, "weight", _get_scale_filler(options))
    layer.blob(module, "bias", options.bias_filler)
    params = layer.spec.param
    if len(params) == 2:  # before NVCaffe 0.16, the scale and the bias were the first blobs
        for _ in range(3):
            params.insert(0, create_message("ParamSpec"))
    return module
