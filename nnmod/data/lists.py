"""List files: text files with one path per line, as used by Caffe's data layers."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from optim.files import PathLike

MAX_LINE_LENGTH = 8192
_MAX_REPORTED_ENTRIES = 10
_LABELLED_LINE = re.compile(r"(.*\S)\s+([-+]?\d{1,18})")


def readList(path: PathLike, root: PathLike | None = None) -> list[Path]:
    """The absolute paths of the files that a list file names, one per line.

    Without `root`, a relative path is searched for in the directory of the list, then in the
    working directory. With `root`, every path is appended to it, like Caffe's `root_folder`, even
    one that starts with a slash; no other directory is searched.
    """
    return _resolve_entries(path, list(iter_lines(path)), root)


def readLabelledList(path: PathLike, root: PathLike | None = None) -> tuple[list[Path], list[int]]:
    """Like `readList`, for lines that end with an integer label after a space or a tab."""
    entries = []
    labels = []
    for line_number, line in iter_lines(path):
        match = _LABELLED_LINE.fullmatch(line)
        if match is None:
            raise ValueError(
                f"{path}, line {line_number}: expected a path, a space and an integer, got {line!r}"
            )
        entries.append((line_number, match[1]))
        labels.append(int(match[2]))
    return _resolve_entries(path, entries, root), labels


def iter_lines(path: PathLike) -> Iterator[tuple[int, str]]:
    """The line number and stripped content of each non-blank line."""
    hint = "a list file must be UTF-8 text with one path per line"
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = iter(lambda: file.readline(MAX_LINE_LENGTH), "")
            for line_number, line in enumerate(lines, start=1):
                if "\0" in line or len(line) == MAX_LINE_LENGTH:
                    raise ValueError(f"{path}, line {line_number} is not a path: {hint}")
                if content := line.strip():
                    yield line_number, content
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {hint}") from error


def normalize_entry(entry: str) -> str:
    """Convert backslashes to slashes, and strip the quotes that Windows' "Copy as path" adds."""
    return entry.strip('"').replace("\\", "/")


def _resolve_entries(
    list_path: PathLike, entries: list[tuple[int, str]], root: PathLike | None
) -> list[Path]:
    if not entries:
        raise ValueError(f"{list_path} lists no files; write one path per line")
    list_directory = Path(list_path).parent.absolute()
    paths = []
    missing = []
    for line_number, entry in entries:
        name = os.fsdecode(normalize_entry(entry).encode())  # UTF-8 in any locale
        candidates = _iter_candidates(name, list_directory, root)
        if (path := next(filter(os.path.isfile, candidates), None)) is None:
            missing.append(f"line {line_number}: {entry!r}")
        else:
            paths.append(path.absolute())
    if not missing:
        return paths
    location = f"under the root {os.fspath(root)!r}" if root else None
    location = location or f"in {list_directory} or in the working directory"
    omitted_count = len(missing) - _MAX_REPORTED_ENTRIES
    raise FileNotFoundError(
        f"{list_path} names files that are not {location}: "
        + ", ".join(missing[:_MAX_REPORTED_ENTRIES])
        + (f" and {omitted_count} more" if omitted_count > 0 else "")
    )


def _iter_candidates(name: str, list_directory: Path, root: PathLike | None) -> Iterator[Path]:
    """The paths that the entry `name` may refer to, in search order."""
    if not root:
        name = os.path.expanduser(name)
        yield list_directory / name
        yield Path(name)
        return
    if isinstance(root, str):  # Caffe concatenates, so `root` may end in a file name prefix
        yield Path(root + name)
    yield Path(root, name.lstrip("/"))
    if Path(name).is_relative_to(Path(root).absolute()):
        yield Path(name)
