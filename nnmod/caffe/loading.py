"""Loading a net: reading its prototxt, selecting the layers of a state, and assigning weights."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from optim.files import PathLike

from ..formats.onnx.names import validate_output_names
from .builder import NetBuilder, is_supported
from .dataflow import Dataflow
from .files import Weights, read_weights
from .input_shapes import assign_input_shapes
from .log import warn_debug_info_ignored
from .net import Net
from .prototxt import Definition, locate_errors, read_definition
from .registry import get_type_name
from .schema import Message, create_message, get_enum_name, get_optional
from .upgrade import LayerDefinition, upgrade_layers
from .weights import assign_weights


class NetOptions(NamedTuple):
    """The arguments of `load_net` that change the definition."""

    outputs: Sequence[str] | None = None
    input_shapes: Mapping[str, Sequence[int]] | None = None


_DEFAULT_OPTIONS = NetOptions()


def load_net(
    prototxt: PathLike,
    weights: PathLike | None = None,
    phase: str = "TEST",
    stages: Iterable[str] = (),
    level: int = 0,
    partial: bool = False,
    outputs: str | Sequence[str] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
) -> Net:
    """Build the net that a prototxt defines, in training mode if `phase` is "TRAIN".

    `phase`, `stages` and `level` select among the layers with `include` or `exclude` rules.
    `weights` is the path of a `.caffemodel` or `.caffemodel.h5`. A layer that is missing from it
    is an error unless `partial` is true. Layers without stored weights use their fillers.

    `outputs` names the blobs or layers whose values the net returns. Only the layers and inputs
    that they depend on are built, so the others may be of unknown types. `input_shapes` maps names
    of inputs to shapes, which replace the declared ones.
    """
    if phase not in ("TRAIN", "TEST"):
        raise ValueError(f'phase must be "TRAIN" or "TEST", got {phase!r}')
    stages = [stages] if isinstance(stages, str) else list(stages)
    state = create_message("NetState", phase=phase, stage=stages, level=level)
    options = NetOptions(None if outputs is None else validate_output_names(outputs), input_shapes)
    weight_paths = [] if weights is None else [weights]
    return load_net_for_state(prototxt, weight_paths, state, partial, options)


def load_net_for_state(
    path: PathLike,
    weight_paths: Sequence[PathLike],
    state: Message,
    partial: bool = False,
    options: NetOptions = _DEFAULT_OPTIONS,
) -> Net:
    """`load_net` for a NetState message and any number of weights files."""
    definition = read_net_definition(path, state, options.outputs)
    state.stage.extend(definition.message.state.stage)
    weights = read_weights(*weight_paths)
    net = build_net(definition, state, weights.keys(), weights, options)
    if weight_paths:
        with locate_errors(", ".join(map(str, weight_paths))):
            assign_weights(net, weights, partial)
    return net


def read_net_definition(
    path: PathLike, state: Message, outputs: Sequence[str] | None = None
) -> Definition:
    """Unknown fields are an error, except in layers that `outputs` do not depend on."""
    try:
        return read_definition(path, "Net")
    except ValueError as error:
        # Layers from forks of Caffe have unknown fields. Their types are the more useful report.
        full_state = create_message("NetState")
        full_state.MergeFrom(state)
        try:
            definition = read_definition(path, "Net", allow_unknown_fields=True)
            full_state.stage.extend(definition.message.state.stage)
            layers = _select_layers(definition, full_state)
        except ValueError:
            raise error from None
        if outputs is None:
            _reject_unsupported(layers)
            raise
    with locate_errors(path):
        layers = _prune_layers(layers, outputs)
    _reject_unsupported(layers)
    unused = {layer.path for layer in upgrade_layers(definition)} - {layer.path for layer in layers}
    read_definition(path, "Net", skipped_messages=unused)
    return definition


def build_net(
    definition: Definition,
    state: Message,
    uninitialized_layers: Collection[str] = (),
    weights: Weights | None = None,
    options: NetOptions = _DEFAULT_OPTIONS,
) -> Net:
    """Build the net for `state`. The caller supplies the weights of `uninitialized_layers`.

    Only the shapes of `weights` are used, for what the definition leaves open.
    """
    layers = _select_layers(definition, state)
    excluded_tops = _find_excluded_tops(definition, layers)
    has_placeholder = assign_input_shapes(layers, options.input_shapes or {}, weights or {})
    outputs = None
    if options.outputs is not None:
        with locate_errors(definition.get_location()):
            layers = _prune_layers(layers, options.outputs)
        _remove_unused_inputs(layers, options.outputs)
        outputs = Dataflow(layers).find_outputs(options.outputs)
    _reject_unsupported(layers)
    if definition.message.debug_info:
        warn_debug_info_ignored()
    phase = get_enum_name(state, "phase")
    builder = NetBuilder(phase, excluded_tops, weights or {}, has_placeholder)
    for layer in layers:
        with locate_errors(layer.format_location()):
            builder.add_layer(layer.spec, layer.format_location())
    with locate_errors(definition.get_location()):
        net = builder.create_net(definition.message.name, outputs)
    builder.run_fillers(uninitialized_layers)
    return net.training() if net.phase == "TRAIN" else net.evaluate()


def _prune_layers(layers: list[LayerDefinition], outputs: Sequence[str]) -> list[LayerDefinition]:
    dataflow = Dataflow(layers)
    dependencies = dataflow.find_dependencies(dataflow.find_outputs(outputs).values())
    return [layers[index] for index in sorted({top.layer for top in dependencies})]


def _remove_unused_inputs(layers: list[LayerDefinition], outputs: Sequence[str]) -> None:
    dataflow = Dataflow(layers)
    dependencies = dataflow.find_dependencies(dataflow.find_outputs(outputs).values())
    for index, layer in enumerate(layers):
        for top in reversed(dataflow.get_tops(index)):
            if layer.spec.type == "Input" and top not in dependencies:
                del layer.spec.top[top.top]
                del layer.spec.input_param.shape[top.top]


def _select_layers(definition: Definition, state: Message) -> list[LayerDefinition]:
    return [layer for layer in upgrade_layers(definition) if _is_included(layer, state)]


def _is_included(layer: LayerDefinition, state: Message) -> bool:
    spec = layer.spec
    if spec.include and spec.exclude:
        raise ValueError(
            f"{layer.location}: layer {spec.name!r} may have include or exclude, not both"
        )
    matches = any(_matches_rule(state, rule) for rule in spec.include or spec.exclude)
    return matches if spec.include else not matches


def _matches_rule(state: Message, rule: Message) -> bool:
    min_level = get_optional(rule, "min_level", state.level)
    max_level = get_optional(rule, "max_level", state.level)
    return (
        get_optional(rule, "phase", state.phase) == state.phase
        and min_level <= state.level <= max_level
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def _find_excluded_tops(definition: Definition, selected: list[LayerDefinition]) -> set[str]:
    """The blobs that only layers outside `selected` produce."""
    specs = [*definition.message.layer, *definition.message.layers]
    conditional = {top for spec in specs if spec.include or spec.exclude for top in spec.top}
    produced = {top for layer in selected for top in layer.tops if top not in layer.bottoms}
    return conditional - produced


def _reject_unsupported(layers: list[LayerDefinition]) -> None:
    """List each unsupported type once, with the location of its first layer."""
    layers_by_type: dict[str, list[LayerDefinition]] = {}
    for layer in layers:
        if not is_supported(layer.spec):
            layers_by_type.setdefault(get_type_name(layer.spec), []).append(layer)
    descriptions = [
        f"{name!r} ({first.name!r} at {first.location}"
        + (f", and {len(others)} more)" if others else ")")
        for name, (first, *others) in layers_by_type.items()
    ]
    if descriptions:
        raise ValueError(
            f"unsupported types of layer: {', '.join(descriptions)}. Correct their spelling, add "
            "them with nnmod.caffe.register, or load only the layers before them with outputs="
        )
