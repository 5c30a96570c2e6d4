"""Validation of a criterion's target. Extra axes of size 1 are accepted; nothing is broadcast.

An error suggests a conversion only if the values are consistent with it, and states when it
applies, because a wrong conversion would train silently on wrong targets.
"""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.array_like import convert_array_like
from optim.runtime import Array, Shape, invalidate_trace, on_gpu, to_host
from optim.runtime.arrays import get_device
from optim.runtime.cuda.driver import get_device_id

from ..kernels.conditions import Condition
from ..trees import ArrayTree, is_table, iter_leaves, map_arrays
from .arrays import as_array
from .checks import expect_array

if TYPE_CHECKING:
    from ..kernels.cuda.validation import DeferredValidator

_SCALAR_TYPES = int, np.number
_SIGNS = frozenset({-1, 1})
_MAX_LABEL_SET_SIZE = 1 << 16
# Up to these sizes, a loop in Python validates the values faster than NumPy.
_LABEL_LOOP_THRESHOLD = 256
_FLOAT_LOOP_THRESHOLD = 24


def drop_unit_axes(shape: Shape) -> Shape:
    return tuple([size for size in shape if size != 1])


def convert_target(target: object) -> Array:
    """`target`, which may be a number, a nested list or a DataFrame, as a numeric array."""
    if is_table_of_arrays(target):
        expect_array(target)
    return as_array(convert_array_like(target))


def is_table_of_arrays(target: object) -> bool:
    """Whether `target` is a table, as opposed to an array or a nested list of numbers."""
    return is_table(target) and any(np.ndim(leaf) for leaf in iter_leaves(target))


def reshape_target(target: Any, shape: Shape) -> Array:
    """`target` as an array of `shape`."""
    is_plain_array = type(target) is np.ndarray or get_device(target) is not None
    if is_plain_array and target.shape == shape and target.dtype.kind in "fiub":
        return target
    if target is None:
        raise TypeError(f"expected a target of shape {shape}, got none")
    array = convert_target(target)
    if drop_unit_axes(array.shape) != drop_unit_axes(shape):
        raise ValueError(f"expected a target of shape {shape}, got {array.shape}")
    return array.reshape(shape)


def reshape_by_samples(target: object, leading_shape: Shape) -> ArrayTree:
    """The target, or each array of a table, reshaped to start with `leading_shape`."""
    expected_sizes = drop_unit_axes(leading_shape)

    def reshape_array(value: object) -> Array:
        array = convert_array_like(value)
        for axis_count in (len(leading_shape), *range(array.ndim + 1)):
            if drop_unit_axes(array.shape[:axis_count]) == expected_sizes:
                return array.reshape(*leading_shape, *array.shape[axis_count:])
        raise ValueError(
            f"expected a target whose shape starts with {leading_shape}, got {array.shape}"
        )

    if is_table(target) and not is_table_of_arrays(target):
        return reshape_array(target)
    return map_arrays(reshape_array, target)


def find_vector_axis(shape: Shape, target: Any, hint: str = "") -> int:
    """The axis of length C in (C,) or (N, C), either of which may have extra axes of size 1.

    Only the target determines whether (M, 1) is one sample or M, so that case is not traced.
    `hint` is appended to the error for other shapes.
    """
    if len(shape) == 1:
        return 0
    if len(shape) == 2:
        if shape[1] != 1 or shape[0] == 1:
            return 1
        invalidate_trace()
        return 0 if np.size(target) == 1 else 1
    non_unit_axes = [axis for axis, size in enumerate(shape) if size != 1]
    if not shape or len(non_unit_axes) > 2:
        raise ValueError(
            f"expected (C,) or (N, C), got {shape}; for sequences (N, T, C), with C last, "
            f"wrap this criterion in SequencerCriterion{hint}"
        )
    return max(non_unit_axes, default=len(shape) - 1)


def validate_labels(
    target: object, shape: Shape, class_count: int, ignored_label: int | None = None
) -> Any:
    """`target` as labels of `shape`: integers in range(class_count), or `ignored_label`.

    A single label that is a number stays a number. On a GPU, an invalid label raises a few calls
    later.
    """
    valid_labels = get_label_set(class_count, ignored_label)
    if not shape and isinstance(target, _SCALAR_TYPES) and target in valid_labels:
        return target
    if class_count > 1 and getattr(target, "shape", None) == (*shape, class_count):
        raise ValueError(_format_per_class_error(to_host(convert_target(target))))
    labels = reshape_target(target, shape)
    if type(labels) is not np.ndarray and (device := get_device(labels)) is not None:
        condition = get_label_condition(class_count, ignored_label)
        get_validator(device).check_values(labels, condition)
        return labels
    values = labels.ravel()
    if len(values) <= _LABEL_LOOP_THRESHOLD and valid_labels.issuperset(values.tolist()):
        return labels
    if values.dtype == np.int64 and values.view(np.uint64).max(initial=0) < class_count:
        return labels
    is_valid = (values >= 0) & (values < class_count) & (np.floor(values) == values)
    is_valid |= values == ignored_label
    if not is_valid.all():
        has_class_zero = ignored_label != 0 and bool((values == 0).any())
        label = values[~is_valid][0]
        raise ValueError(_format_label_error(label, class_count, ignored_label, has_class_zero))
    return labels


@functools.lru_cache(16)
def get_label_set(class_count: int, ignored_label: int | None) -> frozenset[int | None]:
    """The valid labels, or a subset of them if there are very many."""
    return frozenset([*range(min(class_count, _MAX_LABEL_SET_SIZE)), ignored_label])


@functools.lru_cache(16)
def get_label_condition(class_count: int, ignored_label: int | None) -> Condition:
    arguments = class_count, ignored_label
    return Condition(0, class_count - 1, True, ignored_label, _format_label_error, arguments)


def _format_per_class_error(target: np.ndarray) -> str:
    """The message for a target that has a value per class instead of a label."""
    message = f"expected labels of shape {target.shape[:-1]}, got {target.shape}"
    is_binary = np.isin(target, (0, 1)).all()
    if is_binary and (target.sum(axis=-1) == 1).all():
        return f"{message}; if every target is one-hot, pass np.argmax(target, -1)"
    if is_binary:
        return (
            f"{message}; for several labels per sample, use BCEWithLogitsCriterion "
            "on scores, without a final LogSoftMax or other activation"
        )
    return (
        f"{message}; for class probabilities as targets, use CrossEntropyCriterion on scores, or "
        "DistKLDivCriterion after LogSoftMax"
    )


def _format_label_error(
    label: float, class_count: int, ignored_label: int | None, has_class_zero: bool = False
) -> str:
    message = (
        f"got the label {label}, but with {class_count} classes labels are integers "
        f"from 0 to {class_count - 1}"
    )
    if class_count == 1:
        return (
            f"{message}; the model needs one output per class. For two classes and one output, "
            "end it with Sigmoid instead of LogSoftMax, and use BCECriterion; or pass the score to "
            "BCEWithLogitsCriterion"
        )
    if label != class_count:
        return message
    if has_class_zero:
        return f"{message}; if 0 is a class too, the model needs at least {class_count + 1} outputs"
    operands = "them" if ignored_label is None else f"them and from the ignored {ignored_label}"
    return f"{message}; if the labels count from 1, subtract 1 from {operands}"


@functools.cache
def get_validator(device: int) -> DeferredValidator:
    """The object that validates targets and indices on a GPU, and raises a few calls later."""
    from ..kernels.cuda import validation

    return validation.get_validator(device)


def mask_if_invalid(value: ArrayTree, fill_value: float) -> Any:
    """A loss or gradient; on a GPU, `fill_value` while an invalid label is not yet reported."""

    def mask_array(array: Array) -> Array:
        if (device := get_device(array)) is None:
            return array
        return get_validator(device).mask_if_invalid(array, fill_value)

    return map_arrays(mask_array, value)


def validate_signs(target: object, shape: Shape, positive_meaning: str) -> Array:
    """`target` as an array of `shape` with the values 1 and -1. 1 denotes `positive_meaning`."""
    signs = reshape_target(target, shape)
    if on_gpu(signs):
        condition = Condition(1, 1, True, -1, _format_sign_error, (positive_meaning,))
        get_validator(get_device_id(signs)).check_values(signs, condition)
        return signs
    values = signs.ravel()
    if len(values) <= _FLOAT_LOOP_THRESHOLD and _SIGNS.issuperset(values.tolist()):
        return signs
    if (invalid := values[np.abs(values) != 1]).size:
        message = _format_sign_error(invalid[0], positive_meaning)
        if np.isin(values, (0, 1)).all():
            message += "; if 1 has that meaning and 0 the opposite, pass 2.0 * target - 1"
        raise ValueError(message)
    return signs


def _format_sign_error(target: float, positive_meaning: str) -> str:
    return f"got the target {target}, but targets are 1 or -1, with 1 for {positive_meaning}"


def _format_range_error(target: float, maximum: float) -> str:
    return f"got the target {target}, but targets lie between 0 and {maximum}"


def validate_probabilities(target: object, shape: Shape, maximum: float = 1) -> Array:
    """`target` as an array of `shape` with values from 0 to `maximum`."""
    array = reshape_target(target, shape)
    if on_gpu(array):
        condition = Condition(0, maximum, False, None, _format_range_error, (maximum,))
        get_validator(get_device_id(array)).check_values(array, condition)
        return array
    values = array.ravel()
    if len(values) <= _FLOAT_LOOP_THRESHOLD and all(0 <= x <= maximum for x in values.tolist()):
        return array
    if not (values.min(initial=0) >= 0 and values.max(initial=0) <= maximum):
        invalid = values[~((values >= 0) & (values <= maximum))]
        message = _format_range_error(invalid[0], maximum)
        if maximum == 1 and np.isin(values, (-1, 1)).all():
            message += "; if -1 is the negative class (not a missing label), pass (target + 1) / 2"
        raise ValueError(message)
    return array
