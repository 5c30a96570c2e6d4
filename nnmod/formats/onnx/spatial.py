"""Converters for convolution, upsampling and spatial normalization."""

from collections.abc import Sequence

import numpy as np

from optim.runtime import Shape

from ... import layers as nn
from ...layers.convolution.standard import Convolution
from ...layers.convolution.transposed import FullConvolution
from ...layers.normalization.contrast import LocalNormalization
from ...layers.vision.upsampling import UpSamplingBase
from ...trees import is_table, iter_leaves
from .graph import FREE_AXIS_REASON, Graph, Tensor, TensorTree
from .layout import with_batch_layout as with_batch_layout
from .layout import with_free_batch_layout
from .pooling import add_max_pool as add_max_pool
from .pooling import add_sum_pool as add_sum_pool
from .registry import register
from .shapes import add_padding, order_pads

# Convolution


def _add_convolution(
    graph: Graph, operator: str, module: Convolution, x: str, **attributes: list[int]
) -> str:
    stride, padding, dilation, groups = module._get_geometry()
    # A depthwise convolution stores its bias as a matrix of outputs by inputs.
    biases = [bias.T.ravel() for bias in iter_leaves(module.bias)]
    return graph.op(
        operator,
        x,
        module._as_filters(module.weight),
        *biases,
        outputs=1,
        kernel_shape=module._get_per_axis("k"),
        strides=stride,
        pads=order_pads(padding),
        dilations=dilation,
        group=groups,
        **attributes,
    )


@register(Convolution, nn.SpatialDepthWiseConvolution)
@with_free_batch_layout
def _convert_convolution(graph: Graph, module: Convolution, x: str, size: Shape) -> str:
    return _add_convolution(graph, "Conv", module, x)


@register(FullConvolution)
def _convert_full_convolution(graph: Graph, module: FullConvolution, input: TensorTree) -> str:
    def add_node(graph: Graph, module: FullConvolution, x: str, size: Shape) -> str:
        output_padding = np.array(module._get_per_axis("adj", 0))
        if is_table(input):  # the second entry determines the output's size
            if -1 in (*size, *input[1].shape[-len(size) :]):
                raise NotImplementedError(FREE_AXIS_REASON)
            output_padding += graph.expected.shape[-len(size) :]
            output_padding -= module._compute_output_size(size, None)
        attributes = {"output_padding": output_padding.tolist()}
        return _add_convolution(graph, "ConvTranspose", module, x, **attributes)

    return with_free_batch_layout(add_node)(graph, module, input)


# Upsampling


@register(UpSamplingBase)
@with_free_batch_layout
def _convert_upsampling(graph: Graph, module: UpSamplingBase, x: str, size: Shape) -> str:
    if -1 in size and module.scale_factor is not None:
        sizes = graph.op("Mul", graph.op("Shape", x), [1, 1] + [module.scale_factor] * len(size))
    else:
        leading_sizes = graph.op("Shape", x, end=2)
        sizes = graph.op("Concat", leading_sizes, module._compute_output_size(size), axis=0)
    coordinates = "asymmetric" if module.mode == "nearest" else "align_corners"
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    return graph.op("Resize", x, None, None, sizes, outputs=1, mode=module.mode, **options)


# Normalization


@register(nn.SpatialCrossMapLRN)
@with_free_batch_layout
def _convert_lrn(graph: Graph, module: nn.SpatialCrossMapLRN, x: str, size: Shape) -> str:
    window = module.size
    alpha = float(module.alpha)
    beta = float(module.beta)
    if window % 2 and min(alpha, beta) > 0:  # ONNX Runtime's LRN supports nothing else
        return graph.op("LRN", x, size=window, alpha=alpha, beta=beta, bias=float(module.k))
    squares = graph.op("Unsqueeze", graph.op("Mul", x, x), [1])
    amounts = [(0, 0), (0, 0), ((window - 1) // 2, window // 2), (0, 0), (0, 0)]
    means = graph.op(
        "AveragePool", add_padding(graph, squares, amounts), kernel_shape=[window, 1, 1]
    )
    base = graph.op("Add", graph.op("Mul", graph.op("Squeeze", means, [1]), alpha), module.k)
    return graph.op("Div", x, graph.op("Pow", base, beta))


@register(nn.BatchNormalization)
def _convert_batch_normalization(graph: Graph, module: nn.BatchNormalization, x: Tensor) -> str:
    if x.ndim > len(module.axes) + 1:
        return normalize_by_running_statistics(graph, module, x)
    batch = graph.op("Unsqueeze", x, [0])
    return graph.op("Squeeze", normalize_by_running_statistics(graph, module, batch), [0])


def normalize_by_running_statistics(graph: Graph, module: nn.BatchNormalization, x: str) -> str:
    mean = module.running_mean
    gain = np.ones_like(mean) if module.weight is None else module.weight
    bias = np.zeros_like(mean) if module.bias is None else module.bias
    inputs = x, gain, bias, mean, module.running_var
    return graph.op("BatchNormalization", *inputs, epsilon=float(module.eps))


def compute_moments(graph: Graph, x: str, axes: Sequence[int]) -> tuple[str, str]:
    """`x` minus its mean over `axes`, and its variance."""
    centered = graph.op("Sub", x, graph.op("ReduceMean", x, axes=axes))
    return centered, graph.op("ReduceMean", graph.op("Mul", centered, centered), axes=axes)


def normalize_by_batch_statistics(graph: Graph, module: nn.BatchNormalization, x: Tensor) -> str:
    centered, variance = compute_moments(graph, x, [0, *range(2, x.ndim)])
    return graph.op("Div", centered, graph.op("Sqrt", graph.op("Add", variance, module.eps)))


@register(nn.SpatialSubtractiveNormalization, nn.SpatialDivisiveNormalization)
@register(nn.SpatialContrastiveNormalization)
@with_free_batch_layout
def _convert_local_normalization(
    graph: Graph, module: LocalNormalization, x: str, size: Shape
) -> str:
    kernel = module.kernel if module.kernel.ndim == 2 else np.outer(module.kernel, module.kernel)
    filters = np.tile(kernel / kernel.sum() / module.nInputPlane, (1, module.nInputPlane, 1, 1))
    pads = [side // 2 for side in kernel.shape * 2]
    image_shape = graph.op("Concat", [1, module.nInputPlane], graph.op("Shape", x, start=2), axis=0)
    coverage = graph.op("Conv", graph.op("Expand", 1, image_shape), filters, pads=pads)
    if isinstance(module, nn.SpatialSubtractiveNormalization | nn.SpatialContrastiveNormalization):
        x = graph.op("Sub", x, graph.op("Div", graph.op("Conv", x, filters, pads=pads), coverage))
    if not isinstance(module, nn.SpatialDivisiveNormalization):
        return x
    energy = graph.op("Conv", graph.op("Mul", x, x), filters, pads=pads)
    deviation = graph.op("Div", graph.op("Sqrt", energy), coverage)
    is_small = graph.op("LessOrEqual", deviation, module.threshold)
    return graph.op("Div", x, graph.op("Where", is_small, module.thresval, deviation))
