"""The `convert` command."""

from argparse import Namespace
from pathlib import Path

from optim.plotting import escape_control_characters

from .. import formats
from ..caffe.files.hdf5 import is_hdf5
from ..core.module import Module
from ..formats.onnx import FIXED_BATCH_ADVICE, export
from ..tools import summary
from .models import (
    find_models,
    get_input_shape,
    get_single_model,
    load_model_file,
    reject_free_axes,
)
from .onnx_files import read_onnx_graph


def run_convert(options: Namespace) -> None:
    """Convert a Torch7, MatConvNet, Caffe or nnmod model to .h5 or .onnx."""
    source = Path(options.source)
    target = Path(options.target)
    _validate_target(target, source)
    if options.fixed_batch and not _is_onnx_path(target):
        raise ValueError(f"--fixed-batch is only for a .onnx target, got {target}")
    content = load_model_file(options.source, options)
    if _is_onnx_path(target):
        _export_onnx(get_single_model(content, source), target, options)
    else:
        reject_free_axes(options)
        if options.outputs and options.model is None:
            raise ValueError(f"--outputs needs --model or a .onnx target, got {target}")
        if options.input_shape:  # raises if the model rejects this shape
            model = get_single_model(content, source)
            summary(model, get_input_shape(model, options))
        formats.save(target, content)
    print(f"Wrote {escape_control_characters(target)}")


def _is_onnx_path(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _validate_target(target: Path, source: Path) -> None:
    if target.suffix.lower() not in (".h5", ".hdf5", ".onnx") or ".caffemodel" in target.suffixes:
        raise ValueError(f"cannot write {target}: the target must be nnmod's own .h5, or a .onnx")
    if not target.exists():
        return
    if target.samefile(source):
        raise ValueError(f"{target} is the source itself; choose another name")
    if target.is_dir():
        raise ValueError(f"{target} is a directory; the target must be a file")
    if not _is_replaceable(target):
        raise FileExistsError(
            f"{target} exists and is not a model in the target format, so it is not overwritten; "
            "choose another name, or delete it first"
        )


def _is_replaceable(path: Path) -> bool:
    """Whether `path` is an empty file, or a model in the format that its suffix selects."""
    if not path.is_file():
        return False
    if path.stat().st_size == 0:
        return True
    try:
        if _is_onnx_path(path):
            read_onnx_graph(path)
            return True
        return is_hdf5(path) and bool(find_models(formats.load(path)))
    except OSError, ValueError:
        return False


def _export_onnx(model: Module, target: Path, options: Namespace) -> None:
    shape = get_input_shape(model, options)
    if shape is None:
        raise ValueError("ONNX needs the input's shape: add, for example, --input-shape 1,3,32,32")
    outputs = options.outputs if options.model is None else None  # load_net has applied them
    try:
        export(model, target, shape, not options.fixed_batch, outputs)
    except ValueError as error:
        advice = ". --input-shape includes the batch; if its size is fixed, add --fixed-batch"
        raise ValueError(str(error).replace(FIXED_BATCH_ADVICE, advice)) from error
