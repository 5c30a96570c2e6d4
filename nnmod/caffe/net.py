"""A Caffe net as a module."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from optim.files import PathLike
from optim.plotting import escape_control_characters
from optim.runtime import Array, Shape, namespace

from ..core.cache import get_cache
from ..core.forward import run_locked
from ..core.module import Module
from ..core.tracing import convert_input
from ..layers import Sequential
from ..tools.introspection import get_unique_modules
from ..trees import ArrayTree, get_shapes, is_table, iter_leaves
from .blobs import collect_net_blobs
from .data_layers import MemoryData, OpenDataLayer, open_data_layer
from .dataflow import Dataflow, TopIndex
from .files import read_weights, write_weights
from .graph import pack_blobs
from .layers.losses import ClassLoss
from .net_layers import NetLayer, collect_layers
from .prototxt import locate_errors
from .schema import create_message, import_protobuf
from .subnets import ForwardPlan, backpropagate_layers, get_top_value, has_data_dependent_shape
from .weights import assign_weights, export_layers, share_weights

# Attributes that are neither saved nor cloned. They are written through `vars`, because they do
# not change the computation.
_CACHE_NAMES = frozenset({"_data_layers", "_batch", "_class_losses", "_plans", "_latest_plan"})


class Net(Sequential):
    """The result of `load_net`: a gModule of ordinary modules, with Caffe's names.

    `forward` takes one array per entry of `inputs` and returns one per entry of `outputs`; several
    arrays form a list. Data layers supply their own blobs, so a net without inputs is run as
    `net.forward()`. To bypass the data layers, pass one array per entry of `sources`.
    """

    name: str
    phase: str

    inputs: list[str]
    """The tops of the Input layers."""

    sources: list[str]
    """The tops of the Input and data layers, in the prototxt's order: the inputs of `graph`."""

    outputs: list[str]
    """The names passed to `load_net`, or else the blobs that no layer consumes, in order."""

    lossWeights: list[float]
    """One per output of `graph`: first `outputs`, then the weighted and silenced inner blobs."""

    blobShapes: dict[str, Shape]
    """The shape of each blob, for inputs of the declared shapes."""

    outputTops: list[tuple[int, int]] | None = None
    """For each of `outputs`, the index of its layer and of that layer's top. None in old files."""

    dataLayers: list[tuple[str, str]]
    """The text definition and the source location of each data layer."""

    @property
    def graph(self) -> Module:
        """The gModule that contains the layers."""
        return self.modules[0]

    @property
    def layers(self) -> dict[str, Module]:
        """The module of each layer, by name and in order. Input and data layers have none."""
        return {layer.name: layer.module for layer in collect_layers(self) if not layer.is_source}

    @property
    def params(self) -> dict[str, list[Array]]:
        """Each layer's weights in Caffe's shapes. They are views: assign with `[...] =`."""
        layers = collect_net_blobs(self)
        return {name: [blob.data for blob in blobs] for name, blobs in layers.items()}

    @property
    def grads(self) -> dict[str, list[Array]]:
        """The gradients of `params`. Those of BatchNorm's statistics are zeros."""
        layers = collect_net_blobs(self)
        return {name: [blob.diff for blob in blobs] for name, blobs in layers.items()}

    @property
    def blobs(self) -> dict[str, Array]:
        """Each blob of the latest `forward`, valid until the next one; zeros if not computed."""
        zero = np.float32(0)
        values = {name: np.broadcast_to(zero, shape) for name, shape in self.blobShapes.items()}
        if "output" in vars(self):
            for layer in self._get_executed_layers():
                values.update(zip(layer.tops, iter_leaves(layer.module.output), strict=True))
        return values

    # Forward and backward

    def forward(self, input: ArrayTree | None = None, end: str | None = None) -> Any:
        """The outputs for `input` and the next batch of each data layer.

        With `end`, the name of a layer, no later layer runs, and the result is that layer's tops.
        """
        plan = self._get_plan(end)
        sources = self.next_batch(input)
        vars(self).update(_batch=pack_blobs(sources), _latest_plan=plan)
        if plan is None:
            output = super().forward(pack_blobs(sources))
        else:
            output = pack_blobs(run_locked(get_cache(self), plan.run_forward, sources))
            vars(self)["output"] = pack_blobs([get_top_value(plan.layers, t) for t in plan.outputs])
        losses = self._get_class_losses() if end is None else self._find_executed_losses()
        if any(math.isnan(next(iter_leaves(loss.output))) for loss in losses):
            self._validate_labels()
        return output

    def backward(
        self,
        input: ArrayTree | None = None,
        gradOutput: ArrayTree | None = None,
        scale: float = 1.0,
        start: str | None = None,
    ) -> Any:
        """The usual backward pass, which returns one gradient per entry of `sources`.

        Without `gradOutput`, each output's gradient is its loss weight. With `start`, the name of a
        layer that the latest `forward` ran, `gradOutput` is the gradient of that layer's tops.
        """
        if "_batch" not in vars(self) or "output" not in vars(self):
            raise RuntimeError("Net: backward needs a forward before it")
        plan: ForwardPlan | None = vars(self)["_latest_plan"]
        if gradOutput is None:
            if start is not None or plan is not self._get_plan(None):
                raise ValueError("Net: backward from an inner layer needs gradOutput, got None")
            gradOutput = self._create_loss_gradient()
        if start is not None or plan is not None:
            return run_locked(get_cache(self), self._backpropagate_from, start, gradOutput, scale)
        arrays = list(iter_leaves(input))
        batch = pack_blobs(arrays) if len(arrays) == len(self.sources) else vars(self)["_batch"]
        return super().backward(batch, gradOutput, scale)

    def _backpropagate_from(self, start: str | None, gradOutput: ArrayTree, scale: float) -> Any:
        plan: ForwardPlan = vars(self)["_latest_plan"]
        layers = self._get_wired_layers("start") if plan is None else plan.layers
        if start is None:
            tops = plan.outputs
        else:
            dataflow = Dataflow(layers)
            index = dataflow.find_layer(start, "start")
            if plan is not None and index not in plan.layer_indices:
                raise ValueError(f"start: the latest forward ended before the layer {start!r}")
            tops = dataflow.get_tops(index)
        gradOutput = convert_input(self, gradOutput, get_cache(self).metadata, keep_indices=False)
        expected = get_shapes(pack_blobs([get_top_value(layers, top) for top in tops]))
        if get_shapes(gradOutput) != expected:
            raise ValueError(
                f"Net: gradOutput has shape {get_shapes(gradOutput)}, expected {expected}"
            )
        seeds = zip(tops, iter_leaves(gradOutput), strict=True)
        gradInput = pack_blobs(backpropagate_layers(layers, seeds, float(scale)))
        return None if self._skips_gradInput else gradInput

    def _get_plan(self, end: str | None) -> ForwardPlan | None:
        """How to run the net up to the layer `end`, or None if it runs as an ordinary module."""
        metadata = get_cache(self).metadata  # a new object whenever the structure changes
        planned_metadata, plans = vars(self).get("_plans", (None, {}))
        if planned_metadata is not metadata:
            plans = {}
            vars(self)["_plans"] = metadata, plans
        if end not in plans:
            plans[end] = self._create_plan(end)
        return plans[end]

    def _create_plan(self, end: str | None) -> ForwardPlan | None:
        if end is not None:
            layers = self._get_wired_layers("end")
            dataflow = Dataflow(layers)
            index = dataflow.find_layer(end, "end")
            return ForwardPlan(layers, index + 1, dataflow.get_tops(index))
        layers = collect_layers(self)
        has_appended_module = len(self) > 1 + (len(self.lossWeights) > len(self.outputs))
        is_detector = any(map(has_data_dependent_shape, layers))
        if is_detector and self.outputTops and not has_appended_module and self._is_wired(layers):
            return ForwardPlan(layers, len(layers), [TopIndex(*top) for top in self.outputTops])
        return None

    def _is_wired(self, layers: list[NetLayer]) -> bool:
        """Whether `graph` consists of exactly the layers that were built from the prototxt."""
        members = {id(module) for layer in layers for module in layer.module.listModules()}
        others = [module for module in self.graph.listModules()[1:] if id(module) not in members]
        return (
            all(type(module) is Sequential for module in others)
            and [layer.order for layer in layers] == list(range(len(layers)))
            and all(index < len(layers) for index, _ in self.outputTops or ())
        )

    def _get_wired_layers(self, parameter: str) -> list[NetLayer]:
        """The layers, for an argument `parameter` that selects some of them by name."""
        if not self._is_wired(layers := collect_layers(self)):
            raise ValueError(
                f"{parameter} needs the layers of the prototxt, but a module was added to the "
                "net's graph, removed from it or replaced"
            )
        return layers

    def _get_executed_layers(self) -> list[NetLayer]:
        plan: ForwardPlan | None = vars(self).get("_latest_plan")
        if plan is None:
            return collect_layers(self)
        return [plan.layers[index] for index in plan.layer_indices]

    def _find_executed_losses(self) -> list[ClassLoss]:
        layers = self._get_executed_layers() if self._get_class_losses() else []
        return [loss for layer in layers for loss in _find_class_losses(layer.module)]

    def _create_loss_gradient(self) -> ArrayTree:
        if any(inner_weights := self.lossWeights[len(self.outputs) :]):
            raise ValueError(
                f"inner blobs have the loss weights {inner_weights}; train this net with a solver"
            )
        pairs = zip(iter_leaves(self.output), self.lossWeights, strict=False)
        return pack_blobs([namespace(top).full_like(top, weight) for top, weight in pairs])

    def _get_class_losses(self) -> list[ClassLoss]:
        if "_class_losses" not in vars(self):
            vars(self)["_class_losses"] = _find_class_losses(self)
        return vars(self)["_class_losses"]

    def _validate_labels(self) -> None:
        """Raise ValueError if a label of the latest forward pass was not a class index."""
        values: dict[str, Array] = {}
        for layer in self._get_executed_layers():
            for loss in _find_class_losses(layer.module):
                with locate_errors(f"layer {layer.name!r}"):
                    loss.validate_labels(values[layer.bottoms[0]], values[layer.bottoms[1]])
            values.update(zip(layer.tops, iter_leaves(layer.module.output), strict=True))

    # Data layers

    def next_batch(self, input: ArrayTree | None = None) -> list[Array]:
        """One array per entry of `sources`, taken from `input` or from the data layers."""
        arrays = [] if input is None else list(input) if is_table(input) else [input]
        if len(arrays) == len(self.sources):
            return arrays
        if len(arrays) != len(self.inputs):
            raise ValueError(
                f"the net takes an array for each of {self.inputs or self.sources}, got "
                f"{len(arrays)}. A list is a table; to convert it to a batch, use np.stack"
            )
        values = dict(zip(self.inputs, arrays, strict=True))
        for spec, location, reader in self._get_data_layers():
            with locate_errors(location):
                values.update(zip(spec.top, reader.read_batch(), strict=True))
        return [values[name] for name in self.sources]

    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Copy (N, C, H, W) `data` and N `labels` to the MemoryData layer, and rewind it."""
        readers = [
            layer.reader
            for layer in self._get_data_layers()
            if isinstance(layer.reader, MemoryData)
        ]
        if len(readers) != 1:
            raise ValueError(f"set_input_arrays needs one MemoryData layer, found {len(readers)}")
        readers[0].set_arrays(data, labels)

    def _attach_data_layers(self, layers: list[OpenDataLayer]) -> None:
        self.dataLayers = [(str(layer.spec), layer.location) for layer in layers]
        vars(self)["_data_layers"] = layers

    def _get_data_layers(self) -> list[OpenDataLayer]:
        """A cloned or loaded net reopens its data sources on first use."""
        if "_data_layers" not in vars(self):
            layers = []
            for text, location in self.dataLayers:
                spec = import_protobuf("text_format").Parse(text, create_message("Layer"))
                with locate_errors(location):
                    layers.append(open_data_layer(spec, self.phase, location))
            vars(self)["_data_layers"] = layers
        return vars(self)["_data_layers"]

    # Weights

    def copy_from(self, path: PathLike, partial: bool = False) -> list[str]:
        """Load weights from a `.caffemodel` or `.caffemodel.h5`, matching layers by name.

        A layer that is missing from the file is an error unless `partial` is true. Returns the
        names of such layers. After an error, no weight has changed.
        """
        weights = read_weights(path)
        with locate_errors(path):
            return assign_weights(self, weights, partial)

    def share_with(self, other: Net) -> None:
        """Make each layer use the weight arrays of the layer of the same name in `other`."""
        share_weights(self, other)

    def save(self, path: PathLike, diff: bool = False) -> None:
        """Write a `.caffemodel`, in HDF5 format if `path` ends in `.h5`.

        With `diff`, the gradients are written too. The binary format is limited to 2 GB.
        """
        write_weights(path, self.name, export_layers(self, diff))

    # Module hooks

    def _get_settings(self) -> dict[str, Any]:
        settings = super()._get_settings()
        return {name: value for name, value in settings.items() if name not in _CACHE_NAMES}

    def _clear_call_state(self) -> None:
        super()._clear_call_state()
        for name in ("_batch", "_plans", "_latest_plan"):
            vars(self).pop(name, None)

    def _format_diagram(self) -> list[str]:
        def join_names(names: list[str]) -> str:
            return escape_control_characters(", ".join(names))

        return [
            f"{escape_control_characters(layer.name)}: {join_names(layer.bottoms)} "
            f"-> {layer.module} -> {join_names(layer.tops)}"
            for layer in collect_layers(self)
            if not layer.is_source
        ]


def _find_class_losses(root: Module) -> list[ClassLoss]:
    return [module for module in get_unique_modules(root) if isinstance(module, ClassLoss)]
