"""Loading the model that the arguments of `inspect` or `convert` name."""

from argparse import Namespace
from pathlib import Path

from optim.files import PathLike
from optim.runtime import Shape

from .. import caffe, formats
from ..caffe.graph import pack_blobs
from ..core.module import Module


def load_caffe_net(prototxt: PathLike, weights: PathLike | None, options: Namespace) -> caffe.Net:
    if options.raw:
        raise ValueError("--raw is only for Torch7 and MATLAB files")
    level = options.level or 0
    return caffe.load_net(
        prototxt, weights, stages=options.stage, level=level, outputs=options.outputs
    )


def reject_state_flags(options: Namespace) -> None:
    if options.stage or options.level is not None:
        raise ValueError("--stage and --level apply only to the layers of a net's prototxt")


def load_model_file(path: PathLike, options: Namespace) -> object:
    """The content of a file that `nn.load` reads, or with --model a Caffe net."""
    if options.model is not None:
        return load_caffe_net(options.model, path, options)
    reject_state_flags(options)
    if ".caffemodel" in Path(path).suffixes:
        raise ValueError(f"{path} holds only weights; pass their prototxt with --model")
    if Path(path).suffix == ".prototxt":
        raise ValueError(f"{path} holds no weights; pass the .caffemodel, and add --model {path}")
    return formats.load(path, options.raw)


def find_models(content: object) -> list[Module]:
    """`content` itself if it is a model, or the models among a checkpoint's entries.

    If no entry is a model, it searches the entries' own entries, such as char-rnn's `protos`.
    """
    entries = _get_entries(content)
    if not any(isinstance(entry, Module) for entry in entries):
        entries = [nested for entry in entries for nested in _get_entries(entry)]
    return [entry for entry in entries if isinstance(entry, Module)]


def _get_entries(value: object) -> list[object]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


def reject_free_axes(options: Namespace) -> None:
    if any(None in shape for shape in options.input_shape or ()):
        raise ValueError("None in --input-shape is only for a .onnx target; give every size")


def get_single_model(content: object, path: Path) -> Module:
    models = find_models(content)
    if len(models) != 1:
        raise ValueError(f"expected a file with one model, but {path} holds {len(models)}")
    return models[0]


def get_input_shape(model: object, options: Namespace) -> Shape | list[Shape] | None:
    """The shapes of --input-shape, or else those that a Caffe net declares, or else None."""
    shapes = options.input_shape
    if not shapes and isinstance(model, caffe.Net):
        shapes = [tuple(model.blobShapes[name]) for name in model.sources]
    return pack_blobs(shapes) if shapes else None
