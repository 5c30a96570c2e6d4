"""Running a part of a net. The parts share the net's modules, and therefore its weights."""

from collections.abc import Iterable, Sequence

from optim.runtime import Array

from .. import kernels
from ..core.arrays import copy_tree
from ..core.call import Call
from ..layers import Sequential
from ..layers.vision.detection import DataDependentModule
from ..trees import iter_leaves
from .dataflow import Dataflow, TopIndex
from .graph import Segment, Top, assemble_modules, pack_blobs
from .net_layers import NetLayer


def extract_subnet(
    layers: Sequence[NetLayer], layer_indices: Iterable[int], outputs: Iterable[TopIndex]
) -> Sequential:
    """The module that computes `outputs` from the sources among `layer_indices`."""
    dataflow = Dataflow(layers)
    tops: dict[TopIndex, Top] = {}
    segments = []
    for index in sorted(layer_indices):
        bottoms = [tops[bottom] for bottom in dataflow.bottoms[index]]
        for bottom in bottoms:
            bottom.consumer_count += 1
        new_tops = {top: Top((), 0.0) for top in dataflow.get_tops(index)}
        tops |= new_tops
        layer = layers[index]
        segments.append(Segment([layer.module], bottoms, [*new_tops.values()], layer.is_source))
    return Sequential(*assemble_modules(segments, [tops[output] for output in outputs])[0])


def has_data_dependent_shape(layer: NetLayer) -> bool:
    return any(isinstance(module, DataDependentModule) for module in layer.module.listModules())


class ForwardPlan:
    """A forward pass through the sources and the first `layer_count` of `layers`.

    A compiled graph has fixed shapes. So the layers from a detector's non-maximum suppression on
    run eagerly, and the number of detections never causes the others to be traced again.
    """

    def __init__(
        self, layers: Sequence[NetLayer], layer_count: int, outputs: Sequence[TopIndex]
    ) -> None:
        self.layers = layers
        self.outputs = outputs
        self.layer_indices = [
            index for index, layer in enumerate(layers) if index < layer_count or layer.is_source
        ]
        self._dataflow = Dataflow(layers)
        dynamic_indices = self._dataflow.find_descendants(
            index for index in self.layer_indices if has_data_dependent_shape(layers[index])
        )
        self._eager_indices = sorted(dynamic_indices.intersection(self.layer_indices))
        eager_inputs = [
            top for index in self._eager_indices for top in self._dataflow.bottoms[index]
        ]
        self._compiled_outputs = [
            top
            for top in dict.fromkeys([*outputs, *eager_inputs])
            if top.layer not in dynamic_indices
        ]
        compiled_indices = set(self.layer_indices) - dynamic_indices
        self._compiled = extract_subnet(layers, compiled_indices, self._compiled_outputs)

    def run_forward(self, sources: Sequence[Array]) -> list[Array]:
        arrays = iter_leaves(self._compiled.forward(pack_blobs(sources)))
        values = dict(zip(self._compiled_outputs, arrays, strict=True))
        for index in self._eager_indices:
            layer = self.layers[index]
            input = pack_blobs([values[bottom] for bottom in self._dataflow.bottoms[index]])
            output = copy_tree(Call(layer.module, input, f"{layer.name!r} ").output)
            values.update(zip(self._dataflow.get_tops(index), iter_leaves(output), strict=True))
        return [values[output] for output in self.outputs]


def get_top_value(layers: Sequence[NetLayer], top: TopIndex) -> Array:
    """The value in the latest forward pass."""
    return list(iter_leaves(layers[top.layer].module.output))[top.top]


def backpropagate_layers(
    layers: Sequence[NetLayer], seeds: Iterable[tuple[TopIndex, Array]], scale: float
) -> list[Array]:
    """Run the latest forward pass backward from any tops. Returns the gradient of each source."""
    dataflow = Dataflow(layers)
    gradients: dict[TopIndex, Array] = {}

    def add_gradients(terms: Iterable[tuple[TopIndex, Array]]) -> None:
        for top, term in terms:
            gradients[top] = kernels.add(gradients[top], term) if top in gradients else term

    def pop_gradient(top: TopIndex) -> Array:
        if top in gradients:
            return gradients.pop(top)
        return kernels.zeros_like(get_top_value(layers, top))

    add_gradients(seeds)
    sources = [TopIndex(index, 0) for index, layer in enumerate(layers) if layer.is_source]
    for index, layer in reversed(list(enumerate(layers))):
        tops = dataflow.get_tops(index)
        if layer.is_source or gradients.keys().isdisjoint(tops):
            continue
        bottoms = dataflow.bottoms[index] or sources[:1]  # as in `build_graph`
        input = pack_blobs([get_top_value(layers, bottom) for bottom in bottoms])
        call = Call.from_latest_forward(layer.module, input)
        call.error_prefix = f"{layer.name!r} "
        call.uses_overrides = layer.module._overrides_passes
        gradInput = call.backward(pack_blobs(list(map(pop_gradient, tops))), scale)
        add_gradients(zip(bottoms, iter_leaves(gradInput), strict=True))
    return copy_tree(list(map(pop_gradient, sources)))
