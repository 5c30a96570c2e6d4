"""cuDNN descriptors and algorithm selection for convolutions of dense arrays."""

import ctypes
import functools
import math
import weakref
from collections.abc import Sequence
from ctypes import c_int, c_size_t, c_void_p
from typing import Literal

import numpy as np

from optim.runtime import Array, Shape, empty
from optim.runtime.arrays import get_dense_strides
from optim.runtime.cuda.launch import launch

from ..geometry import ConvolutionGeometry
from .layout import get_axis_order
from .libraries import (
    InstallationError,
    UnsupportedCaseError,
    call_function,
    create_object,
    create_scalar_pointer,
    get_handle,
    get_pointer,
)

MAX_WORKSPACE_BYTES = 1 << 30

type Direction = Literal["Forward", "BackwardData", "BackwardFilter"]
type ConvolutionShapes = tuple[Shape, Shape, Shape]  # of the input, the weight and the output

# From cudnn_graph.h.
_DATA_TYPES = {4: 0, 8: 1}  # by item size
_NCHW = 0
_NHWC = 1
_CROSS_CORRELATION = 1
_DEFAULT_MATH = 0  # allows TF32
_FMA_MATH = 3

# The two operands and the result of each direction, as indices into ConvolutionShapes.
_OPERAND_INDICES = {"Forward": (0, 1, 2), "BackwardData": (1, 2, 0), "BackwardFilter": (0, 2, 1)}
# FFT and Winograd are excluded: they have larger rounding errors, and spread NaN across a tile.
_DIRECT_ALGORITHMS = {"Forward": (1, 0, 2), "BackwardData": (1, 0), "BackwardFilter": (1, 0, 3)}
_MAX_ALGORITHM_COUNT = 16

_call_cudnn = functools.partial(call_function, "cudnn")


class _AlgorithmPerformance(ctypes.Structure):
    """cudnnConvolutionFwdAlgoPerf_t. The two backward directions have the same layout."""

    _fields_ = (
        ("algorithm", c_int),
        ("status", c_int),
        ("time", ctypes.c_float),
        ("memory", c_size_t),
        ("unused", c_int * 5),
    )


def _to_c_array(values: Sequence[int]) -> ctypes.Array[c_int]:
    return (c_int * len(values))(*values)


class ConvolutionPlan:
    """The descriptors and the algorithm for one direction of a 2-d or 3-d convolution."""

    def __init__(
        self,
        direction: Direction,
        shapes: ConvolutionShapes,
        geometry: ConvolutionGeometry,
        itemsize: int,
        use_tensor_cores: bool,
        device: int,
    ) -> None:
        self.channels_last = use_tensor_cores  # the only layout that tensor cores take
        self._function_name = f"Convolution{direction}"
        self._handle = get_handle("cudnn", device)
        self._data_type = _DATA_TYPES[itemsize]
        descriptors = (
            self._describe_tensor(shapes[0]),
            self._describe_filter(shapes[1]),
            self._describe_tensor(shapes[2]),
        )
        first, second, result = (descriptors[index] for index in _OPERAND_INDICES[direction])
        math_type = _FMA_MATH if itemsize == 4 and not use_tensor_cores else _DEFAULT_MATH
        self._descriptors = first, second, self._describe_convolution(geometry, math_type), result
        self._algorithm, self._workspace_bytes = self._select_algorithm(direction)

    def launch(self, first: Array, second: Array, result: Array) -> None:
        """Compute `result` from the direction's two operands."""
        first_descriptor, second_descriptor, convolution, result_descriptor = self._descriptors
        workspace = empty((self._workspace_bytes,), result, dtype=np.uint8)
        arguments = (
            create_scalar_pointer(1, result),
            first_descriptor,
            get_pointer(first),
            second_descriptor,
            get_pointer(second),
            convolution,
            self._algorithm,
            get_pointer(workspace),
            c_size_t(self._workspace_bytes),
            create_scalar_pointer(0, result),
            result_descriptor,
            get_pointer(result),
        )
        # The bound method keeps the plan, and so its descriptors, alive.
        call = functools.partial(self._enqueue_convolution, arguments)
        launch(call, [first, second, result, workspace])

    def _enqueue_convolution(self, arguments: Sequence[object]) -> None:
        self._handle.call_functions((self._function_name, arguments))

    def _create_descriptor(self, kind: str) -> c_void_p:
        descriptor = create_object("cudnn", f"Create{kind}Descriptor")
        weakref.finalize(self, _call_cudnn, f"Destroy{kind}Descriptor", descriptor).atexit = False
        return descriptor

    def _describe_tensor(self, shape: Shape) -> c_void_p:
        descriptor = self._create_descriptor("Tensor")
        strides = get_dense_strides(shape, get_axis_order(len(shape), self.channels_last))
        axes = len(shape), _to_c_array(shape), _to_c_array(strides)
        _call_cudnn("SetTensorNdDescriptor", descriptor, self._data_type, *axes)
        return descriptor

    def _describe_filter(self, shape: Shape) -> c_void_p:
        descriptor = self._create_descriptor("Filter")
        layout = _NHWC if self.channels_last else _NCHW
        axes = len(shape), _to_c_array(shape)
        _call_cudnn("SetFilterNdDescriptor", descriptor, self._data_type, layout, *axes)
        return descriptor

    def _describe_convolution(self, geometry: ConvolutionGeometry, math_type: int) -> c_void_p:
        descriptor = self._create_descriptor("Convolution")
        padding = [before for before, _ in geometry.padding]
        axes = len(padding), *map(_to_c_array, (padding, geometry.stride, geometry.dilation))
        _call_cudnn(
            "SetConvolutionNdDescriptor", descriptor, *axes, _CROSS_CORRELATION, self._data_type
        )
        _call_cudnn("SetConvolutionGroupCount", descriptor, int(geometry.groups))
        _call_cudnn("SetConvolutionMathType", descriptor, math_type)
        return descriptor

    def _rank_algorithms(self, direction: Direction) -> list[int]:
        """The direct algorithms, with those that cuDNN's heuristic recommends first."""
        results = (_AlgorithmPerformance * _MAX_ALGORITHM_COUNT)()
        result_count = c_int()
        arguments = *self._descriptors, len(results), ctypes.pointer(result_count), results
        self._handle.call_functions((f"Get{self._function_name}Algorithm_v7", arguments))
        recommended = [
            entry.algorithm for entry in results[: result_count.value] if not entry.status
        ]
        direct = _DIRECT_ALGORITHMS[direction]
        ranking = dict.fromkeys((*recommended, *direct))
        return [algorithm for algorithm in ranking if algorithm in direct]

    def _select_algorithm(self, direction: Direction) -> tuple[int, int]:
        """The best algorithm that supports this case, and its workspace size in bytes."""
        failure: RuntimeError = UnsupportedCaseError(f"no algorithm for cudnn{self._function_name}")
        workspace_bytes = c_size_t()
        for algorithm in self._rank_algorithms(direction):
            arguments = *self._descriptors, algorithm, ctypes.pointer(workspace_bytes)
            try:
                self._handle.call_functions((f"Get{self._function_name}WorkspaceSize", arguments))
            except UnsupportedCaseError:
                continue
            except InstallationError as error:  # another algorithm may not need what is missing
                failure = error
                continue
            if workspace_bytes.value <= MAX_WORKSPACE_BYTES:
                return algorithm, workspace_bytes.value
        raise failure


@functools.lru_cache(1024)
def plan_convolution(
    direction: Direction,
    shapes: ConvolutionShapes,
    geometry: ConvolutionGeometry,
    itemsize: int,
    use_tensor_cores: bool,
    device: int,
) -> ConvolutionPlan:
    """The plan for a convolution with 1 to 3 spatial axes and symmetric padding."""
    if len(geometry.stride) > 3 or not all(0 < math.prod(shape) < 2**31 for shape in shapes):
        raise UnsupportedCaseError(f"cuDNN does not support the shapes {shapes}")
    if len(geometry.stride) == 1:
        shapes = ((*shapes[0], 1), (*shapes[1], 1), (*shapes[2], 1))
        stride, padding, dilation, groups = geometry
        geometry = ConvolutionGeometry((*stride, 1), (*padding, (0, 0)), (*dilation, 1), groups)
    return ConvolutionPlan(direction, shapes, geometry, itemsize, use_tensor_cores, device)
