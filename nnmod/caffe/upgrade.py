"""Converting a net's layers from Caffe's legacy syntax to the current one."""

from collections.abc import Iterator
from typing import NamedTuple

from .prototxt import Definition, FieldPath
from .registry import LAYER_TYPES
from .schema import Message, create_message, get_enum_name

V0_FORMAT_ERROR = "is in Caffe's V0 format of 2013; convert it with Caffe's upgrade_net_proto tools"

# V1 type names whose current name is not their title case without underscores.
_V1_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
# V1 fields with one value per blob, and the corresponding fields of ParamSpec.
_V1_BLOB_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
_LEGACY_TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")


class LayerDefinition(NamedTuple):
    spec: Message
    location: str
    path: FieldPath = ()  # empty for the Input layer of top-level `input` fields

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def bottoms(self) -> list[str]:
        return list(self.spec.bottom)

    @property
    def tops(self) -> list[str]:
        return list(self.spec.top)

    def format_location(self) -> str:
        return f"{self.location}: layer {self.name!r} ({self.spec.type})"


def upgrade_layers(net: Definition) -> Iterator[LayerDefinition]:
    """All layers of `net` in the current syntax. Top-level `input` fields become an Input layer."""
    message = net.message
    if message.layer and message.layers:
        raise ValueError(
            f"{net.get_location('layers')}: use either `layer` or the legacy `layers`, not both"
        )
    if message.input:
        yield LayerDefinition(_create_input_layer(net), net.get_location("input"))
    field = "layer" if message.layer else "layers"
    for index in range(len(getattr(message, field))):
        layer = net.get_child(field, index)
        spec = layer.message if field == "layer" else _upgrade_v1_layer(layer)
        _upgrade_transform(spec)
        yield LayerDefinition(spec, layer.get_location(), layer.path)


def _create_input_layer(net: Definition) -> Message:
    names = net.message.input
    sizes = net.message.input_dim
    shapes = [list(shape.dim) for shape in net.message.input_shape]
    if (shapes or sizes) and len(names) * 4 != len(shapes) * 4 + len(sizes):
        raise ValueError(
            f"{net.get_location('input')}: each of the {len(names)} inputs needs one input_shape "
            f"or four input_dim, got {len(shapes)} input_shape and {len(sizes)} input_dim"
        )
    shapes += [sizes[start : start + 4] for start in range(0, len(sizes), 4)]
    options = {"shape": [{"dim": shape} for shape in shapes]}
    return create_message("Layer", name="input", type="Input", top=names, input_param=options)


def _upgrade_v1_layer(definition: Definition) -> Message:
    legacy = definition.message
    if legacy.HasField("layer"):
        raise ValueError(f"{definition.get_location()}: this layer {V0_FORMAT_ERROR}")
    legacy_type = get_enum_name(legacy, "type")
    layer_type = _V1_TYPES.get(legacy_type, legacy_type.title().replace("_", ""))
    if legacy.fork_type:
        current_names = {name.upper(): name for name in LAYER_TYPES}
        layer_type = current_names.get(legacy.fork_type.replace("_", ""), legacy.fork_type)
    unchanged_fields = {
        field.name: value
        for field, value in legacy.ListFields()
        if field.name not in ("type", "fork_type", *_V1_BLOB_FIELDS)
    }
    spec = create_message("Layer", type=layer_type, **unchanged_fields)
    for legacy_field, field in _V1_BLOB_FIELDS.items():
        for index, value in enumerate(getattr(legacy, legacy_field)):
            param = spec.param[index] if index < len(spec.param) else spec.param.add()
            setattr(param, field, value)
    return spec


def _upgrade_transform(spec: Message) -> None:
    """Copy the preprocessing fields of a legacy data layer to its `transform_param`."""
    for options in (spec.data_param, spec.image_data_param):
        for field in filter(options.HasField, _LEGACY_TRANSFORM_FIELDS):
            setattr(spec.transform_param, field, getattr(options, field))
