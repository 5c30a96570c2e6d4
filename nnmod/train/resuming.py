"""Saving the state of a run, and resuming from it.

The sample order and all noise follow from the seed and the epoch, so only the seed is stored.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from optim.runtime import on_gpu, to_host

from ..core.component import Component
from ..core.module import Module
from ..data import BatchStream
from ..formats import save
from ..formats.native.schema import collect_schemas, map_fields_to_attributes
from .averaging import ExponentialMovingAverage
from .checkpoints import RESTART_ADVICE, Checkpoint, CheckpointDirectory, RunState
from .fingerprints import Fingerprint, compute_fingerprint, describe_difference
from .options import Options
from .passes import PhaseData
from .process_groups import ProcessGroup
from .snapshots import AttributeKey, Snapshot, describe_structure, format_plain_attributes
from .solvers import Solver
from .statistics import create_statistics, rank_epochs

_LEGACY_SEED = 0  # the default randomSeed of runs whose checkpoints store no seed


def _get_attribute_names(component: Component) -> dict[str, str]:
    """The attribute name of each serialized field."""
    return map_fields_to_attributes(collect_schemas(type(component)))


def _get_field_name(component: Component, attribute: str) -> str:
    fields = {name: field for field, name in _get_attribute_names(component).items()}
    return fields.get(attribute, attribute)


class TrainingState:
    """Everything that the next epoch depends on. Only rank 0 has a `directory`.

    `default_seed` applies if there is neither a `randomSeed` nor a checkpoint.
    """

    def __init__(
        self,
        model: Module,
        solver: Solver,
        options: Options,
        group: ProcessGroup,
        default_seed: int | None,
    ) -> None:
        self._model = model
        self._solver = solver
        self._options = options
        self._group = group
        self.directory = None
        if options.expDir and group.rank == 0:
            self.directory = CheckpointDirectory(options.expDir)
        self.structure = describe_structure(model)
        self.stats = create_statistics()
        self.seed = default_seed if options.randomSeed is None else options.randomSeed
        self.augmentation_offset = (default_seed or 0) if options.randomSeed is None else 0
        self.stopping_callback: str | None = None  # the name of the option that returned 0
        self.average: ExponentialMovingAverage | None = None
        self.best_snapshot: Snapshot | None = None
        self._fingerprints: dict[str, Fingerprint] = {}  # by phase
        self._initial_attributes = format_plain_attributes(model)
        self._changed_attributes: set[AttributeKey] = set()  # those that the run itself has set

    @property
    def epoch_count(self) -> int:
        """The number of completed epochs."""
        return len(self.stats["train"])

    def resume(self, datasets: Mapping[str, PhaseData]) -> None:
        """Load the latest checkpoint, if there is one, and give all ranks the state of rank 0."""
        directory = self.directory
        is_training = "train" in datasets
        if directory and is_training:
            self._fingerprints = {
                phase: compute_fingerprint(data)
                for phase, data in datasets.items()
                if not isinstance(data, BatchStream)
            }
        checkpoint = None
        if directory and self._options.resume:
            checkpoint = directory.read_latest(self.structure)
            if checkpoint is not None:
                if is_training:
                    self._check_solver(checkpoint)
                    self._check_datasets(checkpoint)
                self._restore_state(Snapshot(checkpoint["net"]), checkpoint)
                if self._options.restoreBest:
                    best = directory.read_checkpoint(self.find_best_saved_epoch(), self.structure)
                    self.best_snapshot = Snapshot(self._get_validated_net(best))
        if self._group.size > 1:
            local_state = Snapshot(self._model), self._export_state(), self.best_snapshot
            snapshot, run_state, self.best_snapshot = self._group.broadcast(local_state)
            self._restore_state(snapshot, run_state)
        self._start_average(checkpoint)

    def _get_validated_net(self, checkpoint: Checkpoint) -> Module:
        net = checkpoint["net"]
        return net if self._options.emaDecay is None else checkpoint.get("averagedNet", net)

    def _start_average(self, checkpoint: Checkpoint | None) -> None:
        if (decay := self._options.emaDecay) is None:
            return
        self.average = ExponentialMovingAverage(self._model, decay)
        if checkpoint is not None and "averagedNet" in checkpoint:
            saved = ExponentialMovingAverage(checkpoint["averagedNet"])
            saved.updateCount = checkpoint["run"]["averagedSteps"]
            self.average.loadStateDict(saved.stateDict())
        self.synchronize_average()

    def synchronize_average(self) -> None:
        """Give all ranks the average of rank 0, as their running statistics differ in an epoch."""
        if self.average is not None and self._group.size > 1:
            self.average.loadStateDict(self._group.broadcast(self.average.stateDict()))

    def use_average(self) -> AbstractContextManager[object]:
        """A block in which the model holds the values that are validated."""
        return nullcontext() if self.average is None else self.average.useAverage()

    def apply_final_weights(self) -> None:
        """Leave the best epoch or the average in the model, if the options ask for either."""
        if self.best_snapshot is not None:
            self.best_snapshot.restore(self._model)
        elif self.average is not None:
            self.average.copyToModel()

    def _check_solver(self, checkpoint: Checkpoint) -> None:
        saved_solver = checkpoint["run"]["solver"]
        if checkpoint["state"] and saved_solver != self._solver.name:
            raise ValueError(
                f"fit: the run in {self._options.expDir} used {saved_solver}, so "
                f"{self._solver.name} cannot resume it. Load its net, and choose another expDir"
            )

    def _check_datasets(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint["run"].get("datasets") or self._infer_fingerprints(checkpoint)
        for phase, current in self._fingerprints.items():
            if phase in saved and (difference := describe_difference(saved[phase], current)):
                raise ValueError(
                    f"fit: the run in {self._options.expDir} used another data set: this {phase} "
                    f"set {difference}. To train its weights on other data, pass the net that "
                    f"nn.load reads from a checkpoint. {RESTART_ADVICE}"
                )
        self._fingerprints = saved | self._fingerprints

    def _infer_fingerprints(self, checkpoint: Checkpoint) -> dict[str, Fingerprint]:
        """The lengths that the statistics imply, for a checkpoint that stores no fingerprints."""
        phases = ("train", "val") if self._options.epochSize is None else ("val",)
        return {
            phase: Fingerprint(length=records[-1]["num"], checksums=None)
            for phase in phases
            if (records := checkpoint["stats"][phase])
        }

    def save_checkpoint(self) -> None:
        if self.directory:
            path = self.directory.get_checkpoint_path(self.epoch_count)
            contents = {"net": self._model, **self._export_state()}
            if self.average is not None:
                with self.average.useAverage():
                    contents["averagedNet"] = self._model.clone()
            save(path, contents)
            self.prune_checkpoints()

    def prune_checkpoints(self) -> None:
        options = self._options
        if self.directory and (options.keepLast is not None or options.keepBest is not None):
            best_count = max(options.keepBest or 0, options.restoreBest)
            best_epochs = rank_epochs(self.stats, options)[:best_count]
            last_prunable = self.epoch_count - (options.keepLast or 1)
            for epoch in self.directory.list_epochs():
                if epoch <= last_prunable and epoch not in best_epochs:
                    self.directory.get_checkpoint_path(epoch).unlink()

    def find_best_saved_epoch(self) -> int:
        """The best of the epochs that still have a checkpoint."""
        assert self.directory is not None
        saved_epochs = self.directory.list_epochs()
        ranked_epochs = rank_epochs(self.stats, self._options)
        return next(epoch for epoch in ranked_epochs if epoch in saved_epochs)

    def _describe_rates(self) -> object:
        rates = self._options.learningRate
        return "a schedule" if callable(rates) else rates

    def _export_state(self) -> RunState:
        changes = format_plain_attributes(self._model).items() - self._initial_attributes.items()
        self._changed_attributes |= {key for key, _ in changes}
        components = self._model._collect_descendants()
        solver = self._solver
        # These keys are the file format. Files of the first release lack those from "seed" on.
        run = {
            "structures": [self.structure, describe_structure(self._model)],
            "changes": [
                (
                    index,
                    _get_field_name(components[index], name),
                    getattr(components[index], name, None),
                )
                for index, name in sorted(self._changed_attributes)
            ],
            "solver": solver.name,
            "steps": solver.step_count,
            "rates": self._describe_rates(),
            "chosenRate": solver.callback_rate,
            "numEpochs": self._options.numEpochs,
            "stopped": self.stopping_callback is not None,
            "seed": self.seed,
            "augmentationOffset": self.augmentation_offset,
            "datasets": self._fingerprints,
            "stoppedBy": self.stopping_callback,
            "averagedSteps": 0 if self.average is None else self.average.updateCount,
        }
        solver_state = {
            key: to_host(value) if on_gpu(value) else value for key, value in solver.state.items()
        }
        return {"state": solver_state, "stats": self.stats, "run": run}

    def _restore_state(self, snapshot: Snapshot, run_state: RunState) -> None:
        snapshot.restore(self._model)
        components = self._model._collect_descendants()
        run = run_state["run"]
        for index, field, value in run["changes"]:
            name = _get_attribute_names(components[index]).get(field, field)
            setattr(components[index], name, value)
            self._changed_attributes.add((index, name))
        self.stats = run_state["stats"]
        self._solver.state = run_state["state"]
        self._solver.step_count = run["steps"]
        saved_seed = run.get("seed", _LEGACY_SEED)
        if self._options.randomSeed in (None, saved_seed):
            self.seed = saved_seed
            self.augmentation_offset = run.get("augmentationOffset", 0)
        # A result of a callback applies until the caller changes the option that it overrides.
        is_stopped = run["stopped"] and run["numEpochs"] == self._options.numEpochs
        self.stopping_callback = run.get("stoppedBy", "postEpochFn") if is_stopped else None
        has_same_rates = run["rates"] == self._describe_rates()
        self._solver.callback_rate = run["chosenRate"] if has_same_rates else None
