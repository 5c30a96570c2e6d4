"""Decorators whose module can have another dtype or device than the enclosing model."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from optim.runtime import Array, invalidate_trace

from ...core.arrays import convert_arrays
from ...core.axes import copy_axis_roles
from ...core.checks import validate_integer
from ...core.devices import cupy_for, get_device, to_device
from ...core.metadata import get_metadata
from ...core.module import Module
from ...trees import ArrayTree, map_arrays
from .decorators import Decorator

__all__ = ["GPU", "DontCast"]


def _move_array(array: Array, device: int | None) -> Array:
    if get_device(array) == device:
        return array
    invalidate_trace()
    return to_device(array, device)


def _move_tree(tree: ArrayTree, device: int | None) -> ArrayTree:
    result = map_arrays(lambda array: _move_array(array, device), tree)
    copy_axis_roles(tree, result)
    return result


def _move_like(tree: ArrayTree, template: ArrayTree) -> ArrayTree:
    return map_arrays(lambda array, like: _move_array(array, get_device(like)), tree, template)


def _convert_floats(tree: ArrayTree, dtype: np.dtype, device: int | None) -> ArrayTree:
    result = convert_arrays(tree, dtype, device, keep_integers=True)
    copy_axis_roles(tree, result)
    return result


class PlacementDecorator(Decorator):
    """The base of decorators whose module is excluded from the casts of the enclosing model."""

    def _get_cast_exclusions(self) -> Iterable[Module]:
        return self.modules

    @contextlib.contextmanager
    def _use_module_device(self) -> Iterator[int | None]:
        device = get_metadata(self[0]).device
        with contextlib.nullcontext() if device is None else cupy_for(device).cuda.Device(device):
            yield device

    def backpropagate(
        self, input: ArrayTree, gradOutput: ArrayTree, scale: float | None, needed: bool
    ) -> ArrayTree:
        with self._use_module_device():
            gradOutput = _move_like(gradOutput, self._saved.output)
            gradInput = super().backpropagate(input, gradOutput, scale, needed)
        return _move_like(gradInput, input)


class DontCast(PlacementDecorator):
    """Keeps `module` in its dtype and on its device when the enclosing model is cast or moved.

    With `castin` the input is moved to the module's device; without, it must be there. With
    `castout`, by default the same as `castin`, the output takes the dtype and device of the model.
    `moduleType` is a dtype to cast the module to first. Parameters of two dtypes cannot share a
    flat vector.
    """

    replayable = True

    def __init__(
        self,
        module: Module,
        castin: bool = False,
        castout: bool | None = None,
        moduleType: DTypeLike | None = None,
    ) -> None:
        super().__init__(module)
        self.castin = bool(castin)
        self.castout = bool(castin if castout is None else castout)
        dtype = get_metadata(module).dtype if moduleType is None else np.dtype(moduleType)
        if dtype.name not in ("float32", "float64"):
            raise ValueError(f"DontCast: moduleType must be float32 or float64, got {moduleType}")
        module._cast(_dtype=dtype.name)
        if self.castin or self.castout:
            self.float()  # otherwise a model that was never cast would adopt the module's dtype

    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        with self._use_module_device() as device:
            if self.castin:
                input = _move_tree(input, device)
            input = _convert_floats(input, get_metadata(self[0]).dtype, device)
            output = super().updateOutput(input)
        if self.castout:
            output = _move_tree(output, self._device)
            output = _convert_floats(output, get_metadata(self).dtype, self._device)
        self.output = output
        return output


class GPU(PlacementDecorator):
    """After the model is moved with `cuda`, runs `module` on GPU `device`, counted from 0.

    The output is moved to `outdevice`, by default the same. On the CPU it only runs the module.
    """

    replayable = True

    def __init__(self, module: Module, device: int, outdevice: int | None = None) -> None:
        super().__init__(module)
        self.device = validate_integer(self, "device", device, 0)
        self.outdevice = validate_integer(
            self, "outdevice", device if outdevice is None else outdevice, 0
        )

    def setDevice(self, device: int) -> Self:
        self.device = validate_integer(self, "device", device, 0)
        if self._device is not None:
            self[0].cuda(self.device)
        return self

    def __setattr__(self, name: str, value: object) -> None:
        # The module is excluded from casts, so forward them, with its own device substituted.
        if name == "_dtype":
            self[0]._cast(_dtype=value)
        elif name == "_device" and value is None:
            self[0].cpu()
        elif name == "_device":
            self[0].cuda(self.device)
        super().__setattr__(name, value)

    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        with self._use_module_device() as device:
            output = super().updateOutput(_move_tree(input, device))
        self.output = _move_tree(output, None if device is None else self.outdevice)
        return self.output

    def _format_details(self) -> str:
        return f"({self.device}){super()._format_details()}"
