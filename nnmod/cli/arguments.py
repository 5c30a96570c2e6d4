"""The subcommands and their flags."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

from optim.plotting import escape_control_characters

from .caffe_commands import run_test, run_time, run_train
from .conversion import run_convert
from .inspection import run_inspect


class _Command(NamedTuple):
    """The docstring of `run` is the help text. The names in each field are separated by spaces."""

    run: Callable[[argparse.Namespace], None]
    positionals: str = ""
    required_flags: str = ""
    optional_flags: str = ""


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(
            2,
            f"{self.prog}: error: {escape_control_characters(message)} (see {self.prog} --help)\n",
        )


def _parse_integer(text: str, minimum: int) -> int:
    if not text.strip().isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"expected an integer of at least {minimum}, got {text!r}")
    return int(text)


def _parse_shape(text: str) -> tuple[int | None, ...]:
    try:
        return tuple(
            None if size.strip() in ("None", "?") else _parse_integer(size, minimum=1)
            for size in text.split(",")
        )
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"expected sizes like 1,3,32,32, got {text!r}") from None


def _parse_names(text: str) -> list[str]:
    if not (names := _parse_list(text)) or len(set(names)) < len(names):
        raise argparse.ArgumentTypeError(f"expected distinct names like fc7,prob, got {text!r}")
    return names


def _parse_list(text: str) -> list[str]:
    return [entry for entry in text.split(",") if entry]


_SIGNAL_EFFECTS = ("stop", "snapshot", "none")

# The keyword arguments of `add_argument` for each flag.
_FLAGS: dict[str, dict[str, Any]] = {
    "solver": {"metavar": "FILE", "help": "the solver's prototxt"},
    "model": {"metavar": "FILE", "help": "a Caffe net's prototxt"},
    "weights": {
        "metavar": "FILES",
        "type": _parse_list,
        "help": "comma-separated .caffemodel files",
    },
    "snapshot": {"metavar": "FILE", "help": "a .solverstate to resume from"},
    "gpu": {
        "metavar": "N",
        "type": partial(_parse_integer, minimum=0),
        "help": "the index of the GPU to use",
    },
    "iterations": {
        "type": partial(_parse_integer, minimum=1),
        "default": 50,
        "help": "the number of batches (default: 50)",
    },
    "phase": {
        "choices": ("TRAIN", "TEST"),
        "default": "TRAIN",
        "help": "the net's phase (default: TRAIN)",
    },
    "level": {"type": int, "help": "the level for include and exclude rules"},
    "stage": {
        "type": _parse_list,
        "default": [],
        "help": "comma-separated stages for include and exclude rules",
    },
    "sigint_effect": {
        "choices": _SIGNAL_EFFECTS,
        "default": "stop",
        "help": "the action on Ctrl-C (default: stop, which takes a snapshot)",
    },
    "sighup_effect": {
        "choices": _SIGNAL_EFFECTS,
        "default": "snapshot",
        "help": "the action on SIGHUP (default: snapshot)",
    },
    "input-shape": {
        "metavar": "N,C,H,W",
        "type": _parse_shape,
        "action": "append",
        "help": "the shape of a model's input; repeat it for several inputs. "
        "None frees an axis of an ONNX file",
    },
    "outputs": {
        "metavar": "NAMES",
        "type": _parse_names,
        "help": "comma-separated names of the blobs, variables or layers to output",
    },
    "raw": {
        "action": "store_true",
        "help": "read a Torch7 or MATLAB file as plain data, without building its modules",
    },
    "fixed-batch": {"action": "store_true", "help": "fix the batch size in the ONNX file"},
    "picture": {"metavar": "FILE", "help": "plot sample images of a dataset to this file"},
}

_COMMANDS = {
    "train": _Command(
        run_train,
        required_flags="solver",
        optional_flags="weights snapshot gpu level stage sigint_effect sighup_effect",
    ),
    "test": _Command(
        run_test, required_flags="model weights", optional_flags="iterations gpu level stage"
    ),
    "time": _Command(
        run_time, required_flags="model", optional_flags="weights iterations gpu phase level stage"
    ),
    "inspect": _Command(
        run_inspect,
        positionals="file",
        optional_flags="model input-shape outputs raw picture level stage",
    ),
    "convert": _Command(
        run_convert,
        positionals="source target",
        optional_flags="model input-shape outputs raw fixed-batch level stage",
    ),
}


def create_parser() -> argparse.ArgumentParser:
    """The parser. The `run` attribute of its result is the subcommand's function."""
    parser = _OneLineErrorParser(
        prog="nnmod", description="Train, test, inspect and convert networks."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        description = command.run.__doc__
        subparser = subparsers.add_parser(name, help=description, description=description)
        subparser.set_defaults(run=command.run)
        for positional in command.positionals.split():
            subparser.add_argument(positional, metavar=positional.upper())
        for flags, required in ((command.required_flags, True), (command.optional_flags, False)):
            for flag in flags.split():
                # Caffe's own tool also accepts a single dash.
                subparser.add_argument(f"--{flag}", f"-{flag}", required=required, **_FLAGS[flag])
    return parser
