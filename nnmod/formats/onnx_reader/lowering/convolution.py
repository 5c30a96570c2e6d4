"""Convolution and pooling, as built-in layers wherever one has the configuration."""

from collections.abc import Sequence
from typing import Any

from .... import layers as nn
from ....core.module import Module
from ....layers.pooling.standard import Pooling
from ..builder import END, GraphBuilder, Value
from ..operators.spatial import AveragePool, Conv, ConvTranspose, MaxPool, PoolingOperator
from .registry import register_lowering
from .shapes import concatenate_sizes, create_range


def _name_by_axis(**settings: Sequence[int]) -> dict[str, Any]:
    """Arguments such as kH and kW, from sequences in array order. One axis gets a height of 1."""
    arguments: dict[str, int] = {}
    for prefix, values in settings.items():
        values = (int(prefix not in ("pad", "adj")), *values) if len(values) == 1 else values
        axes = zip("THW"[-len(values) :], values, strict=True)
        arguments |= {prefix + axis: value for axis, value in axes}
    return arguments


def _has_parameters(weight: Value, bias: Value | None) -> bool:
    return weight.is_parameter and 3 <= weight.array.ndim <= 5 and (not bias or bias.is_parameter)


def _apply_convolution(
    builder: GraphBuilder, layer: Module, x: Value, weight: Value, bias: Value | None
) -> Value:
    if weight.array.ndim > 3:
        return builder.apply_layer(layer, x, weight=weight, bias=bias)
    weight = Value(
        weight.dtype, array=weight.array[:, :, None], gradient=weight.gradient[:, :, None]
    )
    y = builder.apply_layer(layer, builder.apply("Unsqueeze", x, [2]), weight=weight, bias=bias)
    return builder.apply("Squeeze", y, [2])


def _pad_to_same_size(
    builder: GraphBuilder, x: Value, operator: Conv, kernel: Sequence[int]
) -> Value:
    apply = builder.apply
    last_positions = apply("Sub", apply("Slice", builder.get_shape(x), [2], [END]), 1)
    remainders = apply("Mod", last_positions, operator.get_strides(len(kernel)))
    totals = apply("Max", apply("Sub", (operator.get_spans(kernel) - 1).tolist(), remainders), 0)
    smaller = apply("Div", totals, 2)
    larger = apply("Sub", totals, smaller)
    before, after = (smaller, larger) if operator.auto_pad == "SAME_UPPER" else (larger, smaller)
    return apply("Pad", x, concatenate_sizes(builder, [0, 0], before, [0, 0], after))


@register_lowering("Conv")
def _lower_convolution(
    builder: GraphBuilder, x: Value, weight: Value, bias: Value | None = None, **attributes: Any
) -> Value:
    if not _has_parameters(weight, bias):
        return builder.apply("Conv", x, weight, bias, **attributes)
    operator = Conv(**attributes)
    output_count, group_size, *kernel = weight.array.shape
    rank = len(kernel)
    operator.get_spans(kernel)  # which validates kernel_shape
    before, after = zip(*operator.get_explicit_padding(rank), strict=True)
    if operator.pads_to_same_size:
        x = _pad_to_same_size(builder, x, operator, kernel)
        before = (0,) * rank
    elif before != after:
        x = builder.apply("Pad", x, [0, 0, *before, 0, 0, *after])
        before = (0,) * rank
    arguments = _name_by_axis(k=kernel, d=operator.get_strides(rank), pad=before)
    layer_class: Any = nn.VolumetricConvolution if rank == 3 else nn.SpatialConvolution
    if max(dilations := operator.get_dilations(rank)) > 1:
        arguments |= _name_by_axis(dilation=dilations)
        layer_class = nn.VolumetricDilatedConvolution if rank == 3 else nn.SpatialDilatedConvolution
    groups = operator.group
    layer = layer_class(group_size * groups, output_count, groups=groups, **arguments)
    return _apply_convolution(builder, layer, x, weight, bias)


@register_lowering("ConvTranspose")
def _lower_transposed_convolution(
    builder: GraphBuilder, x: Value, weight: Value, bias: Value | None = None, **attributes: Any
) -> Value:
    operator = ConvTranspose(**attributes)
    if _has_parameters(weight, bias) and not (operator.pads_to_same_size or operator.output_shape):
        input_count, group_size, *kernel = weight.array.shape
        rank = len(kernel)
        operator.get_spans(kernel)  # which validates kernel_shape
        before, after = zip(*operator.get_explicit_padding(rank), strict=True)
        strides = operator.get_strides(rank)
        dilations = operator.get_dilations(rank)
        extra = operator.output_padding or (0,) * rank
        if (
            before == after
            and all(map(int.__lt__, extra, strides))
            and (rank < 3 or max(dilations) == 1)
        ):
            arguments = _name_by_axis(k=kernel, d=strides, pad=before, adj=extra)
            arguments |= {} if rank == 3 else _name_by_axis(dilation=dilations)
            layer_class = nn.VolumetricFullConvolution if rank == 3 else nn.SpatialFullConvolution
            groups = operator.group
            layer = layer_class(input_count, group_size * groups, groups=groups, **arguments)
            return _apply_convolution(builder, layer, x, weight, bias)
    return builder.apply("ConvTranspose", x, weight, bias, **attributes)


def _create_pooling_layer[Layer: Pooling](
    layer_class: type[Layer], operator: PoolingOperator
) -> Layer | None:
    kernel = operator.kernel_shape
    if len(kernel) != 2 or operator.auto_pad != "NOTSET" or max(operator.get_dilations(2)) > 1:
        return None
    before, after = zip(*operator.get_explicit_padding(2), strict=True)
    if before != after or any(2 * pad > size for pad, size in zip(before, kernel, strict=True)):
        return None
    layer = layer_class(**_name_by_axis(k=kernel, d=operator.get_strides(2), pad=before))
    return layer.ceil() if operator.ceil_mode else layer


@register_lowering("MaxPool")
def _lower_max_pooling(builder: GraphBuilder, x: Value, **attributes: Any) -> list[Value]:
    layer = _create_pooling_layer(nn.SpatialMaxPooling, MaxPool(**attributes))
    y = builder.apply_layer(layer, x) if layer else builder.apply("MaxPool", x, **attributes)
    return [y, builder.apply("MaxPoolIndices", x, **attributes)]


@register_lowering("AveragePool")
def _lower_average_pooling(builder: GraphBuilder, x: Value, **attributes: Any) -> Value:
    operator = AveragePool(**attributes)
    if layer := _create_pooling_layer(nn.SpatialAveragePooling, operator):
        return builder.apply_layer(
            layer if operator.count_include_pad else layer.setCountExcludePad(), x
        )
    return builder.apply("AveragePool", x, **attributes)


def get_axes_from(builder: GraphBuilder, x: Value, first: int) -> Value | list[int]:
    """The axis `first` of `x`, and all later ones."""
    if x.rank is not None:
        return list(range(x.rank))[first:]
    return builder.apply("Slice", create_range(builder, builder.get_rank(x)), [first], [END])


@register_lowering("GlobalAveragePool")
def _lower_global_average_pooling(builder: GraphBuilder, x: Value) -> Value:
    return builder.apply("ReduceMean", x, get_axes_from(builder, x, 2))


@register_lowering("GlobalMaxPool")
def _lower_global_max_pooling(builder: GraphBuilder, x: Value) -> Value:
    return builder.apply("ReduceMax", x, get_axes_from(builder, x, 2))
