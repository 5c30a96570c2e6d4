"""Choosing a convolution algorithm. Results are (N, C, *size) views of channels-last memory."""

import enum
import functools

import numpy as np

from optim.runtime import Shape
from optim.runtime.arrays import get_memory_order
from optim.runtime.cpu.compose import unless_finite
from optim.runtime.cpu.launch import is_tile

from ..arrays import add_scaled, copy
from ..constants import is_constant
from ..geometry import ConvolutionGeometry
from . import depthwise, depthwise_planar, direct, winograd
from .epilogue import NO_EPILOGUE, Epilogue, apply_epilogue
from .layout import get_channels_last_order


class BackwardAlgorithm(enum.Enum):
    """How the input gradient is computed."""

    DIRECT_SCATTER = enum.auto()
    WINOGRAD_SCATTER = enum.auto()
    FLIPPED_KERNEL = enum.auto()  # as a forward convolution of the output gradient


@functools.lru_cache(256)
def _is_winograd_cheaper(
    weight_shape: Shape,
    output_shape: Shape,
    geometry: ConvolutionGeometry,
    itemsize: int,
    has_constant_weight: bool = False,
) -> bool:
    winograd_cost = winograd.estimate_cost(
        weight_shape, output_shape, geometry, itemsize, has_constant_weight
    )
    return winograd_cost < direct.estimate_cost(weight_shape, output_shape, itemsize)


@functools.lru_cache(256)
def _choose_backward_algorithm(
    weight_shape: Shape,
    output_shape: Shape,
    input_shape: Shape,
    geometry: ConvolutionGeometry,
    itemsize: int,
    has_constant_weight: bool,
    is_tile: bool,
) -> BackwardAlgorithm:
    scatter_cost = direct.estimate_transposed_cost(weight_shape, output_shape, geometry, itemsize)
    costs = {BackwardAlgorithm.DIRECT_SCATTER: scatter_cost}
    flipped_shape = (weight_shape[1], weight_shape[0], *weight_shape[2:])
    backward_geometry = geometry.get_backward_geometry(weight_shape[2:])
    has_valid_padding = min(map(min, backward_geometry.padding)) >= 0
    if geometry.groups == max(geometry.stride) == 1 and has_valid_padding:
        costs[BackwardAlgorithm.FLIPPED_KERNEL] = min(
            direct.estimate_cost(flipped_shape, input_shape, itemsize),
            winograd.estimate_cost(
                flipped_shape, input_shape, backward_geometry, itemsize, has_constant_weight
            ),
        )
    if input_shape[0] > 1 or is_tile:  # patches overlap, so only samples are tasks
        winograd_cost = winograd.estimate_cost(
            flipped_shape, output_shape, geometry, itemsize, has_constant_weight
        )
        costs[BackwardAlgorithm.WINOGRAD_SCATTER] = 1.1 * winograd_cost
    return min(costs, key=costs.__getitem__)


def choose_convolution_order(
    like: np.ndarray, weight: np.ndarray, geometry: ConvolutionGeometry
) -> Shape:
    if depthwise.is_depthwise(weight.shape, geometry) and not depthwise.has_channel_vectors(like):
        return tuple(range(like.ndim)) if like.flags.c_contiguous else get_memory_order(like)
    return get_channels_last_order(like.ndim)


def convolve(
    out: np.ndarray,
    input: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    geometry: ConvolutionGeometry,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    arguments = out, input, weight, bias, geometry
    is_depthwise = depthwise.is_depthwise(weight.shape, geometry)
    if is_depthwise and _is_channels_last(out):
        depthwise.convolve(*arguments, epilogue)
    elif is_depthwise:
        depthwise_planar.convolve(*arguments)
        apply_epilogue(out, epilogue)
    elif _is_winograd_cheaper(
        weight.shape, out.shape, geometry, input.itemsize, is_constant(weight)
    ):
        checksum = winograd.convolve(*arguments, epilogue)
        unless_finite(checksum, lambda: direct.convolve(*arguments, epilogue))
    else:
        direct.convolve(*arguments, epilogue)


def _is_channels_last(out: np.ndarray) -> bool:
    """Whether the kernel in depthwise.py can write to `out`."""
    order = get_channels_last_order(out.ndim)
    return depthwise.has_channel_vectors(out) and out.transpose(order).flags.c_contiguous


def convolve_transposed(
    out: np.ndarray, gradient: np.ndarray, weight: np.ndarray, geometry: ConvolutionGeometry
) -> None:
    if depthwise.is_depthwise(weight.shape, geometry):
        if _is_channels_last(out):
            depthwise.convolve(out, gradient, weight, None, geometry, transposed=True)
        else:
            depthwise_planar.convolve_transposed(out, gradient, weight, geometry)
        return
    algorithm = _choose_backward_algorithm(
        weight.shape,
        gradient.shape,
        out.shape,
        geometry,
        gradient.itemsize,
        is_constant(weight),
        is_tile(),
    )
    if algorithm is BackwardAlgorithm.FLIPPED_KERNEL:
        flipped = np.flip(weight, tuple(range(2, weight.ndim))).swapaxes(0, 1)
        convolve(out, gradient, flipped, None, geometry.get_backward_geometry(weight.shape[2:]))
    elif algorithm is BackwardAlgorithm.WINOGRAD_SCATTER:
        checksum = winograd.convolve(out, gradient, weight, None, geometry, transposed=True)
        unless_finite(checksum, lambda: direct.convolve_transposed(out, gradient, weight, geometry))
    else:
        direct.convolve_transposed(out, gradient, weight, geometry)


def accumulate_weight_gradient(
    out: np.ndarray,
    input: np.ndarray,
    gradient: np.ndarray,
    geometry: ConvolutionGeometry,
    scale: float,
) -> None:
    def compute_directly() -> np.ndarray:
        return direct.compute_weight_gradient(input, gradient, geometry, out.shape)

    if depthwise.is_depthwise(out.shape, geometry):
        algorithm = depthwise if depthwise.has_channel_vectors(input) else depthwise_planar
        algorithm.accumulate_weight_gradient(out, input, gradient, geometry, scale)
    elif _is_winograd_cheaper(out.shape, gradient.shape, geometry, out.itemsize):
        result, checksum = winograd.compute_weight_gradient(
            input, gradient, geometry, out.shape[-1]
        )
        unless_finite(checksum, lambda: copy(compute_directly()[0], result))
        add_scaled(out, result, scale)
    else:
        add_scaled(direct.split_groups(out, geometry.groups), compute_directly(), scale)
