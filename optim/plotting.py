"""Creating and saving matplotlib figures, without opening a window or using pyplot."""

import io
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .extras import require
from .files import PathLike, atomic_write

if TYPE_CHECKING:
    import matplotlib.figure
    from matplotlib.axes import Axes

# An alias is evaluated lazily, so help() can show a signature without importing matplotlib.
type Figure = matplotlib.figure.Figure

# Keywords for every label, so that a name with $ or _ in it is drawn as it is written.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def escape_control_characters(text: object) -> str:
    """`text` on one line, with line breaks and other control characters escaped."""
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in str(text)
    )


def create_figure(size: tuple[float, float] | None = None) -> Figure:
    figure = require("matplotlib.figure", extra="plot").Figure(size, layout="constrained")
    # IPython registers its formatter for figures only when pyplot first draws.
    figure._repr_png_ = partial(render_png, figure)
    return figure


def create_single_plot(width: float, height: float) -> tuple[Figure, Axes]:
    figure = create_figure((width, height))
    return figure, figure.add_subplot()


def render_png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def save_figure(figure: Figure, path: PathLike) -> None:
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format=temporary.suffix[1:] if Path(path).suffix else "png")
