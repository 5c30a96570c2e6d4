"""Modules that check, time or print the values that pass through them."""

import itertools
import time

from optim.runtime import namespace, on_gpu
from optim.runtime.context import TRACER

from ...core.checks import validate_integer
from ...core.module import Module
from ...trees import ArrayTree, get_shapes, iter_leaves
from .decorators import Decorator

__all__ = ["NaN", "PrintSize", "Profile"]


class NaN(Decorator):
    """Raises FloatingPointError if NaN appears in `module`'s output, gradients or parameters.

    `id` identifies the instance in the message. By default, instances are numbered from 1.
    """

    _id_counter = itertools.count(1)

    def __init__(self, module: Module, id: object = None) -> None:
        super().__init__(module)
        self.id = next(self._id_counter) if id is None else id

    def _reject_nan(self, **trees: ArrayTree) -> None:
        if TRACER.get() is not None:  # a curvature product, whose gradient was already checked
            return
        for name, tree in trees.items():
            if any(namespace(array).isnan(array).any() for array in iter_leaves(tree)):
                raise FloatingPointError(f"found NaN in the {name} of {self}")

    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        output = super().updateOutput(input)
        self._reject_nan(parameters=self.parameters()[0], output=output)
        return output

    def backpropagate(
        self, input: ArrayTree, gradOutput: ArrayTree, scale: float | None, needed: bool
    ) -> ArrayTree:
        self._reject_nan(gradOutput=gradOutput)
        gradInput = super().backpropagate(input, gradOutput, scale, needed)
        self._reject_nan(gradInput=gradInput, gradParameters=self.parameters()[1])
        return gradInput

    def _format_details(self) -> str:
        return f"({self.id}){super()._format_details()}"


def _read_synchronized_clock(tree: ArrayTree) -> float:
    """The time in seconds, after the devices that hold `tree` have finished their work."""
    for array in iter_leaves(tree):
        if on_gpu(array):
            array.device.synchronize()
    return time.perf_counter()


class Profile(Decorator):
    """Prints the mean time of `module`'s forward and of its backward, every `print_interval` calls.

    The module runs without replay, so the times include Python's overhead.
    """

    numFwds = 0
    numBwds = 0
    summedFwdTime = 0.0
    summedBwdTime = 0.0

    def __init__(self, module: Module, print_interval: int = 100, name: str | None = None) -> None:
        super().__init__(module)
        self.print_interval = validate_integer(self, "print_interval", print_interval)
        self.name = repr(module) if name is None else name

    def _record_time(
        self, direction: str, count_name: str, total_name: str, seconds: float
    ) -> None:
        call_count = getattr(self, count_name) + 1
        total_seconds = getattr(self, total_name) + seconds
        if call_count >= self.print_interval:
            print(f"{self.name} took {1000 * total_seconds / call_count:.3f} ms per {direction}")
            call_count = 0
            total_seconds = 0.0
        # Bypasses `__setattr__`, which would invalidate the model's compiled graphs.
        vars(self).update({count_name: call_count, total_name: total_seconds})

    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        start = _read_synchronized_clock(input)
        output = super().updateOutput(input)
        seconds = _read_synchronized_clock(output) - start
        self._record_time("forward", "numFwds", "summedFwdTime", seconds)
        return output

    def backpropagate(
        self, input: ArrayTree, gradOutput: ArrayTree, scale: float | None, needed: bool
    ) -> ArrayTree:
        start = _read_synchronized_clock(gradOutput)
        gradInput = super().backpropagate(input, gradOutput, scale, needed)
        seconds = _read_synchronized_clock(gradOutput) - start
        self._record_time("backward", "numBwds", "summedBwdTime", seconds)
        return gradInput


class PrintSize(Module):
    """y = x. Prints the shape of the input in forward, and that of gradOutput in backward."""

    integers = "pass"

    def __init__(self, prefix: str = "PrintSize") -> None:
        self.prefix = prefix

    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        print(f"{self.prefix}:input {get_shapes(input)}")
        self.output = input
        return input

    def updateGradInput(self, input: ArrayTree, gradOutput: ArrayTree) -> ArrayTree:
        print(f"{self.prefix}:gradOutput {get_shapes(gradOutput)}")
        self.gradInput = gradOutput
        return gradOutput
