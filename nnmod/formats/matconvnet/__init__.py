"""Reads MatConvNet's simplenn and DagNN models as nnmod modules."""

from optim.files import PathLike

from ...data.matlab import Opaque, as_list, readMat
from ..errors import create_load_error
from .metadata import attach_metadata
from .networks import build_network
from .records import Struct
from .registry import Layer, register

__all__ = ["Layer", "read_matlab", "register"]


def read_matlab(path: PathLike, raw: bool = False) -> object:
    """The network in a .mat file, or its variables if `raw` or if it has none or several."""
    variables = readMat(path)
    if raw:
        return variables
    try:
        net, other_variables = _find_network(variables)
        if net is None:
            return variables
        model = build_network(net)
    except ValueError as error:
        raise create_load_error(path, error) from None
    attach_metadata(model, net, other_variables)
    return model


def _is_network(value: object) -> bool:
    layers = as_list(value.get("layers", [])) if isinstance(value, dict) else []
    return any(isinstance(layer, dict) and isinstance(layer.get("type"), str) for layer in layers)


def _find_network(variables: Struct) -> tuple[Struct | None, Struct]:
    """The network's struct, and the other variables."""
    if _is_network(variables):
        return variables, {}
    if isinstance(net := variables.get("net"), Opaque) and net.kind == "dagnn.DagNN":
        raise ValueError("net is a MATLAB object; in MATLAB, save net.saveobj() instead")
    names = [name for name, value in variables.items() if _is_network(value)]
    if "net" not in names and len(names) != 1:
        return None, variables
    net_name = "net" if "net" in names else names[0]
    return variables[net_name], {name: v for name, v in variables.items() if name != net_name}
