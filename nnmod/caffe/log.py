"""The solver's log, in the format that parsers of Caffe's log expect."""

import logging
import sys
from collections.abc import Mapping
from datetime import datetime

import numpy as np

from optim.plotting import escape_control_characters


class _GlogHandler(logging.Handler):
    """Writes records to the current `sys.stderr`, with glog's line prefix."""

    def emit(self, record: logging.LogRecord) -> None:
        timestamp = datetime.fromtimestamp(record.created)
        prefix = f"{record.levelname[0]}{timestamp:%m%d %H:%M:%S.%f} {record.process:5}"
        line = f"{prefix} {record.filename}:{record.lineno}] {record.getMessage()}"
        print(line, file=sys.stderr, flush=True)


def _escape_record(record: logging.LogRecord) -> bool:
    """Escape control characters for every handler. Only the format string may contain tabs."""
    record.msg = "\t".join(map(escape_control_characters, str(record.msg).split("\t")))
    if isinstance(record.args, tuple):
        record.args = tuple(
            value if isinstance(value, int | float) else escape_control_characters(value)
            for value in record.args
        )
    return True


logger = logging.getLogger("nnmod.caffe")
logger.addFilter(_escape_record)
logger.addHandler(_GlogHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


def warn_debug_info_ignored() -> None:
    logger.warning("debug_info has no effect; inspect the net's params and grads instead")


def format_outputs(
    outputs: Mapping[str, np.ndarray | float], loss_weights: Mapping[str, float] | None = None
) -> list[str]:
    """One string such as "loss = 2 (* 0.5 = 1 loss)" per element, sorted by name as in Caffe."""
    lines = []
    for name in sorted(outputs):
        weight = loss_weights[name] if loss_weights else 0
        for value in np.ravel(outputs[name]):
            weighted = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
            lines.append(f"{name} = {value:g}{weighted}")
    return lines
