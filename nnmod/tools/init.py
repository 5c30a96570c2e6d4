"""Initializers. Each redraws, in place, the weights of one layer or of an entire model.

They apply to the linear, bilinear, convolution, recurrent and attention layers, weight-normalized
ones included, and set their biases to zero. Others, such as lookup tables, are unchanged.
`nn.manualSeed` seeds them. A layer's fan-in is the number of input channels that an output channel
reads, times the kernel's size, and its fan-out the reverse: groups count, strides do not. In a
recurrent layer, each gate's input weights and state weights count as separate layers, and so do
the four projections of an attention layer.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from optim.runtime import Array, namespace
from optim.validation import require_float

from .. import layers
from ..core.devices import copy_into
from ..core.module import Module
from ..kernels.random import generator
from ..layers.convolution.sparse import MapConvolution
from ..layers.convolution.standard import Convolution
from ..layers.convolution.transposed import FullConvolution
from ..layers.recurrent.base import Recurrent
from .introspection import get_unique_modules

__all__ = ["he", "orthogonal", "xavier"]

Distribution = Literal["uniform", "normal"]
type Sampler = Callable[[int, int, int, int], Array]  # takes groups, outputs, inputs, kernel size


def xavier[Model: Module](
    model: Model, gain: float = 1.0, distribution: Distribution = "uniform"
) -> Model:
    """Weights of variance gain^2 * 2 / (fan-in + fan-out) (Glorot and Bengio, 2010)."""
    scale = 2 * _validate_finite("gain", gain) ** 2
    sampler = _create_iid_sampler(distribution, lambda fan_in, fan_out: scale / (fan_in + fan_out))
    return _redraw_weights(model, sampler)


def he[Model: Module](
    model: Model,
    slope: float = 0.0,
    fan: Literal["in", "out"] = "in",
    distribution: Distribution = "normal",
) -> Model:
    """Weights of variance 2 / ((1 + slope^2) * fan), for rectifiers (He et al., 2015).

    `slope` is that of a leaky rectifier. The fan "in" preserves the variance of the activations,
    and "out" that of their gradients.
    """
    if fan not in ("in", "out"):
        raise ValueError(f'fan must be "in" or "out", got {fan!r}')
    scale = 2 / (1 + _validate_finite("slope", slope) ** 2)
    sampler = _create_iid_sampler(
        distribution, lambda fan_in, fan_out: scale / (fan_in if fan == "in" else fan_out)
    )
    return _redraw_weights(model, sampler)


def orthogonal[Model: Module](model: Model, gain: float = 1.0) -> Model:
    """`gain` times a random orthogonal matrix, for each group or gate (Saxe et al., 2014).

    The matrix is (outputs, fan-in). Its rows are orthonormal, or its columns if those are fewer.
    """
    _validate_finite("gain", gain)

    def sample_orthogonal(groups: int, outputs: int, inputs: int, kernel_size: int) -> Array:
        shorter, longer = sorted((outputs, inputs * kernel_size))
        q, r = np.linalg.qr(generator.standard_normal((groups, longer, shorter)))
        # Removes the bias of QR's sign convention.
        q *= np.copysign(gain, gain * r.diagonal(0, 1, 2))[:, None]
        return q if outputs == longer else q.mT

    return _redraw_weights(model, sample_orthogonal)


def _validate_finite(name: str, value: object) -> float:
    number = require_float(name, value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    return number


def _create_iid_sampler(distribution: str, get_variance: Callable[[int, int], float]) -> Sampler:
    """`get_variance` takes the fan-in and the fan-out."""
    if distribution not in ("uniform", "normal"):
        raise ValueError(f'distribution must be "uniform" or "normal", got {distribution!r}')

    def sample_iid(groups: int, outputs: int, inputs: int, kernel_size: int) -> Array:
        shape = groups, outputs, inputs, kernel_size
        deviation = math.sqrt(get_variance(inputs * kernel_size, outputs * kernel_size))
        if distribution == "normal":
            return generator.normal(0, deviation, shape)
        return generator.uniform(-1, 1, shape) * (deviation * math.sqrt(3))

    return sample_iid


def _split_groups(array: Array, groups: int) -> Array:
    return array.reshape(groups, -1, *array.shape[1:])


def _get_weight_blocks(layer: Module) -> list[Array]:
    """Views that cover the layer's weight, each as (groups, outputs, inputs, *kernel)."""
    match layer:
        case layers.LinearWeightNorm():
            return [layer.v[None]]
        case layers.Linear() | layers.PartialLinear():
            return [layer.weight[None]]
        case layers.Bilinear():
            return [layer.weight.reshape(1, len(layer.weight), -1)]
        case Recurrent():
            parts = layer.weight[: layer.inputSize], layer.weight[layer.inputSize :]
            return [_split_groups(part.T, layer._gate_count) for part in parts]
        case layers.MultiHeadAttention():
            return [_split_groups(layer.weight, 3), layer.outWeight[None]]
        case MapConvolution():
            return []
        case layers.SpatialDepthWiseConvolution():
            return [layer.weight.swapaxes(0, 1)[:, :, None]]
        case layers.SpatialConvolutionLocal():
            return [layer.weight.reshape(-1, *layer.weight.shape[2:])]
        case Convolution():
            filters = _split_groups(layer._as_filters(layer.weight), layer.groups)
            return [filters.swapaxes(1, 2) if isinstance(layer, FullConvolution) else filters]
    return []


def _redraw_weights[Model: Module](model: Model, sampler: Sampler) -> Model:
    modules = get_unique_modules(model)
    supported = [module for module in modules if _get_weight_blocks(module)]
    if not supported:
        raise ValueError(
            f"found no linear, convolution or recurrent layer in {type(model).__name__}; "
            "other layers draw their parameters with reset()"
        )
    for layer in supported:
        for block in _get_weight_blocks(layer):
            groups, outputs, inputs, *kernel_shape = block.shape
            values = sampler(groups, outputs, inputs, math.prod(kernel_shape))
            copy_into(block, values.reshape(block.shape))
        for name in ("bias", "outBias"):
            if (bias := getattr(layer, name, None)) is not None:
                bias.fill(0)
    # Weight-normalized layers learn a direction v and a norm g instead of the weight.
    for module in modules:
        if isinstance(module, layers.WeightNorm) and module[0] in supported:
            module.v[...] = module._move_output_axis_first(module[0].weight).reshape(module.v.shape)
            _set_gain_to_norm(module)
        elif isinstance(module, layers.LinearWeightNorm):
            _set_gain_to_norm(module)
    return model


def _set_gain_to_norm(layer: layers.WeightNorm | layers.LinearWeightNorm) -> None:
    layer.g[...] = namespace(layer.v).linalg.norm(layer.v, axis=1).reshape(layer.g.shape)
