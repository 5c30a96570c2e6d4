"""Pooling with one thread per window. Fewer than three spatial axes get leading axes of size 1.

All arrays of a launch are dense in the same order. `pixel_stride` is the distance between adjacent
positions of a channel: the channel count if channels are last, otherwise 1.
"""

import math
import weakref

import numpy as np

from optim.runtime import Array, Shape
from optim.runtime.cuda.driver import device_scope, get_cupy, get_device_id
from optim.runtime.cuda.programs import Program, choose_grid, define_types, launch_program

from ..arrays import fill
from ..geometry import Windows
from .layout import ensure_dense, get_axis_order, is_dense

# FOR_EACH_WINDOW runs its body for each window `i`. Within it, FOR_EACH_POSITION visits each
# `position` of the window's channel, and OFFSET is that position's offset in the unpooled array.
_WINDOW_DEFINITIONS = """
struct Window { long long start, stop; double scale; };
#define FOR_EACH_WINDOW(...) \\
    FOR_EACH(i, count) { \\
        const Index pixel = i / (Index)pixel_stride; \\
        const Index row = pixel / (Index)x_count; \\
        const Index slice = row / (Index)y_count; \\
        const Window wx = x_windows[pixel % (Index)x_count]; \\
        const Window wy = y_windows[row % (Index)y_count]; \\
        const Window wz = z_windows[slice % (Index)z_count]; \\
        const long long volume = depth * height * width * pixel_stride; \\
        const long long origin = slice / (Index)z_count * volume + i % (Index)pixel_stride; \\
        const T scale = (T)(wz.scale * wy.scale * wx.scale); \\
        __VA_ARGS__ \\
    }
#define FOR_EACH_POSITION \\
    for (long long z = wz.start; z < wz.stop; z += z_step) \\
    for (long long y = wy.start; y < wy.stop; y += y_step) \\
    for (long long x = wx.start, position = (z * height + y) * width + x; \\
         x < wx.stop; x += x_step, position += x_step)
#define OFFSET (origin + position * pixel_stride)
"""
_WINDOW_INTEGER_FIELDS = """
long long count, pixel_stride;
long long depth, z_count, z_step, height, y_count, y_step, width, x_count, x_step;
"""
# The array fields and the body of each kernel.
_WINDOW_KERNELS = {
    "max_pool": (
        "const T* input; T* output; int* argmax_indices;",
        """
        T maximum = (T)__longlong_as_double(-(1LL << 52));  /* -infinity */
        int argmax = -1;
        FOR_EACH_POSITION {
            const T value = input[OFFSET];
            if (argmax < 0 || (!(value <= maximum) && maximum == maximum)) {
                maximum = value;
                argmax = position;
            }
        }
        output[i] = maximum;
        argmax_indices[i] = argmax;
        """,
    ),
    "sum_pool": (
        "const T* input; T* output;",
        "T sum = 0; FOR_EACH_POSITION sum += input[OFFSET]; output[i] = sum * scale;",
    ),
    "sum_pool_backward": (
        "const T* gradient; T* output;",
        "const T term = gradient[i] * scale; FOR_EACH_POSITION atomicAdd(output + OFFSET, term);",
    ),
}

_ARGMAX_DEFINITIONS = """
#define IS_VALID (argmax_indices[i] >= 0 && argmax_indices[i] < position_count)
#define OFFSET \\
    ((i / (Index)(window_count * pixel_stride) * position_count + argmax_indices[i]) \\
     * pixel_stride + i % (Index)pixel_stride)
"""
_ARGMAX_FIELDS = """
const int* argmax_indices; const T* input; T* output;
long long count, pixel_stride, window_count, position_count;
"""
_ARGMAX_KERNELS = {
    "gather_at_argmax": "FOR_EACH(i, count) output[i] = IS_VALID ? input[OFFSET] : (T)0;",
    "scatter_to_argmax": "FOR_EACH(i, count) if (IS_VALID) atomicAdd(output + OFFSET, input[i]);",
}

_UNIT_AXIS = Windows(1, [0], [1])
_window_tables: weakref.WeakKeyDictionary[Windows, dict[int, Array]] = weakref.WeakKeyDictionary()


def _get_window_table(windows: Windows, device: int) -> Array:
    """`windows` as a constant array of C `Window` structs, uploaded to `device` at first use."""
    tables_by_device = _window_tables.setdefault(windows, {})
    if device not in tables_by_device:
        table = np.stack([windows.starts, windows.stops, windows.scales.view(np.int64)], axis=1)
        with device_scope(device):
            tables_by_device[device] = get_cupy().asarray(table)
    return tables_by_device[device]


def choose_pooling_order(like: Array) -> Shape:
    channels_last = is_dense(like, get_axis_order(like.ndim, channels_last=True))
    return get_axis_order(like.ndim, channels_last)


def _get_pixel_stride(array: Array, order: Shape) -> int:
    return array.shape[1] if order[-1] == 1 else 1


def _launch_window_kernel(
    name: str, windows: tuple[Windows, ...], input: Array, *outputs: Array
) -> None:
    order = choose_pooling_order(input)
    axes = (_UNIT_AXIS,) * (3 - len(windows)) + windows
    tables = [_get_window_table(axis, get_device_id(input)) for axis in axes]
    count = math.prod((*input.shape[:2], *map(len, windows)))
    integers = [count, _get_pixel_stride(input, order)]
    for axis in axes:
        integers += [axis.size, len(axis), axis.step]
    array_fields, body = _WINDOW_KERNELS[name]
    program = Program(
        name,
        define_types(input.dtype, count) + _WINDOW_DEFINITIONS,
        f"const Window *z_windows, *y_windows, *x_windows; {array_fields} {_WINDOW_INTEGER_FIELDS}",
        f"FOR_EACH_WINDOW({body})",
    )
    arrays = [*tables, ensure_dense(input, order), *outputs]
    launch_program(program, choose_grid(count), arrays, integers)


def _launch_argmax_kernel(
    name: str, argmax_indices: Array, unpooled_size: Shape, input: Array, output: Array
) -> None:
    order = choose_pooling_order(argmax_indices)
    count = argmax_indices.size
    integers = (
        count,
        _get_pixel_stride(argmax_indices, order),
        math.prod(argmax_indices.shape[2:]),
        math.prod(unpooled_size),
    )
    definitions = define_types(input.dtype, count) + _ARGMAX_DEFINITIONS
    program = Program(name, definitions, _ARGMAX_FIELDS, _ARGMAX_KERNELS[name])
    arrays = [ensure_dense(argmax_indices, order), ensure_dense(input, order), output]
    launch_program(program, choose_grid(count), arrays, integers)


def max_pool(out: Array, argmax_indices: Array, input: Array, windows: tuple[Windows, ...]) -> None:
    _launch_window_kernel("max_pool", windows, input, out, argmax_indices)


def sum_pool(out: Array, input: Array, windows: tuple[Windows, ...]) -> None:
    _launch_window_kernel("sum_pool", windows, input, out)


def sum_pool_backward(out: Array, gradient: Array, windows: tuple[Windows, ...]) -> None:
    fill(out, 0.0)
    _launch_window_kernel("sum_pool_backward", windows, gradient, out)


def gather_at_argmax(out: Array, input: Array, argmax_indices: Array) -> None:
    _launch_argmax_kernel("gather_at_argmax", argmax_indices, input.shape[2:], input, out)


def scatter_to_argmax(out: Array, values: Array, argmax_indices: Array) -> None:
    fill(out, 0.0)
    _launch_argmax_kernel("scatter_to_argmax", argmax_indices, out.shape[2:], values, out)
