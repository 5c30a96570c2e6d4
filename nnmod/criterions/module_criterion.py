"""A criterion whose input and target first pass through modules."""

from collections.abc import Iterable

from optim.array_like import convert_array_like

from ..core.arrays import convert_arrays, copy_tree
from ..core.call import Call
from ..core.criterion import Criterion
from ..core.devices import get_device
from ..core.metadata import get_metadata
from ..core.module import Module
from ..trees import ArrayTree, get_shapes, iter_leaves, map_arrays
from .nesting import validate_criterion

__all__ = ["ModuleCriterion"]


class ModuleCriterion(Criterion):
    """criterion(inputModule(x), targetModule(target)). Either module may be None.

    Their parameters are not part of the model's. Without `castTarget`, casting or moving the
    criterion does not change `targetModule`.
    """

    inputModule: Module | None = None
    targetModule: Module | None = None
    castTarget = True

    def __init__(
        self,
        criterion: Criterion,
        inputModule: Module | None = None,
        targetModule: Module | None = None,
        castTarget: bool = True,
    ) -> None:
        self.criterion = validate_criterion(self, criterion)
        for name, module in (("inputModule", inputModule), ("targetModule", targetModule)):
            if not isinstance(module, Module | None):
                raise TypeError(
                    f"ModuleCriterion: {name} must be a module such as nn.Tanh(), got {module!r}"
                )
        self.inputModule = inputModule
        self.targetModule = targetModule
        self.castTarget = bool(castTarget)

    def _get_cast_exclusions(self) -> Iterable[Module | None]:
        return () if self.castTarget else (self.targetModule,)

    @property
    def batchReduction(self) -> str | None:
        return self.criterion.batchReduction

    def updateOutput(self, input: ArrayTree, target: object = None) -> float:
        _, input, target = self._apply_modules(input, target)
        self.output = self.criterion.forward(input, target)
        return self.output

    def updateGradInput(self, input: ArrayTree, target: object = None) -> ArrayTree:
        input_call, input, target = self._apply_modules(input, target, reuse=True)
        gradient = self.criterion.backward(input, target)
        self.gradInput = input_call.backward(gradient) if input_call else gradient
        return self.gradInput

    def sumOverSamples(self, input: ArrayTree, target: object) -> tuple[float, ArrayTree]:
        input_call, input, target = self._apply_modules(self._convert_input(input), target)
        loss, gradient = self.criterion.sumOverSamples(input, target)
        return loss, copy_tree(input_call.backward(gradient)) if input_call else gradient

    def _apply_modules(
        self, input: ArrayTree, target: object, reuse: bool = False
    ) -> tuple[Call | None, ArrayTree, object]:
        """The call of `inputModule`, and the input and the target for the inner criterion."""
        input_call = self._call_module("inputModule", input, input, reuse)
        target_call = self._call_module("targetModule", target, input, reuse)
        return (
            input_call,
            input_call.output if input_call else input,
            target_call.output if target_call else target,
        )

    def _call_module(self, name: str, value: object, input: ArrayTree, reuse: bool) -> Call | None:
        """Run the module `name` on `value`, by default in the dtype and on the device of `input`.

        With `reuse`, the latest call is returned if its argument was equal, so that the backward
        pass sees the same random numbers as the forward pass.
        """
        module = getattr(self, name)
        if module is None:
            return None
        reference = next(iter_leaves(input))
        metadata = get_metadata(module)
        has_device = metadata.cast or metadata.device is not None
        device = metadata.device if has_device else get_device(reference)
        dtype = metadata.cast or reference.dtype
        arrays = map_arrays(convert_array_like, value)
        arrays = convert_arrays(arrays, dtype, device, metadata.keeps_integers)
        latest_calls = self._saved = self._saved or {}
        if not (reuse and name in latest_calls and _are_trees_equal(latest_calls[name][0], arrays)):
            argument = copy_tree(arrays)
            latest_calls[name] = argument, Call(module, argument, f"{type(self).__name__}.{name} ")
        return latest_calls[name][1]


def _are_trees_equal(first: ArrayTree, second: ArrayTree) -> bool:
    pairs = zip(iter_leaves(first), iter_leaves(second), strict=True)
    return get_shapes(first) == get_shapes(second) and all(
        a.dtype == b.dtype and (a == b).all() for a, b in pairs
    )
