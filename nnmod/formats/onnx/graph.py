"""An ONNX graph under construction. It infers shapes by running each layer on examples."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from optim.extras import require
from optim.runtime import Shape, is_array

from ...core.call import Call
from ...core.container import Container
from ...core.module import Module
from ...core.multipliers import get_layer_name
from ...layers.attention.positions import PositionTracker
from ...layers.pooling.unpooling import MaxUnpooling
from ...layers.recurrent.base import Recurrent
from ...trees import Table, iter_leaves, map_arrays
from .registry import find_converter

if TYPE_CHECKING:
    import onnx

END = 2**62  # a Slice that stops here runs to the end of its axis
FREE_AXIS_REASON = "it needs a fixed size for the batch axis or another free axis"

type TensorTree = Tensor | Table


class Tensor(str):
    """The name of a value in the graph, with its value for each example input."""

    examples: Sequence[np.ndarray]

    @classmethod
    def create(cls, name: str, *examples: np.ndarray) -> Tensor:
        tensor = cls(name)
        tensor.examples = examples
        return tensor

    @property
    def ndim(self) -> int:
        return self.examples[0].ndim

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("float32") if self.examples[0].dtype.kind == "f" else self.examples[0].dtype

    @property
    def shape(self) -> Shape:
        """With -1 for a size that depends on the batch size or on another free axis."""
        axis_sizes = zip(*(example.shape for example in self.examples), strict=True)
        return tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in axis_sizes)

    def compute_static[Result](self, function: Callable[[np.ndarray], Result]) -> Result:
        """`function` of an example, which must be the same at every size of the free axes."""
        first, *others = map(function, self.examples)
        if any(other != first for other in others):
            raise NotImplementedError(FREE_AXIS_REASON)
        return first


class Graph:
    """What a converter writes to. `expected` is the output of the layer being converted."""

    def __init__(self, batch_sizes: Sequence[int] = ()) -> None:
        self.batch_sizes = tuple(batch_sizes)  # of the examples; empty unless the batch is dynamic
        self.onnx = require("onnx", extra="onnx")
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[object, tuple[str, np.ndarray]] = {}  # by the array's memory layout
        self.blobs: dict[str, Tensor] = {}  # Caffe's blobs and DagNN's variables
        self.layer_outputs: dict[str, list[Tensor]] = defaultdict(list)  # by the layer's name
        self.data_dependent_axes: dict[str, int] = {}  # such as the rows of detections, by value
        # A description -> the id of each such layer -> its name.
        self.unsupported: dict[str, dict[int, str | None]] = defaultdict(dict)
        self.pooling_inputs: dict[int, Tensor] = {}  # by the id of each max pooling
        self.expected: Any = None
        self._name_prefix = "model"
        self._weights: list[np.ndarray] = []  # of the layer being converted

    def op(self, kind: str, *inputs: object, outputs: int = 1, **attributes: object) -> Any:
        """Add a node, and return the name of its output, or a list of names if `outputs` > 1.

        An input is a name, None for an omitted input, or a constant: an array, a number (float32)
        or a list of integers (int64).
        """
        name = f"{self._name_prefix}:{kind}_{len(self.nodes)}"
        input_names = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        output_names = [name] if outputs == 1 else [f"{name}_{index}" for index in range(outputs)]
        node = self.onnx.helper.make_node(kind, input_names, output_names, name, **attributes)
        self.nodes.append(node)
        return name if outputs == 1 else output_names

    def add_constant(self, value: object) -> str:
        """The name of an initializer that holds `value`. Shared weights are stored once."""
        if value is None:
            return ""
        if not isinstance(value, np.ndarray):
            value = np.array(value, np.int64 if isinstance(value, list | tuple) else np.float32)
        layout = value.ctypes.data, value.shape, value.strides, value.dtype
        # `nn.load` decides by the name whether to train it. A "constant" may derive from a weight.
        is_weight = any(np.may_share_memory(value, weight) for weight in self._weights)
        kind = "parameter" if is_weight else "constant" if self._weights else "fixed"
        name = f"{self._name_prefix}:{kind}_{len(self.constants)}"
        return self.constants.setdefault(layout, (name, value))[0]

    def get_element_type(self, dtype: DTypeLike) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        if x.dtype == dtype:
            return x
        name = self.op("Cast", x, to=self.get_element_type(dtype))
        return Tensor.create(name, *(example.astype(dtype) for example in x.examples))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        if shape.count(-1) > 1:
            raise NotImplementedError(FREE_AXIS_REASON)
        return self.op("Reshape", x, tuple(shape))

    def slice(self, x: str, axis: int, start: int, stop: int = END) -> str:
        return self.op("Slice", x, [start], [stop], [axis])

    def run_examples(self, module: Module, x: TensorTree) -> TensorTree:
        """The module's output for the examples in `x`, as tensors without names."""
        error_prefix = f"{name!r} " if (name := get_layer_name(module)) else ""
        poolings = self._find_outer_poolings(module)
        outputs = []
        for index in range(len(next(iter_leaves(x)).examples)):
            if isinstance(module, Recurrent):
                module.carried = None  # a remembered state would not fit the next batch size
            if isinstance(module, PositionTracker):
                module.resetStates()
            for pooling in poolings:  # it holds the argmax indices of its latest example only
                Call(pooling, self.pooling_inputs[id(pooling)].examples[index])
            outputs.append(
                Call(module, adapt_example(module, get_example(x, index)), error_prefix).output
            )
        if len({len(list(iter_leaves(output))) for output in outputs}) > 1:
            raise ValueError(f"{type(module).__name__} returns a table as long as a free axis")
        return map_arrays(lambda *examples: Tensor.create("", *examples), *outputs)

    def _find_outer_poolings(self, module: Module) -> list[Module]:
        """The max poolings outside `module` whose indices the unpoolings inside it read."""
        members = module.listModules()
        poolings: list[Module] = []
        for member in members:
            if isinstance(member, MaxUnpooling) and not any(m is member.pooling for m in members):
                if id(member.pooling) not in self.pooling_inputs:
                    self.record_unsupported(member, "its pooling does not precede it in the model")
                    raise ValueError(f"{member} has no argmax indices")
                poolings.append(member.pooling)
        return poolings

    def convert(self, module: Module, x: TensorTree) -> Any:
        """Add the nodes of `module` for `x`, a tensor or a table of them, and return its output."""
        outer_prefix = self._name_prefix
        outer_expected = self.expected
        outer_weights = self._weights
        self._name_prefix = get_layer_name(module) or outer_prefix
        weight = getattr(module, "weight", None)  # which a WeightNorm does not list as a parameter
        self._weights = [*(module.parameters() or [[]])[0], *filter(is_array, [weight])]
        try:
            output = self._apply_converter(module, x)
        finally:
            self._name_prefix = outer_prefix
            self.expected = outer_expected
            self._weights = outer_weights
        tensors = list(iter_leaves(output))
        self.blobs.update(zip(getattr(module, "tops", ()), tensors, strict=False))
        if name := get_layer_name(module):
            self.layer_outputs[name] += tensors
        return output

    def _apply_converter(self, module: Module, x: TensorTree) -> TensorTree:
        if module.integers == "convert":
            x = map_arrays(lambda tensor: self.cast(tensor, np.float32), x)
        # A container's converter passes each child to `convert`, which runs the examples then.
        expected = None if isinstance(module, Container) else self.run_examples(module, x)
        self.expected = expected
        try:
            if (converter := find_converter(module)) is None:
                raise NotImplementedError
            names = converter(self, module, x)
        except NotImplementedError as error:
            self.record_unsupported(module, str(error))
            return self.run_examples(module, x)  # continue, to find the other unsupported layers
        if expected is None:
            if all(isinstance(name, Tensor) for name in iter_leaves(names)):
                return names
            expected = self.run_examples(module, x)
        return map_arrays(lambda y, name: Tensor.create(name, *y.examples), expected, names)

    def record_unsupported(self, module: Module, reason: str = "") -> None:
        description = type(module).__name__ + (f", as {reason}" if reason else "")
        self.unsupported[description][id(module)] = get_layer_name(module)


@functools.singledispatch
def adapt_example(module: Module, example: Any) -> Any:
    """An input of the same shapes that `module` accepts. Generated examples are all ones."""
    return example


def get_example(x: TensorTree, index: int = 0) -> Any:
    """The array tree of one example of each tensor in `x`."""
    return map_arrays(lambda tensor: tensor.examples[index], x)
