"""Reads the files that Torch7's `torch.save` wrote."""

import io

import numpy as np

from optim.files import PathLike

from ..errors import create_load_error
from .conversion import Converter
from .parser import LuaObject, LuaTable, Parser
from .plain import convert_to_plain_data
from .registry import register
from .streams import ASCII_START, BINARY_START, AsciiStream, BinaryStream, Stream, TruncationError

__all__ = ["is_torch7", "read_torch7", "register"]


def is_torch7(header: bytes) -> bool:
    return bool(BINARY_START.match(header) or ASCII_START.match(header))


def read_torch7(path: PathLike, raw: bool = False) -> object:
    with open(path, "rb") as file, np.errstate(all="ignore"):
        value, parser = _parse_file(file, path)
        if raw:
            return convert_to_plain_data(value)
        try:
            return Converter(parser.objects.values()).convert_value(value)
        except ValueError as error:
            description = f"a Torch7 file ({parser.stream.encoding})"
            raise create_load_error(path, error, description) from None


def _parse_file(file: io.BufferedReader, path: PathLike) -> tuple[object, Parser]:
    """Parse with each possible encoding: a binary file does not record the width of a long."""
    streams: list[Stream]
    if match := ASCII_START.match(file.read(8)):
        file.seek(0)
        streams = [AsciiStream(file.read(), match[1])]
    else:
        streams = [BinaryStream(file, "<i8"), BinaryStream(file, "<i4")]
    failures: list[tuple[int, Exception]] = []
    for stream in streams:
        parser = Parser(stream)
        try:
            value = parser.parse_value()
            _validate_end(parser, value)
        except (OverflowError, ValueError) as error:
            failures.append((stream.item_offset, error))
            continue
        # A truncated file with 8-byte longs can be a complete one with 4-byte longs, but only if
        # no tensor confirms the width.
        if parser.has_tensor_data or not any(isinstance(e, TruncationError) for _, e in failures):
            return value, parser
    offset, cause = max(failures, key=lambda failure: failure[0])
    description = f"which starts like a Torch7 file ({streams[0].encoding})"
    raise create_load_error(path, f"at byte {offset}, {cause}", description)


def _validate_end(parser: Parser, value: object) -> None:
    """Reject trailing bytes, unless the value proves that it was parsed correctly.

    Many other formats start like a single nil or number, and the wrong width of a long can make a
    table end early.
    """
    stream = parser.stream
    is_scalar = not isinstance(value, LuaTable | LuaObject | np.ndarray)
    is_confirmed = parser.has_tensor_data or (isinstance(stream, AsciiStream) and not is_scalar)
    if stream.position < stream.size and not is_confirmed:
        stream.begin_item(0)
        raise ValueError(
            "data follows the end of the value, so the file is damaged or another kind of file"
        )
