"""CUDA C kernels: their source, compilation, arguments and launch."""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, Shape
from ..context import LAUNCH_RECORDER
from .driver import device_scope, get_common_device, get_cupy, get_device_address

BLOCK_SIZE = 256  # threads
WARP_SIZE = 32
SATURATING_BLOCK_COUNT = 1024  # enough blocks to occupy a large GPU
ELEMENTS_PER_THREAD = 4  # once the GPU is saturated
VECTOR_BYTES = 16  # the widest load
MAX_ARGUMENT_BYTES = 32764  # CUDA's limit
C_TYPES: dict[np.dtype, str] = {
    np.dtype(dtype): c_type
    for dtype, c_type in {
        np.float32: "float",
        np.float64: "double",
        np.bool_: "bool",
        np.int8: "signed char",
        np.int16: "short",
        np.int32: "int",
        np.int64: "long long",
        np.uint8: "unsigned char",
        np.uint16: "unsigned short",
        np.uint32: "unsigned",
        np.uint64: "unsigned long long",
    }.items()
}

_GRID_STRIDE_LOOP = """\
#define FOR_EACH(i, count) for (Index i = (Index)blockIdx.x * blockDim.x + threadIdx.x; \\
                                i < (Index)(count); i += (Index)gridDim.x * blockDim.x)
"""


class Program(NamedTuple):
    """A kernel whose arguments are `fields`, the members of one struct, of 8 bytes each."""

    name: str
    definitions: str  # the types, macros and functions that `fields` and `body` use
    fields: str
    body: str
    block_size: int = BLOCK_SIZE

    def generate_source(self) -> str:
        # Reserving registers for a second large block would make the first one spill.
        bounds = f"{self.block_size}, 1" if self.block_size > BLOCK_SIZE else self.block_size
        return f"""{_GRID_STRIDE_LOOP}{self.definitions}
struct Arguments {{
{self.fields}
__device__ void run() const {{
{self.body}
}}
}};
extern "C" __global__ void __launch_bounds__({bounds}) {self.name}(const Arguments arguments) {{
arguments.run();
}}
"""


def define_types(dtype: np.dtype, element_count: int) -> str:
    """Define the element type T, and Index with 32 bits if possible: division is much faster."""
    index_type = "unsigned" if element_count < 2**30 else "unsigned long long"
    return f"typedef {C_TYPES[dtype]} T;\ntypedef {index_type} Index;\n"


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up_to_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def choose_grid(element_count: int) -> Shape:
    """The grid of a program that loops over `element_count` elements."""
    unrolled_block_count = ceil_divide(element_count, ELEMENTS_PER_THREAD * BLOCK_SIZE)
    max_block_count = max(SATURATING_BLOCK_COUNT, unrolled_block_count)
    return (min(ceil_divide(element_count, BLOCK_SIZE), max_block_count),)


@functools.lru_cache(4096)
def _compile_program(program: Program, device: int) -> Any:
    """CuPy's function object, which keeps the compiled module loaded."""
    with device_scope(device):
        return get_cupy().RawKernel(program.generate_source(), program.name).kernel


_thread_state = threading.local()
_RECORD_OFFSET = 8


def _initialize_thread() -> tuple[ctypes.Array[ctypes.c_char], int]:
    """This thread's parameter list and its address: one pointer, to the record that follows it."""
    runtime = get_cupy().cuda.runtime
    runtime.setDevice(runtime.getDevice())  # binds the context that the driver API needs
    memory = ctypes.create_string_buffer(_RECORD_OFFSET + MAX_ARGUMENT_BYTES)
    address = ctypes.addressof(memory)
    struct.pack_into("q", memory, 0, address + _RECORD_OFFSET)
    _thread_state.parameters = memory, address
    return memory, address


class Kernel:
    """A program on one device, with a fixed grid and fixed `integers`.

    Its fields are `pointer_count` pointers, then the `integers` as `long long`s, then `float_count`
    `double`s. It calls the driver directly, in a quarter of the time of `RawKernel.__call__`.
    """

    def __init__(
        self,
        program: Program,
        device: int,
        grid: Shape,
        pointer_count: int,
        integers: Sequence[int] = (),
        float_count: int = 0,
    ) -> None:
        cuda = get_cupy().cuda
        self._device = device
        self._function = _compile_program(program, device)
        self._integers = struct.pack(f"{len(integers)}q", *integers)
        self._pack = struct.Struct(
            f"{pointer_count}q{len(self._integers)}s{float_count}d"
        ).pack_into
        self._get_device = cuda.runtime.getDevice
        self._get_stream = cuda.get_current_stream
        dimensions = *(*grid, 1, 1)[:3], program.block_size, 1, 1
        self._launch = functools.partial(
            cuda.driver.launchKernel, self._function.ptr, *dimensions, 0
        )

    def enqueue(self, addresses: Sequence[int], floats: Sequence[float] = ()) -> None:
        """Launch on the current stream. The kernel's device must be the current one."""
        try:
            memory, address = _thread_state.parameters
        except AttributeError:
            memory, address = _initialize_thread()
        self._pack(memory, _RECORD_OFFSET, *addresses, self._integers, *floats)
        self._launch(self._get_stream().ptr, address, 0)

    def launch(
        self, arrays: Sequence[Array], addresses: Sequence[int], floats: Sequence[float] = ()
    ) -> None:
        """Run or record a launch whose pointers, `addresses`, lie in `arrays`."""
        if (recorder := LAUNCH_RECORDER.get()) is not None:
            recorder.add_launch(KernelLaunch(self, addresses, floats), arrays)
        elif self._get_device() == self._device:
            self.enqueue(addresses, floats)
        else:
            with device_scope(self._device):
                self.enqueue(addresses, floats)


class KernelLaunch(NamedTuple):
    """A recorded launch."""

    kernel: Kernel
    addresses: Sequence[int]
    floats: Sequence[float]

    def __call__(self) -> None:
        self.kernel.enqueue(self.addresses, self.floats)


def launch_program(
    program: Program,
    grid: Shape,
    arrays: Sequence[Array],
    integers: Sequence[int] = (),
    floats: Sequence[float] = (),
) -> None:
    """Launch a program whose fields are pointers to `arrays`, then `long long`s, then `double`s."""
    if all(grid):
        device = get_common_device(arrays)
        kernel = Kernel(program, device, grid, len(arrays), integers, len(floats))
        kernel.launch(arrays, list(map(get_device_address, arrays)), floats)
