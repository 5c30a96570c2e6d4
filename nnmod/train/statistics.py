"""The statistics of a run, and the best epoch and early stopping that follow from them."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from optim.tables import format_suggestion

from .options import Options

type Statistics = dict[str, Any]
type EpochRecord = dict[str, float]

PHASES = ("train", "val")
METADATA_KEYS = ("epoch", "num", "time", "learningRate")  # in a record, besides its metrics


class FitResult(dict[str, Any]):
    """The statistics as `fit` returns them: a dict with a one-line repr."""

    def __repr__(self) -> str:
        keys = ", ".join(map(str, self))
        return f"<statistics of {len(self.get('train', ()))} epochs, with the keys {keys}>"


def create_statistics() -> Statistics:
    return {"train": [], "val": [], "batchLoss": np.zeros(0), "bestEpoch": None, "stopReason": None}


def get_metric_names(stats: Statistics) -> list[str]:
    """The objective and the errors, in order."""
    names = dict.fromkeys(name for phase in PHASES for record in stats[phase] for name in record)
    return [name for name in names if name not in METADATA_KEYS]


def check_monitor(monitor: str, metric_names: Collection[str]) -> None:
    if monitor not in metric_names:
        hint = format_suggestion(monitor, metric_names)
        raise ValueError(f"fit: there is no metric {monitor!r} to monitor. {hint}")


def _get_monitored_values(stats: Statistics, options: Options) -> dict[int, float]:
    """The metric by epoch: of validation or, if the last epoch had none, of training.

    Lower is better, so a metric to maximize is negated.
    """
    is_validated = stats["val"] and stats["val"][-1]["epoch"] == len(stats["train"])
    records = stats["val" if is_validated else "train"]
    sign = -1 if options.maximize else 1
    values = {record["epoch"]: sign * record.get(options.monitor, math.nan) for record in records}
    return {epoch: math.inf if math.isnan(value) else value for epoch, value in values.items()}


def rank_epochs(stats: Statistics, options: Options) -> list[int]:
    """The epochs from best to worst. Ties keep their order."""
    values = _get_monitored_values(stats, options)
    return sorted(values, key=values.__getitem__)


def should_stop_early(stats: Statistics, options: Options) -> bool:
    best = math.inf
    epochs_since_best = 0
    for value in _get_monitored_values(stats, options).values():
        epochs_since_best += 1
        if value < best - options.minDelta:
            best = value
            epochs_since_best = 0
    return options.patience is not None and epochs_since_best >= options.patience
