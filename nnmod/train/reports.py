"""The output of a run other than checkpoints: progress bars, the CSV file and plots."""

import csv
import importlib.util
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from optim.extras import require
from optim.files import atomic_write
from optim.logger import escape_cell
from optim.plotting import create_figure, escape_control_characters, render_png, save_figure
from optim.problem import Loss

from ..core.module import Module
from ..tools.summary import summary
from ..trees import ArrayTree, map_arrays
from .checkpoints import CURVES_FILE, DIAGNOSTICS_FILE, STATISTICS_FILE
from .options import Options
from .plots import draw_curves, draw_diagnostics
from .statistics import METADATA_KEYS, PHASES, Statistics, get_metric_names

if TYPE_CHECKING:
    from IPython.display import DisplayHandle
    from tqdm import tqdm

_REDRAW_DELAY_FACTOR = 20  # below verbose=2, plotting takes at most 1/20 of the run time
_COUNTER_FORMAT = "{desc} {n_fmt} samples, {rate_noinv_fmt}{postfix}"
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {rate_noinv_fmt}{postfix}"


def _is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def _format_metrics(metrics: dict[str, float]) -> str:
    items = ((name, value) for name, value in metrics.items() if name not in METADATA_KEYS)
    return ", ".join(f"{escape_control_characters(name)} {value:.3g}" for name, value in items)


class ProgressBar:
    """The progress of one pass. Without a `tqdm_bar` it shows nothing."""

    def __init__(self, tqdm_bar: tqdm | None = None) -> None:
        self.tqdm_bar = tqdm_bar

    def advance(self, sample_count: int) -> bool:
        """Count more samples, and return whether the bar was redrawn."""
        return self.tqdm_bar is not None and bool(self.tqdm_bar.update(sample_count))

    def show_metrics(self, metrics: dict[str, float]) -> None:
        if self.tqdm_bar is not None:
            self.tqdm_bar.set_postfix_str(_format_metrics(metrics))


class LivePlot:
    """Training curves that are redrawn under a notebook's cell, or else in a window."""

    def __init__(self) -> None:
        self.handle: DisplayHandle | None = None
        self.pyplot = None if _is_in_notebook() else require("matplotlib.pyplot", extra="plot")
        self.figure = self.pyplot.figure(layout="constrained") if self.pyplot else create_figure()
        self.is_visible = not self.pyplot or bool(self.figure.canvas.required_interactive_framework)
        if self.pyplot and not self.is_visible:
            self.pyplot.close(self.figure)
            warnings.warn(
                "there is no display for live curves; pass expDir to save them as a file",
                stacklevel=1,
            )

    def redraw_curves(self, stats: Statistics, recent_losses: list[float]) -> None:
        draw_curves(self.figure, stats, recent_losses)
        if self.pyplot:
            self.pyplot.pause(0.001)
            return
        from IPython.display import Image, display

        image = Image(render_png(self.figure))
        if self.handle is None:
            self.handle = display(image, display_id=True)
        else:
            self.handle.update(image)


class Reporter:
    """Prints and writes the reports, on rank 0 only."""

    def __init__(self, options: Options, is_rank_zero: bool, is_training: bool) -> None:
        self.options = options
        self.verbose = options.verbose if is_rank_zero else 0
        self.directory = options.expDir if is_rank_zero else None
        self.should_plot = options.plotStatistics
        self.live_plot: LivePlot | None = None
        self.next_draw_time = 0.0
        # A cell's output does not scroll away as a terminal's does.
        self.uses_one_line = is_training and _is_in_notebook()
        if self.should_plot is None:
            self.should_plot = (
                self.verbose > 1 or importlib.util.find_spec("matplotlib") is not None
            )
        if not is_training:
            return
        if options.plotStatistics or (options.plotDiagnostics and self.directory):
            require("matplotlib", extra="plot")
        if self.should_plot and self.verbose >= (1 if _is_in_notebook() else 2):
            live_plot = LivePlot()
            self.live_plot = live_plot if live_plot.is_visible else None
        elif options.plotStatistics and is_rank_zero and not self.directory:
            warnings.warn("plotStatistics needs an expDir, a notebook or verbose=2", stacklevel=5)

    def report_start(self, model: Module, inputs: ArrayTree, epoch_count: int) -> None:
        if self.verbose and epoch_count:
            directory = escape_control_characters(self.directory)
            print(f"Resuming after epoch {epoch_count} from {directory}", file=sys.stderr)
        elif self.verbose and self.directory:
            print(summary(model, map_arrays(lambda a: a[:1], inputs)), file=sys.stderr)

    @contextmanager
    def open_bar(self, phase: str, epoch: int, sample_count: int | None) -> Iterator[ProgressBar]:
        if not self.verbose:
            yield ProgressBar()
            return
        from tqdm import tqdm

        is_interactive = _is_in_notebook() or sys.stderr.isatty()  # a log file gets few updates
        with tqdm(
            desc=f"{phase:5} {epoch}/{self.options.numEpochs}" if epoch else phase,
            total=sample_count,
            unit=" samples",
            bar_format=_COUNTER_FORMAT if sample_count is None else _BAR_FORMAT,
            mininterval=0.2 if is_interactive or self.live_plot else 10,
            miniters=1,
            unit_scale=True,
            leave=not self.uses_one_line,
        ) as tqdm_bar:
            yield ProgressBar(tqdm_bar)

    def report_batches(self, stats: Statistics, losses: Sequence[Loss]) -> None:
        """Redraw within an epoch, at the highest verbosity."""
        if self.verbose == 3 and self.live_plot and losses:
            self.live_plot.redraw_curves(stats, [float(loss) for loss in losses])

    def report_end(self, stats: Statistics) -> None:
        """Update the files, and print the last metrics if no progress bar shows them."""
        self.report_epoch(stats, is_final=True)
        if self.verbose and self.uses_one_line and stats["train"]:
            epoch = len(stats["train"])
            parts = [
                f"{phase} {_format_metrics(record)}"
                for phase in PHASES
                for record in stats[phase]
                if record["epoch"] == epoch
            ]
            print(f"Epoch {epoch}: {'; '.join(parts)}", file=sys.stderr)

    def report_epoch(self, stats: Statistics, is_final: bool = False) -> None:
        """Update the CSV file and the plots. After a very short epoch, the plots are skipped."""
        if not stats["train"]:
            return
        if self.directory:
            write_csv(self.directory / STATISTICS_FILE, stats)
        start_time = time.perf_counter()
        if start_time < self.next_draw_time and not is_final:
            return
        if self.directory and self.should_plot:
            save_figure(draw_curves(create_figure(), stats), self.directory / CURVES_FILE)
        if self.directory and self.options.plotDiagnostics and stats.get("diagnostics"):
            figure = draw_diagnostics(
                create_figure(), stats["diagnostics"][-1], len(stats["train"])
            )
            save_figure(figure, self.directory / DIAGNOSTICS_FILE)
        if self.live_plot:
            self.live_plot.redraw_curves(stats, [])
        if self.verbose < 2:
            self.next_draw_time = start_time + _REDRAW_DELAY_FACTOR * (
                time.perf_counter() - start_time
            )


def write_csv(path: Path, stats: Statistics) -> None:
    """A row for each epoch and phase."""
    columns = ["epoch", "phase", *get_metric_names(stats), "num", "time", "learningRate"]
    rows = [record | {"phase": phase} for phase in PHASES for record in stats[phase]]
    rows.sort(key=lambda row: row["epoch"])
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_cell, columns))
        writer.writerows([row.get(name, "") for name in columns] for row in rows)
