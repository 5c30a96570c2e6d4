"""Names the inputs and outputs of an exported model, and selects the outputs by name."""

import functools

from optim.tables import format_suggestion

from ...core.module import Module
from ...trees import is_table
from .graph import Graph, Tensor


def get_input_names(model: Module, count: int) -> list[str]:
    names = _get_explicit_names(model, "inputNames")
    if names is None:
        return _get_default_names(model, "sources", "input", count)
    if len(names) != count:
        raise ValueError(f"inputNames has {len(names)} names for {count} inputs: {names}")
    return names


def validate_input_names(model: Module, graph: Graph) -> None:
    """Reject the name of an inner blob, since the file would still start at the model's input."""
    sources = getattr(model, "sources", [])
    for index, name in enumerate(_get_explicit_names(model, "inputNames") or ()):
        if (name in graph.blobs or name in sources) and sources[index : index + 1] != [name]:
            raise ValueError(
                f"inputNames[{index}] is {name!r}, which is another blob of the model than input "
                f"{index}; choose a new name"
            )


def validate_output_names(outputs: object) -> list[str]:
    """The argument `outputs`, which is one name or several distinct ones, as a list."""
    names = outputs if is_table(outputs) else [outputs]
    if not _are_distinct_strings(names):
        raise ValueError(f"outputs must be a name or a list of distinct names, got {outputs!r}")
    return list(map(str, names))


@functools.singledispatch
def prune_model(model: Module, names: list[str], input_count: int) -> Module:
    """`model` without the layers that the values `names` do not need, if its class allows that."""
    return model


def _find_named_values(graph: Graph, names: list[str]) -> dict[str, Tensor]:
    values = {
        name: tensors[0] for name, tensors in graph.layer_outputs.items() if len(tensors) == 1
    }
    values |= graph.blobs
    for name in names:
        if name not in values:
            raise ValueError(
                f"outputs: {name!r} is neither a blob nor a named layer with one output. "
                + (format_suggestion(name, values) if values else "Set the layer's `name`")
            )
    return {name: values[name] for name in names}


def select_outputs(
    model: Module, graph: Graph, outputs: list[Tensor], requested_names: list[str] | None = None
) -> dict[str, Tensor]:
    """The tensor for each output name, or for each of `requested_names`.

    A name in `outputNames` selects the Caffe blob or DagNN variable of that name. Any other name
    renames the model's output at the same index.
    """
    if requested_names is not None:
        return _find_named_values(graph, requested_names)
    names = _get_explicit_names(model, "outputNames")
    if names is None:
        names = _get_default_names(model, "outputs", "output", len(outputs))
        return dict(zip(names, outputs, strict=True))
    selected = {}
    for index, name in enumerate(names):
        if name in graph.blobs:
            selected[name] = graph.blobs[name]
        elif len(names) != len(outputs):
            raise ValueError(
                f"outputNames has {len(names)} names for {len(outputs)} outputs, and {name!r} is "
                "not a blob of the model"
            )
        elif name in graph.layer_outputs and outputs[index] not in graph.layer_outputs[name]:
            raise ValueError(
                f"outputNames[{index}] is {name!r}, which names a layer that does not produce "
                f"output {index}; export a model that ends at that layer, or choose a new name"
            )
        else:
            selected[name] = outputs[index]
    return selected


def _get_explicit_names(model: Module, attribute: str) -> list[str] | None:
    names = getattr(model, attribute, None)
    if names is None:
        return None
    if not _are_distinct_strings(names):
        raise ValueError(f"{attribute} must be a list of distinct strings, got {names!r}")
    return list(names)


def _get_default_names(model: Module, attribute: str, stem: str, count: int) -> list[str]:
    """A Caffe net's own names, which are in `attribute`, or else numbered ones."""
    names = getattr(model, attribute, ())
    if _are_distinct_strings(names) and len(names) == count:
        return list(names)
    return [stem] if count == 1 else [f"{stem}{index}" for index in range(count)]


def _are_distinct_strings(names: object) -> bool:
    if not is_table(names) or not all(isinstance(name, str) and name for name in names):
        return False
    return 0 < len(set(names)) == len(names)
