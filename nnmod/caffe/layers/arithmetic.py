"""Eltwise, Reduction, and Axpy of SENet."""

from ... import layers as nn
from ..registry import UNLIMITED, BuildResult, Layer, chain_modules, register
from ..schema import get_enum_name
from .activation import Abs, create_scaling
from .dense import Broadcast
from .shape import Reshape, create_flatten

_ELTWISE_MODULES = {"SUM": nn.CAddTable, "PROD": nn.CMulTable, "MAX": nn.CMaxTable}


@register("Eltwise", bottoms=(2, UNLIMITED))
def build_eltwise(layer: Layer) -> BuildResult:
    options = layer.spec.eltwise_param
    operation = get_enum_name(options, "operation")
    if len(set(layer.shapes)) > 1:
        raise ValueError(f"the bottoms must have the same shape, got {layer.shapes}")
    scaling = None
    if options.coeff:
        if operation != "SUM" or len(options.coeff) != len(layer.shapes):
            raise ValueError(
                f"coeff needs the operation SUM and one value for each of the {len(layer.shapes)} "
                f"bottoms, got {operation} and {len(options.coeff)} values"
            )
        branches = (chain_modules(create_scaling(factor)) for factor in options.coeff)
        scaling = nn.ParallelTable(*branches)
    if operation == "MAX":  # Caffe resolves a tie between the first two bottoms to the second
        layer.bottoms[0], layer.bottoms[1] = layer.bottoms[1], layer.bottoms[0]
    return chain_modules(scaling, _ELTWISE_MODULES[operation]()), [layer.shape]


@register("Reduction")
def build_reduction(layer: Layer) -> BuildResult:
    options = layer.spec.reduction_param
    axis = layer.axis(options.axis)
    operation = get_enum_name(options, "operation")
    module = chain_modules(
        {"ASUM": Abs(), "SUMSQ": nn.Square()}.get(operation),
        create_flatten(len(layer.shape), axis),
        nn.Mean(axis) if operation == "MEAN" else nn.Sum(axis),
        None if axis else Reshape(0, 1, ()),  # Torch7 reduces a vector to shape (1,)
        create_scaling(options.coeff),
    )
    return module, [layer.shape[:axis]]


@register("Axpy", bottoms=3)
def build_axpy(layer: Layer) -> BuildResult:
    """a * x + y from the bottoms a, x and y, where a has one value per sample and channel."""
    gain_shape, shape, addend_shape = layer.shapes
    is_per_channel = gain_shape[:2] == shape[:2] and set(gain_shape[2:]) <= {1}
    if len(shape) < 2 or shape != addend_shape or not is_per_channel:
        raise ValueError(f"expected (N, C, 1, 1) and twice (N, C, H, W), got {layer.shapes}")
    gain = chain_modules(nn.SelectTable(0), create_flatten(len(gain_shape), 1))
    product = nn.Sequential(nn.ConcatTable(nn.SelectTable(1), gain), Broadcast(0, True))
    return nn.Sequential(nn.ConcatTable(product, nn.SelectTable(2)), nn.CAddTable()), [shape]
