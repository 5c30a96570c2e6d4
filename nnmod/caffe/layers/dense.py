"""InnerProduct, Embed, Scale, Bias and Parameter."""

import math

from optim.runtime import Array, Shape

from ... import kernels
from ... import layers as nn
from ...core.arrays import zeros_like
from ...core.module import Module
from ...layers.broadcasting import BroadcastArithmetic
from ...trees import ArrayTree, Table
from ..registry import (
    MAX_BLOB_AXES,
    BuildResult,
    Layer,
    chain_modules,
    register,
    validate_blob_shape,
)
from ..schema import Message, create_message, get_optional
from .shape import Reshape, create_flatten


class Parameter(Module):
    """Outputs its learned `weight`, and ignores its input."""

    replayable = True
    weight: Array
    gradWeight: Array

    def __init__(self, shape: Shape) -> None:
        self.addParameter("weight", shape)

    def updateOutput(self, input: ArrayTree) -> Array:
        self.output = kernels.copy(self.weight)
        return self.output

    def updateGradInput(self, input: ArrayTree, gradOutput: Array) -> ArrayTree:
        self.gradInput = zeros_like(input)
        return self.gradInput

    def accGradParameters(self, input: ArrayTree, gradOutput: Array, scale: float = 1.0) -> None:
        kernels.add_scaled(self.gradWeight, gradOutput, scale)


def _align_shape(shape: Shape, operand_shape: Shape, axis: int) -> Shape:
    """`operand_shape` padded with 1s, so that it broadcasts to `shape` starting at `axis`."""
    stop = axis + len(operand_shape)
    if shape[axis:stop] != operand_shape:
        raise ValueError(
            f"the second bottom, {operand_shape}, must match {shape} from axis {axis} on"
        )
    return (1,) * axis + operand_shape + (1,) * (len(shape) - stop)


class Broadcast(BroadcastArithmetic):
    """x * s or x + s from the input [x, s], where s has the sizes of x from `axis` on."""

    def __init__(self, axis: int, multiplies: bool) -> None:
        self.axis = axis
        self.multiplies = multiplies

    def _align_operands(self, input: Table) -> tuple[Array, Array]:
        x, operand = input
        return x, kernels.reshape(operand, _align_shape(x.shape, operand.shape, self.axis))


def _get_output_count(options: Message) -> int:
    if not options.num_output:
        raise ValueError(f"num_output must be at least 1, got {options.num_output}")
    return options.num_output


def create_linear(
    layer: Layer, input_size: int, options: Message, bias: bool, transposed: bool = False
) -> Module:
    """A Linear whose parameters are declared as the next blobs of `layer`."""
    shape = validate_blob_shape((_get_output_count(options), input_size))
    # An input size of 1 avoids initializing a large matrix that is replaced at once.
    module = nn.Linear(1, shape[0], bias)
    module.addParameter("weight", shape[::-1] if transposed else shape)
    if transposed:
        module.weight = module.weight.T
        module.gradWeight = module.gradWeight.T
    layer.blob(module, "weight", options.weight_filler, transposed=transposed)
    if bias:
        layer.blob(module, "bias", options.bias_filler)
    return module


def create_elementwise_parameter(
    layer: Layer, name: str, filler: Message, shape: Shape, blob_shape: Shape, axis: int
) -> Module:
    """The module that multiplies `shape` by a "weight", or adds a "bias", of `blob_shape`."""
    module_class = nn.CMul if name == "weight" else nn.CAdd
    module = module_class(*_align_shape(shape, blob_shape, axis) or (1,))
    layer.blob(module, name, filler, blob_shape)
    return module


@register("InnerProduct")
def build_inner_product(layer: Layer) -> BuildResult:
    options = layer.spec.inner_product_param
    shape = layer.shape
    axis = layer.axis(options.axis)
    input_size = math.prod(shape[axis:])
    flatten = create_flatten(len(shape), axis)
    if layer.has_placeholder_shapes:
        if not layer.stored_shapes:
            raise ValueError(
                "its input size is unknown, because an input of the net has no shape; "
                "pass weights or input_shapes"
            )
        input_size = math.prod(layer.stored_shapes[0]) // _get_output_count(options)
        flatten = Reshape(axis, MAX_BLOB_AXES, (-1,))
    linear = create_linear(layer, input_size, options, options.bias_term, options.transpose)
    module = chain_modules(flatten, linear)
    return module, [(*shape[:axis], options.num_output)]


@register("Embed")
def build_embed(layer: Layer) -> BuildResult:
    options = layer.spec.embed_param
    row_count, output_size = validate_blob_shape((options.input_dim, _get_output_count(options)))
    table = nn.LookupTable(row_count, output_size)
    layer.blob(table, "weight", options.weight_filler)
    top_shape = (*layer.shape, output_size)
    if not options.bias_term:
        return table, [top_shape]
    bias = create_elementwise_parameter(
        layer, "bias", options.bias_filler, top_shape, (output_size,), len(layer.shape)
    )
    return chain_modules(table, bias), [top_shape]


@register("Scale", bottoms=(1, 2))
@register("Bias", bottoms=(1, 2))
def build_scale_or_bias(layer: Layer) -> BuildResult:
    is_scale = layer.spec.type == "Scale"
    options = layer.spec.scale_param if is_scale else layer.spec.bias_param
    shape = layer.shape
    module: Module
    if len(layer.shapes) == 2:
        operand_shape = layer.shapes[1]
        axis = layer.axis(options.axis) if operand_shape else 0
        _align_shape(shape, operand_shape, axis)  # fails now rather than in forward
        module = Broadcast(axis, is_scale)
    else:
        axis = layer.axis(options.axis) if options.num_axes else 0
        if not -1 <= options.num_axes <= len(shape) - axis:
            raise ValueError(f"{shape} has no {options.num_axes} axes from axis {axis} on")
        operand_shape = shape[axis : None if options.num_axes == -1 else axis + options.num_axes]
        filler = get_optional(options, "filler", create_message("Filler", value=float(is_scale)))
        name = "weight" if is_scale else "bias"
        module = create_elementwise_parameter(layer, name, filler, shape, operand_shape, axis)
    if not (is_scale and options.bias_term):
        return module, [shape]
    bias = create_elementwise_parameter(
        layer, "bias", options.bias_filler, shape, operand_shape, axis
    )
    return chain_modules(module, bias), [shape]


@register("Parameter", bottoms=0)
def build_parameter(layer: Layer) -> BuildResult:
    module = Parameter(validate_blob_shape(layer.spec.parameter_param.shape.dim))
    layer.blob(module, "weight")
    return module, [module.weight.shape]
