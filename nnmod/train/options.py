"""The options of `fit`: their types for callers, and their validators and defaults."""

import inspect
import math
import os
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Protocol, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from optim.files import PathLike
from optim.methods.first_order import Schedule
from optim.runtime import Array
from optim.tables import (
    Flag,
    NonNegative,
    NonNegativeInt,
    PositiveInt,
    Table,
    format_suggestion,
    get_validators,
    skip_validation,
)
from optim.validation import (
    require_bool,
    require_callable,
    require_count,
    require_integer,
    require_non_negative,
)

from .averaging import require_decay

type SolverFunction = Callable[..., object]  # (feval, x, config, state)
type ErrorFunction = Callable[..., object]  # (output, targets) -> sums over the batch
type Callback = Callable[..., float | None]  # (model, params, state) -> the learning rate


class Communicator(Protocol):
    """An mpi4py communicator."""

    def Get_rank(self) -> int: ...
    def Get_size(self) -> int: ...
    def Dup(self) -> Any: ...


class CommonOptions(TypedDict, total=False):
    """The keywords that `fit` and `Model.train` share. None selects the default."""

    batchSize: int | None
    numSubBatches: int | None
    epochSize: float | None
    shuffle: bool | None
    randomSeed: int | None
    prefetch: bool | None

    learningRate: float | Sequence[float] | Array | Schedule | None
    weightDecay: float | None
    momentum: float | None
    nesterovUpdate: bool | None
    solver: str | SolverFunction | None
    solverOpts: Mapping[str, object] | None
    saveMomentum: bool | None
    backPropDepth: float | None
    emaDecay: float | None

    errorFunction: str | ErrorFunction | None
    errorLabels: Sequence[str] | None
    labelWeights: ArrayLike | None

    postEpochFn: Callback | None
    postStepFn: Callback | None
    monitor: str | None
    maximize: bool | None
    patience: int | None
    minDelta: float | None
    restoreBest: bool | None

    expDir: PathLike | None
    resume: bool | None
    keepLast: int | None
    keepBest: int | None

    plotStatistics: bool | None
    plotDiagnostics: bool | None
    profile: bool | None

    conserveMemory: bool | None
    gpus: int | Sequence[int] | None
    comm: Communicator | None


class FitOptions(CommonOptions, total=False):
    """The keywords of `fit`, which docs/training.md describes."""

    numEpochs: int | None
    verbose: int | None


# Options of cnn_train that do not exist here, with what to use instead.
_REPLACED_OPTIONS = {
    "continue": "write resume=",
    "saveSolverState": "write saveMomentum=",
    "sync": "to wait for the GPU after each kernel, set CUDA_LAUNCH_BLOCKING=1",
    "cudnn": "GPU kernels are selected automatically, and nn.setPrecision sets their precision",
    "parameterServer": "pass gpus=[0, 1], or start the script with mpiexec",
    "memoryMapFile": "pass gpus=[0, 1], or start the script with mpiexec",
    "derOutputs": "weight several losses with nn.ParallelCriterion",
    "extractStatsFn": "pass errorFunction=",
}
_CHECKPOINT_OPTIONS = ("keepLast", "keepBest")


def _require_rates(name: str, value: ArrayLike | Schedule) -> list[float] | Schedule:
    if callable(value):
        return value
    entries = np.array(value, object).tolist() if np.ndim(value) else [value]
    if not entries:
        raise ValueError(f"{name} is an empty list; give a rate for at least the first epoch")
    return [require_non_negative(name, entry) for entry in entries]


def _require_integer_or_infinity(name: str, value: object) -> int | None:
    return None if value == math.inf else require_integer(name, value)


def _require_count_or_bool(name: str, value: object) -> int | None:
    return (int(value) if isinstance(value, bool) else require_count(name, value)) or None


def _require_devices(name: str, value: ArrayLike) -> tuple[int, ...]:
    devices = tuple(require_count(name, device) for device in np.ravel(value))
    if len(set(devices)) < len(devices):
        raise ValueError(f"{name} names a GPU twice: {value!r}")
    return devices


def _require_names(name: str, value: Iterable[str]) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else tuple(value)
    if not all(isinstance(item, str) for item in names) or len(set(names)) < len(names):
        raise ValueError(f"{name} must be a list of distinct strings, got {value!r}")
    return names


def _require_dict(name: str, value: object) -> Table:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, got {type(value).__name__}")
    return dict(value)


def _require_directory(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise TypeError(f"{name} must be the path of a directory, got {value!r}")
    directory = Path(value).expanduser().absolute()
    if directory.is_file():
        raise NotADirectoryError(
            f"{name} must be a directory, but {value} is a file; nn.load reads a checkpoint"
        )
    return directory


def _require_callback(name: str, value: object) -> object:
    # As strings, because a user's annotations may use names that only a type checker knows.
    signature = inspect.signature(require_callable(name, value), annotation_format=Format.STRING)
    try:
        signature.bind("model", "params", "state")
    except TypeError as error:
        raise TypeError(f"{name} must take (model, params, state), not {signature}") from error
    return value


def _require_verbosity(name: str, value: int) -> int:
    if value not in (0, 1, 2, 3):
        raise ValueError(f"{name} must be 0, 1, 2 or 3, got {value!r}")
    return int(value)


@dataclass(frozen=True)
class Options:
    """Validated `FitOptions`. None means unset, or a default that depends on other options."""

    batchSize: PositiveInt = 256
    numSubBatches: PositiveInt = 1
    numEpochs: NonNegativeInt = 300
    epochSize: Annotated[int | None, _require_integer_or_infinity] = None
    shuffle: Flag = True
    randomSeed: Annotated[int | None, require_count] = None
    prefetch: Flag = False

    learningRate: Annotated[list[float] | Schedule | None, _require_rates] = None
    weightDecay: NonNegative = 0.0005
    momentum: Annotated[float | None, require_non_negative] = None
    nesterovUpdate: Flag = False
    solver: Annotated[str | SolverFunction, skip_validation] = "sgd"
    solverOpts: Annotated[Table | None, _require_dict] = None
    saveMomentum: Flag = True
    backPropDepth: Annotated[int | None, _require_integer_or_infinity] = None
    emaDecay: Annotated[float | None, require_decay] = None

    errorFunction: Annotated[str | ErrorFunction | None, skip_validation] = None
    errorLabels: Annotated[tuple[str, ...] | None, _require_names] = None
    labelWeights: Annotated[ArrayLike | None, skip_validation] = None

    postEpochFn: Annotated[Callback | None, _require_callback] = None
    postStepFn: Annotated[Callback | None, _require_callback] = None
    monitor: Annotated[str, skip_validation] = "objective"
    maximize: Flag = False
    patience: Annotated[int | None, require_integer] = None
    minDelta: NonNegative = 0.0
    restoreBest: Flag = False

    expDir: Annotated[Path | None, _require_directory] = None
    resume: Flag = True
    keepLast: Annotated[int | None, require_integer] = None
    keepBest: Annotated[int | None, _require_count_or_bool] = None

    verbose: Annotated[int, _require_verbosity] = 1
    plotStatistics: Annotated[bool | None, require_bool] = None
    plotDiagnostics: Flag = False
    profile: Flag = False

    conserveMemory: Flag = True
    gpus: Annotated[tuple[int, ...], _require_devices] = ()
    comm: Annotated[Communicator | None, skip_validation] = None


_VALIDATORS = get_validators(Options)


def read_options(keywords: Mapping[str, object]) -> Options:
    """Validate the keywords of `fit`. As in `optim`, None selects the default."""
    for name in keywords:
        if name in _REPLACED_OPTIONS:
            raise TypeError(f"fit has no option {name!r}: {_REPLACED_OPTIONS[name]}")
        if name not in _VALIDATORS:
            raise TypeError(f"fit has no option {name!r}. {format_suggestion(name, _VALIDATORS)}")
    values: Table = {
        name: _VALIDATORS[name](f"fit: {name}", value)
        for name, value in keywords.items()
        if value is not None
    }
    for name in _CHECKPOINT_OPTIONS:
        if values.get(name) and "expDir" not in values:
            raise ValueError(
                f"fit: {name}={values[name]} selects checkpoints, so it needs an expDir"
            )
    if values.get("minDelta") and "patience" not in values:
        raise ValueError(
            f"fit: minDelta={values['minDelta']} is for early stopping, so it needs a patience"
        )
    if values.get("maximize") and values.get("monitor", "objective") == "objective":
        raise ValueError(
            "fit: maximize=True needs a monitor other than the objective, which training minimizes"
        )
    return Options(**values)
