"""The registry of layer types, and what their builder functions receive and return."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from optim.runtime import Shape
from optim.tables import format_suggestion

from ..core.checks import validate_axis
from ..core.module import Module
from ..layers import Identity, Sequential
from .blobs import Blob, declare_blob
from .fillers import validate_filler
from .schema import Members, Message, extend_layer_message

# Caffe's own limits for one blob.
MAX_BLOB_ELEMENTS = 2**31 - 1
MAX_BLOB_AXES = 32

UNLIMITED = 1 << 16  # the maximum in a `BlobCount` that has no practical upper bound

type BlobCount = int | tuple[int, int]  # exact, or the minimum and the maximum
type BuildResult = tuple[Module, list[Shape]]  # a layer's module and the shapes of its tops
type LayerBuilder = Callable[[Layer], Module | BuildResult]


@dataclass
class Layer:
    """The argument of a builder function: one layer of a net."""

    spec: Message
    """The definition, with the fields of the prototxt: `spec.convolution_param.num_output`."""

    shapes: list[Shape]
    """The shape of each bottom."""

    bottoms: list[str]
    """The names of the module's inputs, in order. A builder may reorder them."""

    fillers: list[Message | None] = field(default_factory=list)
    """The filler of each blob that `blob` has declared."""

    phase: str = "TEST"
    """The phase of the net."""

    stored_shapes: list[Shape] = field(default_factory=list)
    """The shapes of the layer's blobs in the weights file that is being loaded, if any."""

    has_placeholder_shapes: bool = False
    """Whether an input of the net has no declared shape, so that `shapes` are only examples."""

    @property
    def shape(self) -> Shape:
        """The shape of the first bottom."""
        return self.shapes[0]

    def axis(self, axis: int) -> int:
        """`axis` of the first bottom as a validated, non-negative index."""
        return validate_axis(axis, len(self.shape))

    def blob(
        self,
        module: Module,
        attribute: str,
        filler: Message | None = None,
        shape: Shape | None = None,
        transposed: bool = False,
    ) -> None:
        """Declare the array `attribute` of `module` as the layer's next blob.

        The blob is the array's transpose if `transposed` is true, and is reshaped to `shape` if
        that is specified. Without a `filler`, it keeps its values until weights are loaded.
        """
        array = getattr(module, attribute)
        shape = (array.T if transposed else array).shape if shape is None else tuple(shape)
        if filler is not None:
            validate_filler(filler, shape)
        declare_blob(Blob(module, attribute, shape, transposed), len(self.fillers))
        self.fillers.append(filler)


class LayerType(NamedTuple):
    build: LayerBuilder
    bottom_count: BlobCount
    top_count: BlobCount
    is_loss: bool


LAYER_TYPES: dict[str, LayerType] = {}


def register[Builder: LayerBuilder](
    name: str,
    bottoms: BlobCount | None = None,
    tops: BlobCount | None = None,
    loss: bool | None = None,
    fields: Members | None = None,
) -> Callable[[Builder], Builder]:
    """Decorate a function that takes a `Layer` of the type `name` and returns its module.

    The function may return `(module, top shapes)`; otherwise the module is run once to infer the
    shapes. `bottoms` and `tops` are counts, or pairs of a minimum and a maximum. If `loss` is true,
    the first top has the default loss weight 1. The defaults are those of the type that is
    replaced, or else 1, 1 and False.

    `fields` extends the layer syntax, existing messages included. With
    `{"gain_param": {"factor": 1.0, "size": int}}`, a prototxt may contain
    `gain_param { factor: 2 }`, and `size` is a repeated integer. A dict is a nested message, a list
    of one dict a repeated message, a member of an Enum an enum, and `caffe.Filler` a filler.
    """

    def add_builder(build: Builder) -> Builder:
        if fields:
            extend_layer_message(fields)
        default = LAYER_TYPES.get(name, LayerType(build, 1, 1, False))
        LAYER_TYPES[name] = LayerType(
            build,
            default.bottom_count if bottoms is None else bottoms,
            default.top_count if tops is None else tops,
            default.is_loss if loss is None else loss,
        )
        return build

    return add_builder


def get_builder(name: str) -> LayerBuilder:
    """The function that builds layers of the type `name`, for a replacement to delegate to."""
    if name not in LAYER_TYPES:
        raise ValueError(f"there is no layer type {name!r}. {format_suggestion(name, LAYER_TYPES)}")
    return LAYER_TYPES[name].build


def get_type_name(spec: Message) -> str:
    """The registry key. For a Python layer it is the class name; the module is never imported."""
    return spec.python_param.layer or spec.type if spec.type == "Python" else spec.type


def validate_blob_shape(sizes: Iterable[int]) -> Shape:
    shape = tuple(sizes)
    if (
        len(shape) > MAX_BLOB_AXES
        or min(shape, default=1) < 1
        or math.prod(shape) > MAX_BLOB_ELEMENTS
    ):
        raise ValueError(
            f"a blob cannot have the shape {shape[: MAX_BLOB_AXES + 1]}: it must have at most "
            f"{MAX_BLOB_AXES} axes, positive sizes, and fewer than 2^31 elements"
        )
    return shape


def chain_modules(*modules: Module | None) -> Module:
    """The modules that are not None, applied in sequence."""
    present = [module for module in modules if module is not None]
    if len(present) > 1:
        return Sequential(*present)
    return present[0] if present else Identity()
