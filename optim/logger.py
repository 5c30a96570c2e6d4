"""Logging metrics to a tab-separated file, and plotting them."""

import codecs
import csv
import io
import numbers
import os
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from .files import PathLike
from .plotting import PLAIN_TEXT, Figure, create_single_plot, escape_control_characters, save_figure
from .tables import format_suggestion

type Style = str | Iterable[str]
type Value = float | str | None

# A spreadsheet evaluates a cell that starts with one of the first four, unless ' precedes it.
_ESCAPED_PREFIXES = ("=", "+", "-", "@", "'")


class Logger:
    """Named columns, written to a tab-separated file one complete row at a time.

    Without `filename` the rows are printed. `timestamp` adds the time to the name. The first
    write replaces an existing file, unless `append` continues it. `symbols` maps each name to its
    values so far.
    """

    def __init__(
        self, filename: PathLike | None = None, timestamp: bool = False, append: bool = False
    ) -> None:
        self.symbols: dict[str, list[Value]] = {}
        self.styles: dict[str, list[str]] = {}
        self.logscale = False
        self.path: Path | None = None
        if filename is None:
            if timestamp or append:
                raise ValueError("Logger: timestamp and append need a filename")
            return
        suffix = time.strftime("-%Y_%m_%d_%H_%M_%S") if timestamp else ""
        self.path = Path(os.fspath(filename) + suffix).absolute()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.open("ab").close()  # an unwritable path fails now, not after the first epoch
        if append:
            self._read_existing_rows(self.path)

    @property
    def names(self) -> list[str]:
        return list(self.symbols)

    def setNames(self, names: Iterable[str]) -> Logger:
        """Name the columns, so that `add` and `style` can take lists."""
        column_names = [] if isinstance(names, str) else [str(name) for name in names]
        if not column_names or len(set(column_names)) != len(column_names):
            raise ValueError(f"Logger: setNames takes a list of distinct names, got {names!r}")
        if not self.symbols:
            self._write_row(column_names, "wb")
            self.symbols = {name: [] for name in column_names}
        elif column_names != self.names:
            raise ValueError(f"Logger: the columns are already {self.names}; start a new Logger")
        return self

    def add(self, symbols: Mapping[str, object] | Iterable[object]) -> Logger:
        """Append a row of numbers or strings: a list, or a dict whose missing names stay empty."""
        if isinstance(symbols, Mapping) and not self.symbols:
            self.setNames(list(symbols))
        values_by_name = self._map_to_columns(symbols)
        row = [_convert_value(name, values_by_name.get(name)) for name in self.symbols]
        self._write_row(row, "ab")
        for column, value in zip(self.symbols.values(), row, strict=True):
            column.append(value)
        return self

    def style(self, symbols: Mapping[str, Style] | Iterable[Style]) -> Logger:
        """Set how columns are drawn: "-" lines, "+" points, "+-" both, or any matplotlib format."""
        if isinstance(symbols, Mapping) and not self.symbols:
            values_by_name = dict(symbols)
        else:
            values_by_name = self._map_to_columns(symbols)
        for name, style in values_by_name.items():
            self.styles[name] = [style] if isinstance(style, str) else list(style)
        return self

    def setlogscale(self, value: bool = True) -> Logger:
        self.logscale = value
        return self

    def plot(self, *names: str, path: PathLike | None = None) -> Figure:
        """Draw the named columns (default: all with numbers) against the row, counted from 0.

        Saves the plot to `path`, by default the log's name plus ".png", and returns the
        matplotlib Figure.
        """
        self._check_names(names)
        figure, axes = create_single_plot(7, 4.5)
        legend = {}
        for name in names or self.names:
            points = [
                (row, v) for row, v in enumerate(self.symbols[name]) if isinstance(v, int | float)
            ]
            for style in self.styles.get(name, [".-"]) if points else ():
                # Torch7's "~" is a smoothed line.
                (legend[name],) = axes.plot(*zip(*points, strict=True), style.replace("~", "-"))
        if legend:
            # The names are set afterwards, as legend() hides one that starts with an underscore.
            texts = axes.legend(legend.values(), ["name"] * len(legend)).get_texts()
            for text, name in zip(texts, legend, strict=True):
                text.set(text=escape_control_characters(name), **PLAIN_TEXT)
        axes.set(xlabel="row", yscale="log" if self.logscale else "linear")
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
        if self.path is not None:
            axes.set_title(escape_control_characters(self.path.name), **PLAIN_TEXT)
            path = path or f"{self.path}.png"
        if path is not None:
            save_figure(figure, path)
        return figure

    def _map_to_columns[Item](
        self, symbols: Mapping[str, Item] | Iterable[Item]
    ) -> dict[str, Item]:
        if isinstance(symbols, Mapping):
            self._check_names(map(str, symbols))
            return {str(name): value for name, value in symbols.items()}
        if isinstance(symbols, str) or not isinstance(symbols, Iterable):
            raise TypeError(f"Logger: expected a list or a dict, got {symbols!r:.40}")
        values = list(symbols)
        if not self.symbols:
            raise ValueError("Logger: call setNames first, or pass a dict of names and values")
        if len(values) != len(self.symbols):
            raise ValueError(f"Logger: got {len(values)} values for the columns {self.names}")
        return dict(zip(self.symbols, values, strict=True))

    def _check_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.symbols:
                raise ValueError(
                    f"Logger: no column is named {name!r}. {format_suggestion(name, self.names)}"
                )

    def _write_row(self, row: Iterable[Value], mode: str) -> None:
        line = io.StringIO()
        csv.writer(line, delimiter="\t", lineterminator="\n").writerow(map(escape_cell, row))
        if self.path is None:
            print(line.getvalue(), end="", flush=True)
            return
        with self.path.open(mode, buffering=0) as file:
            initial_size = os.fstat(file.fileno()).st_size
            remaining = line.getvalue().encode()
            try:
                while remaining:
                    remaining = remaining[file.write(remaining) :]
            except OSError:  # a full disk: the next row must not continue this one
                with suppress(OSError):
                    file.truncate(initial_size)
                raise

    def _read_existing_rows(self, path: Path) -> None:
        """Read the rows of an earlier run, and remove a last one that was written only in part."""
        content = path.read_bytes()
        complete_size = content.rfind(b"\n") + 1
        unterminated = content[complete_size:]
        is_truncated = bool(unterminated) and not _is_saved_by_editor(content)
        lines = content[: complete_size if is_truncated else None].decode("utf-8-sig").splitlines()
        rows = [(n, row) for n, row in enumerate(csv.reader(lines, delimiter="\t"), 1) if row]
        names = [cell.removeprefix("'") for cell in rows[0][1]] if rows else []
        self.symbols = {name: [] for name in names}
        for line_number, row in rows[1:]:
            if len(row) != len(self.symbols):
                raise ValueError(
                    f"Logger: cannot append to {path}: line {line_number} has {len(row)} cells "
                    f"for the columns {names}"
                )
            for name, cell in zip(names, row, strict=True):
                self.symbols[name].append(_parse_cell(cell))
        if is_truncated:
            os.truncate(path, complete_size)
            message = f"Logger: removed the incomplete last row {unterminated!r:.200} from {path}"
            warnings.warn(message, stacklevel=3)
        elif unterminated:
            self._write_row([], "ab")


def _is_saved_by_editor(content: bytes) -> bool:
    """Whether the unterminated last row is complete, as Logger did not write it.

    Logger writes no byte order mark and no carriage return, but may have appended to such a file.
    """
    lines = content.split(b"\n")
    if len(lines) == 1:
        return content.startswith(codecs.BOM_UTF8)
    return lines[-2].endswith(b"\r") and lines[-1].count(b"\t") == lines[0].count(b"\t")


def _convert_value(name: str, value: object) -> Value:
    if getattr(value, "size", None) == 1 and hasattr(value, "item"):  # NumPy or CuPy
        value = value.item()
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"Logger: {name!r} must be one number or a string, got {value!r:.40}")


def escape_cell(value: Value) -> Value:
    """`value` on one line, and escaped so that a spreadsheet does not evaluate it."""
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    return f"'{text}" if text.lstrip().startswith(_ESCAPED_PREFIXES) else text


def _parse_cell(cell: str) -> Value:
    try:
        return float(cell)
    except ValueError:
        return cell.removeprefix("'") or None
