"""The base class of modules that define only their forward computation."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from optim.runtime import Array
from optim.runtime.context import TRACER

from .. import kernels
from ..core.axes import ensure_axis_tracking
from ..core.joint import JointModule
from ..core.multipliers import get_frozen_names, get_named_parameters
from ..core.user_modules import get_float_dtype
from ..trees import ArrayTree, iter_leaves
from .binding import Binding, get_value_indices
from .dependencies import Dependencies, create_state_reader, describe_value
from .graph import ExpressionGraph
from .operations import Elementwise
from .reverse import Evaluation, ReversePass


class ForwardPass(NamedTuple):
    graph: ExpressionGraph
    evaluation: Evaluation
    output: ArrayTree

    def describe_formulas(self) -> list[object] | None:
        """The programs and their operands but for the inputs, or None unless all is elementwise."""
        description: list[object] = [self.evaluation.outputs]
        variables = set(self.evaluation.inputs)
        for operation, inputs, outputs, _ in self.evaluation.steps:
            if not isinstance(operation, Elementwise) or operation.summed_axes:
                return None
            constants = [self.graph.values[index] for index in inputs if index not in variables]
            description.append((operation.program, inputs, describe_value(constants)))
            variables.update(outputs)
        return description


class AutoModule(JointModule):
    """A module whose gradients are derived from `computeOutput`, written in NumPy notation.

        class Swish(nn.AutoModule):
            def __init__(self, size):
                super().__init__()
                self.addParameter("beta", size)

            def computeOutput(self, input):
                return input / (1 + np.exp(-self.beta * input))

    It is compiled, runs on either device, and is saved and exported like a built-in layer.
    """

    replayable = True
    integers = "pass"

    mixesSamples = False
    """Whether a sample's output may depend on the other samples of a batch.

    If it is false, an operation along the batch axis raises ValueError in `nn.closure`.
    """

    def __init_subclass__(cls) -> None:
        replayable = cls.replayable
        super().__init_subclass__()
        # Symbols reject whatever a graph cannot record, so the subclass needs no verification.
        if cls._builtin and cls.backpropagate is AutoModule.backpropagate:
            cls.replayable = replayable
            cls._needs_verification = False

    def computeOutput(self, input: Any) -> Any:
        """The output, an array or a list of arrays, from `input` and the attributes of `self`.

        It runs once per input shape and mode, on symbolic arrays. It may call child modules and
        branch on shapes and settings, but not on the values of arrays.
        """
        raise NotImplementedError("an AutoModule must define computeOutput(input)")

    def _finish_construction(self) -> None:
        super()._finish_construction()
        self._get_own_parameters()  # creates missing gradient arrays

    def _create_state_reader(self) -> Callable[[], Hashable] | None:
        return create_state_reader(self, "computeOutput")

    def _create_prototype(self, tree: ArrayTree) -> Array:
        """An array in the dtype and on the device that the module computes in."""
        if (first := next(iter_leaves(tree), None)) is None:
            raise ValueError(f"expected an array or a list of arrays, got {tree!r}")
        is_float = first.dtype.kind == "f"
        dtype = get_float_dtype(self, first if is_float else [tree, self.parameters()[0]])
        return first if first.dtype == dtype else kernels.empty((0,), first, dtype=dtype)

    def _evaluate_graph(self, input: ArrayTree) -> ForwardPass:
        graph = ExpressionGraph(self._create_prototype(input), not self.mixesSamples)
        symbols = graph.add_arrays(input)
        input_indices = get_value_indices(symbols)
        binding = Binding(graph, self, self.parameters()[0])
        output, output_indices = graph.evaluate_tree(binding.call_method("computeOutput", symbols))
        indices = input_indices, output_indices, binding.parameter_positions
        return ForwardPass(graph, Evaluation.from_graph(graph, *indices), output)

    @ensure_axis_tracking
    def updateOutput(self, input: ArrayTree) -> ArrayTree:
        if TRACER.get() is not None:  # an eager call would draw new noise, so it skips the search
            Dependencies(self, "computeOutput").reject_generators()
        _, self._saved, self.output = self._evaluate_graph(input)
        return self.output

    def _get_saved_values(self) -> object:
        return self._saved and [step.state for step in self._saved.steps]

    def _find_trainable_gradients(self, evaluation: Evaluation) -> dict[int, Array]:
        """The gradient array of each parameter that is not frozen, by its value index."""
        weights, gradients = self.parameters()
        frozen_ids = {
            id(get_named_parameters(module)[name])
            for module in self._iter_modules()
            for name in get_frozen_names(module)
        }
        return {
            index: gradients[position]
            for index, position in evaluation.parameters.items()
            if id(weights[position]) not in frozen_ids
        }

    def backpropagate(
        self, input: ArrayTree, gradOutput: ArrayTree, scale: float | None, needed: bool
    ) -> ArrayTree | None:
        evaluation: Evaluation = self._saved
        gradients = {} if scale is None else self._find_trainable_gradients(evaluation)
        sources = [*gradients, *(evaluation.inputs if needed else ())]
        reverse = ReversePass(evaluation, sources, scale, self._create_prototype(input))
        reverse.propagate_gradients(gradOutput)
        for index, gradient in gradients.items():
            if scale is not None and reverse.has_gradient(index):
                kernels.add_scaled(gradient, reverse.pop_gradient(index), scale)
        return reverse.pop_gradients(evaluation.inputs, input) if needed else None
