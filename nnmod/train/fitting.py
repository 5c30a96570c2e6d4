"""The training loop of MatConvNet's cnn_train."""

import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, Unpack

import numpy as np

from optim.problem import Feval, Loss
from optim.runtime import Array, namespace, on_gpu
from optim.runtime.cuda.driver import device_scope
from optim.tables import Table
from optim.validation import require_non_negative

from ..core.closure import expect_model_and_criterion
from ..core.criterion import Criterion
from ..core.devices import cupy_for
from ..core.metadata import get_metadata
from ..core.module import Module
from ..core.targets import get_validator
from ..data.sources import Source
from ..data.streams import BatchSource
from ..tools.introspection import reset_recurrent_states
from ..trees import ArrayTree
from .diagnostics import compute_layer_diagnostics, record_profile
from .frozen_layers import find_frozen_prefix
from .metrics import ErrorMetric, MetricAccumulator, read_losses
from .options import FitOptions, Options, read_options
from .passes import (
    DataPass,
    PhaseData,
    check_repeatable,
    check_stream_options,
    get_length,
    open_pass,
    open_source,
    read_probe_batches,
)
from .prediction import is_array_like
from .process_groups import ProcessGroup, get_process_group
from .replicas import GradientReducer, MicroBatch, ReplicaSet
from .reports import Reporter
from .resuming import TrainingState
from .seeding import draw_seed, offset_augmentation_seeds, preserve_generators, seed_generators
from .snapshots import Snapshot, get_buffers, preserve_modes
from .solvers import Solver
from .statistics import (
    EpochRecord,
    FitResult,
    Statistics,
    check_monitor,
    create_statistics,
    rank_epochs,
    should_stop_early,
)

_GPU_LOSS_CHECK_INTERVAL = 50  # in steps; reading a loss synchronizes with the GPU
_TRAINING_STREAM = 0
_VALIDATION_STREAM = 1


def fit(
    model: Module,
    criterion: Criterion,
    train: Source | BatchSource | None,
    val: Source | BatchSource | None = None,
    **options: Unpack[FitOptions],
) -> Statistics:
    """Train `model` in place, by default with cnn_train's rule, and return the statistics.

        g = mean gradient of the batch + weightDecay * d * w
        m = momentum * m - g
        w = w + learningRate * r * m

    r and d are the layer's multipliers. `train` and `val` are anything that `data.asDataset`
    takes, or iterables of batches; without `train`, the model is only evaluated. docs/training.md
    lists the options.

    The result's "train" and "val" have a dict for each epoch, with the mean loss as "objective".
    A non-finite loss raises FloatingPointError, and restores the model to the last complete epoch.
    That error and Ctrl-C's KeyboardInterrupt have the statistics so far as their `stats`.

        stats = fit(model, criterion, (inputs, labels), numEpochs=10, learningRate=0.01)
    """
    settings = read_options(options)
    group = get_process_group(settings.comm)
    solver = Solver(settings)
    expect_model_and_criterion("fit", model, criterion)
    datasets = _open_datasets(train, val)
    check_stream_options(datasets, options)
    settings = _limit_sub_batches(settings, model)
    with _move_to_gpu(model, criterion, settings, group):
        run = _Run(model, criterion, datasets, settings, group, solver)
        try:
            run.train_model() if "train" in datasets else run.evaluate_model()
        except (KeyboardInterrupt, FloatingPointError) as error:
            run.handle_interruption(error)
            raise
    if settings.conserveMemory and "train" in datasets:
        model.clearState()
    return FitResult(run.state.stats)


def _open_datasets(
    train: Source | BatchSource | None, val: Source | BatchSource | None
) -> dict[str, PhaseData]:
    """The datasets by phase."""
    if is_array_like(train) and is_array_like(val):
        raise TypeError("fit takes a dataset's inputs and targets as one pair: (inputs, targets)")
    sources = {"train": train, "val": val}
    datasets = {
        phase: open_source(source) for phase, source in sources.items() if source is not None
    }
    if not datasets:
        raise ValueError("fit needs train, val or both, but both are None")
    for phase, dataset in datasets.items():
        if get_length(dataset) == 0:
            raise ValueError(f"fit: the {phase} set has no samples; to omit it, pass None")
    return datasets


def _limit_sub_batches(options: Options, model: Module) -> Options:
    """`options` without sub-batches if they would pass one sequence's state to another."""
    modules = model.listModules() if options.numSubBatches > 1 else ()
    if not any(getattr(module, "rememberStates", False) for module in modules):
        return options
    warnings.warn(
        f"fit: using numSubBatches=1 instead of {options.numSubBatches}, because a layer with "
        "rememberStates holds the state of one batch; to save memory, lower batchSize",
        stacklevel=3,
    )
    return dataclasses.replace(options, numSubBatches=1)


@contextlib.contextmanager
def _move_to_gpu(
    model: Module, criterion: Criterion, options: Options, group: ProcessGroup
) -> Iterator[None]:
    """Move both to this rank's GPU, if `gpus` names any, and back on exit."""
    model_device = get_metadata(model).device
    device = options.gpus[group.local_rank % len(options.gpus)] if options.gpus else model_device
    if device is None or device == model_device:
        with device_scope(device):
            yield
        return
    criterion_device = criterion._device
    cupy_for(device)  # raises if the device does not exist
    with device_scope(device):
        try:
            model.cuda(device)
            criterion.cuda(device)
            yield
        finally:
            model.cpu() if model_device is None else model.cuda(model_device)
            criterion.cpu() if criterion_device is None else criterion.cuda(criterion_device)


class _Run:
    """One call of `fit`. Epochs count from 1, so that epoch N ends in net-epoch-N.h5."""

    def __init__(
        self,
        model: Module,
        criterion: Criterion,
        datasets: dict[str, PhaseData],
        options: Options,
        group: ProcessGroup,
        solver: Solver,
    ) -> None:
        self.model = model
        self.criterion = criterion
        self.datasets = datasets
        self.options = options
        self.group = group
        self.solver = solver
        self.error_metric = ErrorMetric(options, model, criterion)
        is_training = "train" in datasets
        # A resumed run draws one too, so that it leaves the caller's generator in the same state.
        default_seed = draw_seed() if is_training and options.randomSeed is None else None
        self.state = TrainingState(model, solver, options, group, default_seed)
        self.reporter = Reporter(options, group.rank == 0, is_training)
        self.snapshot: Snapshot | None = None  # as of the last complete epoch

    def evaluate_model(self) -> None:
        state = self.state
        self._check_ranks_agree()
        state.resume(self.datasets)
        if state.directory and self.options.resume and not state.epoch_count:
            warnings.warn(f"fit: there is no checkpoint in {state.directory.path}", stacklevel=3)
        epoch = state.epoch_count
        state.apply_final_weights()
        if state.best_snapshot is not None:
            epoch = self.group.broadcast(state.find_best_saved_epoch() if state.directory else 0)
        stats = create_statistics()
        with self._profile_epoch(stats):
            stats["val"].append(self._validate_epoch(epoch))
        state.stats = stats | {"stopReason": "evaluated"}

    def train_model(self) -> None:
        state = self.state
        with preserve_modes(self.model), preserve_generators(), contextlib.ExitStack() as stack:
            self._check_ranks_agree()
            if self.options.conserveMemory:
                self.model.clearState()  # free what earlier calls cached
            sample_inputs = self._probe_datasets()
            if state.directory:
                stack.enter_context(state.directory.hold_lock())
                state.directory.prepare_run(self.model, self.options.resume)
            state.resume(self.datasets)
            remaining_epochs = self.options.numEpochs - state.epoch_count
            check_repeatable(self.datasets, self.options, remaining_epochs)
            self._take_snapshot()
            self.reporter.report_start(self.model, sample_inputs, state.epoch_count)
            while (stop_reason := self._get_stop_reason()) is None:
                self._run_epoch(state.epoch_count + 1, sample_inputs)
            state.stats["stopReason"] = stop_reason
            state.prune_checkpoints()
            self.reporter.report_end(state.stats)
            state.apply_final_weights()

    def handle_interruption(self, error: KeyboardInterrupt | FloatingPointError) -> None:
        """Roll back a diverged model, and attach the statistics and notes to `error`."""
        state = self.state
        has_diverged = isinstance(error, FloatingPointError)
        state.stats["stopReason"] = "non-finite loss" if has_diverged else "interrupted"
        if has_diverged and self.snapshot is not None:
            self.snapshot.restore(self.model)
            error.add_note(f"The model was restored to its state after epoch {state.epoch_count}.")
        if state.directory and (epochs := state.directory.list_epochs()):
            path = state.directory.get_checkpoint_path(epochs[-1])
            error.add_note(f"The last checkpoint is {path}.")
        vars(error)["stats"] = state.stats

    # Before the first epoch

    def _probe_datasets(self) -> ArrayTree:
        """Evaluate a few samples of each dataset, so that a mismatch is reported before training.

        Returns some inputs of the training set.
        """
        for phase, dataset in reversed(self.datasets.items()):
            replica_set = self._create_replicas()
            with replica_set.open_validator() as validate_batch:
                for batch in read_probe_batches(dataset, self.options.batchSize):
                    try:
                        validate_batch([batch])
                        metrics = replica_set.merge_metrics().compute_metrics()
                    except Exception as error:
                        error.add_note(f"fit was checking a few samples of the {phase} set.")
                        raise
        check_monitor(self.options.monitor, metrics)
        return batch[0]

    def _check_ranks_agree(self) -> None:
        lengths = list(map(get_length, self.datasets.values()))
        numeric_options = {
            name: value
            for name, value in vars(self.options).items()
            if isinstance(value, int | float | list) and name != "verbose"
        }
        description = repr((self.state.structure, lengths, self.solver.name, numeric_options))
        if len(set(self.group.all_gather(description))) > 1:
            raise ValueError(
                "fit: the ranks differ in their model, data or options. Give each the complete "
                "dataset, which fit splits; for separate runs, pass comm=MPI.COMM_SELF"
            )

    # An epoch

    def _get_stop_reason(self) -> str | None:
        if self.state.stopping_callback:
            return self.state.stopping_callback
        if should_stop_early(self.state.stats, self.options):
            return "patience"
        return "numEpochs" if self.state.epoch_count >= self.options.numEpochs else None

    def _run_epoch(self, epoch: int, sample_inputs: ArrayTree) -> None:
        options = self.options
        stats = self.state.stats
        with self._profile_epoch(stats):
            record, losses = self._train_epoch(epoch)
            self.model.evaluate()  # the mode that postEpochFn and the checkpoint get
            reset_recurrent_states(self.model)
            validation = []
            if "val" in self.datasets:
                with self.state.use_average():
                    validation.append(self._validate_epoch(epoch))
        if validation and not math.isfinite(validation[0]["objective"]):
            self._raise_divergence_error(f"the validation loss of epoch {epoch}")
        if options.plotDiagnostics:
            assert self.snapshot is not None
            rows = compute_layer_diagnostics(self.model, self.snapshot.parameters, sample_inputs)
            stats.setdefault("diagnostics", []).append(rows)
            reset_recurrent_states(self.model)
        self._take_snapshot()
        stats["train"].append(record)
        stats["val"] += validation
        stats["batchLoss"] = np.concatenate([stats["batchLoss"], losses])
        stats["bestEpoch"] = rank_epochs(stats, options)[0]
        if options.postEpochFn is not None:
            self._run_callback(
                "postEpochFn", epoch, {"learningRate": self.solver.get_rate(epoch)}, {}
            )
            self._take_snapshot()
        if options.restoreBest and stats["bestEpoch"] == epoch:
            with self.state.use_average():
                is_averaged = self.state.average is not None
                self.state.best_snapshot = Snapshot(self.model) if is_averaged else self.snapshot
        self.solver.end_epoch()
        self.state.save_checkpoint()
        self.reporter.report_epoch(stats)

    def _train_epoch(self, epoch: int) -> tuple[EpochRecord, list[float]]:
        """Take one epoch's steps. Returns its record and the loss of each step."""
        options = self.options
        model = self.model
        solver = self.solver
        dataset = self.datasets["train"]
        seed = self.state.seed
        assert seed is not None
        seed_generators(seed, epoch, self.group.rank, _TRAINING_STREAM)
        parameters = model.getParameters()[0]
        skipped_layer_count, rates = find_frozen_prefix(model, options.backPropDepth)
        length = get_length(dataset) or math.inf
        is_full_batch = length <= min(options.batchSize, options.epochSize or math.inf)
        solver.begin_epoch(parameters, rates, is_full_batch)
        initial_rate = solver.get_rate(epoch)
        model.training()
        reset_recurrent_states(model)
        replica_set = self._create_replicas()
        reducer = GradientReducer(replica_set, skipped_layer_count, options.conserveMemory)
        losses: list[Loss] = []

        def train_batch(micro_batches: Sequence[MicroBatch], batch_size: int) -> None:
            step = len(losses)

            def feval(x: Array) -> tuple[Loss, Array]:
                if x is not parameters:
                    parameters[...] = x
                is_first_call = len(losses) == step
                loss, gradient = reducer.compute_gradient(micro_batches, batch_size, is_first_call)
                if is_first_call:
                    losses.append(loss)
                    should_check = not on_gpu(loss) or step % _GPU_LOSS_CHECK_INTERVAL == 0
                    if should_check and not math.isfinite(loss):
                        where = f"batch {step + 1} of epoch {epoch}"
                        self._raise_divergence_error(f"the loss of {where}")
                return loss, gradient

            objective: Feval = feval
            if solver.uses_curvature:
                objective = reducer.add_curvature(feval, micro_batches, batch_size)
            rate = solver.take_step(objective, parameters, epoch)
            if self.state.average is not None:
                self.state.average.update()
            if options.postStepFn is not None:
                params = {"step": solver.step_count - 1, "learningRate": rate}
                self._run_callback("postStepFn", epoch, params, {"loss": losses[step]})

        with offset_augmentation_seeds(dataset, self.state.augmentation_offset):
            data_pass = open_pass(dataset, replica_set, options, epoch, seed)
            record = self._run_pass("train", epoch, data_pass, replica_set, train_batch, losses)
        reducer.average_buffers(int(record["num"]))
        self.state.synchronize_average()
        arrays = parameters, *get_buffers(model)
        are_finite = all(namespace(array).isfinite(array).all() for array in arrays)
        if not (are_finite and math.isfinite(record["objective"])):
            self._raise_divergence_error(f"a loss, weight or running statistic of epoch {epoch}")
        if solver.has_rate:
            record["learningRate"] = initial_rate
        return record, read_losses(losses)

    def _validate_epoch(self, epoch: int) -> EpochRecord:
        with contextlib.ExitStack() as stack:
            # Without a seed the global generators are left alone, as other threads may use them.
            if self.state.seed is not None:
                if "train" not in self.datasets:
                    stack.enter_context(preserve_generators())
                seed_generators(self.state.seed, epoch, self.group.rank, _VALIDATION_STREAM)
            replica_set = self._create_replicas()
            validate_batch = stack.enter_context(replica_set.open_validator())
            data_pass = open_pass(self.datasets["val"], replica_set, self.options, epoch)
            return self._run_pass(
                "val", epoch, data_pass, replica_set, lambda batches, _: validate_batch(batches), []
            )

    def _run_pass(
        self,
        phase: str,
        epoch: int,
        data_pass: DataPass,
        replica_set: ReplicaSet,
        process_batch: Callable[[Sequence[MicroBatch], int], None],
        losses: Sequence[Loss],
    ) -> EpochRecord:
        """Call `process_batch` with this rank's micro-batches of each batch, and the batch size."""
        start_time = time.perf_counter()
        steps, sample_count = data_pass
        with contextlib.closing(steps), self.reporter.open_bar(phase, epoch, sample_count) as bar:
            for micro_batches, batch_size in steps:
                process_batch(micro_batches, batch_size)
                if bar.advance(batch_size):
                    bar.show_metrics(replica_set.merge_metrics(flush=False).compute_metrics())
                    self.reporter.report_batches(self.state.stats, losses)
                if phase == "train" and self.state.stopping_callback:
                    break
            total = MetricAccumulator.merge(self.group.all_gather(replica_set.merge_metrics()))
            metrics = total.compute_metrics()
            bar.show_metrics(metrics)
        seconds = time.perf_counter() - start_time
        return {"epoch": epoch, **metrics, "num": total.sample_count, "time": seconds}

    def _run_callback(self, name: str, epoch: int, params: Table, state: Table) -> None:
        """Call the option `name`, with further `params` and `state`, and apply its result."""
        solver = self.solver
        params = {**vars(self.options), "epoch": epoch, "randomSeed": self.state.seed, **params}
        state = {"stats": self.state.stats, "solverState": solver.state, **state}
        result = self.group.broadcast(getattr(self.options, name)(self.model, params, state))
        if result is not None:
            rate = require_non_negative(f"fit: the result of {name}", result)
            if rate and not solver.has_rate:
                raise ValueError(
                    f"fit: {name} returned the rate {rate}, but {solver.name} takes none"
                )
            if rate == 0:
                self.state.stopping_callback = self.state.stopping_callback or name
            solver.callback_rate = rate or solver.callback_rate

    def _raise_divergence_error(self, subject: str) -> NoReturn:
        # On a GPU an invalid label or index makes the loss NaN, and has an error of its own.
        device = get_metadata(self.model).device
        replica_devices = self.options.gpus[1:] if self.group.size == 1 else ()
        for index in () if device is None else (device, *replica_devices):
            get_validator(index).raise_pending_error()
        raise FloatingPointError(
            f"fit: {subject} is not finite. Lower the learningRate, and look for NaN in the data "
            "with nnmod.data.inspect"
        )

    def _create_replicas(self) -> ReplicaSet:
        return ReplicaSet(self.model, self.criterion, self.error_metric, self.options, self.group)

    def _take_snapshot(self) -> None:
        self.snapshot = None  # freed first, as it is as large as the weights
        self.snapshot = Snapshot(self.model)

    def _profile_epoch(self, stats: Statistics) -> contextlib.AbstractContextManager[None]:
        if not self.options.profile:
            return contextlib.nullcontext()
        return record_profile(stats.setdefault("profile", []))
