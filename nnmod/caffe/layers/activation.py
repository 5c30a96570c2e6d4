"""Elementwise layers, Dropout and Softmax."""

import math
from collections.abc import Callable

import numpy as np

from optim.runtime import Array, formula

from ... import layers as nn
from ...core.checks import validate_axis
from ...core.module import Module
from ...layers.activation.pointwise import Pointwise
from ..registry import BuildResult, Layer, chain_modules, register
from ..schema import Message, create_message, get_optional, is_train_phase

type _ModuleFactory = Callable[[Message], Module]


class Abs(nn.Abs):
    """y = |x|. The gradient at 0 is 0."""

    gradient = formula(lambda x, g: np.sign(x) * g)


class Clip(nn.HardTanh):
    """y = clip(x, low, high). The gradient is also propagated at the bounds."""

    gradient = formula(lambda x, g, low, high: np.where((x < low) | (x > high), 0, g))


class Step(Pointwise):
    """y = 1 where x > threshold, and 0 elsewhere."""

    function = formula(lambda x, threshold: np.where(np.isnan(x), x, np.where(x > threshold, 1, 0)))
    gradient = formula(lambda x, g, threshold: 0 * g)
    options = ("threshold",)

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold


class AxisSoftMax(nn.SoftMax):
    """SoftMax along `axis`, regardless of the layer that produced the scores."""

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def _get_axis(self, input: Array) -> int:
        return validate_axis(self.axis, input.ndim)


class SoftMax(AxisSoftMax):
    """An AxisSoftMax whose axis is Torch7's default. It has the printed form of `nn.SoftMax`."""


def create_scaling(factor: float) -> Module | None:
    """The module for y = factor * x, or None if that is the identity."""
    return None if factor == 1 else nn.MulConstant(factor)


def create_shift(shift: float) -> Module | None:
    """The module for y = x + shift, or None if that is the identity."""
    return None if shift == 0 else nn.AddConstant(shift)


def create_gate(*gate: Module | None) -> Module:
    """The module for y = x * gate(x)."""
    return nn.Sequential(nn.ConcatTable(nn.Identity(), chain_modules(*gate)), nn.CMulTable())


def create_softmax(rank: int, axis: int) -> Module:
    return SoftMax(axis) if (rank, axis) in ((1, 0), (2, 1), (4, 1)) else AxisSoftMax(axis)


def _register_elementwise(name: str) -> Callable[[_ModuleFactory], _ModuleFactory]:
    """Register a function from a layer's definition to a module that preserves the shape."""

    def add_factory(create: _ModuleFactory) -> _ModuleFactory:
        register(name)(lambda layer: (create(layer.spec), [layer.shape]))
        return create

    return add_factory


_register_elementwise("AbsVal")(lambda spec: Abs())
_register_elementwise("BNLL")(lambda spec: nn.SoftPlus())
_register_elementwise("ELU")(lambda spec: nn.ELU(spec.elu_param.alpha))
_register_elementwise("Sigmoid")(lambda spec: nn.Sigmoid())
_register_elementwise("TanH")(lambda spec: nn.Tanh())
_register_elementwise("Threshold")(lambda spec: Step(spec.threshold_param.threshold))


@_register_elementwise("ReLU")
def _create_relu(spec: Message) -> Module:
    slope = spec.relu_param.negative_slope
    return nn.LeakyReLU(slope) if slope else nn.ReLU()


@_register_elementwise("Swish")
def _create_swish(spec: Message) -> Module:
    return create_gate(create_scaling(spec.swish_param.beta), nn.Sigmoid())


@_register_elementwise("Power")
def _create_power(spec: Message) -> Module:
    options = spec.power_param
    if options.power == 0:
        return chain_modules(create_scaling(0), create_shift(1))
    power = None if options.power == 1 else nn.Power(options.power)
    return chain_modules(create_scaling(options.scale), create_shift(options.shift), power)


@_register_elementwise("Exp")
def _create_exp(spec: Message) -> Module:
    options = spec.exp_param
    log_base = _compute_log_base(options.base)
    return chain_modules(
        create_scaling(log_base * options.scale), create_shift(log_base * options.shift), nn.Exp()
    )


@_register_elementwise("Log")
def _create_log(spec: Message) -> Module:
    options = spec.log_param
    return chain_modules(
        create_scaling(options.scale),
        create_shift(options.shift),
        nn.Log(),
        create_scaling(1 / _compute_log_base(options.base)),
    )


def _compute_log_base(base: float) -> float:
    if base == -1:
        return 1.0
    if base <= 0 or base == 1:
        raise ValueError(f"base must be positive and not 1, or -1 for e; got {base}")
    return math.log(base)


@_register_elementwise("Dropout")
def _create_dropout(spec: Message) -> Module:
    is_training = is_train_phase(spec)  # None: the module follows the net's mode
    ratio = spec.dropout_param.dropout_ratio
    scales_in_testing = not spec.dropout_param.scale_train
    if is_training is False:
        return nn.MulConstant(1 - ratio) if scales_in_testing else nn.Identity()
    return nn.Dropout(ratio, v1=scales_in_testing, stochasticInference=bool(is_training))


@_register_elementwise("ReLU6")
def _create_relu6(spec: Message) -> Module:
    return nn.ReLU6()


@_register_elementwise("Clip")
def _create_clip(spec: Message) -> Module:
    options = spec.clip_param
    if missing := [field for field in ("min", "max") if not options.HasField(field)]:
        raise ValueError(f"clip_param needs min and max, but lacks {' and '.join(missing)}")
    return Clip(options.min, options.max)


@register("PReLU")
def build_prelu(layer: Layer) -> BuildResult:
    options = layer.spec.prelu_param
    shape = () if options.channel_shared else (layer.shape[layer.axis(1)],)
    module = nn.PReLU(*shape)
    filler = get_optional(options, "filler", create_message("Filler", value=0.25))
    layer.blob(module, "weight", filler, shape)
    return module, [layer.shape]


@register("Softmax")
def build_softmax(layer: Layer) -> BuildResult:
    axis = layer.axis(layer.spec.softmax_param.axis)
    return create_softmax(len(layer.shape), axis), [layer.shape]
