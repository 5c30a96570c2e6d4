"""matDL's interface: a network together with its loss and its training options."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from optim.files import PathLike
from optim.runtime import Array, to_host
from optim.tables import Table, format_suggestion
from optim.validation import require_integer

from ..core.criterion import Criterion
from ..core.module import Module
from ..core.step import get_batch_size
from ..core.targets import reshape_target
from ..data.datasets import TreeLike
from ..data.sources import Source
from ..data.streams import BatchSource, is_batch_source
from ..formats import load, save
from ..tools.summary import Summary, summary
from ..trees import ArrayTree, is_table
from .checkpoints import CheckpointDirectory, check_writable
from .configs import LayerConfig, build_network, create_criterion
from .fitting import fit
from .options import CommonOptions, FitOptions, read_options
from .prediction import is_array_like, predict
from .process_groups import get_process_group
from .solvers import CUSTOM_SOLVER, Solver, resolve_solver
from .statistics import Statistics

type InputShape = int | Sequence[InputShape]  # of one sample, or a list of such shapes
type Metric = str | Callable[..., float]

_DEFAULTS: Table = {"batchSize": 32, "weightDecay": 0}
_SGD_DEFAULTS: Table = {"learningRate": 0.01}
_EVALUATION_OPTIONS = ("batchSize", "numSubBatches", "prefetch", "gpus", "comm")
_ERROR_OPTIONS = ("errorFunction", "labelWeights")
_ERRORS_BY_ACCURACY = {"accuracy": ("top1err", "binerr", "labelerr"), "top5accuracy": ("top5err",)}
# After a sigmoid, the categorical loss would be lowest with every output at 1.
_FINAL_ACTIVATIONS = {
    "cross_entropy": ("sigmoid", "softmax"),
    "categorical_cross_entropy": ("softmax",),
}
_SAVED_KEYS = {"net", "criterion", "inputShape", "options", "batch_loss", "epoch_loss", "_runs"}


def _compute_residuals(output: Array, target: Array) -> Array:
    return to_host(output) - to_host(reshape_target(target, output.shape))


_MEAN_METRICS = {
    "mse": lambda output, target: np.mean(_compute_residuals(output, target) ** 2),
    "rmse": lambda output, target: np.mean(_compute_residuals(output, target) ** 2),  # its square
    "mae": lambda output, target: np.mean(abs(_compute_residuals(output, target))),
}


class Model:
    """Model(inputShape, configs, **options), or Model(module, criterion, inputShape=None, ...).

    `inputShape` is that of one sample, or a list of such. The last config names the `loss`, and a
    criterion may be such a name too. The options are those of `fit`, and hold for every `train`;
    by default it is SGD at a rate of 0.01, with momentum 0.9, batches of 32 and no weight decay.

        model = Model((4,), [{"type": "dense", "hiddensize": 1, "loss": "mse"}])
        model.train(x, y, 10)
    """

    def __init__(
        self,
        first: Module | InputShape,
        second: Criterion | str | Sequence[LayerConfig],
        /,
        inputShape: InputShape | None = None,
        **options: Unpack[FitOptions],
    ) -> None:
        if not isinstance(first, Module):
            if inputShape is not None or not (isinstance(second, list | tuple) and second):
                raise TypeError(
                    "Model takes an input shape and a list of configs, or a module and a "
                    f"criterion; got {type(first).__name__} and {type(second).__name__}"
                )
            last_config = second[-1]
            if not (isinstance(last_config, Mapping) and "loss" in last_config):
                raise ValueError('Model: the last config must name the loss, as in "loss": "mse"')
            sizes = np.array(first, object).ravel()
            inputShape = shape = tuple(require_integer("Model: an input size", n) for n in sizes)
            first = build_network(shape, second)
            second = _create_final_criterion(last_config)
        if isinstance(second, str):
            second = create_criterion(second)
        if not isinstance(second, Criterion):
            raise TypeError(f"Model: expected a criterion or the name of a loss, got {second!r}")
        self.net: Module = first
        self.criterion: Criterion = second
        self.inputShape = inputShape
        self.options = _drop_unset(options)
        self.batch_loss: list[float] = []
        self.epoch_loss: list[float] = []
        # By expDir: the number of epochs requested from its run so far, and the indices at which
        # its losses begin in epoch_loss and batch_loss.
        self._runs: dict[str, list[int]] = {}
        settings = read_options(options)
        Solver(settings)  # an invalid option raises here, not in `train`
        if (
            settings.verbose
            and inputShape is not None
            and get_process_group(settings.comm).rank == 0
        ):
            print(self)

    def train(
        self,
        x: Source | BatchSource | TreeLike,
        y: TreeLike | None = None,
        numEpochs: int | None = None,
        verbose: int | None = None,
        filename: PathLike | None = None,
        *,
        val: Source | BatchSource | None = None,
        **options: Unpack[CommonOptions],
    ) -> Statistics:
        """Train for `numEpochs` more, by default one; then save to `filename`, if there is one.

        `x` and `y` are arrays or tables, or `x` is a dataset. Returns what `fit` does, and extends
        `batch_loss` and `epoch_loss`.
        """
        overrides = _drop_unset({"numEpochs": numEpochs, "verbose": verbose, **options})
        keywords: Table = _DEFAULTS | {"numEpochs": 1} | self.options | overrides
        train = _combine_data(x, y)
        if is_batch_source(train) and (val is None or is_batch_source(val)):
            keywords["batchSize"] = overrides.get("batchSize")  # the iterables have their own
        if resolve_solver(keywords.get("solver") or "sgd")[0] == "sgd":
            keywords = _SGD_DEFAULTS | keywords
        settings = read_options(keywords)
        group = get_process_group(settings.comm)
        directory = settings.expDir
        run = [0, len(self.epoch_loss), len(self.batch_loss)]
        if (
            directory
            and settings.resume
            and group.broadcast(CheckpointDirectory(directory).list_epochs())
        ):
            run = self._runs.get(str(directory), run)
        completed_epochs, first_epoch, first_batch = run
        keywords["numEpochs"] = completed_epochs + settings.numEpochs  # fit counts resumed epochs
        if settings.randomSeed is not None and not directory:
            # A further call must not repeat the sample order and the dropout masks.
            keywords["randomSeed"] = settings.randomSeed + first_epoch
        if filename:
            if Path(filename).is_dir():
                raise IsADirectoryError(
                    f"Model: filename must name a file, not the directory {filename}"
                )
            check_writable(Path(filename).absolute().parent, self._export_contents())
        stats = fit(self.net, self.criterion, train, val, **keywords)
        self.batch_loss[first_batch:] = stats["batchLoss"].tolist()
        self.epoch_loss[first_epoch:] = [record["objective"] for record in stats["train"]]
        if directory:
            self._runs[str(directory)] = [min(keywords["numEpochs"], len(stats["train"])), *run[1:]]
        if filename and group.rank == 0:
            self.save(filename)
        return stats

    def evaluate(
        self,
        x: Source | BatchSource | TreeLike,
        y: TreeLike | None = None,
        metrics: Metric | Sequence[Metric] | None = None,
    ) -> Any:
        """The mean loss; or with `metrics`, a dict of them and the "loss".

        A metric is "accuracy", "top5accuracy", "mse", "rmse", "mae", or a function of a batch's
        outputs and targets that returns their mean.
        """
        requested = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics or []
        names = [getattr(metric, "__name__", str(metric)) for metric in requested]
        mean_functions = {
            name: metric if callable(metric) else _MEAN_METRICS.get(metric)
            for name, metric in zip(names, requested, strict=True)
        }
        if len({"loss", *names}) <= len(names):
            raise ValueError(f'Model: metrics need distinct names, other than "loss": {names}')
        for name in (
            n for n, mean in mean_functions.items() if mean is None and n not in _ERRORS_BY_ACCURACY
        ):
            hint = format_suggestion(name, [*_ERRORS_BY_ACCURACY, *_MEAN_METRICS])
            raise ValueError(f"unknown metric {name!r}. {hint}")

        def compute_sums(output: ArrayTree, target: ArrayTree) -> dict[str, float]:
            sample_count = get_batch_size(output)
            return {
                f"mean {n}": sample_count * mean(output, target)
                for n, mean in mean_functions.items()
                if mean
            }

        metric_values = {}
        if None in mean_functions.values():
            metric_values = self._compute_metrics(
                x, y, {name: self.options.get(name) for name in _ERROR_OPTIONS}
            )
        if any(mean_functions.values()) or not metric_values:
            metric_values |= self._compute_metrics(x, y, {"errorFunction": compute_sums})
        result = {"loss": metric_values["objective"]}
        for name, mean in mean_functions.items():
            result[name] = (
                metric_values[f"mean {name}"] if mean else 1 - _get_error_rate(name, metric_values)
            )
        if "rmse" in requested:
            result["rmse"] **= 0.5
        return result["loss"] if metrics is None else result

    def _compute_metrics(
        self, x: Source | BatchSource | TreeLike, y: TreeLike | None, options: Table
    ) -> dict[str, float]:
        options |= {name: self.options.get(name) for name in _EVALUATION_OPTIONS}
        return fit(self.net, self.criterion, None, _combine_data(x, y), verbose=0, **options)[
            "val"
        ][0]

    def predict(self, x: Source | BatchSource | TreeLike) -> Any:
        """The outputs for all samples, without dropout."""
        return predict(self.net, x, (_DEFAULTS | self.options)["batchSize"])

    def summary(self) -> Summary:
        """`nn.summary` for a batch of one."""
        if self.inputShape is None:
            raise ValueError("Model: a summary needs Model(module, criterion, inputShape=...)")
        return summary(self.net, _add_batch_axis(self.inputShape))

    def __repr__(self) -> str:
        return f"{self.net if self.inputShape is None else self.summary()}\nLoss: {self.criterion}"

    def save(self, path: PathLike) -> None:
        """Write the network with its weights, the loss, the options and the losses so far."""
        save(path, self._export_contents())

    def _export_contents(self) -> Table:
        options = {k: os.fspath(v) if isinstance(v, Path) else v for k, v in self.options.items()}
        if (name := resolve_solver(options.get("solver") or "sgd")[0]) != CUSTOM_SOLVER:
            options["solver"] = name
        for key in [
            key for key, value in options.items() if _contains_callable(value) or key == "comm"
        ]:
            warnings.warn(f"Model: a file cannot hold {key}; pass it to load again", stacklevel=3)
            del options[key]
        return {
            "_runs": self._runs,
            "batch_loss": np.array(self.batch_loss),
            "criterion": self.criterion,
            "epoch_loss": np.array(self.epoch_loss),
            "inputShape": self.inputShape,
            "net": self.net,
            "options": options,
        }

    @classmethod
    def load(cls, path: PathLike, **options: Unpack[FitOptions]) -> Model:
        """Read a file that `save` wrote, onto the CPU. `options` replace the saved ones.

        `expDir` and `gpus` are dropped, as a file must not choose where a program writes or runs.
        """
        saved = load(path)
        if not (isinstance(saved, dict) and saved.keys() >= _SAVED_KEYS):
            raise ValueError(
                f"{path} was not written by Model.save; "
                "read it with nn.load, and pass the network to Model(module, criterion)"
            )
        machine_options = ("expDir", "keepLast", "keepBest", "gpus")
        keywords = {
            name: value for name, value in saved["options"].items() if name not in machine_options
        }
        model = cls(saved["net"], saved["criterion"], **{**keywords, **options})
        model.inputShape = saved["inputShape"]
        model._runs = saved["_runs"]
        model.batch_loss = saved["batch_loss"].tolist()
        model.epoch_loss = saved["epoch_loss"].tolist()
        return model


def _create_final_criterion(config: Mapping[str, object]) -> Criterion:
    criterion = create_criterion(config["loss"])
    allowed_activations = _FINAL_ACTIVATIONS.get(str(config["loss"]).lower())
    if allowed_activations and str(config.get("act_fun")).lower() not in allowed_activations:
        raise ValueError(
            f"Model: {config['loss']} takes probabilities, so the last config must be a "
            f"{' or '.join(allowed_activations)} activation"
        )
    return criterion


def _drop_unset(options: Mapping[str, object]) -> Table:
    return {name: value for name, value in options.items() if value is not None}


def _combine_data(x: Source | BatchSource | TreeLike, y: TreeLike | None) -> Any:
    return x if y is None and not is_array_like(x) else (x, y)


def _add_batch_axis(shape: InputShape) -> Sequence[InputShape]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    return [_add_batch_axis(entry) for entry in sizes] if any(map(is_table, sizes)) else (1, *sizes)


def _contains_callable(value: object) -> bool:
    return any(map(callable, value.values() if isinstance(value, dict) else [value]))


def _get_error_rate(metric: str, metric_values: dict[str, float]) -> float:
    for label in _ERRORS_BY_ACCURACY[metric]:
        if label in metric_values:
            return metric_values[label]
    raise ValueError(
        f"Model: the loss does not determine how to compute {metric}; pass "
        'errorFunction="multiclass" or "binary" to Model, or a function as the metric'
    )
