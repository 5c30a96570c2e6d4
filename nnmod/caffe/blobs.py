"""Parameter blobs: the arrays of a layer's modules, in Caffe's order and shapes."""

from typing import NamedTuple

from optim.runtime import Array, Shape, namespace

from ..core.module import Module, get_gradient_name
from ..core.views import get_address
from ..tools.introspection import get_unique_modules
from .net_layers import collect_layers

type BlobKey = tuple[str, int]  # the layer's name and the blob's index in that layer


class Blob(NamedTuple):
    """A reference to an array attribute. Caffe sees it in `shape`, transposed if `transposed`."""

    module: Module
    attribute: str
    shape: Shape
    transposed: bool

    @property
    def is_learnable(self) -> bool:
        """False for statistics, which have no gradient and are not in the flat vector."""
        return self.attribute in self.module.parameterNames

    @property
    def array(self) -> Array:
        """The array in the module's own layout."""
        return getattr(self.module, self.attribute)

    @property
    def data(self) -> Array:
        """A view of the array in Caffe's layout."""
        return self.to_caffe_layout(self.array)

    @property
    def diff(self) -> Array:
        """A view of the gradient in Caffe's layout; a new array of zeros for statistics."""
        if not self.is_learnable:
            return namespace(self.array).zeros_like(self.data)
        return self.to_caffe_layout(getattr(self.module, get_gradient_name(self.attribute)))

    @property
    def address(self) -> int:
        """The memory address, which is equal for shared blobs."""
        return get_address(self.data)

    def to_caffe_layout(self, array: Array) -> Array:
        return (array.T if self.transposed else array).reshape(self.shape)

    def share_with(self, owner: Blob) -> None:
        """Use the memory of `owner`, which has the same number of elements."""
        shape = self.array.shape
        arrays = {self.attribute: owner.data}
        if owner.is_learnable:
            arrays[get_gradient_name(self.attribute)] = owner.diff
        for attribute, array in arrays.items():
            view = array.reshape(shape[::-1]).T if self.transposed else array.reshape(shape)
            setattr(self.module, attribute, view)


def declare_blob(blob: Blob, index: int) -> None:
    """Record on its module that `blob` is the layer's blob number `index`."""
    entry = (index, blob.attribute, blob.shape, blob.transposed)
    entries = [*getattr(blob.module, "caffeBlobs", ()), entry]
    setattr(blob.module, "caffeBlobs", entries)  # noqa: B010 (Module does not declare it)


def collect_blobs(layer: Module) -> list[Blob]:
    """The blobs of one layer, in Caffe's order."""
    blobs = {
        index: Blob(module, attribute, tuple(shape), transposed)
        for module in get_unique_modules(layer)
        for index, attribute, shape, transposed in getattr(module, "caffeBlobs", ())
    }
    return [blobs[index] for index in sorted(blobs)]


def collect_net_blobs(net: Module) -> dict[str, list[Blob]]:
    """The blobs of each layer that has any, by layer name."""
    return {
        layer.name: blobs for layer in collect_layers(net) if (blobs := collect_blobs(layer.module))
    }


def collect_unique_blobs(net: Module) -> dict[BlobKey, Blob]:
    """All blobs except those that share the memory of an earlier one."""
    by_address: dict[int, tuple[BlobKey, Blob]] = {}
    for name, blobs in collect_net_blobs(net).items():
        for index, blob in enumerate(blobs):
            by_address.setdefault(blob.address, ((name, index), blob))
    return dict(by_address.values())
