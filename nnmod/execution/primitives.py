"""The primitives that wrap code from outside `nnmod.kernels`: formulas, kernels and callbacks."""

from collections.abc import Callable, Sequence
from typing import Any

from optim.runtime import Array, Formula
from optim.runtime.formula import Reduction

from ..kernels.dispatch import load_backend
from ..kernels.primitive import Primitive
from ..trees import ArrayTree

type CallbackFunction = Callable[[Any, Any], tuple[Any, object]]
"""(the traced function's argument, input arrays) -> (output arrays, state for later callbacks)."""


class Elementwise(Primitive):
    """A formula, with an optional reduction of its results.

    `result_mask` says which of the formula's results are arrays; it is None for a single result.
    """

    def __init__(
        self, formula: Formula, result_mask: tuple[bool, ...] | None, reduction: Reduction = None
    ) -> None:
        super().__init__(formula.name + (f".{reduction[0]}" if reduction else ""))
        self.formula = formula
        self.result_mask = result_mask
        self.reduction = reduction

    def run(self, outputs: Sequence[Array], inputs: Sequence[object]) -> None:
        remaining = iter(outputs)
        if self.result_mask is None:
            out: object = outputs[0]
        else:
            out = tuple(next(remaining) if is_filled else None for is_filled in self.result_mask)
        self.formula.apply(tuple(inputs), out, self.reduction)


class WithEpilogue(Primitive):
    """clip(result + addend, *bounds) for a convolution or a product on the CPU.

    The inputs are those of `producer`, followed by the addend or None.
    """

    def __init__(
        self, producer: Primitive, has_addend: bool, bounds: tuple[float, float] | None
    ) -> None:
        super().__init__(producer.name + "+add" * has_addend + "+clamp" * bool(bounds))
        self.producer = producer
        self._bounds = bounds

    def run(self, outputs: Sequence[Array], inputs: Sequence[object]) -> None:
        backend = load_backend("cpu")
        epilogue = backend.Epilogue(inputs[-1], self._bounds)
        getattr(backend, self.producer.name)(*outputs, *inputs[:-1], epilogue)


class KernelLaunch(Primitive):
    """A user's `@kernel`. It is assumed to read and write every array among its arguments."""

    def __init__(self, name: str, launch: Callable[..., None]) -> None:
        super().__init__(name)
        self._launch = launch

    def run(self, outputs: Sequence[Array], inputs: Sequence[object]) -> None:
        self._launch(*inputs)


class Callback(Primitive):
    """Python code that runs at every replay. It may read and write any external buffer."""

    is_barrier = True

    def __init__(self, name: str, function: CallbackFunction, has_side_effects: bool) -> None:
        super().__init__(f"callback<{name}>", has_side_effects=has_side_effects)
        self.function = function
        self.key: object = None
        """Identifies it across traces if its output shapes were found by running it."""
        self.state: Any = None
        """What the latest run left for later callbacks, such as the state for backward."""
        self.input_tree: ArrayTree = []
        self.output_tree: ArrayTree = []
