"""Which layer produces each bottom, and which layers a choice of outputs depends on."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from optim.tables import format_suggestion


class LayerNames(Protocol):
    """The names in a layer's definition."""

    @property
    def name(self) -> str: ...
    @property
    def bottoms(self) -> Sequence[str]: ...
    @property
    def tops(self) -> Sequence[str]: ...


class TopIndex(NamedTuple):
    """One value of a blob. An in-place layer produces a new value under the same name."""

    layer: int
    top: int


class Dataflow:
    """The dependencies between `layers`, which are in the order of the prototxt."""

    def __init__(self, layers: Sequence[LayerNames]) -> None:
        self._layers = layers
        self._latest_tops: dict[str, TopIndex] = {}
        self.bottoms: list[list[TopIndex]] = []
        """For each layer, the values that it reads. A bottom that nothing produces is omitted."""
        for index, layer in enumerate(layers):
            self.bottoms.append(
                [self._latest_tops[name] for name in layer.bottoms if name in self._latest_tops]
            )
            self._latest_tops.update(zip(layer.tops, self.get_tops(index), strict=True))

    def get_tops(self, layer_index: int) -> list[TopIndex]:
        return [TopIndex(layer_index, top) for top in range(len(self._layers[layer_index].tops))]

    def find_layer(self, name: str, parameter: str) -> int:
        """The index of the last layer of this name, or else of the last that produces this blob."""
        indices = {blob: top.layer for blob, top in self._latest_tops.items()}
        indices |= {layer.name: index for index, layer in enumerate(self._layers) if layer.tops}
        if not isinstance(name, str) or name not in indices:
            raise ValueError(
                f"{parameter}: {name!r} is neither a blob nor a layer with a top. "
                + format_suggestion(str(name), indices)
            )
        return indices[name]

    def find_outputs(self, names: Iterable[str]) -> dict[str, TopIndex]:
        """The final value of each blob in `names`. Any other name selects the tops of a layer."""
        outputs = {}
        for name in names:
            index = self.find_layer(name, "outputs")
            tops = self._layers[index].tops
            if name in self._latest_tops:
                outputs[name] = self._latest_tops[name]
            else:
                keys = tops if len(tops) > 1 else [name]
                outputs.update(zip(keys, self.get_tops(index), strict=True))
        return outputs

    def find_dependencies(self, outputs: Iterable[TopIndex]) -> set[TopIndex]:
        """`outputs`, and all values that they are computed from."""
        found = set(outputs)
        for index in reversed(range(len(self._layers))):
            if not found.isdisjoint(self.get_tops(index)):
                found.update(self.bottoms[index])
        return found

    def find_descendants(self, layer_indices: Iterable[int]) -> set[int]:
        """`layer_indices`, and all layers that depend on them."""
        found = set(layer_indices)
        for index, bottoms in enumerate(self.bottoms):
            if any(bottom.layer in found for bottom in bottoms):
                found.add(index)
        return found
