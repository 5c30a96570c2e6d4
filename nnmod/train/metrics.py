"""Losses and error rates, kept as fractions that add up over batches, devices and processes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from optim.problem import Loss, convert_like
from optim.runtime import Array, is_array, namespace, on_gpu, to_host
from optim.runtime.cuda.driver import device_scope
from optim.runtime.memory import copy_array
from optim.tables import format_suggestion

from .. import criterions, layers
from ..core.arrays import as_array, copy_tree
from ..core.axes import run_batched
from ..core.criterion import Criterion
from ..core.devices import get_device, to_device
from ..core.module import Module
from ..core.step import get_batch_size
from ..core.targets import drop_unit_axes, reshape_target, validate_labels
from ..trees import ArrayTree, get_shapes, is_table
from .losses import Fraction
from .options import ErrorFunction, Options
from .statistics import METADATA_KEYS
from .targets import reshape_for_criterion

_ERROR_NAMES = {
    "multiclass": ("top1err", "top5err"),
    "binary": ("binerr",),
    "multilabel": ("labelerr", "sampleerr"),
    "regression": ("mae", "rmse"),
    "none": (),
}
_DEFAULT_ERROR_FUNCTIONS: dict[type[Criterion], str] = {
    criterions.ClassNLLCriterion: "multiclass",
    criterions.MultiMarginCriterion: "multiclass",
    criterions.BCECriterion: "binary",
    criterions.BCEWithLogitsCriterion: "binary",
    criterions.MarginCriterion: "binary",
    criterions.SoftMarginCriterion: "binary",
    criterions.MultiLabelSoftMarginCriterion: "multilabel",
}
# Their subclasses may have other targets, such as class labels.
_REGRESSION_CRITERIONS = (
    criterions.AbsCriterion,
    criterions.MSECriterion,
    criterions.SmoothL1Criterion,
)
_MAX_PENDING_BATCHES = 32
_MAX_PENDING_LOSSES = 256
_MAX_PENDING_ELEMENTS = 1 << 15


class MetricAccumulator:
    """The running sums of one pass over a dataset. `root_names` are the square roots of means."""

    def __init__(self, root_names: Iterable[str] = ()) -> None:
        self.root_names = set(root_names)
        self.sample_count = 0
        self.sums: dict[tuple[str, int], Fraction] = {}  # by metric name and term index

    def add_fractions(self, name: str, fractions: Iterable[Fraction]) -> None:
        for index, (numerator, denominator) in enumerate(fractions):
            self._add_fraction((name, index), _widen_value(numerator), _widen_value(denominator))

    def _add_fraction(self, key: tuple[str, int], numerator: Loss, denominator: Loss) -> None:
        previous = self.sums.get(key, (0.0, 0.0))
        self.sums[key] = previous[0] + numerator, previous[1] + denominator

    @classmethod
    def merge(cls, accumulators: Iterable[MetricAccumulator]) -> MetricAccumulator:
        """The sum of `accumulators`, on the host."""
        total = cls()
        for accumulator in accumulators:
            total.root_names |= accumulator.root_names
            total.sample_count += accumulator.sample_count
            for key, (numerator, denominator) in accumulator.sums.items():
                total._add_fraction(key, float(numerator), float(denominator))
        return total

    def compute_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for (name, _), (numerator, denominator) in self.sums.items():
            value = float(numerator / denominator) if denominator else 0.0
            metrics[name] = metrics.get(name, 0.0) + value
        return {name: x**0.5 if name in self.root_names else x for name, x in metrics.items()}


def read_losses(losses: Sequence[Any]) -> list[float]:
    """`losses` as floats. Those of one GPU are downloaded together."""
    devices = set(map(get_device, losses))
    if len(devices) != 1 or None in devices:
        return list(map(float, losses))
    with device_scope(devices.pop()):
        return namespace(losses[0]).array(list(losses), np.float64).tolist()


def _widen_value(value: Loss) -> Loss:
    return value.astype(np.float64) if hasattr(value, "astype") else value


class BatchScorer:
    """Adds the losses and errors of one device's micro-batches to an accumulator.

    Small batches are held back and concatenated, because the built-in errors of many take hardly
    longer than those of one.
    """

    def __init__(self, error_metric: ErrorMetric, device: int | None) -> None:
        self.accumulator = MetricAccumulator(error_metric.root_names)
        self._error_metric = error_metric
        self._device = device
        self._pending: list[tuple[Array, Array]] = []  # outputs and targets
        self._pending_losses: list[tuple[Loss, int]] = []  # mean losses and sample counts

    def add_mean_loss(self, loss: Loss, sample_count: int) -> None:
        """Losses on a GPU are held back too, as each operation on one costs a launch."""
        if not on_gpu(loss):
            self.accumulator.add_fractions("objective", [(loss * sample_count, sample_count)])
            return
        self._pending_losses.append((loss, sample_count))
        if len(self._pending_losses) >= _MAX_PENDING_LOSSES or not self.accumulator.sample_count:
            self.flush_losses()

    def flush_losses(self) -> None:
        if self._pending_losses:
            losses, counts = zip(*self._pending_losses, strict=True)
            self._pending_losses.clear()
            total = np.dot(read_losses(losses), counts)
            self.accumulator.add_fractions("objective", [(total, sum(counts))])

    def add_batch(
        self, loss_fractions: Sequence[Fraction], output: ArrayTree, targets: ArrayTree | None
    ) -> None:
        is_first = not self.accumulator.sample_count  # scored at once, to report a mismatch early
        self.accumulator.sample_count += get_batch_size(output)
        self.accumulator.add_fractions("objective", loss_fractions)
        if (
            is_first
            or not self._error_metric.is_builtin
            or not (is_array(output) and is_array(targets))
            or output.shape[:1] != targets.shape[:1]
        ):
            self._add_errors(output, targets)
            return
        pending = self._pending
        if pending and _get_layouts(*pending[0]) != _get_layouts(output, targets):
            self.flush_pending()
        pending.append((copy_array(output), copy_array(targets)))
        if len(pending) >= min(_MAX_PENDING_BATCHES, _MAX_PENDING_ELEMENTS / max(output.size, 1)):
            self.flush_pending()

    def flush_pending(self) -> None:
        if self._pending:
            outputs, targets = zip(*self._pending, strict=True)
            self._pending.clear()
            with device_scope(self._device):
                self._add_errors(
                    namespace(outputs[0]).concatenate(outputs),
                    namespace(targets[0]).concatenate(targets),
                )

    def _add_errors(self, output: ArrayTree, targets: ArrayTree | None) -> None:
        for name, fraction in self._error_metric.compute_errors(output, targets).items():
            self.accumulator.add_fractions(name, [fraction])


def _get_layouts(*arrays: Array) -> list[object]:
    return [(type(array), array.dtype, array.shape) for array in arrays]


def _find_output_layer(model: Module) -> tuple[Module, bool]:
    """The last layer of nested Sequentials and Bottles, and whether it is inside a Bottle."""
    is_in_bottle = False
    while isinstance(model, layers.Sequential | layers.Bottle) and model._get_children():
        is_in_bottle = is_in_bottle or isinstance(model, layers.Bottle)
        model = model._get_children()[-1]
    return model, is_in_bottle


class ErrorMetric:
    """The `errorFunction` of a run. An output that contains NaN always counts as an error."""

    def __init__(self, options: Options, model: Module, criterion: Criterion) -> None:
        self._criterion = criterion
        step_criterion = criterion
        self._class_axis = 1
        if isinstance(criterion, criterions.SequencerCriterion):
            step_criterion = criterion.criterion
            self._class_axis = 2
        ignored_labels = (
            getattr(step_criterion, "ignoreIndex", None),
            getattr(criterion, "paddingValue", None),
        )
        self._ignored_labels = [label for label in ignored_labels if label is not None]

        defaults = _DEFAULT_ERROR_FUNCTIONS.items()
        default = next((name for cls, name in defaults if isinstance(step_criterion, cls)), "none")
        if type(step_criterion) in _REGRESSION_CRITERIONS and step_criterion._builtin:
            default = "regression"
        default = getattr(criterion, "errorFunction", None) or default
        output_layer, is_in_bottle = _find_output_layer(model)
        is_bce = isinstance(step_criterion, criterions.BCECriterion)
        if is_bce and isinstance(output_layer, layers.SoftMax):  # the classes are exclusive
            default = "multiclass"
            if is_in_bottle:
                self._class_axis = -1
        if (class_axis := getattr(step_criterion, "classAxis", None)) is not None:
            self._class_axis = class_axis + (class_axis >= 0 and step_criterion is not criterion)

        self._function = options.errorFunction or default
        self._names = options.errorLabels
        if not callable(self._function):
            if self._function not in _ERROR_NAMES:
                hint = format_suggestion(self._function, _ERROR_NAMES)
                raise ValueError(f"fit: unknown errorFunction {self._function!r}. {hint}")
            self._names = self._resolve_names(_ERROR_NAMES[self._function])
        self.is_builtin = not callable(self._function) and self._function != "none"
        self.root_names = (self._names or ())[1:] if self._function == "regression" else ()
        self._class_weights = self._validate_class_weights(options.labelWeights)
        has_probabilities = is_bce or isinstance(output_layer, layers.Sigmoid)
        self._threshold = 0.5 if has_probabilities else 0.0
        has_logits = isinstance(step_criterion, criterions.BCEWithLogitsCriterion)
        self._zero_is_negative = has_probabilities or has_logits or self._function == "multilabel"

    def _validate_class_weights(self, label_weights: object) -> np.ndarray | None:
        if label_weights is None:
            return None
        weights = to_host(label_weights).astype(np.float64)
        if self._function not in ("multiclass", "multilabel"):
            raise ValueError(
                "fit: labelWeights need the multiclass or multilabel errorFunction, "
                f"got {self._function!r}"
            )
        if weights.ndim != 1 or not (weights >= 0).all():
            raise ValueError(
                f"fit: labelWeights must be a list of numbers, 0 or more; got {label_weights!r:.60}"
            )
        return weights

    def _resolve_names(self, default_names: Sequence[str]) -> tuple[str, ...]:
        names = tuple(default_names) if self._names is None else self._names
        if len(names) != len(default_names):
            raise ValueError(
                f"fit: errorFunction gives {len(default_names)} metrics, but errorLabels has "
                f"{len(names)}"
            )
        for name in names:
            if name in ("objective", *METADATA_KEYS):
                raise ValueError(f"fit: the statistics already have {name!r}; rename that error")
        return names

    def compute_errors(self, output: ArrayTree, target: ArrayTree | None) -> dict[str, Fraction]:
        """A batch's contribution to each error rate."""
        if callable(self._function):
            return self._call_user_function(self._function, output, target)
        if self._function == "none":
            return {}
        if not is_array(output) or target is None:
            raise ValueError(
                f"fit: the {self._function} errors need one output array and labels, got "
                f'{get_shapes(output)} and {get_shapes(target)}; pass errorFunction="none" or a '
                "function"
            )
        labels, weights = target if is_table(target) and len(target) == 2 else [target, None]
        labels = as_array(labels)
        weights = None if weights is None else as_array(weights)
        count_errors = {
            "multiclass": self._count_multiclass_errors,
            "regression": self._sum_residuals,
        }.get(self._function, self._count_binary_errors)
        try:
            return dict(zip(self._names or (), count_errors(output, labels, weights), strict=False))
        except ValueError as error:
            raise ValueError(f"fit: the {self._function} errorFunction {error}") from error

    def _call_user_function(
        self, function: ErrorFunction, output: ArrayTree, target: ArrayTree | None
    ) -> dict[str, Fraction]:
        result = function(copy_tree(output), reshape_for_criterion(self._criterion, output, target))
        if isinstance(result, Mapping):
            names = [str(name) for name in result]
            sums = list(result.values())
        else:
            is_scalar = not isinstance(result, Iterable) or getattr(result, "shape", None) == ()
            sums = list(result) if isinstance(result, Iterable) and not is_scalar else [result]
            names = ["error"] if len(sums) == 1 else [f"error{i}" for i in range(len(sums))]
        if any(value is None or np.ndim(value) for value in sums):
            raise TypeError(
                "fit: errorFunction must return a sum over the batch, or a list or dict of sums; "
                f"got {result!r:.60}"
            )
        sample_count = get_batch_size(output)
        fractions = ((value, sample_count) for value in sums)
        return dict(zip(self._resolve_names(names), fractions, strict=True))

    def _exclude_ignored(self, labels: Array, is_counted: Array) -> Array:
        for ignored_label in self._ignored_labels:
            is_counted = is_counted & (labels != ignored_label)
        return is_counted

    def _count_multiclass_errors(
        self, output: Array, target: Array, label_weights: Array | None
    ) -> list[Fraction]:
        """A label is wrong if it is not among the top scores. The lower class wins a tie."""
        xp = namespace(output)
        if output.ndim < 2:
            raise ValueError(f"needs a score for each class, got an output of {output.shape}")
        axis = self._class_axis
        criterion = self._criterion
        if isinstance(criterion, criterions.CrossEntropyCriterion) and criterion._builtin:
            axis = run_batched(criterion._find_class_axis, output, target)
        scores = output if output.ndim == 2 else xp.moveaxis(output, axis, -1)
        label_shape = scores.shape[:-1]
        class_count = scores.shape[-1]
        # Of one-hot rows or probabilities, the most likely class counts. All zeros is no label.
        if drop_unit_axes(target.shape) == drop_unit_axes(output.shape) and class_count > 1:
            target = target.reshape(output.shape)
            axis = axis if output.ndim > 2 else 1
            target = np.where(target.any(axis), target.argmax(axis), -1)
        labels = to_host(reshape_target(target, label_shape)).ravel()
        is_counted = self._exclude_ignored(labels, labels >= 0)
        labels = validate_labels(np.where(is_counted, labels, 0), labels.shape, class_count)
        labels = to_device(labels.astype(np.int64), get_device(output))
        weights = convert_like(is_counted, output)
        if label_weights is not None:
            weights *= convert_like(reshape_target(label_weights, label_shape), output).ravel()
        if self._class_weights is not None:
            weights *= _convert_class_weights(self._class_weights, scores)[labels]
        scores = scores.reshape(-1, class_count)
        label_scores = xp.take_along_axis(scores, labels[:, None], 1)
        is_lower_class = xp.arange(class_count) < labels[:, None]
        is_not_ahead = xp.where(is_lower_class, scores < label_scores, scores <= label_scores)
        ranks = class_count - is_not_ahead.sum(axis=1)
        has_nan = xp.isnan(scores).any(axis=1)
        total_weight = weights.sum()
        return [((weights * ((ranks >= top) | has_nan)).sum(), total_weight) for top in (1, 5)]

    def _count_binary_errors(
        self, output: Array, target: Array, label_weights: Array | None
    ) -> list[Fraction]:
        """The fraction of wrong labels, and the fraction of samples with a wrong label."""
        xp = namespace(output)
        labels = convert_like(reshape_target(target, output.shape), output)
        if self._zero_is_negative:
            is_wrong = (output > self._threshold) != (labels > 0.5)
            is_counted = (labels >= 0) | (self._function == "multilabel")
        else:
            is_wrong = output * labels < 0
            is_counted = labels != 0
        is_wrong |= xp.isnan(output)
        weights = self._exclude_ignored(labels, is_counted & ~xp.isnan(labels)).astype(output.dtype)
        if label_weights is not None:
            weights *= convert_like(reshape_target(label_weights, output.shape), output)
        if self._class_weights is not None:
            weights *= _convert_class_weights(self._class_weights, output)
        errors = (weights * is_wrong).reshape(len(output), -1).sum(axis=1)
        return [(errors.sum(), weights.sum()), ((errors > 0).sum(), len(output))]

    def _sum_residuals(
        self, output: Array, target: Array, label_weights: Array | None
    ) -> list[Fraction]:
        """The mean absolute and the mean squared error of all elements, without padded steps."""
        xp = namespace(output)
        targets = convert_like(reshape_target(target, output.shape), output)
        weights = xp.ones(output.shape)
        if label_weights is not None:
            weights *= convert_like(reshape_target(label_weights, output.shape), output)
        if (padding := getattr(self._criterion, "paddingValue", None)) is not None:
            is_padding = xp.isnan(targets) if padding != padding else targets == padding
            weights *= ~is_padding.all(tuple(range(2, output.ndim)), keepdims=True)
        residuals = xp.where(weights == 0, 0, output.astype(np.float64) - targets)
        total_weight = weights.sum()
        return [((weights * abs(residuals) ** power).sum(), total_weight) for power in (1, 2)]


def _convert_class_weights(weights: np.ndarray, scores: Array) -> Array:
    if len(weights) != scores.shape[-1]:
        raise ValueError(f"has {len(weights)} labelWeights for {scores.shape[-1]} classes")
    return convert_like(weights, scores)
