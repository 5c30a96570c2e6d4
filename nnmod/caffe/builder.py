"""Building a Net from layer definitions, one layer at a time."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from optim.runtime import Shape
from optim.tables import format_suggestion

from .. import layers as nn
from ..core.module import Module
from ..core.multipliers import LEARNING_RATE_ATTRIBUTE, WEIGHT_DECAY_ATTRIBUTE
from ..tools.introspection import iter_named_parameters
from ..tools.multipliers import set_multiplier
from ..trees import iter_leaves
from .blobs import Blob, collect_blobs
from .data_layers import DATA_LAYER_TYPES, OpenDataLayer, open_data_layer
from .dataflow import TopIndex
from .files import Weights
from .fillers import draw_values
from .graph import Segment, Top, assemble_modules, pack_blobs
from .net import Net
from .net_layers import NetLayer
from .registry import LAYER_TYPES, BlobCount, Layer, get_type_name, validate_blob_shape
from .schema import Message, create_message, get_enum_name, get_optional

MAX_WEIGHT_COUNT = 2**32  # per net

_MULTIPLIER_FIELDS = {"lr_mult": LEARNING_RATE_ATTRIBUTE, "decay_mult": WEIGHT_DECAY_ATTRIBUTE}


def is_supported(spec: Message) -> bool:
    name = get_type_name(spec)
    return name == "Input" or name in LAYER_TYPES or name in DATA_LAYER_TYPES


class NetBuilder:
    """Call `add_layer` for each layer in order, then `create_net`, then `run_fillers`.

    `excluded_tops` are the blobs that only layers of other states produce. For `weights` and
    `has_placeholder_shapes`, see `Layer`.
    """

    def __init__(
        self,
        phase: str,
        excluded_tops: Collection[str],
        weights: Weights,
        has_placeholder_shapes: bool,
    ) -> None:
        self._weights = weights
        self._has_placeholder_shapes = has_placeholder_shapes
        self._layer_tops: list[list[Top]] = []
        self._phase = phase
        self._excluded_tops = excluded_tops
        self._tops: dict[str, Top] = {}  # the latest value of each blob
        self._segments: list[Segment] = []
        self._inputs: list[str] = []
        self._sources: list[str] = []
        self._data_layers: list[OpenDataLayer] = []
        self._named_params: dict[str, tuple[Blob, Message]] = {}
        self._weight_counts: dict[str, int] = {}
        self._pending_fillers: list[tuple[str, Blob, Message]] = []

    def add_layer(self, spec: Message, location: str) -> None:
        self._validate_blob_names(spec)
        if spec.blobs:
            raise ValueError("`blobs` in a prototxt is not supported; use a .caffemodel")
        if get_type_name(spec) in LAYER_TYPES:
            self._add_module(spec)
        else:
            self._add_source(spec, location)
        self._layer_tops.append([self._tops[name] for name in spec.top])

    def create_net(self, name: str, selection: Mapping[str, TopIndex] | None = None) -> Net:
        """The outputs are `selection`, or else the unconsumed blobs, if possible not silenced."""
        if not self._sources:
            raise ValueError(f"the net has no Input or data layer in the phase {self._phase}")
        if selection is None:
            unconsumed = {key: top for key, top in self._tops.items() if not top.consumer_count}
            outputs = {key: top for key, top in unconsumed.items() if not top.silenced}
            outputs = outputs or unconsumed
        else:
            outputs = {key: self._layer_tops[layer][top] for key, (layer, top) in selection.items()}
        modules, graph_outputs = assemble_modules(self._segments, list(outputs.values()))
        net = Net(*modules)
        net.name = name
        net.phase = self._phase
        net.inputs = self._inputs
        net.sources = self._sources
        net.outputs = list(outputs)
        top_indices = {
            top: (layer_index, top_index)
            for layer_index, segment in enumerate(self._segments)
            for top_index, top in enumerate(segment.tops)
        }
        net.outputTops = [top_indices[top] for top in outputs.values()]
        net.lossWeights = [top.loss_weight for top in graph_outputs]
        net.blobShapes = {blob_name: top.shape for blob_name, top in self._tops.items()}
        net._attach_data_layers(self._data_layers)
        return net

    def run_fillers(self, skipped_layers: Collection[str]) -> None:
        for layer_name, blob, filler in self._pending_fillers:
            if layer_name not in skipped_layers:
                blob.data[...] = draw_values(filler, blob.shape)

    def _validate_blob_names(self, spec: Message) -> None:
        for name in spec.bottom:
            if name in self._tops:
                continue
            if name in self._excluded_tops:
                raise ValueError(
                    f"the layers with the top {name!r} are left out by their include or exclude "
                    f"rules in the phase {self._phase}; choose another stage, level or phase"
                )
            hint = format_suggestion(name, self._tops) if self._tops else "Add an Input layer first"
            raise ValueError(f"no earlier layer has the top {name!r}. {hint}")
        for name, count in Counter(spec.top).items():
            if count > 1 or (name in self._tops and name not in spec.bottom):
                raise ValueError(f"the blob {name!r} is already produced; rename this top")

    def _add_source(self, spec: Message, location: str) -> None:
        if spec.bottom or not spec.top:
            raise ValueError(
                "expected no bottoms and at least 1 top, "
                f"got {len(spec.bottom)} bottoms and {len(spec.top)} tops"
            )
        if spec.type == "Input":
            shapes = [tuple(shape.dim) for shape in spec.input_param.shape]
            self._inputs += spec.top
        else:
            data_layer = open_data_layer(spec, self._phase, location)
            self._data_layers.append(data_layer)
            shapes = data_layer.reader.shapes
        self._sources += spec.top
        for name, top in zip(spec.top, self._create_tops(spec, shapes), strict=True):
            module = self._label_module(nn.Identity(), spec, [], [name])
            self._segments.append(Segment([module], [], [top], is_source=True))

    def _add_module(self, spec: Message) -> None:
        layer_type = LAYER_TYPES[get_type_name(spec)]
        if layer_type.is_loss and not spec.top:
            spec.top.append(f"{spec.name}_loss" if spec.name in self._tops else spec.name)
        _validate_count("bottom", len(spec.bottom), layer_type.bottom_count)
        _validate_count("top", len(spec.top), layer_type.top_count)
        layer = Layer(
            spec,
            [self._tops[name].shape for name in spec.bottom],
            list(spec.bottom),
            phase=self._phase,
            stored_shapes=[blob.shape for blob in self._weights.get(spec.name, {}).values()],
            has_placeholder_shapes=self._has_placeholder_shapes,
        )
        result = layer_type.build(layer)
        if isinstance(result, Module):
            result = result, _infer_top_shapes(result, layer.shapes)
        module, shapes = result
        self._register_blobs(module, layer)
        if not spec.top:
            for name in spec.bottom:
                self._tops[name].silenced = True
            return
        bottoms = [self._tops[name] for name in layer.bottoms]
        for bottom in bottoms:
            bottom.consumer_count += 1
        tops = self._create_tops(spec, shapes, layer_type.is_loss)
        module = _apply_propagate_down(module, layer)
        # Only sources have an empty list of bottoms; see `NetLayer.is_source`.
        self._label_module(module, spec, layer.bottoms or [""], spec.top)
        self._segments.append(Segment([module], bottoms, tops))

    def _create_tops(
        self, spec: Message, shapes: Sequence[Shape], is_loss: bool = False
    ) -> list[Top]:
        loss_weights = spec.loss_weight or [float(is_loss), *[0.0] * (len(spec.top) - 1)]
        if not len(loss_weights) == len(shapes) == len(spec.top):
            raise ValueError(
                f"the layer has {len(spec.top)} tops, but {len(loss_weights)} values of "
                f"loss_weight, and its module returns {len(shapes)} arrays"
            )
        tops = [
            Top(validate_blob_shape(shape), loss_weight)
            for shape, loss_weight in zip(shapes, loss_weights, strict=True)
        ]
        self._tops.update(zip(spec.top, tops, strict=True))
        return tops

    def _label_module(
        self, module: Module, spec: Message, bottoms: list[str], tops: Iterable[str]
    ) -> Module:
        NetLayer(module, spec.name, spec.type, len(self._segments), bottoms, list(tops)).store()
        return module

    def _register_blobs(self, module: Module, layer: Layer) -> None:
        """Apply the layer's `param` entries to its blobs, and queue their fillers."""
        if not layer.fillers:  # the builder declared no blobs, so the parameters are the blobs
            for owner, attribute, _ in iter_named_parameters(module):
                layer.blob(owner, attribute)
        blobs = collect_blobs(module)
        params = layer.spec.param
        if len(params) > len(blobs):
            raise ValueError(f"there are {len(params)} `param` entries for {len(blobs)} blobs")
        if blobs:
            self._count_weights(layer.spec.name, blobs)
        for index, (blob, filler) in enumerate(zip(blobs, layer.fillers, strict=True)):
            param = params[index] if index < len(params) else create_message("ParamSpec")
            if param.name in self._named_params:
                _share_blob(blob, param, *self._named_params[param.name])
            else:
                if param.name:
                    self._named_params[param.name] = blob, param
                if filler is not None:
                    self._pending_fillers.append((layer.spec.name, blob, filler))
            for field, key in _MULTIPLIER_FIELDS.items():
                if blob.is_learnable and param.HasField(field):
                    set_multiplier(blob.module, key, blob.attribute, getattr(param, field))

    def _count_weights(self, layer_name: str, blobs: list[Blob]) -> None:
        if layer_name in self._weight_counts:
            raise ValueError(
                f"an earlier layer with weights is also named {layer_name!r}; rename one of them"
            )
        self._weight_counts[layer_name] = sum(math.prod(blob.shape) for blob in blobs)
        if (total := sum(self._weight_counts.values())) > MAX_WEIGHT_COUNT:
            raise ValueError(f"the net has {total} weights, which exceeds the limit of 2^32")


def _validate_count(field: str, count: int, allowed: BlobCount) -> None:
    minimum, maximum = (allowed, allowed) if isinstance(allowed, int) else allowed
    if not minimum <= count <= maximum:
        bound = f"at least {minimum}" if count < minimum else f"at most {maximum}"
        expected = minimum if minimum == maximum else bound
        raise ValueError(f"this layer type takes {expected} {field}(s), got {count}")


def _infer_top_shapes(module: Module, bottom_shapes: list[Shape]) -> list[Shape]:
    zeros = [np.zeros(shape, np.float32) for shape in bottom_shapes]
    output = module.clone().evaluate().forward(pack_blobs(zeros))
    return [top.shape for top in iter_leaves(output)]


def _apply_propagate_down(module: Module, layer: Layer) -> Module:
    """Stop the gradient at the bottoms whose `propagate_down` is false."""
    spec = layer.spec
    if spec.propagate_down and len(spec.propagate_down) != len(spec.bottom):
        raise ValueError(
            f"propagate_down needs one value for each of the {len(spec.bottom)} bottoms, "
            f"got {len(spec.propagate_down)}"
        )
    if all(spec.propagate_down):
        return module
    propagates = dict(zip(spec.bottom, spec.propagate_down, strict=True))
    gates = [nn.Identity() if propagates[name] else nn.ZeroGrad() for name in layer.bottoms]
    return nn.Sequential(nn.ParallelTable(*gates) if len(gates) > 1 else gates[0], module)


def _share_blob(blob: Blob, param: Message, owner: Blob, owner_param: Message) -> None:
    if get_enum_name(param, "share_mode") == "PERMISSIVE":
        is_compatible = math.prod(blob.shape) == math.prod(owner.shape)
    else:
        is_compatible = blob.shape == owner.shape
    if not is_compatible:
        raise ValueError(
            f"the shared param {param.name!r} has the shape {owner.shape} in an earlier layer, "
            f"but {blob.shape} here"
        )
    for field in filter(param.HasField, _MULTIPLIER_FIELDS):
        value = getattr(param, field)
        if (owner_value := get_optional(owner_param, field, value)) != value:
            raise ValueError(
                f"the shared param {param.name!r} has {field} {owner_value:g} in an earlier "
                f"layer, but {value:g} here"
            )
    blob.share_with(owner)
