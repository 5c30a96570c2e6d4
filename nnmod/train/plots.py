"""The plots of a run."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from optim.plotting import PLAIN_TEXT, escape_control_characters
from optim.tables import Table

from .statistics import PHASES, Statistics, get_metric_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANEL_INCHES = 3.6, 3.0
_MAX_COLUMNS = 4
_MAX_POINTS = 2000
_DIAGNOSTIC_TITLES = {
    "value": "values",
    "gradient": "last gradient",
    "change": "change over the epoch",
    "output": "layer's output",
}


def draw_curves(figure: Figure, stats: Statistics, recent_losses: Sequence[float] = ()) -> Figure:
    """A panel for each metric, training against validation, and one for the batches' losses."""
    names = get_metric_names(stats)
    column_count = min(len(names) + 1, _MAX_COLUMNS)
    rows = math.ceil((len(names) + 1) / column_count)
    figure.clear()
    figure.set_size_inches(_PANEL_INCHES[0] * column_count, _PANEL_INCHES[1] * rows)
    panels = [figure.add_subplot(rows, column_count, index + 1) for index in range(len(names) + 1)]
    for name, axes in zip(names, panels, strict=False):
        for phase in PHASES:
            points = [(record["epoch"], record[name]) for record in stats[phase] if name in record]
            if points:
                style = "o-" if len(points) <= 40 else "-"
                axes.plot(*np.transpose(points), style, label=phase, ms=3)
        _label_axes(axes, name, "epoch")
        axes.legend()
    losses = np.concatenate([stats["batchLoss"], recent_losses])
    starts = np.arange(0, len(losses), max(1, len(losses) // _MAX_POINTS))
    if len(losses):
        means = np.add.reduceat(losses, starts) / np.diff(starts, append=len(losses))
        panels[-1].plot(starts + 1, means, linewidth=0.7)
    _label_axes(panels[-1], "loss of each batch", "step")
    return figure


def _label_axes(axes: Axes, title: str, x_label: str) -> None:
    axes.set_title(escape_control_characters(title), **PLAIN_TEXT)
    axes.set_xlabel(x_label)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)
    axes.grid(alpha=0.3)


def draw_diagnostics(figure: Figure, rows: list[Table], epoch: int) -> Figure:
    """Logarithmic bar charts of the result of `compute_layer_diagnostics`."""
    figure.clear()
    figure.set_size_inches(12, 1.4 + 0.25 * len(rows))
    panels = figure.subplots(1, len(_DIAGNOSTIC_TITLES), sharey=True)
    for (key, title), axes in zip(_DIAGNOSTIC_TITLES.items(), panels, strict=True):
        values = np.array([row[key] for row in rows])
        positive_values = values[np.isfinite(values) & (values > 0)]
        exponents = np.log10(positive_values) if positive_values.size else np.zeros(1)
        axes.set_xscale("log")
        axes.set_xlim(10 ** np.floor(exponents.min() - 0.1), 10 ** np.ceil(exponents.max() + 0.01))
        axes.barh(np.arange(len(rows)), values)
        axes.set_title(title)
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.grid(axis="x", alpha=0.3)
    panels[0].set_yticks(
        range(len(rows)), [escape_control_characters(row["name"]) for row in rows], **PLAIN_TEXT
    )
    panels[0].invert_yaxis()
    figure.suptitle(f"Root mean squares after epoch {epoch}")
    return figure
