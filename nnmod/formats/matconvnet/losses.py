"""Removes the loss layers from a network, since a criterion replaces them."""

import graphlib
import re
from collections import Counter
from collections.abc import Container

from .converters import CONVERTERS
from .records import LayerRecord

_LOSS_NAME = re.compile("loss|accuracy|error|objective", re.IGNORECASE)


def remove_simplenn_losses(
    records: list[LayerRecord], supported_types: Container[str]
) -> list[LayerRecord]:
    def is_loss(record: LayerRecord) -> bool:
        if record.normalized_type in supported_types:
            return False
        if record.normalized_type == "pdist" or _LOSS_NAME.search(record.type):
            return True
        has_loss_name = _LOSS_NAME.search(record.name) is not None
        return record is records[-1] and ("class" in record.options or has_loss_name)

    return [record for record in records if not is_loss(record)]


def remove_dag_losses(records: list[LayerRecord]) -> tuple[list[LayerRecord], list[str]]:
    """The prediction layers in topological order, and the variables that feed a loss or nothing."""
    ordered = _sort_topologically(records)
    inner_variables = _find_parameter_ancestors(ordered)
    consumed = {name for record in records for name in record.inputs}
    learned: set[str] = set()  # the variables that depend on a parameter
    loss_variables: set[str] = set()  # the variables that depend on a loss
    required: set[str] = set()
    for record in ordered:
        if record.parameters or learned.intersection(record.inputs):
            learned.update(record.outputs)
        if loss_variables.intersection(record.inputs):
            loss_variables.update(record.outputs)
        elif _is_dag_loss(record, learned, inner_variables):
            loss_variables.update(record.outputs)
            # Its other inputs are labels, unless they are learned, as in a Siamese network.
            required.update(learned.intersection(record.inputs) or record.inputs[:1])
        else:
            required.update(set(record.outputs) - consumed)
    output_names = [name for record in records for name in record.outputs if name in required]
    if not output_names:
        raise ValueError("the network has no layers but losses")
    remaining = []
    for record in reversed(ordered):
        if required.intersection(record.outputs):
            required.update(record.inputs)
            remaining.append(record)
    return remaining[::-1], output_names


def _sort_topologically(records: list[LayerRecord]) -> list[LayerRecord]:
    """A file may list a layer before those that feed it."""
    counts = Counter(name for record in records for name in record.outputs)
    if duplicates := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"the variables {duplicates} are each the output of several layers")
    producers = {name: index for index, record in enumerate(records) for name in record.outputs}
    predecessors = {
        index: [producers[name] for name in record.inputs if name in producers]
        for index, record in enumerate(records)
    }
    try:
        return [records[index] for index in graphlib.TopologicalSorter(predecessors).static_order()]
    except graphlib.CycleError as error:
        names = " -> ".join(records[index].name for index in error.args[1])
        raise ValueError(f"the layers form a cycle: {names}") from None


def _find_parameter_ancestors(ordered: list[LayerRecord]) -> set[str]:
    """The variables that some layer with parameters depends on."""
    names: set[str] = set()
    for record in reversed(ordered):
        if record.parameters or names.intersection(record.outputs):
            names.update(record.inputs)
    return names


def _is_dag_loss(record: LayerRecord, learned: set[str], inner_variables: set[str]) -> bool:
    if _LOSS_NAME.search(record.type):
        return True
    if inner_variables.intersection(record.outputs):  # the network continues, whatever the name
        return False
    has_loss_name = any(map(_LOSS_NAME.search, (record.name, *record.outputs)))
    if record.normalized_type == "pdist":
        return has_loss_name or len(learned.intersection(record.inputs)) == 1
    return has_loss_name and record.normalized_type not in CONVERTERS
