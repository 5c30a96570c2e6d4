"""Caffe's training loop, which delegates the update to a method of `optim`."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import optim
from optim.files import PathLike
from optim.runtime import Array, namespace

from ..core.devices import copy_into, cupy_for
from ..core.metadata import get_metadata
from ..core.multipliers import get_parameter_view
from ..kernels.random import manualSeed
from ..tools.multipliers import learningRates, weightDecays
from . import files
from .blobs import collect_unique_blobs
from .log import format_outputs, logger, warn_debug_info_ignored
from .net import Net
from .objective import Objective
from .prototxt import Definition, locate_errors, read_definition
from .schema import Message, get_enum_name
from .scoring import get_output_weights, score_net
from .snapshots import SnapshotPlan, plan_snapshot
from .solver_nets import build_solver_nets
from .updates import count_rate_decays, create_schedule, create_update_rule
from .weights import assign_weights, export_layers

_MIN_FIELD_VALUES = {
    "iter_size": 1,
    "average_loss": 1,
    "display": 0,
    "max_iter": 0,
    "snapshot": 0,
    "test_interval": 0,
    "base_lr": 0,
    "weight_decay": 0,
    "momentum": 0,
}


def get_solver(prototxt: PathLike) -> Solver:
    """The solver that a prototxt defines. Paths in it are relative to the working directory."""
    return Solver(read_definition(prototxt, "Solver"))


class Solver:
    """Trains `net` as Caffe does, and logs to standard error. Create one with `get_solver`."""

    param: Message
    """The parsed prototxt."""

    net: Net
    """The train net."""

    test_nets: list[Net]
    """The test nets, which share the weights of `net`."""

    # Set by `_bind_net`.
    _objective: Objective
    _feval: Callable[[Array], tuple[Any, Array]]
    _parameters: Array
    _config: dict[str, object]

    def __init__(self, definition: Definition, gpu: int | None = None) -> None:
        _validate_ranges(definition)
        self.param = definition.message
        self._definition = definition
        self._rule = create_update_rule(definition)
        self._schedule = create_schedule(definition)
        self._state: dict[str, Any] = {self._rule.counter_key: 0}
        self._requested_actions: set[str] = set()
        self._net_version: object = None
        self._recent_losses: deque[float] = deque(maxlen=self.param.average_loss)
        self._reset_timer(0)
        if self.param.random_seed >= 0:
            manualSeed(self.param.random_seed)
        gpu = _select_gpu(self.param) if gpu is None else gpu
        logger.info("Use CPU." if gpu is None else f"Using GPU {gpu}")
        self.net, self.test_nets = build_solver_nets(definition)
        if gpu is not None:
            for net in [self.net, *self.test_nets]:
                net.cuda(gpu)
        with locate_errors(definition.get_location()):
            self._bind_net()
        if self.param.debug_info:
            warn_debug_info_ignored()
        if self.param.weights:
            self.copy_from(*(path for paths in self.param.weights for path in paths.split(",")))

    @property
    def iter(self) -> int:
        """The number of completed iterations."""
        return self._state[self._rule.counter_key]

    @property
    def learning_rate(self) -> float:
        """The learning rate of the next iteration."""
        return self._schedule(self.iter)

    # Training

    def step(self, iters: int = 1) -> float:
        """Run `iters` iterations, including the tests, displays and snapshots that are due.

        Returns the weighted loss of the last iteration, without the weight decay.
        """
        if iters < 1:
            raise ValueError(f"iters must be at least 1, got {iters}")
        options = self.param
        self._bind_net()
        if options.snapshot and self.iter % options.snapshot + iters >= options.snapshot:
            self._plan_snapshot()  # raises before training if the snapshot cannot be written
        for iteration in range(self.iter, self.iter + iters):
            if self._is_due(options.test_interval) and (iteration or options.test_initialization):
                self._run_tests()
            should_display = self._is_due(options.display)
            loss = self._rule.method(self._feval, self._parameters, self._config, self._state)[1][0]
            self._recent_losses.append(loss)
            if should_display:
                self._log_progress(iteration)
            if self._pop_request("snapshot") or self._is_due(options.snapshot):
                self.snapshot()
            if self._pop_request("stop"):
                break
        return loss

    def solve(self, resume_file: PathLike | None = None) -> None:
        """Run until `max_iter`, then take a snapshot and test. An early stop takes a snapshot."""
        options = self.param
        if resume_file is not None:
            self.restore(resume_file)
        if options.snapshot or options.snapshot_after_train:
            self._plan_snapshot()  # raises before training if the snapshot cannot be written
        logger.info("Solving %s", self.net.name)
        logger.info("Learning Rate Policy: %s", options.lr_policy)
        first_iteration = self.iter
        self._reset_timer(first_iteration)
        if first_iteration < options.max_iter:
            self.step(options.max_iter - first_iteration)
        stopped_early = self.iter < options.max_iter
        has_snapshot = self._is_due(options.snapshot) and self.iter > first_iteration
        if (stopped_early or options.snapshot_after_train) and not has_snapshot:
            self.snapshot()
        if stopped_early:
            logger.info("Optimization stopped early.")
            return
        if self._is_due(options.display):
            self._recent_losses.append(score_net(self.net, 1).loss)
            logger.info("Iteration %d, loss = %g", self.iter, statistics.fmean(self._recent_losses))
        if self._is_due(options.test_interval):
            self._run_tests()
        logger.info("Optimization Done.")

    def request(self, action: str) -> None:
        """Request a "snapshot" or a "stop" after the current iteration. Safe in signal handlers."""
        if action not in ("snapshot", "stop"):
            raise ValueError(f'action must be "snapshot" or "stop", got {action!r}')
        self._requested_actions.add(action)

    def _bind_net(self) -> None:
        """Rebuild what depends on the net if it was frozen, cast or moved since the last call."""
        if self._get_net_version() == self._net_version:
            return
        options = self.param
        self._objective = Objective(self.net, options.iter_size)
        self._parameters = self._objective.model.getParameters()[0]
        rates = learningRates(self.net)
        decays = weightDecays(self.net, 1.0)
        # Per-element vectors in the config replace those of the flat vector, so each multiplier
        # is applied once. Uniform vectors are omitted, which saves a memory pass per iteration.
        self._config = {**self._rule.config, "learningRate": self._schedule}
        if not (rates == 1).all():
            self._config["learningRates"] = rates
        if (decays == 1).all():
            self._config["weightDecay"] = options.weight_decay
        else:
            self._config["weightDecays"] = decays * options.weight_decay
        self._feval = self._objective
        if options.clip_gradients > 0:
            # Caffe clips the sum over iter_size batches, but the objective returns their mean.
            max_norm = options.clip_gradients / options.iter_size
            self._feval = optim.clipped(self._objective, max_norm, learningRates=rates)
        self._net_version = self._get_net_version()

    def _get_net_version(self) -> object:
        return get_metadata(self.net)

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _pop_request(self, action: str) -> bool:
        if action not in self._requested_actions:
            return False
        self._requested_actions.remove(action)
        return True

    def _reset_timer(self, iteration: int) -> None:
        self._timer_start = time.perf_counter()
        self._timer_iteration = iteration

    def _log_progress(self, iteration: int) -> None:
        seconds = max(time.perf_counter() - self._timer_start, 1e-9)
        logger.info(
            "Iteration %d (%g iter/s, %gs/%d iters), loss = %g",
            iteration,
            (iteration - self._timer_iteration) / seconds,
            seconds,
            self.param.display,
            statistics.fmean(self._recent_losses),
        )
        self._reset_timer(iteration)
        lines = format_outputs(self._objective.get_outputs(), get_output_weights(self.net))
        for index, line in enumerate(lines):
            logger.info("    Train net output #%d: %s", index, line)
        logger.info("Iteration %d, lr = %g", iteration, self._schedule(iteration))

    # Testing

    def test(self, index: int = 0) -> dict[str, Any]:
        """The mean of each output of a test net over its next `test_iter` batches.

        A mean is a float, or an array if the output has axes. The train net is not changed.
        """
        if not 0 <= index < len(self.test_nets):
            raise ValueError(
                f"there is no test net {index}; the solver has {len(self.test_nets)}, "
                "one per test_iter"
            )
        net = self.test_nets[index]
        logger.info("Iteration %d, Testing net (#%d)", self.iter, index)
        score = score_net(net, self.param.test_iter[index])
        if self.param.test_compute_loss:
            logger.info("Test loss: %g", score.loss)
        for output_index, line in enumerate(format_outputs(score.outputs, get_output_weights(net))):
            logger.info("    Test net output #%d: %s", output_index, line)
        return score.outputs

    def _run_tests(self) -> None:
        for index in range(len(self.test_nets)):
            self.test(index)

    # Files

    def copy_from(self, *paths: PathLike) -> list[str]:
        """Load weights from one or more files, for fine-tuning.

        Layers that are in none of the files keep their weights. Their names are logged and
        returned.
        """
        source = ", ".join(map(str, paths))
        nets = [self.net, *self.test_nets]
        logger.info("Finetuning from %s", source)
        weights = files.read_weights(*paths)
        layer_names = {name for net in nets for name in net.params}
        with locate_errors(source):
            if layer_names.isdisjoint(weights):
                raise ValueError(f"none of its layers, {list(weights)}, is in this net")
            missing = dict.fromkeys(
                name for net in nets for name in assign_weights(net, weights, partial=True)
            )
        for name in weights:
            if name not in layer_names:
                logger.info("Ignoring source layer %s", name)
        for name in missing:
            logger.warning("Layer %s is not in %s, so it keeps its initial weights", name, source)
        return list(missing)

    def snapshot(self) -> tuple[str, str]:
        """Write the weights and the solver's state as Caffe does. Returns the two paths.

        A snapshot that exceeds the 2 GB limit of the binary format is written as HDF5.
        """
        plan = self._plan_snapshot()
        logger.info("Snapshotting to %s file %s", plan.format_name, plan.weights_path)
        self.net.save(plan.weights_path, self.param.snapshot_diff)
        logger.info("Snapshotting solver state to %s file %s", plan.format_name, plan.state_path)
        current_step = count_rate_decays(self.param, self.iter - 1)
        state = files.SolverState(self.iter, plan.weights_path, self._get_history(), current_step)
        files.write_state(plan.state_path, state)
        return plan.weights_path, plan.state_path

    def restore(self, path: PathLike) -> None:
        """Resume from a `.solverstate` and its weights. As in Caffe, it has no data position."""
        logger.info("Resuming from %s", path)
        state = files.read_state(path)
        self._bind_net()
        vectors = {key: self._create_zero_vector() for key in self._rule.history_keys}
        views = self._split_by_blob(vectors.values())
        with locate_errors(path):
            if len(views) != len(state.history):
                raise ValueError(
                    f"it has {len(state.history)} history blobs, but this solver needs "
                    f"{len(views)}; it belongs to another net or type of solver"
                )
            for view, values in zip(views, state.history, strict=True):
                copy_into(view, files.reshape_stored_blob(values, view.shape))
            if state.learned_net:
                # Both files may have been moved, and the recorded path reused for other weights.
                sibling = Path(path).with_name(Path(state.learned_net).name)
                self.net.copy_from(sibling if sibling.is_file() else state.learned_net)
        self._state = {**vectors, self._rule.counter_key: state.iter}
        self._reset_timer(state.iter)
        self._recent_losses.clear()

    def _plan_snapshot(self) -> SnapshotPlan:
        self._bind_net()
        layers = export_layers(self.net, self.param.snapshot_diff)
        # Only the shapes of the history matter, and they equal those of the parameters.
        history = self._split_by_blob([self._parameters] * len(self._rule.history_keys))
        return plan_snapshot(self._definition, self.iter, self.net.name, layers, history)

    def _get_history(self) -> list[Array]:
        return self._split_by_blob(
            self._state[key] if key in self._state else self._create_zero_vector()
            for key in self._rule.history_keys
        )

    def _create_zero_vector(self) -> Array:
        return namespace(self._parameters).zeros_like(self._parameters)

    def _split_by_blob(self, vectors: Iterable[Array]) -> list[Array]:
        """One view per vector and blob, in the order of a .solverstate. Statistics get zeros."""
        blobs = collect_unique_blobs(self.net).values()
        return [
            blob.to_caffe_layout(get_parameter_view(vector, blob.array, self._parameters))
            if blob.is_learnable
            else np.zeros(blob.shape, np.float32)
            for vector in vectors
            for blob in blobs
        ]


def _validate_ranges(definition: Definition) -> None:
    for field, minimum in _MIN_FIELD_VALUES.items():
        value = getattr(definition.message, field)
        if not value >= minimum:  # also rejects NaN
            raise ValueError(
                f"{definition.get_location(field)}: {field} must be at least {minimum}, "
                f"got {value:g}"
            )


def _select_gpu(options: Message) -> int | None:
    """The `device_id` if `solver_mode: GPU` is set explicitly and that device is available."""
    if not options.HasField("solver_mode") or get_enum_name(options, "solver_mode") == "CPU":
        return None
    try:
        cupy_for(options.device_id)
    except (ImportError, RuntimeError) as error:
        logger.warning("solver_mode is GPU, but none is available, so the CPU runs it: %s", error)
        return None
    return options.device_id
