"""An exponential moving average of a model's weights and running statistics."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from optim.runtime import Array, formula, to_host
from optim.runtime.cuda.driver import device_scope
from optim.validation import create_number_validator, require_count

from ..core.devices import copy_into, get_device, to_device
from ..core.module import Module
from ..trees import get_shapes
from .snapshots import list_buffer_attributes

require_decay = create_number_validator("a number from 0 to below 1", lambda x: 0 <= x < 1)


@formula
def _move_average(average: Array, value: Array, fraction: float) -> Array:
    """Exact where the two are equal, so that frozen weights stay bit-identical."""
    return np.where(average == value, value, average + fraction * (value - average))


class ExponentialMovingAverage:
    """The average of a model's parameters and running statistics over the calls of `update`.

        average += (1 - decay) / (1 - decay**n) * (value - average)        at update n = 1, 2, ...

    The divisor is Adam's bias correction: the weights of the n values sum to 1, so the initial
    weights have no share even in a run that is shorter than 1 / (1 - decay) steps.
    """

    def __init__(self, model: Module, decay: float = 0.999) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"ExponentialMovingAverage takes a module, got {type(model).__name__}")
        self.model = model
        self.decay = require_decay("ExponentialMovingAverage: decay", decay)
        self.updateCount = 0
        self._buffer_attributes = list_buffer_attributes(model)
        self._averages: list[Array] = []
        self._averages = [array.copy() for array in self._get_model_arrays()]
        self._is_applied = False

    def update(self) -> None:
        """Add the model's current values. Call it after each step of the optimizer."""
        self._reject_applied("update")
        arrays = self._get_model_arrays()
        self.updateCount += 1
        fraction = (1 - self.decay) / (1 - self.decay**self.updateCount)
        with device_scope(get_device(arrays[0])):
            for average, array in zip(self._averages, arrays, strict=True):
                if fraction == 1:
                    average[...] = array
                else:
                    _move_average(average, array, fraction, out=average)

    def copyToModel(self) -> None:
        """Overwrite the model's values with the average, in place."""
        for array, average in zip(self._get_model_arrays(), self._averages, strict=True):
            copy_into(array, average)

    @contextmanager
    def useAverage(self) -> Iterator[Module]:
        """Inside a `with` block the model holds the average. Then it gets its own values back."""
        self._reject_applied("useAverage")
        backups = [array.copy() for array in self._get_model_arrays()]
        try:
            self._is_applied = True
            self.copyToModel()
            yield self.model
        finally:
            self._is_applied = False
            for array, backup in zip(self._get_model_arrays(), backups, strict=True):
                copy_into(array, backup)

    def stateDict(self) -> dict[str, Any]:
        """A copy of the state on the host, which `nn.save` can store."""
        averages = [np.array(to_host(average)) for average in self._averages]
        return {"updateCount": self.updateCount, "averages": averages}

    def loadStateDict(self, state: Mapping[str, Any]) -> None:
        """Continue from the result of `stateDict`."""
        expected = get_shapes(self._averages)
        if (actual := get_shapes(state.get("averages"))) != expected:
            raise ValueError(
                f"ExponentialMovingAverage: expected averages of shapes {expected}, got {actual}"
            )
        self.updateCount = require_count("updateCount", state.get("updateCount"))
        for average, values in zip(self._averages, state["averages"], strict=True):
            copy_into(average, values)

    def _reject_applied(self, method: str) -> None:
        if self._is_applied:
            raise RuntimeError(f"ExponentialMovingAverage: {method} was called inside useAverage")

    def _get_model_arrays(self) -> list[Array]:
        """The flat vector and the buffers. The averages follow a cast or a move of the model."""
        arrays = [self.model.getParameters()[0]]
        arrays += [getattr(module, name) for module, name in self._buffer_attributes]
        for index, (average, array) in enumerate(zip(self._averages, arrays, strict=False)):
            if average.shape != array.shape:
                raise ValueError(
                    f"ExponentialMovingAverage: the model's structure has changed: an array of "
                    f"shape {average.shape} now has {array.shape}; create a new average"
                )
            if average.dtype != array.dtype or get_device(average) != get_device(array):
                converted = to_host(average).astype(array.dtype)
                self._averages[index] = to_device(converted, get_device(array))
        return arrays
