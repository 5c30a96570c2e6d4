"""Normalizations: built-in layers if their weights are initializers, and else arithmetic."""

from .... import layers as nn
from ..builder import GraphBuilder, Operand, Value
from .convolution import get_axes_from
from .registry import register_lowering
from .shapes import concatenate_sizes

_BATCH_NORMALIZATIONS = {
    2: nn.BatchNormalization,
    4: nn.SpatialBatchNormalization,
    5: nn.VolumetricBatchNormalization,
}


def _get_affine_parameters(weight: Value, bias: Value | None) -> dict[str, Value | None] | None:
    """The arguments for a built-in layer, which omits constant ones and zeros, if one fits."""
    parameters: dict[str, Value | None] = {}
    for name, value, neutral_value in (("weight", weight, 1), ("bias", bias, 0)):
        if value is None or (value.is_constant and (value.array == neutral_value).all()):
            parameters[name] = None
        elif (
            value.is_parameter
            and weight.array is not None
            and value.array.shape == weight.array.shape
        ):
            parameters[name] = value
        else:
            return None
    return parameters if parameters["weight"] or not parameters["bias"] else None


def _compute_moments(builder: GraphBuilder, x: Value, axes: Operand) -> tuple[Value, Value]:
    mean = builder.apply("ReduceMean", x, axes)
    centered = builder.apply("Sub", x, mean)
    return mean, builder.apply("ReduceMean", builder.apply("Mul", centered, centered), axes)


def _invert_deviation(builder: GraphBuilder, variance: Value, epsilon: float) -> Value:
    return builder.apply(
        "Reciprocal", builder.apply("Sqrt", builder.apply("Add", variance, epsilon))
    )


def _standardize_values(
    builder: GraphBuilder, x: Value, mean: Value, variance: Value, epsilon: float
) -> Value:
    centered = builder.apply("Sub", x, mean)
    return builder.apply("Mul", centered, _invert_deviation(builder, variance, epsilon))


def _scale_channels(builder: GraphBuilder, y: Value, weight: Value, bias: Value, x: Value) -> Value:
    """`y * weight + bias` for `y` of shape (N, C, L), in the shape of `x`."""
    apply = builder.apply
    y = apply("Mul", y, apply("Reshape", weight, [-1, 1]))
    return apply("Reshape", apply("Add", y, apply("Reshape", bias, [-1, 1])), builder.get_shape(x))


def _validate_stash_type(stash_type: int) -> None:
    if stash_type != 1:
        raise ValueError(f"stash_type is {stash_type}, but only 1 (float32) is supported")


@register_lowering("BatchNormalization")
def _lower_batch_normalization(
    builder: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    output_count: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Value]:
    if not spatial or output_count > 3:
        raise ValueError("spatial=0 and the training outputs of opsets before 14 are not supported")
    apply = builder.apply
    channels = apply("Reshape", x, [0, 0, -1])
    statistics = [apply("Reshape", vector, [-1, 1]) for vector in (mean, variance)]
    running_statistics = []
    if training_mode:
        statistics = list(_compute_moments(builder, channels, [0, 2]))
        for old, new in zip((mean, variance), statistics, strict=True):
            update = apply("Mul", apply("Reshape", new, [-1]), 1 - momentum)
            running_statistics.append(apply("Add", apply("Mul", old, momentum), update))
    parameters = _get_affine_parameters(weight, bias)
    if parameters is None or mean.array is None or variance.array is None:
        y = _standardize_values(builder, channels, statistics[0], statistics[1], epsilon)
        return [_scale_channels(builder, y, weight, bias, x), *running_statistics]
    builder.is_training |= bool(training_mode)
    layer_class = _BATCH_NORMALIZATIONS.get(x.rank or 0, nn.SpatialBatchNormalization)
    layer = layer_class(weight.array.size, epsilon, 1 - momentum, bool(parameters["weight"]))
    layer.running_mean = mean.array.reshape(weight.array.shape).copy()
    layer.running_var = variance.array.reshape(weight.array.shape).copy()
    if x.rank in _BATCH_NORMALIZATIONS:
        return [builder.apply_layer(layer, x, **parameters), *running_statistics]
    y = builder.apply_layer(layer, apply("Unsqueeze", channels, [2]), **parameters)
    return [apply("Reshape", y, builder.get_shape(x)), *running_statistics]


def _spans_last_axes(x: Value, weight: Value, axis: int) -> bool:
    """Whether `weight` has the shape of the normalized axes."""
    if weight.array is None or 1 in weight.array.shape:  # which may broadcast
        return False
    return weight.array.ndim == (-axis if axis < 0 else (x.rank or 0) - axis) > 0


@register_lowering("LayerNormalization")
def _lower_layer_normalization(
    builder: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    _validate_stash_type(stash_type)
    mean, variance = _compute_moments(builder, x, get_axes_from(builder, x, axis))
    if (parameters := _get_affine_parameters(weight, bias)) and _spans_last_axes(x, weight, axis):
        layer = nn.LayerNorm(weight.array.shape, epsilon, bool(parameters["weight"]))
        y = builder.apply_layer(layer, x, **parameters)
    else:
        y = builder.apply("Mul", _standardize_values(builder, x, mean, variance, epsilon), weight)
        y = y if bias is None else builder.apply("Add", y, bias)
    return [y, mean, _invert_deviation(builder, variance, epsilon)]


@register_lowering("RMSNormalization")
def _lower_rms_normalization(
    builder: GraphBuilder,
    x: Value,
    weight: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    _validate_stash_type(stash_type)
    if weight.is_parameter and _spans_last_axes(x, weight, axis):
        return builder.apply_layer(nn.RMSNorm(weight.array.shape, epsilon), x, weight=weight)
    apply = builder.apply
    mean_square = apply("ReduceMean", apply("Mul", x, x), get_axes_from(builder, x, axis))
    return apply("Mul", apply("Mul", x, _invert_deviation(builder, mean_square, epsilon)), weight)


def _normalize_groups(builder: GraphBuilder, groups: Value, epsilon: float) -> Value:
    return _standardize_values(builder, groups, *_compute_moments(builder, groups, [2]), epsilon)


def _as_vector(value: Value) -> Value:
    return Value(value.dtype, array=value.array.reshape(-1), gradient=value.gradient.reshape(-1))


@register_lowering("GroupNormalization")
def _lower_group_normalization(
    builder: GraphBuilder,
    x: Value,
    weight: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    _validate_stash_type(stash_type)
    if weight.is_parameter and bias.is_parameter:
        layer = nn.GroupNorm(num_groups, weight.array.size, epsilon)
        return builder.apply_layer(layer, x, weight=_as_vector(weight), bias=_as_vector(bias))
    y = _normalize_groups(builder, builder.apply("Reshape", x, [0, num_groups, -1]), epsilon)
    y = builder.apply("Reshape", y, concatenate_sizes(builder, [0], builder.get_size(x, 1), [-1]))
    return _scale_channels(builder, y, weight, bias, x)


@register_lowering("InstanceNormalization")
def _lower_instance_normalization(
    builder: GraphBuilder, x: Value, weight: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    if parameters := _get_affine_parameters(weight, bias):
        layer = nn.InstanceNorm(weight.array.size, epsilon, bool(parameters["weight"]))
        return builder.apply_layer(layer, x, **parameters)
    y = _normalize_groups(builder, builder.apply("Reshape", x, [0, 0, -1]), epsilon)
    return _scale_channels(builder, y, weight, bias, x)


@register_lowering("LpNormalization")
def _lower_lp_normalization(
    builder: GraphBuilder, x: Value, *, axis: int = -1, p: int = 2
) -> Value:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, got {p}")
    apply = builder.apply
    norm = apply("ReduceL2", x, [axis]) if p == 2 else apply("ReduceSum", apply("Abs", x), [axis])
    return apply("Div", x, apply("Where", apply("Equal", norm, 0), 1, norm))


@register_lowering("LRN")
def _lower_response_normalization(
    builder: GraphBuilder,
    x: Value,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Value:
    if x.rank == 4 and size % 2:
        return builder.apply_layer(nn.SpatialCrossMapLRN(size, alpha, beta, bias), x)
    apply = builder.apply
    squares = apply("Unsqueeze", apply("Reshape", apply("Mul", x, x), [0, 0, -1]), [1])
    pads = (size - 1) // 2, 0, size // 2, 0
    means = apply("AveragePool", squares, kernel_shape=(size, 1), pads=pads, count_include_pad=1)
    base = apply("Add", apply("Mul", apply("Reshape", means, builder.get_shape(x)), alpha), bias)
    return apply("Div", x, apply("Pow", base, beta))
