"""Convolution over any number of axes, and its two gradients.

The input is (N, C, *size), the weight (F, C / groups, *kernel), the output (N, F, *output_size):

    output[n, f, p] = bias[f] + sum of weight[f, c, k] * input[n, c, p * stride + k * dilation]
"""

import functools

from optim.runtime import Array, Shape, empty

from .dispatch import convert_operands, get_backend, validate_destination
from .geometry import ConvolutionGeometry
from .primitive import Primitive

CONVOLVE = Primitive("convolve")
CONVOLVE_TRANSPOSED = Primitive("convolve_transposed")
ACCUMULATE_WEIGHT_GRADIENT = Primitive("accumulate_weight_gradient")


@functools.lru_cache(1024)
def _get_output_shape(input: Shape, weight: Shape, geometry: ConvolutionGeometry) -> Shape:
    rank, groups = len(geometry.stride) + 2, geometry.groups
    matches = len(input) == len(weight) == rank and groups > 0
    if not matches or input[1] != weight[1] * groups or weight[0] % groups:
        raise ValueError(
            f"a weight of {weight} in {groups} group(s) cannot take an input of {input}"
        )
    return (input[0], weight[0], *geometry.get_output_size(input[2:], weight[2:]))


def _validate_gradient(
    gradient: Array, input: Shape, weight: Shape, geometry: ConvolutionGeometry
) -> None:
    if gradient.shape != (expected := _get_output_shape(input, weight, geometry)):
        raise ValueError(f"expected a gradient of shape {expected}, got {gradient.shape}")


def convolve(
    input: Array, weight: Array, bias: Array | None, geometry: ConvolutionGeometry
) -> Array:
    shape = _get_output_shape(input.shape, weight.shape, geometry)
    if bias is not None and bias.shape != shape[1:2]:
        raise ValueError(f"expected a bias of shape {shape[1:2]}, got {bias.shape}")
    input, weight, bias = convert_operands(input, weight, bias)
    backend = get_backend(input, weight)
    out = empty(shape, input, backend.choose_convolution_order(input, weight, geometry))
    CONVOLVE([out], [input, weight, bias, geometry])
    return out


def convolve_transposed(
    gradient: Array, weight: Array, geometry: ConvolutionGeometry, size: Shape
) -> Array:
    """The gradient with respect to an input of spatial `size`, from that of the output."""
    shape = (len(gradient), weight.shape[1] * geometry.groups, *size)
    _validate_gradient(gradient, shape, weight.shape, geometry)
    gradient, weight = convert_operands(gradient, weight)
    backend = get_backend(gradient, weight)
    out = empty(shape, gradient, backend.choose_convolution_order(gradient, weight, geometry))
    CONVOLVE_TRANSPOSED([out], [gradient, weight, geometry])
    return out


def accumulate_weight_gradient(
    out: Array, input: Array, gradient: Array, geometry: ConvolutionGeometry, scale: float = 1.0
) -> None:
    """Add `scale` times the gradient with respect to the weight to `out`."""
    validate_destination(out, out.shape)
    _validate_gradient(gradient, input.shape, out.shape, geometry)
    _, input, gradient = convert_operands(out, input, gradient)
    ACCUMULATE_WEIGHT_GRADIENT([out], [input, gradient, geometry, float(scale)], accumulates=True)
