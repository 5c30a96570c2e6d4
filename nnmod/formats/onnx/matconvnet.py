"""Converters for the modules that the MatConvNet reader adds."""

import numpy as np

from ...core.module import Module
from ...trees import Table
from ..matconvnet import ffdnet, modules, sampling
from .graph import Graph, Tensor
from .registry import register
from .spatial import normalize_by_batch_statistics
from .tables import create_fold_converter

register(modules.BroadcastAdd)(create_fold_converter("Add"))
register(modules.BroadcastMultiply)(create_fold_converter("Mul"))


@register(modules.BatchOnlyNormalization)
def _convert_batch_only_normalization(
    graph: Graph, module: modules.BatchOnlyNormalization, x: Tensor
) -> str:
    normalized = normalize_by_batch_statistics(graph, module, x)
    y = graph.op("Mul", normalized, module._broadcast_per_channel(module.weight, 1))
    return graph.op("Add", y, module._broadcast_per_channel(module.bias))


@register(modules.CropLike)
def _convert_crop(graph: Graph, module: modules.CropLike, x: Table) -> str:
    size, crop_size = (graph.op("Shape", entry, start=-2) for entry in x)
    starts = graph.op("Min", graph.op("Sub", size, crop_size), [module.top, module.left])
    return graph.op("Slice", x[0], starts, graph.op("Add", starts, crop_size), [-2, -1])


@register(ffdnet.SubPixel)
def _convert_subpixel(graph: Graph, module: ffdnet.SubPixel, x: Tensor) -> str:
    """ONNX's operators order the channels by row, then column, then channel."""
    factor = module.factor
    channel_count = graph.expected.shape[1] if module.inverse else x.shape[1]
    order = np.arange(channel_count).reshape(-1, factor, factor).transpose(2, 1, 0).ravel()
    if module.inverse:
        blocks = graph.op("SpaceToDepth", x, blocksize=factor)
        return graph.op("Gather", blocks, np.argsort(order), axis=1)
    return graph.op("DepthToSpace", graph.op("Gather", x, order, axis=1), blocksize=factor)


@register(ffdnet.AppendChannels)
def _convert_append_channels(graph: Graph, module: ffdnet.AppendChannels, input: Table) -> str:
    x, values = input
    maps = values if values.ndim == 4 else graph.op("Unsqueeze", values, [2, 3])
    shape = graph.op("Shape", graph.slice(x, 1, 0, 1))
    return graph.op("Concat", x, graph.op("Expand", maps, shape), axis=1)


@register(sampling.AffineGrid)
def _convert_affine_grid(graph: Graph, module: sampling.AffineGrid, x: Tensor) -> str:
    rows = graph.op("MatMul", graph.op("Flatten", x), module.compute_basis())
    return graph.reshape(rows, graph.expected.shape)


@register(sampling.BilinearSampler)
def _convert_bilinear_sampler(graph: Graph, module: Module, x: Table) -> str:
    images, grid = x
    if (grid_count := len(grid.examples[0]) // len(images.examples[0])) != 1:
        raise NotImplementedError(f"it has {grid_count} grids per image instead of 1")
    coordinates = graph.op("Gather", graph.op("Transpose", grid, perm=[0, 3, 1, 2]), [1, 0], axis=3)
    return graph.op("GridSample", images, coordinates, align_corners=1)
