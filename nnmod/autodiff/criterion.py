"""The base class of criterions that define only the loss of each sample."""

from collections.abc import Callable, Hashable
from typing import Any

from optim.runtime import Array

from .. import kernels
from ..core.axes import is_batched, run_with_axis_roles
from ..core.component import CALL_STATE_NAMES
from ..core.criterion import KernelCriterion
from ..core.targets import convert_target, drop_unit_axes, is_table_of_arrays
from ..core.tracing import run_with_attributes_restored
from ..trees import ArrayTree, get_shapes, is_table, iter_leaves
from .binding import Binding, get_value_indices
from .dependencies import Dependencies, create_state_reader
from .graph import ExpressionGraph
from .reverse import Evaluation, ReversePass
from .symbol import Symbol


class AutoCriterion(KernelCriterion):
    """A loss whose gradient is derived from `computeLoss`, written in NumPy notation.

        class LogCosh(nn.AutoCriterion):
            def computeLoss(self, input, target):
                return np.log(np.cosh(input - target)).sum(axis=-1)

    The result is the mean of the samples' losses, or their sum if `sizeAverage` is false.
    """

    replayable = True
    takes = "either"
    _has_free_target_shape = True

    def __init_subclass__(cls) -> None:
        replayable = cls.replayable
        super().__init_subclass__()
        # Symbols reject whatever a graph cannot record, so the subclass needs no verification.
        inherits_results = cls.loss is AutoCriterion.loss and cls.gradient is AutoCriterion.gradient
        if cls._builtin and inherits_results:
            cls.replayable = replayable
            cls._needs_verification = False

    def computeLoss(self, input: Any, target: Any) -> Any:
        """One loss per sample: (N,) for a batch of N, and no axis for a single sample.

        Further axes are averaged or summed like the samples. The rules are those of
        `AutoModule.computeOutput`.
        """
        raise NotImplementedError("an AutoCriterion must define computeLoss(input, target)")

    def _create_state_reader(self) -> Callable[[], Hashable] | None:
        return create_state_reader(self, "computeLoss")

    def checkedTarget(self, input: Any, target: Any) -> Any:
        if target is None:
            return None
        if is_table_of_arrays(target):
            is_paired = is_table(input) and len(input) == len(target)
            inputs = input if is_paired else [input] * len(target)
            return list(map(self.checkedTarget, inputs, target))
        array = convert_target(target)
        if not is_table(input):
            # Otherwise (N, 1) and (N,) would broadcast to (N, N).
            label_shapes = [input.shape[:-1]] if array.dtype.kind in "iu" else []
            for shape in (input.shape, *label_shapes):
                if drop_unit_axes(array.shape) == drop_unit_axes(shape):
                    return array.reshape(shape)
        return array

    def _evaluate_loss(self, input: ArrayTree, target: object) -> tuple[Array, Evaluation]:
        # Also in an eager call, where `loss` and `gradient` would draw different noise.
        Dependencies(self, "computeLoss").reject_generators()
        first = next(iter_leaves(input))
        graph = ExpressionGraph(first)
        symbols = graph.add_arrays(input)
        input_indices = get_value_indices(symbols)
        losses = Binding(graph, self).call_method("computeLoss", symbols, graph.add_arrays(target))
        if not isinstance(losses, Symbol) or (is_batched() and losses.shape[:1] != first.shape[:1]):
            raise ValueError(
                f"computeLoss must return one loss per sample, but for an input of shape "
                f"{get_shapes(input)} it returned {get_shapes(losses)}; reduce only the axes of a "
                "sample, as in sum(axis=-1)"
            )
        scale = 1 / max(losses.size, 1) if self.sizeAverage else 1.0
        terms = graph.apply_elementwise("multiply", losses, scale)
        total = graph.evaluate_run(terms, tuple(range(terms.ndim)))
        evaluation = Evaluation.from_graph(graph, input_indices, (total.value_index,), {})
        return graph.evaluate_symbol(total), evaluation

    def _run_isolated[Result](self, function: Callable[[], Result]) -> Result:
        """Child modules assume no batch axis, and keep no array of this call."""
        children = self._collect_descendants()[1:]
        entries = [(vars(child), name) for child in children for name in CALL_STATE_NAMES]
        return run_with_axis_roles(None, (), run_with_attributes_restored, entries, function)

    def loss(self, input: ArrayTree, target: object) -> Array:
        return self._run_isolated(lambda: self._evaluate_loss(input, target)[0])

    def gradient(self, input: ArrayTree, target: object) -> ArrayTree:
        def compute_gradient() -> ArrayTree:
            total, evaluation = self._evaluate_loss(input, target)
            reverse = ReversePass(evaluation, evaluation.inputs, None, total)
            reverse.propagate_gradients(kernels.constant(1.0, total).reshape(total.shape))
            return reverse.pop_gradients(evaluation.inputs, input)

        return self._run_isolated(compute_gradient)
