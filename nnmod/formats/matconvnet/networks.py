"""Connects a file's layers into a module."""

from collections import defaultdict
from collections.abc import Container

import numpy as np

from ... import layers as nn
from ...core.module import Module
from ...core.node import Node, NodeTree
from ...data.matlab import as_list
from .converters import CONVERTERS, INPUT_COUNTS, Channels
from .ffdnet import connect_side_input
from .losses import remove_dag_losses, remove_simplenn_losses
from .metadata import get_declared_channel_count
from .records import LayerRecord, Struct, read_dag_layers, read_simplenn_layers


def build_network(net: Struct) -> Module:
    """A Sequential for simplenn, and a gModule for DagNN."""
    first = as_list(net["layers"])[0]
    is_dag = isinstance(first, dict) and {"inputs", "outputs", "block"} <= first.keys()
    records = read_dag_layers(net) if is_dag else read_simplenn_layers(net)
    values = [parameter.value for record in records for parameter in record.parameters if parameter]
    dtypes = {value.dtype.name for value in values if isinstance(value, np.ndarray)}
    is_double = dtypes == {"float64"}
    for record in records:
        record.dtype = "float64" if is_double else "float32"
    build_model = _build_graph if is_dag else _build_sequential
    model = build_model(records, get_declared_channel_count(net))
    return model.double() if is_double else model


def _build_sequential(records: list[LayerRecord], declared_count: int | None) -> Module:
    # In simplenn, each fork has its own way to name the second input of a "sum" or "concat".
    supported = {name for name, counts in INPUT_COUNTS.items() if counts == (1, 1)} | {"scale"}
    records = remove_simplenn_losses(records, supported)
    if connect_side_input(records):
        return _build_graph(records, declared_count)
    _reject_unsupported_types(records, supported)
    modules = []
    channels = Channels(declared_count=declared_count)
    for record in records:
        layer_modules, channels = _convert_layer(record, [channels])
        modules += layer_modules
    return nn.Sequential(*modules)


def _build_graph(all_records: list[LayerRecord], declared_count: int | None) -> Module:
    records, output_names = remove_dag_losses(all_records)
    _reject_unsupported_types(records, CONVERTERS)
    produced = {name for record in records for name in record.outputs}
    external = {name for record in records for name in record.inputs} - produced
    names_in_file_order = dict.fromkeys(name for record in all_records for name in record.inputs)
    input_names = [name for name in names_in_file_order if name in external]
    nodes = {name: Node(nn.Identity()) for name in input_names}
    declared_count = declared_count if len(input_names) == 1 else None
    channels = {name: Channels(declared_count=declared_count) for name in input_names}
    for record in records:
        modules, output_channels = _convert_layer(record, [channels[n] for n in record.inputs])
        parents = [nodes[name] for name in record.inputs]
        takes_table = len(parents) > 1 or modules[0].takes == "table"
        source: NodeTree = tuple(parents) if takes_table else parents[0]
        for module in modules:
            source = node = Node(module, source)
            node.name = getattr(module, "name", None)
        vars(modules[-1])["tops"] = list(record.outputs)  # so that outputNames can select it
        nodes[record.outputs[0]] = node
        channels[record.outputs[0]] = output_channels
    model = nn.gModule([nodes[name] for name in input_names], [nodes[n] for n in output_names])
    vars(model).update(inputNames=input_names, outputNames=output_names)
    return model


def _reject_unsupported_types(records: list[LayerRecord], supported: Container[str]) -> None:
    names_by_type = defaultdict(list)
    for record in records:
        if record.normalized_type not in supported:
            names_by_type[record.type].append(record.name)
    if names_by_type:
        listing = "; ".join(f"{key} ({', '.join(names)})" for key, names in names_by_type.items())
        raise ValueError(
            f"it has layers of types that nnmod does not support: {listing}. "
            "Add them with nnmod.formats.matconvnet.register, or read the weights with "
            "nn.load(path, raw=True) or nn.data.readMat"
        )


def _convert_layer(record: LayerRecord, inputs: list[Channels]) -> tuple[list[Module], Channels]:
    """The modules that compute one layer. The main one gets the layer's name."""
    try:
        min_count, max_count = INPUT_COUNTS[record.normalized_type]
        if len(record.outputs) != 1 or not min_count <= len(inputs) <= max_count:
            raise ValueError(f"it cannot have inputs {record.inputs} and outputs {record.outputs}")
        modules, channels = CONVERTERS[record.normalized_type](record, inputs)
    except ValueError as error:
        raise ValueError(f"layer {record.name!r} ({record.type}): {error}") from error
    main_module = next((module for module in modules if module.parameters()[0]), modules[-1])
    vars(main_module)["name"] = record.name
    return modules, channels
