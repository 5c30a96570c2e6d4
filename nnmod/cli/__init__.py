"""The `nnmod` command."""

import os
import sys
from collections.abc import Sequence

from optim.plotting import escape_control_characters

from .arguments import create_parser

_USER_ERRORS = (OSError, ValueError, TypeError, ImportError, MemoryError, RuntimeError)
_INTERRUPTED_STATUS = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    options = create_parser().parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("nnmod: interrupted", file=sys.stderr)
        return _INTERRUPTED_STATUS
    except BrokenPipeError:  # a reader such as `head` closed the pipe; silence the flush at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except _USER_ERRORS as error:
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"nnmod: error: {escape_control_characters(message)}", file=sys.stderr)
        return 1
    return 0
