"""Adapts the converters of spatial layers to single samples and to channels-last input."""

from collections.abc import Callable

from optim.runtime import Shape

from ...layers.spatial import SpatialModule
from ...trees import iter_leaves
from .graph import FREE_AXIS_REASON, Graph, Tensor, TensorTree
from .registry import Converter


def with_free_batch_layout[Layer: SpatialModule](
    convert: Callable[[Graph, Layer, str, Shape], str],
) -> Converter:
    """Pass `convert` a batch of shape (N, C, *size) and `size`, which has -1 for a free axis."""

    def convert_layer(graph: Graph, module: Layer, input: TensorTree) -> str:
        x = next(iter_leaves(input))
        size = Tensor.create(x, *map(module._as_batch, x.examples)).shape[2:]
        is_single_sample = x.ndim < len(size) + 2
        y = graph.op("Unsqueeze", x, [0]) if is_single_sample else x
        y = graph.op("Transpose", y, perm=[0, 2, 1]) if module.channels_last else y
        y = convert(graph, module, y, size)
        y = graph.op("Transpose", y, perm=[0, 2, 1]) if module.channels_last else y
        return graph.op("Squeeze", y, [0]) if is_single_sample else y

    return convert_layer


def with_batch_layout[Layer: SpatialModule](
    convert: Callable[[Graph, Layer, str, Shape], str],
) -> Converter:
    """Like `with_free_batch_layout`, for a converter that needs a fixed `size`."""

    def convert_fixed_size(graph: Graph, module: Layer, x: str, size: Shape) -> str:
        if -1 in size:
            raise NotImplementedError(FREE_AXIS_REASON)
        return convert(graph, module, x, size)

    return with_free_batch_layout(convert_fixed_size)
