"""Computing a batch as micro-batches: over sub-batches, GPUs and processes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from optim.curvature import CurvatureFeval
from optim.problem import Feval, Loss
from optim.runtime import Array, namespace
from optim.runtime.cuda.driver import device_scope

from .. import kernels
from ..core.axes import run_batched
from ..core.closure import closure
from ..core.criterion import Criterion
from ..core.devices import get_device, to_device
from ..core.inference import open_evaluator
from ..core.metadata import get_metadata
from ..core.module import Module
from ..core.step import get_batch_size
from ..kernels.random import reseed_device
from ..trees import ArrayTree
from .curvature import create_curvature_methods, merge_term_factors
from .frozen_layers import skip_backward
from .losses import (
    check_splittable,
    compute_loss_fractions,
    compute_normalizers,
    compute_reweighted_loss,
    find_probability_terms,
    is_sample_mean,
)
from .metrics import BatchScorer, ErrorMetric, MetricAccumulator
from .options import Options
from .prediction import check_batch_output
from .process_groups import ProcessGroup
from .snapshots import get_buffers

type MicroBatch = tuple[ArrayTree, ArrayTree | None]  # inputs and targets


def _transfer_array(array: Array, destination: Array) -> Array:
    """`array` on the device of `destination`, after all kernels that write it have finished."""
    if (source_device := get_device(array)) == get_device(destination):
        return array
    namespace(array).cuda.Device(source_device).synchronize()
    copy = to_device(array, get_device(destination))
    # From here on the source's device may overwrite the original.
    namespace(copy).cuda.Device(get_device(copy)).synchronize()
    return copy


class Replica:
    """A model and its criterion on one device, with the metrics of its micro-batches."""

    def __init__(self, model: Module, criterion: Criterion, error_metric: ErrorMetric) -> None:
        self.model = model
        self.criterion = criterion
        self.device = get_metadata(model).device
        self.scorer = BatchScorer(error_metric, self.device)


class ReplicaSet:
    """This process's replicas, for one pass over a dataset. The first holds the user's model."""

    def __init__(
        self,
        model: Module,
        criterion: Criterion,
        error_metric: ErrorMetric,
        options: Options,
        group: ProcessGroup,
    ) -> None:
        self.group = group
        self.replicas = [Replica(model, criterion, error_metric)]
        for device in options.gpus[1:] if group.size == 1 else ():
            with device_scope(device):
                clone = model.clone().cuda(device)
                self.replicas.append(Replica(clone, criterion.clone().cuda(device), error_metric))
                reseed_device(clone.getParameters()[0], len(self.replicas))
        self.micro_batch_count = options.numSubBatches * len(self.replicas) * group.size

    def split_batch(self, indices: np.ndarray) -> list[np.ndarray]:
        """This rank's micro-batches of a batch of indices. As in cnn_train, they interleave."""
        stride = self.micro_batch_count
        starts = range(self.group.rank, min(stride, len(indices)), self.group.size)
        return [indices[start::stride] for start in starts]

    def merge_metrics(self, flush: bool = True) -> MetricAccumulator:
        """This process's sums so far. Without `flush`, the errors may lag behind the loss."""
        for replica in self.replicas:
            replica.scorer.flush_losses()
            if flush:
                replica.scorer.flush_pending()
        return MetricAccumulator.merge(replica.scorer.accumulator for replica in self.replicas)

    @contextlib.contextmanager
    def open_validator(self) -> Iterator[Callable[[Sequence[MicroBatch]], None]]:
        """A function that scores micro-batches in evaluation mode, without changing the model."""
        with contextlib.ExitStack() as stack:
            evaluators = []
            for replica in self.replicas:
                with device_scope(replica.device):
                    evaluator = open_evaluator(replica.model, reset_states=True)
                    evaluators.append(stack.enter_context(evaluator))

            def validate_batch(micro_batches: Sequence[MicroBatch]) -> None:
                for index, (inputs, targets) in enumerate(micro_batches):
                    replica = self.replicas[index % len(evaluators)]
                    with device_scope(replica.device):
                        output = evaluators[index % len(evaluators)](inputs)
                        check_batch_output(inputs, output)
                        fractions = compute_loss_fractions(replica.criterion, output, targets)
                        replica.scorer.add_batch(fractions, output, targets)

            yield validate_batch


class _ReplicaTrainer:
    """Computes the gradients of one replica, whose first `skipped_layer_count` layers have none."""

    def __init__(self, replica: Replica, skipped_layer_count: int) -> None:
        self.replica = replica
        self.network = skip_backward(replica.model, skipped_layer_count)
        self.parameters, self.gradient = replica.model.getParameters()

    def compute_gradient(
        self, micro_batch: MicroBatch, factors: np.ndarray | None, record_metrics: bool
    ) -> Loss:
        """Return the micro-batch's mean loss, and leave its gradient in `self.gradient`.

        With `factors` for the criterion's terms, every layer's output and gradInput are filled.
        """
        inputs, targets = micro_batch
        criterion = self.replica.criterion
        sample_count = get_batch_size(inputs)
        if factors is None:
            feval = closure(self.network, criterion, inputs, targets)
            loss = feval(self.parameters)[0]
            output = feval.output
        else:
            output = run_batched(self.network.forward, inputs)
            check_batch_output(inputs, output)
            loss, gradOutput = compute_reweighted_loss(criterion, output, targets, factors)
            self.gradient.fill(0)
            run_batched(self.network.backward, inputs, gradOutput)
            self.gradient /= sample_count
            loss = loss / sample_count
        if record_metrics:
            self.replica.scorer.add_mean_loss(loss, sample_count)
            self.replica.scorer.add_batch([], output, targets)
        return loss


class GradientReducer:
    """Computes each batch's gradient from its micro-batches, during one training pass."""

    def __init__(
        self, replica_set: ReplicaSet, skipped_layer_count: int, conserve_memory: bool
    ) -> None:
        replicas = replica_set.replicas
        self._group = replica_set.group
        self._criterion = replicas[0].criterion
        self._trainers = [_ReplicaTrainer(replica, skipped_layer_count) for replica in replicas]
        self._is_unsplit = replica_set.micro_batch_count == 1
        self._uses_closure = conserve_memory and (
            self._is_unsplit or is_sample_mean(self._criterion)
        )
        self._probability_ids: set[int] | None = None
        # For each replica, the gradient and then the loss, so that they are sent together.
        self._sums: list[Array] = []
        for trainer in () if self._is_unsplit else self._trainers:
            with device_scope(trainer.replica.device):
                self._sums.append(kernels.empty((trainer.gradient.size + 1,), trainer.gradient))
        is_replicated = len(replicas) * self._group.size > 1
        buffers = get_buffers(replicas[0].model) if is_replicated else []
        self._initial_buffers = [buffer.astype(np.float64) for buffer in buffers]

    def compute_gradient(
        self, micro_batches: Sequence[MicroBatch], batch_size: int, record_metrics: bool
    ) -> tuple[Loss, Array]:
        """The mean loss and gradient of `batch_size` samples, from this rank's micro-batches."""
        main = self._trainers[0]
        factors = self._compute_factors(micro_batches, batch_size)
        if self._is_unsplit:
            loss = main.compute_gradient(micro_batches[0], factors[0], record_metrics)
            return loss, main.gradient
        for trainer, sums in zip(self._trainers, self._sums, strict=True):
            with device_scope(trainer.replica.device):
                if trainer is not main:
                    trainer.parameters[...] = _transfer_array(main.parameters, trainer.parameters)
                sums.fill(0)
        for index, micro_batch in enumerate(micro_batches):
            trainer = self._trainers[index % len(self._trainers)]
            sums = self._sums[index % len(self._trainers)]
            fraction = get_batch_size(micro_batch[0]) / batch_size
            with device_scope(trainer.replica.device):
                loss = trainer.compute_gradient(micro_batch, factors[index], record_metrics)
                sums[-1] += fraction * loss
                kernels.add_scaled(sums[:-1], trainer.gradient, fraction)
        total = self._sums[0]
        for sums in self._sums[1:]:
            total += _transfer_array(sums, total)
        self._group.all_reduce(total)
        main.gradient[...] = total[:-1]
        return total[-1].copy(), main.gradient

    def add_curvature(
        self, feval: Feval, micro_batches: Sequence[MicroBatch], batch_size: int
    ) -> Feval:
        """`feval` with the batch's curvature products, which are averaged like its gradient."""
        all_factors = self._compute_factors(micro_batches, batch_size)

        @functools.cache  # only a solver that asks for a product needs a splittable curvature
        def create_closures() -> list[tuple[closure, float]]:
            closures = []
            for index, (batch, factors) in enumerate(zip(micro_batches, all_factors, strict=True)):
                trainer = self._trainers[index % len(self._trainers)]
                weight = get_batch_size(batch[0]) / batch_size
                if factors is not None and not self._is_unsplit:
                    weight *= merge_term_factors("fit", factors)
                closures.append(
                    (closure(trainer.network, trainer.replica.criterion, *batch), weight)
                )
            return closures

        return CurvatureFeval(feval, create_curvature_methods(create_closures, self._group))

    def _compute_factors(
        self, micro_batches: Sequence[MicroBatch], batch_size: int
    ) -> Sequence[np.ndarray | None]:
        """Each micro-batch's fraction of each term's normalizer, over its fraction of samples."""
        if self._uses_closure:
            return [None] * len(micro_batches)
        if micro_batches and not self._is_unsplit:
            check_splittable(self._criterion, micro_batches[0][1])
        if micro_batches and self._probability_ids is None:
            self._probability_ids = self._find_probability_terms(micro_batches[0])
        sizes = [get_batch_size(inputs) for inputs, _ in micro_batches]
        normalizers = [
            compute_normalizers(self._criterion, targets, size, self._probability_ids or ())
            for (_, targets), size in zip(micro_batches, sizes, strict=True)
        ]
        totals = sum(self._group.all_gather(sum(normalizers)))
        divisors = np.where(totals == 0, 1, totals) / batch_size
        return [part / size / divisors for part, size in zip(normalizers, sizes, strict=True)]

    def _find_probability_terms(self, micro_batch: MicroBatch) -> set[int]:
        if is_sample_mean(self._criterion):
            return set()
        inputs, targets = micro_batch
        with open_evaluator(self._trainers[0].replica.model, reset_states=True) as evaluate:
            return find_probability_terms(self._criterion, evaluate(inputs), targets)

    def average_buffers(self, sample_count: int) -> None:
        """Average the replicas' running statistics, weighted by their numbers of samples.

        It averages the changes, so that the buffers of a frozen layer stay bit-identical.
        """
        if not self._initial_buffers:
            return
        replicas = [trainer.replica for trainer in self._trainers]
        buffer_lists = [get_buffers(replica.model) for replica in replicas]
        for initial, *buffers in zip(self._initial_buffers, *buffer_lists, strict=True):
            change = namespace(initial).zeros(initial.shape, np.float64)
            for buffer, replica in zip(buffers, replicas, strict=True):
                weight = replica.scorer.accumulator.sample_count / sample_count
                change += (_transfer_array(buffer, initial) - initial) * weight
            self._group.all_reduce(change)
            buffers[0][...] = initial + change
