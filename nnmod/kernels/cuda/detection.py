"""Pooling of regions with one thread per bin, and non-maximum suppression in one block."""

from typing import Any

import numpy as np

from optim.runtime import Array, empty
from optim.runtime.arrays import get_element_strides
from optim.runtime.cuda.driver import device_scope, get_cupy, get_device_id
from optim.runtime.cuda.programs import Program, choose_grid, define_types, launch_program
from optim.runtime.cuda.source import REDUCTION_DEFINITIONS

from ..arrays import contiguous
from ..regions import RegionBins, RegionMode

_REGION_FIELDS = """
const long long* bins; T *images, *pooled; int* argmax_indices;
long long count, channel_count, row_count, column_count, is_position_sensitive, height, width;
long long image_stride, channel_stride, y_stride, x_stride;
"""
# A row of `bins` has a region's image index, the bounds of its rows, and those of its columns.
_LOCATE_BIN = """
const Index bin_count = row_count * column_count;
const Index bin = i % bin_count;
const Index channel = i / bin_count % (Index)channel_count;
const long long* region =
    bins + i / bin_count / (Index)channel_count * (1 + 2 * (row_count + column_count));
const long long* ys = region + 1 + 2 * (bin / (Index)column_count);
const long long* xs = region + 1 + 2 * (row_count + bin % (Index)column_count);
T* image = images + region[0] * image_stride
    + (is_position_sensitive ? channel * bin_count + bin : channel) * channel_stride;
"""
_FOR_EACH_PIXEL = """
for (long long y = ys[0]; y < ys[1]; y++) for (long long x = xs[0]; x < xs[1]; x++)
"""
_AREA = "(T)((ys[1] - ys[0]) * (xs[1] - xs[0]))"
_REGION_BODIES = {
    "max_pool_regions": f"""
        T maximum = 0;
        int argmax = -1;
        {_FOR_EACH_PIXEL} {{
            const T value = image[y * y_stride + x * x_stride];
            if (argmax < 0 || (!(value <= maximum) && maximum == maximum)) {{
                maximum = value;
                argmax = y * width + x;
            }}
        }}
        pooled[i] = maximum;
        argmax_indices[i] = argmax;
        """,
    "max_pool_regions_backward": """
        const int argmax = argmax_indices[i];
        const long long offset = argmax / (int)width * y_stride + argmax % (int)width * x_stride;
        if (0 <= argmax && argmax < height * width) atomicAdd(image + offset, pooled[i]);
        """,
    "mean_pool_regions": f"""
        T sum = 0;
        {_FOR_EACH_PIXEL} sum += image[y * y_stride + x * x_stride];
        pooled[i] = {_AREA} > 0 ? sum / {_AREA} : sum;
        """,
    "mean_pool_regions_backward": f"""
        const T term = pooled[i] / {_AREA};
        {_FOR_EACH_PIXEL} atomicAdd(image + y * y_stride + x * x_stride, term);
        """,
}


def _launch_region_kernel(
    suffix: str, images: Array, pooled: Array, bins: RegionBins, mode: RegionMode, indices: Any
) -> None:
    table = np.hstack([part.reshape(len(pooled), -1) for part in bins], dtype=np.int64)
    with device_scope(get_device_id(images)):
        table = get_cupy().asarray(table)
    name = f"{'max' if mode == 'max' else 'mean'}_pool_regions{suffix}"
    body = f"FOR_EACH(i, count) {{{_LOCATE_BIN}{_REGION_BODIES[name]}}}"
    program = Program(name, define_types(pooled.dtype, pooled.size), _REGION_FIELDS, body)
    arrays = table, images, pooled, table if indices is None else indices  # only "max" uses indices
    sizes = pooled.size, *pooled.shape[1:], mode == "position_sensitive", *images.shape[2:]
    launch_program(program, choose_grid(pooled.size), arrays, sizes + get_element_strides(images))


def pool_regions(out: Array, images: Array, bins: RegionBins, mode: RegionMode) -> Array | None:
    argmax_indices = empty(out.shape, out, dtype=np.int32) if mode == "max" else None
    _launch_region_kernel("", images, out, bins, mode, argmax_indices)
    return argmax_indices


def pool_regions_backward(
    out: Array, gradient: Array, bins: RegionBins, mode: RegionMode, argmax_indices: Array | None
) -> None:
    """Add to `out`."""
    _launch_region_kernel("_backward", out, contiguous(gradient), bins, mode, argmax_indices)


_BOX_DEFINITIONS = """
struct Box { T left, top, right, bottom; };
__device__ inline T compute_area(Box box, T pixel_size) {
    return combine_max(box.right - box.left + pixel_size, 0)
        * combine_max(box.bottom - box.top + pixel_size, 0);
}
__device__ inline T compute_overlap(Box a, Box b, T pixel_size) {
    const Box common = {
        combine_max(a.left, b.left), combine_max(a.top, b.top),
        -combine_max(-a.right, -b.right), -combine_max(-a.bottom, -b.bottom),
    };
    const T area = compute_area(common, pixel_size);
    return area / (compute_area(a, pixel_size) + compute_area(b, pixel_size) - area);
}
"""
_SUPPRESSION_FIELDS = """
const Box* boxes; T* max_overlaps; bool* is_selected;
long long count, max_count; double initial_threshold, decay, pixel_size;
"""
# All threads visit the boxes in order, and share the overlaps of each selected box with later ones.
_SUPPRESSION_BODY = """
double threshold = initial_threshold;
for (Index i = 0, selected_count = 0; i < count && selected_count < max_count; i++) {
    if (max_overlaps[i] > (T)threshold) continue;
    if (threadIdx.x == 0) is_selected[i] = true;
    selected_count++;
    for (Index j = i + 1 + threadIdx.x; j < count; j += blockDim.x) {
        const T overlap = compute_overlap(boxes[i], boxes[j], (T)pixel_size);
        if (overlap > max_overlaps[j]) max_overlaps[j] = overlap;
    }
    if (threshold > 0.5) threshold *= decay;
    __syncthreads();
}
"""


def suppress_non_maxima(
    boxes: np.ndarray, threshold: float, pixel_size: int, max_count: int, decay: float, device: int
) -> np.ndarray:
    """`nnmod.layers.vision.boxes.suppress_non_maxima` for host `boxes`, computed on `device`."""
    cupy = get_cupy()
    count = len(boxes)
    definitions = define_types(boxes.dtype, count) + REDUCTION_DEFINITIONS + _BOX_DEFINITIONS
    program = Program("suppress_non_maxima", definitions, _SUPPRESSION_FIELDS, _SUPPRESSION_BODY)
    with device_scope(device):
        is_selected = cupy.zeros(count, bool)
        arrays = cupy.asarray(boxes, order="C"), cupy.zeros(count, boxes.dtype), is_selected
        launch_program(program, (1,), arrays, (count, max_count), (threshold, decay, pixel_size))
        return np.flatnonzero(is_selected.get())
