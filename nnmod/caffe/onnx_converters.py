"""ONNX converters for the modules in `nnmod.caffe.layers`."""

import numpy as np

from optim.runtime import Shape

from ..core.module import Module
from ..formats.onnx.graph import END, Graph, Tensor
from ..formats.onnx.names import prune_model
from ..formats.onnx.pooling import compute_regular_attributes
from ..formats.onnx.registry import register
from ..formats.onnx.spatial import (
    add_max_pool,
    add_sum_pool,
    compute_moments,
    normalize_by_batch_statistics,
    normalize_by_running_statistics,
    with_batch_layout,
)
from ..trees import iter_leaves
from .dataflow import Dataflow
from .layers.activation import Step
from .layers.dense import Broadcast, Parameter
from .layers.fork_normalization import L2Normalize
from .layers.normalization import MVN, BatchNorm
from .layers.pooling import MaskedMaxPooling, SkippingMaxPooling, StochasticPooling
from .layers.resizing import Interp, InterpLike, Unpooling
from .layers.selection import ArgMax
from .layers.shape import Crop
from .net import Net
from .subnets import extract_subnet


@prune_model.register
def _prune_net(net: Net, names: list[str], input_count: int) -> Module:
    """It takes all of the net's sources if `input_count` is their number, or else those needed."""
    layers = net._get_wired_layers("outputs")
    dataflow = Dataflow(layers)
    outputs = dataflow.find_outputs(names).values()
    indices = {top.layer for top in dataflow.find_dependencies(outputs)}
    source_indices = [index for index, layer in enumerate(layers) if layer.is_source]
    if input_count == len(source_indices):
        indices.update(source_indices)
    subnet = extract_subnet(layers, indices, outputs)
    for attribute in ("sources", "inputNames"):
        if source_names := getattr(net, attribute, None):
            pairs = zip(source_indices, source_names, strict=False)
            setattr(subnet, attribute, [name for index, name in pairs if index in indices])
    return subnet


@register(Step)
def _convert_step(graph: Graph, module: Step, x: Tensor) -> str:
    return graph.op("Where", graph.op("Greater", x, module.threshold), 1, 0)


@register(Parameter)
def _convert_parameter(graph: Graph, module: Parameter, x: Tensor) -> str:
    return graph.add_constant(module.weight)


@register(Broadcast)
def _convert_broadcast(graph: Graph, module: Broadcast, inputs: list[Tensor]) -> str:
    x, operand = inputs
    trailing_axes = list(range(operand.ndim, x.ndim - module.axis))
    aligned = graph.op("Unsqueeze", operand, trailing_axes) if trailing_axes else operand
    return graph.op("Mul" if module.multiplies else "Add", x, aligned)


@register(Crop)
def _convert_crop(graph: Graph, module: Crop, inputs: list[Tensor]) -> str:
    x, reference = inputs
    starts = list(module.offsets)
    axes = list(range(-len(starts), 0))
    stops = graph.op("Add", graph.op("Shape", reference, start=axes[0]), starts)
    return graph.op("Slice", x, starts, stops, axes)


@register(BatchNorm)
def _convert_batch_norm(graph: Graph, module: BatchNorm, x: Tensor) -> str:
    if module.useGlobalStats is False and not module._is_frozen():
        return normalize_by_batch_statistics(graph, module, x)
    return normalize_by_running_statistics(graph, module, x)


@register(MVN)
def _convert_mvn(graph: Graph, module: MVN, x: Tensor) -> str:
    centered, variance = compute_moments(graph, x, list(range(module.start, x.ndim)))
    if not module.normalizeVariance:
        return centered
    return graph.op("Div", centered, graph.op("Add", graph.op("Sqrt", variance), module.eps))


@register(SkippingMaxPooling)
@with_batch_layout
def _convert_skipping_max_pooling(
    graph: Graph, module: SkippingMaxPooling, x: str, size: Shape
) -> str:
    is_inside_image = np.outer(*(axis.starts < axis.size for axis in module._create_windows(size)))
    upper_bounds = np.where(is_inside_image, np.inf, np.finfo(np.float32).min)
    return graph.op("Min", add_max_pool(graph, module, x, size), upper_bounds)


@register(StochasticPooling)
@with_batch_layout
def _convert_stochastic_pooling(
    graph: Graph, module: StochasticPooling, x: str, size: Shape
) -> str:
    if module.draws:
        raise NotImplementedError(
            "its phase is TRAIN, so it samples randomly in evaluation mode too"
        )
    square_sum = add_sum_pool(graph, module, graph.op("Mul", x, x), size)
    total = add_sum_pool(graph, module, x, size)
    return graph.op("Div", square_sum, graph.op("Add", total, np.finfo(np.float32).tiny))


@register(ArgMax)
def _convert_argmax(graph: Graph, module: ArgMax, x: Tensor) -> str:
    source, axis = (graph.op("Flatten", x), 1) if module.axis is None else (x, module.axis)
    count = x.compute_static(
        lambda array: array[0].size if module.axis is None else array.shape[axis]
    )
    # Caffe resolves a tie to the last index and ONNX to the first, so the axis is reversed.
    flipped = graph.op("Slice", source, [-1], [-END], [axis], [-1])
    values, flipped_indices = graph.op("TopK", flipped, [module.top_k], outputs=2, axis=axis)
    indices = graph.op(
        "Sub", count - 1, graph.op("Cast", flipped_indices, to=graph.get_element_type("f"))
    )
    if module.axis is not None:
        return values if module.returns_values else indices
    result = graph.op("Concat", indices, values, axis=1) if module.returns_values else indices
    return graph.reshape(result, next(iter_leaves(graph.expected)).shape)


@register(L2Normalize)
def _convert_l2_normalize(graph: Graph, module: L2Normalize, x: Tensor) -> str:
    square_sum = graph.op("ReduceSumSquare", x, axes=module.get_axes(x.ndim))
    return graph.op("Div", x, graph.op("Sqrt", graph.op("Add", square_sum, module.eps)))


def _add_bilinear_resize(graph: Graph, x: Tensor, size: str) -> str:
    sizes = graph.op("Concat", graph.op("Shape", x, end=2), size, axis=0)
    options = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    return graph.op("Resize", x, None, None, sizes, outputs=1, **options)


@register(Interp)
def _convert_interp(graph: Graph, module: Interp, x: Tensor) -> str:
    steps = graph.op("Div", graph.op("Sub", graph.op("Shape", x, start=2), [1]), [module.shrink])
    return _add_bilinear_resize(
        graph, x, graph.op("Add", graph.op("Mul", steps, [module.zoom]), [1])
    )


@register(InterpLike)
def _convert_interp_like(graph: Graph, module: InterpLike, inputs: list[Tensor]) -> str:
    return _add_bilinear_resize(graph, inputs[0], graph.op("Shape", inputs[1], start=2))


@register(MaskedMaxPooling)
def _convert_masked_max_pooling(graph: Graph, module: MaskedMaxPooling, x: Tensor) -> list[str]:
    if any(np.greater(module._get_per_axis("d"), module._get_per_axis("k"))):
        size = x.compute_static(lambda example: example.shape[2:])
        if any(axis.starts[-1] >= axis.size for axis in module._create_windows(size)):
            raise NotImplementedError("a window lies outside the image")
    maxima, indices = graph.op("MaxPool", x, outputs=2, **compute_regular_attributes(module))
    pixel_count = graph.op("ReduceProd", graph.op("Shape", x, start=2))
    mask = graph.op("Mod", indices, pixel_count)  # ONNX counts from the start of the batch
    return [maxima, graph.op("Cast", mask, to=graph.get_element_type("f"))]


@register(Unpooling)
def _convert_unpooling(graph: Graph, module: Unpooling, inputs: list[Tensor]) -> str:
    x, mask = inputs
    scaled_shape = graph.op("Mul", graph.op("Shape", x), [1, 1, *module.factors])
    shape = graph.op("Add", scaled_shape, [0, 0, *module.offsets])
    operands = graph.op("ConstantOfShape", shape), graph.cast(mask, np.int64), x
    rows = (graph.op("Reshape", operand, [0, 0, -1]) for operand in operands)
    return graph.op("Reshape", graph.op("ScatterElements", *rows, axis=2), shape)
