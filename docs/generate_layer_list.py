"""Write layers.md, the list of all layers and criterions: python docs/generate_layer_list.py"""

import inspect
import sys
from collections import defaultdict
from pathlib import Path

PAGE_PATH = Path(__file__).with_name("layers.md")
INTRODUCTION = """\
# Layers and criterions

<!-- Generated from the docstrings by `python docs/generate_layer_list.py`. Do not edit. -->

Each class is available as `nn.<Name>`. `help(nn.<Name>)` shows its arguments, formula and shapes.
A *table* is a list of arrays.
"""
# Keyed by the package that defines a class. Any other package is titled with its name.
SECTION_TITLES = {
    "containers": "Containers",
    "linear": "Linear layers and embeddings",
    "convolution": "Convolution",
    "pooling": "Pooling",
    "activation": "Activations and dropout",
    "normalization": "Normalization",
    "recurrent": "Recurrent layers",
    "attention": "Attention",
    "shape": "Shapes, indexing and reductions",
    "table": "Tables",
    "vision": "Resampling and detection",
    "criterions": "Criterions",
}
BASE_SECTION_TITLE = "Base classes"


def get_section_title(cls):
    _, package, subpackage, *_ = cls.__module__.split(".")
    if package == "layers":
        return SECTION_TITLES.get(subpackage, subpackage.capitalize())
    return SECTION_TITLES.get(package, BASE_SECTION_TITLE)


def get_summary(cls):
    """The first paragraph of the class's own docstring, as one line of a Markdown table."""
    paragraph = inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0]
    if not paragraph:
        raise ValueError(f"{cls.__name__} has no docstring")
    parts = " ".join(paragraph.split()).split("`")
    parts[::2] = [part.replace("*", r"\*").replace("][", r"]\[") for part in parts[::2]]
    return "`".join(parts).replace("|", r"\|")


def render_page():
    import nnmod as nn

    rows = defaultdict(list)
    for name, cls in sorted(vars(nn).items()):
        if inspect.isclass(cls) and issubclass(cls, nn.Module | nn.Criterion):
            rows[get_section_title(cls)].append(f"| `{name}` | {get_summary(cls)} |\n")
    titles = dict.fromkeys([*SECTION_TITLES.values(), *sorted(rows)])
    return INTRODUCTION + "".join(
        f"\n## {title}\n\n| Class | Description |\n| --- | --- |\n{''.join(rows[title])}"
        for title in titles
        if title in rows
    )


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # the source tree, not an installed copy
    PAGE_PATH.write_text(render_page(), "utf-8")
