"""Dividing the patches of a Winograd convolution among threads and scratch buffers.

A round is the patches of one matrix product per point. A step is those of one task of a transform.
"""

import math
from collections.abc import Callable

import numpy as np

from optim.runtime import Shape, empty
from optim.runtime.caches import record_plan_size
from optim.runtime.cpu.compose import interleave
from optim.runtime.cpu.target import VECTOR_BYTES

from .gemm_plan import GemmPlan, split_panels, split_range
from .layout import ROW_ALIGNMENT, align_row_length, ceil_divide
from .winograd_transforms import (
    FROM_INPUT,
    FROM_OUTPUT,
    OUTPUT_SPAN,
    transform_from_points,
    transform_to_points,
)

PATCH_MULTIPLE = 8  # fills the rows of the microkernel
STEPS_PER_SHARED_ROUND = 16

type Layout = tuple[Shape, Shape]  # an image's shape, and its strides in elements
type Stage = Callable[[], object]


def get_span(kernel_width: int) -> int:
    return kernel_width + OUTPUT_SPAN - 1


def get_patch_grid(output_shape: Shape) -> Shape:
    return output_shape[0], *(ceil_divide(size, OUTPUT_SPAN) for size in output_shape[2:])


class Schedule:
    step_edges: np.ndarray  # in patches
    round_edges: np.ndarray  # in patches
    round_buffers: np.ndarray  # for each round, the index of its scratch buffer
    gemm_task_rank: int  # how many of the axes round, point and panel index the product's tasks

    def __init__(self, kernel_width: int, output_shape: Shape) -> None:
        self.span = get_span(kernel_width)
        self.point_count = self.span**2
        self.patch_grid = get_patch_grid(output_shape)
        self.patch_count = math.prod(self.patch_grid)

    def launch_stages(
        self, gemm: GemmPlan, to_points: Stage, multiply: Stage, from_points: Stage | None = None
    ) -> None:
        raise NotImplementedError

    @property
    def round_sizes(self) -> np.ndarray:
        return np.diff(self.round_edges)

    # An odd number of cache lines in the outer stride spreads the data over the cache sets.

    def get_patch_major_strides(self, channel_count: int) -> Shape:
        """Scratch strides that suit the transforms, with one spare point in each patch."""
        point_stride = align_row_length(channel_count)
        patch_stride = (self.point_count + 1) * point_stride | ROW_ALIGNMENT
        return int(self.round_sizes.max()) * patch_stride, patch_stride, point_stride

    def get_point_major_strides(self, channel_count: int) -> Shape:
        """Scratch strides that suit the products."""
        patch_stride = align_row_length(channel_count)
        point_stride = int(self.round_sizes.max()) * patch_stride | ROW_ALIGNMENT
        return self.point_count * point_stride, patch_stride, point_stride

    def index_blocks(self, column_count: int, itemsize: int) -> tuple[np.ndarray, ...]:
        """The round, point, first column and width of each GEMM block, as broadcastable arrays."""
        round_index, point, _ = np.ix_(range(len(self.round_buffers)), range(self.point_count), [0])
        return round_index, point, *split_panels(column_count, itemsize)


class PrivateSchedule(Schedule):
    """Each task takes its own rounds through all stages, so that they stay in its cache."""

    gemm_task_rank = 1

    def __init__(
        self,
        kernel_width: int,
        output_shape: Shape,
        task_count: int,
        round_size: int,
        align_to_samples: bool = False,
    ) -> None:
        super().__init__(kernel_width, output_shape)
        count = self.patch_count
        multiple = count // output_shape[0] if align_to_samples else PATCH_MULTIPLE
        task_ranges = split_range(count, ceil_divide(count, task_count), multiple)
        starts = [
            start + split_range(stop - start, round_size, PATCH_MULTIPLE)[0]
            for start, stop in zip(*task_ranges, strict=True)
        ]
        self._task_edges = np.cumsum([0, *map(len, starts)])  # in rounds
        self.step_edges = self.round_edges = np.append(np.concatenate(starts), count)
        self.round_buffers = np.repeat(np.arange(len(starts)), np.diff(self._task_edges))

    def launch_stages(
        self, gemm: GemmPlan, to_points: Stage, multiply: Stage, from_points: Stage | None = None
    ) -> None:
        stages = to_points, multiply, from_points
        interleave(lambda: [stage() for stage in stages if stage], self._task_edges)


class SharedSchedule(Schedule):
    """All threads work on one round at a time, and divide its products by point.

    This suits large filters, of which each thread then reads or accumulates only its own part.
    """

    gemm_task_rank = 3

    def __init__(self, kernel_width: int, output_shape: Shape, round_size: int) -> None:
        super().__init__(kernel_width, output_shape)
        starts, stops = split_range(self.patch_count, round_size)
        step_starts = [
            start + split_range(size, ceil_divide(size, STEPS_PER_SHARED_ROUND))[0]
            for start, size in zip(starts, stops - starts, strict=True)
        ]
        self._first_steps = np.cumsum([0, *map(len, step_starts)])  # of each round
        self.step_edges = np.append(np.concatenate(step_starts), self.patch_count)
        self.round_edges = np.append(starts, self.patch_count)
        self.round_buffers = np.zeros_like(starts)

    def launch_stages(
        self, gemm: GemmPlan, to_points: Stage, multiply: Stage, from_points: Stage | None = None
    ) -> None:
        round_count = len(self.round_buffers)
        product_count = gemm.task_count // round_count
        for index in range(round_count):
            steps = np.arange(self._first_steps[index], self._first_steps[index + 1] + 1)
            interleave(to_points, steps)
            interleave(multiply, index * product_count + np.arange(product_count + 1))
            if from_points:
                interleave(from_points, steps)


class PatchTable:
    """Locates each patch of an image in the image and in the scratch buffer for its points."""

    def __init__(
        self, schedule: Schedule, layout: Layout, padding: Shape, scratch_strides: Shape
    ) -> None:
        """`scratch_strides` are between buffers, between patches and between points."""
        shape, strides = layout
        self.schedule = schedule
        self.channel_count = shape[1]
        self.strides = strides
        self.row_length = align_row_length(self.channel_count)
        self.buffer_stride, self.patch_stride, self.point_stride = scratch_strides
        self.round_offsets = schedule.round_buffers * self.buffer_stride
        # For each step, about the same image rows as its patches cover.
        self.row_edges = schedule.step_edges * (shape[0] * shape[2]) // schedule.patch_count

        sample, patch_row, patch_column = np.indices(schedule.patch_grid).reshape(3, -1)
        top = patch_row * OUTPUT_SPAN - padding[0]
        left = patch_column * OUTPUT_SPAN - padding[1]
        image_offsets = sample * strides[0] + top * strides[2] + left * strides[3]
        round_bases = self.round_offsets - schedule.round_edges[:-1] * self.patch_stride
        points_offsets = np.repeat(round_bases, schedule.round_sizes)
        points_offsets += np.arange(len(sample)) * self.patch_stride
        positions = np.arange(schedule.span)
        valid_rows, valid_columns = (
            (start[:, None] + positions >= 0) & (start[:, None] + positions < size)
            for start, size in zip((top, left), shape[2:], strict=True)
        )
        row_masks = valid_rows @ (1 << schedule.span * positions)
        valid_masks = row_masks * (valid_columns @ (1 << positions))
        self.patches = np.stack([image_offsets, points_offsets, valid_masks], 1)
        record_plan_size(self.patches.nbytes)

    def allocate_points(self, like: np.ndarray) -> np.ndarray:
        return empty((int(self.round_offsets[-1]) + self.buffer_stride,), like)

    def launch_transform(
        self, transform: int, image: np.ndarray, points: np.ndarray, *extra_arguments: object
    ) -> None:
        schedule = self.schedule
        lanes = VECTOR_BYTES // image.itemsize
        vector_count = schedule.patch_count * schedule.point_count * self.row_length // lanes
        is_to_points = transform in (FROM_INPUT, FROM_OUTPUT)
        kernel = transform_to_points if is_to_points else transform_from_points
        kernel(
            len(schedule.step_edges) - 1,
            2 * schedule.span * vector_count,
            image,
            points,
            self.patches,
            schedule.step_edges,
            *self.strides[2:],
            self.channel_count,
            self.point_stride,
            *extra_arguments,
            TRANSFORM=transform,
            SPAN=schedule.span,
            LANES=lanes,
        )
