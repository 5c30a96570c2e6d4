"""The `inspect` command."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from optim.plotting import escape_control_characters

from .. import caffe, data
from ..caffe.files.hdf5 import is_hdf5
from ..core.module import Module
from ..tools import summary
from .detection import TextLines, read_any_file
from .models import (
    get_input_shape,
    get_single_model,
    load_model_file,
    reject_free_axes,
    reject_state_flags,
)

_MAX_NESTED_ENTRIES = 40  # per table; the top level is printed in full
_MAX_DEPTH = 4


def run_inspect(options: Namespace) -> None:
    """Describe a model or data file."""
    path = Path(options.file)
    if options.picture and Path(options.picture).exists() and path.samefile(options.picture):
        raise ValueError(f"--picture would replace {path}; choose another name")
    reject_free_axes(options)
    if options.model or options.raw or (options.input_shape and ".caffemodel" in path.suffixes):
        content = load_model_file(options.file, options)
    else:
        content = read_any_file(path, options)
    if not isinstance(content, caffe.Net):
        reject_state_flags(options)
    if options.outputs and not (isinstance(content, caffe.Net) and _reads_prototxt(path, options)):
        raise ValueError("inspect takes --outputs only with a net's prototxt")
    if options.input_shape:
        content = get_single_model(content, path)
    print("\n".join(map(escape_control_characters, _describe_content(content, path, options))))


def _reads_prototxt(path: Path, options: Namespace) -> bool:
    return options.model is not None or not is_hdf5(path)


def _describe_content(content: object, path: Path, options: Namespace) -> list[str]:
    if isinstance(content, data.ArrayDataset | data.HDF5Dataset):
        return str(data.inspect(content, options.picture or False, verbose=False)).splitlines()
    if options.picture:
        raise ValueError(f"--picture is for datasets, and {path} is not one")
    if isinstance(content, TextLines):
        return content.lines
    if isinstance(content, Module) and (shape := get_input_shape(content, options)) is not None:
        return str(summary(content, shape)).splitlines()
    return list(_describe_value(content, depth=0))


def _describe_value(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, Module):
        yield from str(value).splitlines()
        count = sum({id(array): array.size for array in value.parameters()[0]}.values())
        hint = "" if depth else "; --input-shape adds each layer's shape"
        yield f"{count:,} parameters{hint}"
    elif isinstance(value, np.ndarray):
        is_numeric = value.size and value.dtype.kind in "biuf"
        value_range = f", from {value.min():g} to {value.max():g}" if is_numeric else ""
        yield f"{value.dtype} {value.shape}{value_range}"
    elif isinstance(value, dict):
        yield from _describe_entries(list(value.items()), depth)
    elif isinstance(value, list):
        yield from _describe_entries(list(enumerate(value)), depth)
    else:
        yield from str(value).splitlines()


def _describe_entries(entries: list[tuple[object, object]], depth: int) -> Iterator[str]:
    visible = entries[: _MAX_NESTED_ENTRIES if depth else None] if depth < _MAX_DEPTH else []
    for key, value in visible:
        lines = list(_describe_value(value, depth + 1))
        if isinstance(value, dict | list | Module) or len(lines) != 1:
            yield f"{key}:"
            yield from (f"  {line}" for line in lines)
        else:
            yield f"{key}: {lines[0]}"
    if len(visible) < len(entries):
        yield f"({len(entries) - len(visible)} more entries)"
