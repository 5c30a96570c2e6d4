"""Loading a step's batch on a GPU.

The GPU runs a step of a small model in tens of microseconds, which is about what the general path
costs the host. So a batch of labels with the layout of the previous batch has a shorter one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..kernels.dispatch import load_backend
from ..trees import ArrayTree
from .criterion import KernelCriterion
from .target_loading import MAX_LISTED_LABEL_COUNT, find_valid_labels

type RepeatedLoader = Callable[[Any, Any], bool]
"""Takes the inputs and the labels. It returns False, and does nothing, if it cannot load them."""


class GpuBatchLoader:
    """Fills `buffers`, the inputs and targets of a step, for criterions equal to `criterion`."""

    def __init__(self, criterion: Any, output: ArrayTree, buffers: tuple[Any, Any]) -> None:
        backend = load_backend("cuda")
        self._output = output
        self._copy_batch = backend.create_input_copier(buffers)
        self._valid_labels = find_valid_labels(criterion, output, buffers[1])
        self._label_shape = None
        if self._valid_labels and buffers[1].ndim == 1 and not isinstance(buffers[0], list):
            self._label_shape = buffers[1].shape
            condition = criterion._get_label_condition(output, buffers[1])
            self._host_copier = backend.ArrayCopier(buffers)
            self._device_copier = backend.ArrayCopier(buffers, condition)

    def load_batch(self, criterion: KernelCriterion, inputs: ArrayTree, target: object) -> None:
        self._copy_batch((inputs, criterion.checkedTarget(self._output, target)))

    def create_repeated_loader(self, inputs: Any, labels: Any) -> RepeatedLoader | None:
        """A loader for arrays with the types, shapes, strides and dtypes of these, or None."""
        if labels.shape != self._label_shape or labels.dtype.kind not in "fiu":
            return None
        if type(labels) is not np.ndarray:
            return self._device_copier.specialize_for_device(inputs, labels)
        upload_batch = self._host_copier.specialize_for_host(inputs, labels)
        valid_labels = self._valid_labels
        if not (upload_batch and valid_labels and labels.size <= MAX_LISTED_LABEL_COUNT):
            return None

        def try_uploading(inputs: np.ndarray, labels: np.ndarray) -> bool:
            if are_valid := valid_labels.issuperset(labels.tolist()):
                upload_batch((inputs, labels))
            return are_valid

        return try_uploading
