"""Validating targets and indices that are on the GPU, without synchronizing.

A kernel checks them. On an invalid value it sets a flag in device memory, which makes losses NaN
and their gradients zero, and writes a report to pinned host memory, which later calls poll.
"""

import functools
import math
from collections import defaultdict
from typing import Any

import numpy as np

from optim.runtime import Array, formula, invalidate_trace
from optim.runtime.context import LAUNCH_RECORDER
from optim.runtime.cuda.driver import device_scope, get_cupy, get_device_address
from optim.runtime.cuda.programs import C_TYPES, Kernel, Program, choose_grid

from ..conditions import Condition

MAX_PENDING_CHECKS = 8  # the host runs no further ahead of the GPU, which bounds an error's delay
MAX_CACHED_KERNEL_COUNT = 256

_POOL_BLOCK_BYTES = 512
_REPORT_LENGTH = 3  # doubles: the condition's id, the invalid value, and 1 if there is a report
# The last fields of a kernel that checks values, and the statements that check `value`.
CHECK_FIELDS = """
float* flag32; double *flag64, *report; long long is_integral, condition_id;
double minimum, maximum, exception;
"""
CHECK_STATEMENTS = """
const bool is_valid =
    minimum <= value && value <= maximum && (!is_integral || value == floor(value));
if (!is_valid && value != exception && *flag64 == 0) {
    *flag32 = *flag64 = 1;
    report[0] = condition_id;
    report[1] = value;
    report[2] = 1;
}
"""
_FIELDS = f"const Value* values; long long* indices; long long count; {CHECK_FIELDS}"
_BODY = f"""FOR_EACH(i, count) {{
const double value = values[i];
if (indices) indices[i] = values[i];
{CHECK_STATEMENTS}
}}"""


@formula
def _replace_if_flagged(x: Array, flag: Array, replacement: float) -> Array:
    return np.where(flag != 0, replacement, x)


def _allocate_scalars(dtype: np.dtype) -> list[Any]:
    """0-d arrays that share one of the smallest blocks of CuPy's pool, which saves host time."""
    cupy = get_cupy()
    memory = cupy.cuda.alloc(_POOL_BLOCK_BYTES)
    offsets = range(0, _POOL_BLOCK_BYTES, dtype.itemsize)
    return [cupy.ndarray((), dtype, memory + offset) for offset in offsets]


class DeferredValidator:
    """The checks of one GPU. Each method first raises the error of an earlier check."""

    def __init__(self, device: int) -> None:
        cupy = get_cupy()
        self._device = device
        with device_scope(device):
            self._flag32: Array = cupy.zeros((), np.float32)
            self._flag64: Array = cupy.zeros((), np.float64)
            # With unified addressing, kernels can write to pinned memory at its host address.
            self._pinned_memory = cupy.cuda.alloc_pinned_memory(8 * _REPORT_LENGTH)
            self._sync_event = cupy.cuda.Event(disable_timing=True)
        self._report = np.frombuffer(self._pinned_memory, np.float64, _REPORT_LENGTH).data
        self._report[2] = 0
        self._unused_scalars: defaultdict[np.dtype, list[Any]] = defaultdict(list)
        self._check_count = 0
        self._has_recorded_checks = False
        self._condition_ids: dict[Condition, int] = {}
        self._get_kernel = functools.lru_cache(MAX_CACHED_KERNEL_COUNT)(self._create_kernel)

    def check_values(self, values: Any, condition: Condition, indices: Any = None) -> None:
        """Check `values`, and convert them into `indices`, a dense int64 array, if there is one."""
        if LAUNCH_RECORDER.get() is None:
            with device_scope(self._device):
                self.begin_check()
        else:
            self._has_recorded_checks = True
        if not (values.flags.c_contiguous and values.dtype in C_TYPES):
            invalidate_trace()
            with device_scope(self._device):
                values = get_cupy().ascontiguousarray(values, np.float64)
        kernel, floats = self._get_kernel(condition, values.dtype, values.size)
        if indices is None:
            kernel.launch((values,), (values.data.ptr, 0), floats)
        else:
            kernel.launch((values, indices), (values.data.ptr, indices.data.ptr), floats)

    def mask_if_invalid(self, array: Array, replacement: float) -> Array:
        """A copy of `array`, filled with `replacement` while a failed check has not been raised."""
        self.raise_pending_error()
        flag = self._flag64 if array.dtype == np.float64 else self._flag32
        return _replace_if_flagged(array, flag, replacement)

    def copy_loss(self, loss: Array) -> Array:
        """A plain 0-d CuPy array with the only element of `loss`, on the current device."""
        if self._has_recorded_checks:  # stands for the checks of the next replay
            self.begin_check()
        elif self._report[2]:
            self.raise_pending_error()
        scalars = self._unused_scalars[loss.dtype]
        try:
            result = scalars.pop()
        except IndexError:
            result, *scalars[:] = _allocate_scalars(loss.dtype)
        result.data.copy_from_device_async(loss.data, loss.itemsize)
        return result

    def raise_pending_error(self) -> None:
        """Raise ValueError if a check that the GPU has completed found an invalid value."""
        if not self._report[2]:
            return
        with device_scope(self._device):
            get_cupy().cuda.runtime.deviceSynchronize()  # until the report is complete
            condition_id, value, _ = self._report.tolist()
            self._flag32.fill(0)
            self._flag64.fill(0)
        # Cleared last, so that a KeyboardInterrupt cannot leave the flags set without a report.
        self._report[2] = 0
        condition = list(self._condition_ids)[int(condition_id)]
        value = int(value) if condition.is_integral and float(value).is_integer() else value
        raise ValueError(condition.format_error(value, *condition.error_arguments))

    def begin_check(self) -> None:
        """Call this, with the GPU current, before a check's launch. It limits pending checks."""
        self._check_count += 1
        if self._check_count % (MAX_PENDING_CHECKS // 2) == 0:
            self._sync_event.synchronize()
            self._sync_event.record()
        if self._report[2]:
            self.raise_pending_error()

    def get_check_arguments(self, condition: Condition) -> tuple[list[int], list[float]]:
        """The integers and the floats for CHECK_FIELDS."""
        addresses = *map(get_device_address, (self._flag32, self._flag64)), self._pinned_memory.ptr
        condition_id = self._condition_ids.setdefault(condition, len(self._condition_ids))
        exception = math.nan if condition.exception is None else condition.exception
        integers = [*addresses, condition.is_integral, condition_id]
        return integers, [condition.minimum, condition.maximum, exception]

    def _create_kernel(
        self, condition: Condition, dtype: np.dtype, count: int
    ) -> tuple[Kernel, list[float]]:
        definitions = f"typedef long long Index; typedef {C_TYPES[dtype]} Value;"
        program = Program("check_values", definitions, _FIELDS, _BODY)
        integers, floats = self.get_check_arguments(condition)
        grid = choose_grid(max(count, 1))
        return Kernel(program, self._device, grid, 2, [count, *integers], len(floats)), floats


get_validator = functools.cache(DeferredValidator)
