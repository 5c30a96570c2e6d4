"""The shapes of a net's inputs, where the caller replaces them or the prototxt omits them."""

from collections.abc import Mapping, Sequence

from optim.runtime import Shape

from .data_layers import repeat_per_top
from .files import Weights
from .prototxt import locate_errors
from .registry import get_type_name
from .upgrade import LayerDefinition

DEFAULT_IMAGE_SIZE = (224, 224)
DEFAULT_CHANNEL_COUNT = 3

# The shapes of bottoms that are not images, by the layer's type and the bottom's index.
_FIXED_SHAPES = {
    ("ROIPooling", 1): (1, 5),
    ("PSROIPooling", 1): (1, 5),
    ("Proposal", 2): (1, 3),
    ("ProposalLayer", 2): (1, 3),
}


def assign_input_shapes(
    layers: Sequence[LayerDefinition], shapes: Mapping[str, Sequence[int]], weights: Weights
) -> bool:
    """Give each top of the Input layers its own shape. Returns whether any is a placeholder."""
    input_layers = [layer for layer in layers if layer.spec.type == "Input"]
    names = [name for layer in input_layers for name in layer.tops]
    if unknown_names := [name for name in shapes if name not in names]:
        raise ValueError(f"input_shapes has the keys {unknown_names}, but the inputs are {names}")
    has_placeholder = False
    for layer in input_layers:
        options = layer.spec.input_param
        declared: dict[str, Sequence[int]] = {}
        if options.shape and layer.tops:
            with locate_errors(layer.format_location()):
                messages = repeat_per_top(options.shape, len(layer.tops), "shape")
            declared = {
                name: tuple(shape.dim) for name, shape in zip(layer.tops, messages, strict=True)
            }
        declared |= shapes
        del options.shape[:]
        for name in layer.tops:
            if name not in declared:
                declared[name] = _choose_placeholder(name, layers, weights)
                has_placeholder = True
            options.shape.add(dim=declared[name])
    return has_placeholder


def _choose_placeholder(name: str, layers: Sequence[LayerDefinition], weights: Weights) -> Shape:
    """An image with the channel count that the first stored weights after the input require."""
    blobs = {name}
    for layer in layers:
        type_name = get_type_name(layer.spec)
        for index, bottom in enumerate(layer.bottoms):
            if bottom == name and (type_name, index) in _FIXED_SHAPES:
                return _FIXED_SHAPES[type_name, index]
        if blobs.isdisjoint(layer.bottoms):
            continue
        blobs.update(layer.tops)
        if (weight := weights.get(layer.name, {}).get(0)) is None:
            continue
        if type_name == "InnerProduct":
            break
        if weight.ndim > 2 and layer.spec.HasField("convolution_param"):
            if type_name == "Convolution":
                channel_count = weight.shape[1] * layer.spec.convolution_param.group
            else:
                channel_count = len(weight)
            return (1, channel_count, *DEFAULT_IMAGE_SIZE[:1] * (weight.ndim - 2))
        if weight.ndim:
            return (1, weight.size, *DEFAULT_IMAGE_SIZE)
    return (1, DEFAULT_CHANNEL_COUNT, *DEFAULT_IMAGE_SIZE)
