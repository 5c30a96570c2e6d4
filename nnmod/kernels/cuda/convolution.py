"""Convolution through cuDNN, or through the reference backend where cuDNN cannot compute it."""

import functools
import warnings
from collections.abc import Callable

from optim.runtime import Array, Shape, empty, invalidate_trace
from optim.runtime.cuda.driver import get_device_id

from .. import reference
from ..arrays import add, add_scaled, copy, pad
from ..geometry import ConvolutionGeometry
from . import libraries
from .cudnn import ConvolutionShapes, Direction, plan_convolution
from .layout import (
    ArrayLayout,
    Storage,
    convert_to_storage,
    get_axis_order,
    get_layout,
    is_dense,
    uses_tensor_cores,
)

ALIGNMENT = 16  # bytes that cuDNN requires; a weight may start anywhere in the flat vector


@functools.cache
def _warn_once(cause: str) -> None:
    warnings.warn(f"convolution will be slow: {cause}", RuntimeWarning, stacklevel=2)


@functools.cache
def _has_cudnn() -> bool:
    try:
        libraries.load("cudnn")
    except ImportError as error:
        _warn_once(str(error))
        return False
    return True


def _fall_back_to_reference[**Arguments](
    primitive: Callable[Arguments, None],
) -> Callable[Arguments, None]:
    @functools.wraps(primitive)
    def run_primitive(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        try:
            if _has_cudnn():
                return primitive(*arguments, **options)
        except libraries.InstallationError as error:
            _warn_once(str(error))
        except libraries.UnsupportedCaseError:
            pass
        invalidate_trace()
        getattr(reference, primitive.__name__)(*arguments, **options)

    return run_primitive


def _split_padding(
    geometry: ConvolutionGeometry,
) -> tuple[ConvolutionGeometry, ConvolutionGeometry]:
    """`geometry` with the symmetric part of its padding, which cuDNN applies, and with the rest."""
    symmetric = tuple((min(sides), min(sides)) for sides in geometry.padding)
    remainder = tuple((sides[0] - min(sides), sides[1] - min(sides)) for sides in geometry.padding)
    return geometry._replace(padding=symmetric), geometry._replace(padding=remainder)


def choose_convolution_order(like: Array, weight: Array, geometry: ConvolutionGeometry) -> Shape:
    return get_axis_order(like.ndim, uses_tensor_cores(like.itemsize))


def choose_convolution_storage(operand: ArrayLayout) -> Storage | None:
    """The copy of `operand` that cuDNN needs, or None if it can read the operand where it is."""
    order = get_axis_order(len(operand.shape), uses_tensor_cores(operand.itemsize))
    is_readable = is_dense(operand, order) and operand.address % ALIGNMENT == 0
    return None if is_readable else Storage(operand.shape, order)


def _launch_cudnn(
    direction: Direction,
    shapes: ConvolutionShapes,
    geometry: ConvolutionGeometry,
    out: Array,
    *operands: Array,
) -> None:
    options = out.itemsize, uses_tensor_cores(out.itemsize), get_device_id(out)
    plan = plan_convolution(direction, shapes, geometry, *options)
    first, second = (
        convert_to_storage(x, choose_convolution_storage(get_layout(x))) for x in operands
    )
    plan.launch(first, second, out)


@_fall_back_to_reference
def convolve(
    out: Array, input: Array, weight: Array, bias: Array | None, geometry: ConvolutionGeometry
) -> None:
    symmetric, remainder = _split_padding(geometry)
    input = pad(input, remainder.padding)
    _launch_cudnn("Forward", (input.shape, weight.shape, out.shape), symmetric, out, input, weight)
    if bias is not None:
        add(out, bias[(..., *(None for _ in out.shape[2:]))], out=out)


@_fall_back_to_reference
def convolve_transposed(
    out: Array, gradient: Array, weight: Array, geometry: ConvolutionGeometry
) -> None:
    symmetric, remainder = _split_padding(geometry)
    padded_shape = (*out.shape[:2], *remainder.get_padded_size(out.shape[2:]))
    padded = out
    if padded_shape != out.shape:
        padded = empty(padded_shape, out, choose_convolution_order(out, weight, geometry))
    shapes = padded_shape, weight.shape, gradient.shape
    _launch_cudnn("BackwardData", shapes, symmetric, padded, weight, gradient)
    if padded is not out:
        copy(padded[remainder.get_interior_index(out.shape[2:])], out)


@_fall_back_to_reference
def accumulate_weight_gradient(
    out: Array, input: Array, gradient: Array, geometry: ConvolutionGeometry, scale: float
) -> None:
    symmetric, remainder = _split_padding(geometry)
    input = pad(input, remainder.padding)
    weight_gradient = empty(out.shape, out, choose_convolution_order(input, out, geometry))
    shapes = input.shape, out.shape, gradient.shape
    _launch_cudnn("BackwardFilter", shapes, symmetric, weight_gradient, input, gradient)
    add_scaled(out, weight_gradient, scale)
