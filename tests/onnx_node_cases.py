"""The node tests that the onnx package ships, for the operators that `nn.load` reads."""

import functools
import importlib
import pkgutil
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node as node_package

from nnmod.formats.onnx_reader.lowering import get_supported_kinds
from nnmod.formats.onnx_reader.operators.views import ELEMENT_TYPES


def has_supported_types(graph):
    return all(x.type.tensor_type.elem_type in ELEMENT_TYPES for x in [*graph.input, *graph.output])


@functools.cache
def collect_cases():
    """The cases of one supported node. Importing one of the package's modules creates its cases."""
    kinds = get_supported_kinds()
    stems = {kind.lower() for kind in kinds} | {"rangeop"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(node_package.__path__):
            if module.name.replace("_", "") in stems:
                importlib.import_module(f"{node_package.__name__}.{module.name}")
    return [
        case
        for case in node_package._NodeTestCases
        if "_expanded" not in case.name
        and all(node.op_type in kinds for node in case.model.graph.node)
        and has_supported_types(case.model.graph)
    ]


def to_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def write_case(case, path, input_count=None):
    """Save the model, with all but the first `input_count` inputs as initializers.

    Returns the remaining inputs and the expected outputs.
    """
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, outputs = ([to_array(value) for value in values] for values in case.data_sets[0])
    input_count = input_count or len(inputs)
    for value, array in list(zip(model.graph.input, inputs, strict=True))[input_count:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    path.write_bytes(model.SerializeToString())
    return inputs[:input_count], outputs
