"""Reads the numbers and bytes of a Torch7 file, in its binary or its ASCII encoding."""

import abc
import codecs
import io
import os
import re
import struct

import numpy as np

BINARY_START = re.compile(rb"[\x00-\x08]\x00\x00\x00")
ASCII_START = re.compile(rb"(?:\xef\xbb\xbf)?[0-8](\r?\n)")

_INT = struct.Struct("<i")
_DOUBLE = struct.Struct("<d")
_TOKEN_LINE = re.compile(rb"\s*(\S{1,400})[ \t]*\n")
_CHUNK_BYTES = 1 << 20
# Two 4-byte values read as one 8-byte length give at least this much.
_IMPLAUSIBLE_BYTE_COUNT = 1 << 32


class TruncationError(ValueError):
    """The file ends within an item, and is well formed up to there."""


class Stream(abc.ABC):
    """Each method reads one item, or raises ValueError with `item_offset` at that item."""

    encoding: str
    size: int
    position = 0
    item_offset = 0

    @abc.abstractmethod
    def read_integer(self) -> int: ...

    @abc.abstractmethod
    def read_number(self) -> float: ...

    @abc.abstractmethod
    def read_bytes(self, count: int) -> bytes: ...

    @abc.abstractmethod
    def read_vector(self, count: int, dtype: np.dtype) -> np.ndarray:
        """Read `count` elements. int64 stands for C's long."""

    def begin_item(self, byte_count: int) -> None:
        """Record the offset of the next item, and check that `byte_count` bytes remain."""
        self.item_offset = self.position
        if byte_count < 0:
            raise ValueError(f"the file is damaged: an item has the length {byte_count}")
        if byte_count > (remaining := self.size - self.position):
            error_class = TruncationError if byte_count < _IMPLAUSIBLE_BYTE_COUNT else ValueError
            raise error_class(
                f"the file is truncated or damaged: {byte_count} more bytes are needed, "
                f"and {remaining} are left"
            )


class BinaryStream(Stream):
    """Little-endian. A long has 4 bytes in files from Windows and 32-bit machines, else 8."""

    encoding = "binary"

    def __init__(self, file: io.BufferedIOBase, long_dtype: str) -> None:
        self._file = file
        self._long_dtype = np.dtype(long_dtype)
        self.size = file.seek(0, os.SEEK_END)

    def begin_item(self, byte_count: int) -> None:
        super().begin_item(byte_count)
        if not self.position:  # another stream may have read from the same file
            self._file.seek(0)

    def read_integer(self) -> int:
        return _INT.unpack(self.read_bytes(_INT.size))[0]

    def read_number(self) -> float:
        return _DOUBLE.unpack(self.read_bytes(_DOUBLE.size))[0]

    def read_bytes(self, count: int) -> bytes:
        self.begin_item(count)
        self.position += count
        return self._file.read(count)

    def read_vector(self, count: int, dtype: np.dtype) -> np.ndarray:
        stored_dtype = self._long_dtype if dtype == np.int64 else dtype
        self.begin_item(count * stored_dtype.itemsize)
        vector = np.empty(count, stored_dtype)
        self.position += self._file.readinto(vector.data)
        return vector.astype(dtype, copy=False)


class AsciiStream(Stream):
    """One item per line; strings and byte storages are raw.

    Every line must end with a newline, because a truncated number is still a valid number.
    """

    def __init__(self, content: bytes, line_ending: bytes) -> None:
        self.encoding = "ASCII"
        if line_ending != b"\n":
            self.encoding = "ASCII, with line endings changed to CRLF"
            content = content.replace(line_ending, b"\n")
        self._content = content
        self.size = len(content)
        self.position = len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0

    def _read_token(self) -> bytes:
        self.begin_item(1)
        if not (match := _TOKEN_LINE.match(self._content, self.position)):
            raise ValueError("the file is truncated or damaged: expected a line with one number")
        self.position = match.end()
        return match[1]

    def read_integer(self) -> int:
        return int(self._read_token())

    def read_number(self) -> float:
        return float(self._read_token())

    def read_bytes(self, count: int) -> bytes:
        self.begin_item(count + 1 if count > 0 else count)
        self.position += count
        if count:
            if not self._content.startswith(b"\n", self.position):
                raise ValueError(
                    f"the file is truncated or damaged: no newline after {count} bytes"
                )
            self.position += 1
        return self._content[self.item_offset : self.item_offset + count]

    def read_vector(self, count: int, dtype: np.dtype) -> np.ndarray:
        if dtype.itemsize == 1:
            return np.frombuffer(self.read_bytes(count), dtype).copy()
        self.begin_item(2 * count)
        vector = np.empty(count, dtype)
        if not count:
            return vector
        if (line_end := self._content.find(b"\n", self.position)) < 0:
            raise ValueError("the file is truncated within a line of numbers")
        parse_token = float if dtype.kind == "f" else int
        token_count = 0
        while self.position < line_end:  # in chunks: a list of tokens is many times their size
            stop = self._content.find(b" ", self.position + _CHUNK_BYTES, line_end)
            stop = line_end if stop < 0 else stop
            tokens = self._content[self.position : stop].split()
            self.position = stop
            token_count += len(tokens)
            if token_count <= count:
                vector[token_count - len(tokens) : token_count] = list(map(parse_token, tokens))
        if token_count != count:
            raise ValueError(f"a line has {token_count} numbers instead of {count}")
        self.position += 1
        return vector
