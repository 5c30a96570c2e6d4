"""Activations, casts, and arithmetic that is composed of other operators."""

import functools
from collections.abc import Callable

import numpy as np

from .... import layers as nn
from ....core.module import Module
from ..builder import GraphBuilder, Value, create_constant
from ..modules import OnnxLogSoftMax
from ..operators.views import get_dtype
from .registry import Lowering, register_lowering


def _get_scalar(value: Value | None, name: str, default: float) -> float:
    if value is not None and not value.is_constant:
        raise ValueError(f"{name} must be a constant")
    return default if value is None else value.array.item()


@register_lowering("Identity")
def _lower_identity(builder: GraphBuilder, x: Value) -> Value:
    return x


@register_lowering("Cast")
def _lower_cast(
    builder: GraphBuilder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Value:
    """`saturate` and `round_mode` apply only to 8-bit floats, which `get_dtype` rejects."""
    return builder.cast(x, get_dtype(to))


@register_lowering("CastLike")
def _lower_cast_like(
    builder: GraphBuilder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return builder.cast(x, like.dtype)


@register_lowering("Dropout")
def _lower_dropout(
    builder: GraphBuilder,
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
) -> list[Value]:
    is_training = _get_scalar(training_mode, "training_mode", False)
    if is_training and (probability := _get_scalar(ratio, "ratio", 0.5)):
        if seed is not None:
            raise ValueError(f"seed={seed} is not supported in training mode; use nn.manualSeed")
        builder.is_training = True
        return [builder.apply_layer(nn.Dropout(probability), x)]
    return [x, builder.apply("Expand", create_constant(True), builder.get_shape(x))]


# Activations


def _create_activation_lowering(create_layer: Callable[[], Module]) -> Lowering:
    return lambda builder, x: builder.apply_layer(create_layer(), x)


register_lowering("Relu")(_create_activation_lowering(nn.ReLU))
register_lowering("Sigmoid")(_create_activation_lowering(nn.Sigmoid))
register_lowering("Softsign")(_create_activation_lowering(nn.SoftSign))
register_lowering("Tanh")(_create_activation_lowering(nn.Tanh))


@register_lowering("Gelu")
def _lower_gelu(builder: GraphBuilder, x: Value, *, approximate: str = "none") -> Value:
    return builder.apply_layer(nn.GELU(approximate), x)


@register_lowering("LeakyRelu")
def _lower_leaky_relu(builder: GraphBuilder, x: Value, *, alpha: float = 0.01) -> Value:
    return builder.apply_layer(nn.LeakyReLU(alpha), x)


@register_lowering("Elu")
def _lower_elu(builder: GraphBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return builder.apply_layer(nn.ELU(alpha), x)


@register_lowering("Selu")
def _lower_selu(
    builder: GraphBuilder,
    x: Value,
    *,
    alpha: float = 1.6732632423543772,
    gamma: float = 1.0507009873554805,
) -> Value:
    return builder.apply("Mul", _lower_elu(builder, x, alpha=alpha), gamma)


@register_lowering("Celu")
def _lower_celu(builder: GraphBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return builder.apply("Mul", _lower_elu(builder, builder.apply("Div", x, alpha)), alpha)


@register_lowering("Swish")
def _lower_swish(builder: GraphBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    gate = builder.apply_layer(nn.Sigmoid(), builder.apply("Mul", x, alpha))
    return builder.apply("Mul", x, gate)


@register_lowering("Mish")
def _lower_mish(builder: GraphBuilder, x: Value) -> Value:
    return builder.apply("Mul", x, builder.apply_layer(nn.Tanh(), builder.apply("Softplus", x)))


@register_lowering("ThresholdedRelu")
def _lower_thresholded_relu(builder: GraphBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return builder.apply_layer(nn.Threshold(alpha, 0.0), x)


@register_lowering("Clip")
def _lower_clip(
    builder: GraphBuilder, x: Value, low: Value | None = None, high: Value | None = None
) -> Value:
    if low and high and low.is_constant and high.is_constant and x.dtype.kind == "f":
        bounds = low.array.item(), high.array.item()
        if not x.is_on_host and bounds[0] < bounds[1]:
            return builder.apply_layer(nn.HardTanh(*bounds), x)
    x = x if low is None else builder.apply("Max", x, low)
    return x if high is None else builder.apply("Min", x, high)


def _create_softmax_lowering(create_layer: Callable[[int], Module]) -> Lowering:
    def lower_softmax(
        builder: GraphBuilder, x: Value, *, opset: int, axis: int | None = None
    ) -> Value:
        if axis is None:
            axis = -1 if opset >= 13 else 1
        if opset >= 13 or axis == -1 or axis + 1 == x.rank:
            return builder.apply_layer(create_layer(axis), x)
        # Older opsets normalize over `axis` and all later axes together.
        y = builder.apply_layer(create_layer(-1), builder.apply("Flatten", x, axis=axis))
        return builder.apply("Reshape", y, builder.get_shape(x))

    return lower_softmax


register_lowering("Softmax")(_create_softmax_lowering(nn.SoftMax))
register_lowering("LogSoftmax")(_create_softmax_lowering(OnnxLogSoftMax))


# Arithmetic


def _create_fold_lowering(kind: str) -> Callable[..., Value]:
    return lambda builder, *terms: functools.reduce(functools.partial(builder.apply, kind), terms)


register_lowering("Max")(_create_fold_lowering("Max"))
register_lowering("Min")(_create_fold_lowering("Min"))
register_lowering("Sum")(_create_fold_lowering("Add"))


@register_lowering("Mean")
def _lower_mean(builder: GraphBuilder, *terms: Value) -> Value:
    return builder.apply("Div", _create_fold_lowering("Add")(builder, *terms), len(terms))


@register_lowering("Pow")
def _lower_power(builder: GraphBuilder, x: Value, exponent: Value) -> Value:
    if exponent.is_constant and np.array_equal(exponent.array, 2):
        return builder.apply("Mul", x, x)
    return builder.apply("Pow", x, exponent)


@register_lowering("Tan")
def _lower_tangent(builder: GraphBuilder, x: Value) -> Value:
    return builder.apply("Div", builder.apply("Sin", x), builder.apply("Cos", x))


# Reductions


def _create_sum_lowering(
    transform: Callable[[GraphBuilder, Value], Value], takes_log: bool
) -> Lowering:
    def lower_sum(
        builder: GraphBuilder,
        x: Value,
        axes: Value | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        options = {"keepdims": keepdims, "noop_with_empty_axes": noop_with_empty_axes}
        total = builder.apply("ReduceSum", transform(builder, x), axes, **options)
        return builder.apply("Log", total) if takes_log else total

    return lower_sum


register_lowering("ReduceL1")(_create_sum_lowering(lambda b, x: b.apply("Abs", x), False))
register_lowering("ReduceSumSquare")(_create_sum_lowering(lambda b, x: b.apply("Mul", x, x), False))
register_lowering("ReduceLogSum")(_create_sum_lowering(lambda b, x: x, True))


@register_lowering("ReduceMax")
def _lower_maximum(
    builder: GraphBuilder, x: Value, axes: Value | None = None, **attributes: int
) -> Value:
    if x.dtype.kind != "b":
        return builder.apply("ReduceMax", x, axes, **attributes)
    count = builder.apply("ReduceSum", builder.cast(x, np.dtype("int64")), axes, **attributes)
    return builder.apply("Greater", count, 0)  # also false for an empty set


@register_lowering("ReduceLogSumExp")
def _lower_log_sum_exp(
    builder: GraphBuilder,
    x: Value,
    axes: Value | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    apply = builder.apply
    options = {"noop_with_empty_axes": noop_with_empty_axes}
    maximum = apply("ReduceMax", x, axes, **options)
    shift = apply("Where", apply("IsInf", maximum), 0, maximum)
    total = apply("ReduceSum", apply("Exp", apply("Sub", x, shift)), axes, **options)
    result = apply("Add", apply("Log", total), shift)
    return result if keepdims else apply("ReduceSum", result, axes, keepdims=0, **options)
