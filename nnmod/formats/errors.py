"""The error that every reader raises."""

from optim.files import PathLike
from optim.plotting import escape_control_characters


def create_load_error(path: PathLike, cause: object, description: str = "") -> ValueError:
    """`cause` may quote names from the file, so its control characters are escaped.

    Raise the result `from None`: a traceback would print the original message unescaped.
    """
    subject = f"{path}, {description}" if description else path
    return ValueError(f"cannot load {subject}: {escape_control_characters(cause)}")
