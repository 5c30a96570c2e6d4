"""The modules of a net that correspond to the layers of its prototxt."""

from typing import NamedTuple

from ..core.module import Module
from ..tools.introspection import get_unique_modules

# The module attributes that hold the fields of `NetLayer`. They are saved with the module.
_ATTRIBUTES = ("name", "caffeType", "caffeOrder", "bottoms", "tops")


class NetLayer(NamedTuple):
    """A module and its layer definition. A source layer has one `Identity` per top."""

    module: Module
    name: str
    type_name: str
    order: int
    bottoms: list[str]
    tops: list[str]

    @property
    def is_source(self) -> bool:
        """Whether it is an Input or data layer. Other layers without bottoms have `[""]`."""
        return not self.bottoms

    def store(self) -> None:
        """Record the definition on the module, so that it survives cloning and saving."""
        for attribute, value in zip(_ATTRIBUTES, self[1:], strict=True):
            setattr(self.module, attribute, value)


def collect_layers(net: Module) -> list[NetLayer]:
    """The layers of `net`, in the order of the prototxt."""
    layers = [
        NetLayer(module, *(getattr(module, attribute) for attribute in _ATTRIBUTES))
        for module in get_unique_modules(net)
        if hasattr(module, "caffeType")
    ]
    return sorted(layers, key=lambda layer: layer.order)
