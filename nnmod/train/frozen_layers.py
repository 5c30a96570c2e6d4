"""The leading layers of a Sequential that need no backward pass."""

from collections.abc import Iterator
from typing import Any

from optim.runtime import Array, namespace
from optim.runtime.registry import get_multipliers

from ..core.arrays import zeros_like
from ..core.container import Container
from ..core.module import Module
from ..core.multipliers import get_parameter_view
from ..layers.containers.sequential import Sequential
from ..trees import ArrayTree


class FrozenPrefix(Container):
    """Two modules in sequence. The backward pass stops before the first."""

    replayable = True

    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        self._saved = self.run(1, self.run(0, input).output)
        self.output = self._saved.output
        return self.output

    def backpropagate(
        self, input: ArrayTree, gradOutput: ArrayTree, scale: float | None, needs_gradient: bool
    ) -> Any:
        self._saved.backward(gradOutput, scale, False)
        return zeros_like(input) if needs_gradient else None


def skip_backward(model: Module, layer_count: int) -> Module:
    """`model`, or a network of its layers whose backward pass omits the first `layer_count`."""
    if not (layer_count and isinstance(model, Sequential)):
        return model
    return FrozenPrefix(Sequential(*model[:layer_count]), Sequential(*model[layer_count:]))


def find_frozen_prefix(model: Module, depth: int | None) -> tuple[int, Array | None]:
    """The number of leading layers that need no backward pass, and the rate multipliers.

    The multipliers are the model's, with zeros for the layers beyond backPropDepth, `depth`.
    """
    flat = model.getParameters()[0]
    rates = get_multipliers(flat).learning_rates
    if not isinstance(model, Sequential) or type(model).updateOutput is not Sequential.updateOutput:
        if depth is not None:
            raise ValueError(
                f"fit: backPropDepth needs a Sequential, got {type(model).__name__}; "
                "use nn.freeze instead"
            )
        return 0, rates

    def iter_views(vector: Array, layers: list[Module]) -> Iterator[Array]:
        for layer in layers:
            for parameter in (layer.parameters() or [[]])[0]:
                yield get_parameter_view(vector, parameter, flat)

    layers = list(model)
    count = 0 if depth is None else max(0, len(layers) + 1 - depth)  # the loss counts as a layer
    if count:
        rates = namespace(flat).ones_like(flat) if rates is None else rates.copy()
        for view in iter_views(rates, layers[:count]):
            view[...] = 0
    if rates is not None:
        for index in range(count, len(layers)):
            if any(view.any() for view in iter_views(rates, [layers[index]])):
                has_frozen_parameters = any(True for _ in iter_views(rates, layers[:index]))
                return index if has_frozen_parameters else count, rates
    return count, rates
