"""NumPy implementations of the cuBLAS and cuDNN functions in use, for the CuPy stand-in."""

import ctypes
import itertools
import types

import numpy as np

from .arrays import view_memory
from .runtime import State, assert_not_capturing, enqueue_work

_C_TYPES = {
    "i": int,
    "l": ctypes.c_longlong,
    "z": ctypes.c_size_t,
    "v": ctypes.c_void_p,
    "p": ctypes._Pointer,
    "a": ctypes.Array,
}
_FLOATS = {0: np.float32, 1: np.float64}
_objects = {}
_object_ids = itertools.count(1)

library = types.SimpleNamespace()
arithmetic_types = []  # the compute type or math type of each product and convolution that has run
algorithm_statuses = {}  # the error status of each cuDNN algorithm that is not supported


def export_as(signature, *names):
    """Register a C function under `names`. `signature` has a key of _C_TYPES for each argument."""

    def register_function(function):
        for name in names:

            def check_and_call(*arguments, name=name):
                values = []
                for code, value in zip(signature, arguments, strict=True):
                    assert isinstance(value, _C_TYPES[code]), (name, code, value)
                    assert code != "i" or -(2**31) <= value < 2**31
                    values.append(value.value if code in "lzv" else value)
                return function(name, *values) or 0

            setattr(library, name, check_and_call)

    return register_function


library.cublasGetStatusString = library.cudnnGetErrorString = lambda status: b"%d" % status
_DESCRIPTORS = "TensorDescriptor", "FilterDescriptor", "ConvolutionDescriptor"


@export_as("p", "cublasCreate_v2", "cudnnCreate", *(f"cudnnCreate{d}" for d in _DESCRIPTORS))
def create_object(name, out):
    assert_not_capturing()
    out.contents.value = object_id = next(_object_ids)
    _objects[object_id] = types.SimpleNamespace(device=State.device, groups=1, math=0)


@export_as("v", *(f"cudnnDestroy{d}" for d in _DESCRIPTORS))
def destroy_descriptor(name, descriptor):
    del _objects[descriptor]


@export_as("vv", "cublasSetStream_v2", "cudnnSetStream")
def set_stream(name, handle, stream):
    assert _objects[handle].device == State.device
    vars(_objects[handle]).update(stream=stream, workspace=None)


@export_as("vvz", "cublasSetWorkspace_v2")
def set_workspace(name, handle, workspace, size):
    assert workspace % 256 == 0
    _objects[handle].workspace = workspace, size


def _scale_and_add(out, alpha, value, beta):
    assert type(alpha.contents) is type(beta.contents) is np.ctypeslib.as_ctypes_type(out.dtype)
    out[...] = alpha[0] * value + (beta[0] * out if beta[0] else 0)


@export_as("viiiiipviilviilpviiliii", "cublasGemmStridedBatchedEx")
def multiply_matrices(name, handle, transa, transb, m, n, k, alpha, *rest):
    a = rest[:4]
    b = rest[4:8]
    beta = rest[8]
    c = rest[9:13]
    batch, compute, algorithm = rest[13:]
    assert algorithm == -1 and compute in {0: (68, 75, 77), 1: (70,)}[c[1]]
    workspace, size = _objects[handle].workspace

    def view_matrices(rows, columns, transposed, pointer, data_type, leading_dimension, stride):
        if transposed:
            return view_matrices(
                columns, rows, 0, pointer, data_type, leading_dimension, stride
            ).swapaxes(1, 2)
        size = np.dtype(_FLOATS[data_type]).itemsize
        assert leading_dimension >= max(rows, 1)
        byte_strides = stride * size, size, leading_dimension * size
        return view_memory(pointer, (batch, rows, columns), _FLOATS[data_type], byte_strides)

    def run_gemm():
        arithmetic_types.append(compute)
        view_memory(workspace, (min(size, 4096),), np.uint8).fill(255)
        product = view_matrices(m, k, transa, *a) @ view_matrices(k, n, transb, *b)
        _scale_and_add(view_matrices(m, n, 0, *c), alpha, product, beta)

    enqueue_work(run_gemm, _objects[handle].stream)


@export_as("viiaa", "cudnnSetTensorNdDescriptor")
def set_tensor_descriptor(name, descriptor, data_type, rank, shape, strides):
    assert rank == len(shape) == len(strides) and rank in (4, 5) and min(shape) > 0
    byte_strides = [stride * np.dtype(_FLOATS[data_type]).itemsize for stride in strides]
    _objects[descriptor].tensor = tuple(shape), _FLOATS[data_type], byte_strides


@export_as("viiia", "cudnnSetFilterNdDescriptor")
def set_filter_descriptor(name, descriptor, data_type, layout, rank, shape):
    assert layout in (0, 1) and rank == len(shape)
    filters, channels, *kernel = shape
    dense = np.empty((filters, *kernel, channels) if layout else shape[:], _FLOATS[data_type])
    byte_strides = (np.moveaxis(dense, -1, 1) if layout else dense).strides
    _objects[descriptor].filter = tuple(shape), _FLOATS[data_type], byte_strides


@export_as("viaaaii", "cudnnSetConvolutionNdDescriptor")
def set_convolution_descriptor(name, descriptor, rank, padding, stride, dilation, mode, data_type):
    assert mode == 1 and rank == len(padding) and min(padding) >= 0
    _objects[descriptor].axes = list(zip(padding, stride, dilation, strict=True))


@export_as("vi", "cudnnSetConvolutionGroupCount", "cudnnSetConvolutionMathType")
def set_convolution_option(name, descriptor, value):
    setattr(_objects[descriptor], "groups" if "Group" in name else "math", value)


_OPERAND_NAMES = {"Forward": "xwy", "BackwardData": "wyx", "BackwardFilter": "xyw"}
_WORKSPACE_BYTES = 1000  # for algorithm 1


@export_as(
    "vvvvvipa", *(f"cudnnGetConvolution{direction}Algorithm_v7" for direction in _OPERAND_NAMES)
)
def rank_algorithms(name, handle, first, second, geometry, result, capacity, count, results):
    assert_not_capturing()
    assert ctypes.sizeof(results) == 48 * capacity
    count[0] = 3
    np.frombuffer(results, np.int32).reshape(capacity, 12)[:3, :2] = [[5, 0], [1, 0], [0, 0]]


@export_as(
    "vvvvvip", *(f"cudnnGetConvolution{direction}WorkspaceSize" for direction in _OPERAND_NAMES)
)
def get_workspace_size(name, handle, first, second, geometry, result, algorithm, size):
    assert type(size.contents) is ctypes.c_size_t
    size[0] = _WORKSPACE_BYTES if algorithm == 1 else 0
    return algorithm_statuses.get(algorithm)


@export_as("vpvvvvvivzpvv", *(f"cudnnConvolution{direction}" for direction in _OPERAND_NAMES))
def compute_convolution(
    name, handle, alpha, d0, p0, d1, p1, geometry, algorithm, workspace, size, beta, d2, p2
):
    assert algorithm not in algorithm_statuses
    assert algorithm != 5 and size >= (_WORKSPACE_BYTES if algorithm == 1 else 0)
    assert p0 % 16 == p1 % 16 == p2 % 16 == 0
    operand_names = _OPERAND_NAMES[name.removeprefix("cudnnConvolution")]
    geometry = _objects[geometry]
    arrays = {
        operand: view_memory(
            pointer, *getattr(_objects[descriptor], "filter" if operand == "w" else "tensor")
        )
        for operand, descriptor, pointer in zip(
            operand_names, (d0, d1, d2), (p0, p1, p2), strict=True
        )
    }

    def run_convolution():
        arithmetic_types.append(geometry.math)
        _scale_and_add(
            arrays[operand_names[2]],
            alpha,
            _contract_operands(arrays, operand_names, geometry),
            beta,
        )

    enqueue_work(run_convolution, _objects[handle].stream)


def _contract_operands(arrays, operand_names, geometry):
    """Any direction of a convolution, from a 0/1 tensor over (input, kernel, output) positions."""
    x, w, y = (arrays[operand] for operand in "xwy")
    incidence = np.ones((1, 1, 1))
    for n, k, m, (pad, stride, dilation) in zip(
        x.shape[2:], w.shape[2:], y.shape[2:], geometry.axes, strict=True
    ):
        assert m == 1 + (n + 2 * pad - (k - 1) * dilation - 1) // stride
        position, tap, output = np.ogrid[:n, :k, :m]
        incidence = np.kron(incidence, position == output * stride + tap * dilation - pad)
    groups = geometry.groups
    grouped = {
        "x": x.reshape(len(x), groups, w.shape[1], -1),
        "w": w.reshape(groups, len(w) // groups, w.shape[1], -1),
        "y": y.reshape(len(x), groups, len(w) // groups, -1),
    }
    first, second, result = (
        {"x": "ngci", "w": "gfck", "y": "ngfo"}[operand] for operand in operand_names
    )
    operands = grouped[operand_names[0]], grouped[operand_names[1]], incidence
    total = np.einsum(f"{first},{second},iko->{result}", *operands, optimize=True)
    return total.reshape(arrays[operand_names[2]].shape)
