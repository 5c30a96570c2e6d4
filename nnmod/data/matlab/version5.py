"""Version 5 of the .mat format, which MATLAB also writes for -v6 and -v7.

A file is a sequence of data elements, each with a tag of its type and size. Values are streamed
into their final arrays in small chunks, so peak memory is close to the size of the result.
`scipy.io.loadmat` needs twice that to restore MATLAB's classes, and crashes on invalid tags.
"""

import codecs
import math
import os
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np

from optim.files import PathLike
from optim.runtime import Shape

from .values import MAX_COMPRESSION_RATIO, Opaque, check_depth, decode_utf16_rows, unwrap_single

HEADER_BYTES = 128
BYTE_ORDERS = {b"IM": "<", b"MI": ">"}

_TAG_BYTES = 8
_CHUNK_BYTES = 1 << 16

# Element types
_MATRIX = 14
_COMPRESSED = 15
_ELEMENT_DTYPES = {
    1: "i1",
    2: "u1",
    3: "i2",
    4: "u2",
    5: "i4",
    6: "u4",
    7: "f4",
    9: "f8",
    12: "i8",
    13: "u8",
    17: "u2",
}
_UTF16_TYPES = {4, 17}
_ENCODINGS = {1: "latin-1", 2: "latin-1", 16: "utf-8", 18: "utf-32"}

# Array classes
_CELL = 1
_STRUCT = 2
_OBJECT = 3
_CHAR = 4
_SPARSE = 5
_FUNCTION = 16
_OPAQUE = 17
_CLASS_DTYPES = dict(enumerate(["f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"], 6))
_OPAQUE_KINDS = {_SPARSE: "sparse", _FUNCTION: "function_handle", _OPAQUE: "object"}

# Array flags
_CLASS_MASK = 0xFF
_LOGICAL_FLAG = 0x200
_COMPLEX_FLAG = 0x800


def read_version5(path: PathLike) -> dict[str, object]:
    variables = {}
    with open(path, "rb") as file:
        byte_order = BYTE_ORDERS[file.read(HEADER_BYTES)[-2:]]
        file_size = os.fstat(file.fileno()).st_size
        while tag := file.read(_TAG_BYTES):
            element_type, size = struct.unpack(byte_order + "II", tag)
            start = file.tell()
            if start + size > file_size:
                raise ValueError(f"a variable needs {size} bytes, but has only {file_size - start}")
            if element_type == _COMPRESSED:
                inflater = _Inflater(file, size)
                parser = _ElementParser(inflater.read, byte_order)
                name, value = parser.read_matrix(MAX_COMPRESSION_RATIO * size, depth=0)
                inflater.verify_end()
            else:
                file.seek(start - _TAG_BYTES)
                parser = _ElementParser(file.read, byte_order)
                name, value = parser.read_matrix(_TAG_BYTES + size, depth=0)
                size += -size % 8
            file.seek(start + size)
            if name and not name.startswith("__"):  # the function workspace has no name
                variables[name] = value
    return variables


class _Inflater:
    """Decompresses the next `size` bytes of `file` on demand."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file = file
        self.remaining_bytes = size
        self.decompressor = zlib.decompressobj()

    def read(self, size: int) -> bytes:
        """`size` decompressed bytes, or fewer at the end of the stream."""
        chunks = []
        while size and not self.decompressor.eof:
            compressed = self.decompressor.unconsumed_tail
            if not compressed:
                compressed = self.file.read(min(self.remaining_bytes, _CHUNK_BYTES // 4))
                self.remaining_bytes -= len(compressed)
            chunk = self.decompressor.decompress(compressed, size)
            if not chunk and not compressed:
                break
            chunks.append(chunk)
            size -= len(chunk)
        return b"".join(chunks)

    def verify_end(self) -> None:
        """Read past any padding to the end of the stream, where zlib verifies its checksum."""
        self.read(_TAG_BYTES)
        if not self.decompressor.eof:
            raise ValueError("the length of a compressed variable does not match its tag")


class _ElementParser:
    """Parses data elements from a stream.

    The `end` argument of a method is the position at which the enclosing element ends. Every size
    is validated against it before memory is allocated.
    """

    def __init__(self, read: Callable[[int], bytes], byte_order: str) -> None:
        self.read = read
        self.byte_order = byte_order
        self.position = 0

    def read_matrix(self, end: int, depth: int) -> tuple[str, object]:
        """The name and the value of the next matrix element."""
        check_depth(depth)
        element_type, size, padding = self._read_tag(end)
        if element_type != _MATRIX:
            raise ValueError(f"expected an array, got an element of type {element_type}")
        matrix_end = self.position + size
        result = self._read_matrix_content(matrix_end, depth) if size else ("", np.empty((1, 0)))
        if self.position != matrix_end:
            raise ValueError(f"an array has {matrix_end - self.position} bytes after its content")
        if depth:
            self._read_bytes(padding)
        return result

    def _read_matrix_content(self, end: int, depth: int) -> tuple[str, object]:
        size = end - self.position
        flags, _ = struct.unpack(self.byte_order + "II", self._read_element(end))
        array_class = flags & _CLASS_MASK
        shape: Shape = ()
        if array_class != _OPAQUE:
            shape = tuple(np.frombuffer(self._read_element(end), self.byte_order + "i4").tolist())
        name = self._read_element(end).decode("utf-8", "replace")
        if array_class == _OBJECT or array_class in _OPAQUE_KINDS:
            kind = _OPAQUE_KINDS.get(array_class) or self._read_element(end).decode("latin-1")
            for _ in self._iter_chunks(end - self.position):
                pass
            return name, Opaque(kind)
        count = math.prod(shape)
        if len(shape) < 2 or min(shape) < 0 or count > size:
            raise ValueError(f"an array of shape {shape} cannot be stored in {size} bytes")
        if array_class == _CELL:
            return name, [self.read_matrix(end, depth + 1)[1] for _ in range(count)]
        if array_class == _STRUCT:
            return name, self._read_struct_array(count, end, depth)
        if array_class == _CHAR:
            return name, self._read_char_array(shape, end)
        if array_class in _CLASS_DTYPES:
            return name, self._read_numeric_array(flags, shape, end)
        raise ValueError(f"the array {name!r} has the unknown class {array_class}")

    def _read_struct_array(self, count: int, end: int, depth: int) -> object:
        (name_length,) = struct.unpack(self.byte_order + "i", self._read_element(end))
        packed_names = self._read_element(end)
        field_names = []
        occurrences: Counter[str] = Counter()
        for start in range(0, len(packed_names), name_length) if packed_names else ():
            padded_name = packed_names[start : start + name_length]
            name = padded_name.partition(b"\0")[0].decode("utf-8", "replace")
            # A file may repeat a field name; the repetitions are numbered as by SciPy.
            field_names.append(f"_{occurrences[name]}_{name}" if occurrences[name] else name)
            occurrences[name] += 1
        records = [
            {name: self.read_matrix(end, depth + 1)[1] for name in field_names}
            for _ in range(count)
        ]
        return unwrap_single(records)

    def _read_char_array(self, shape: Shape, end: int) -> str | list[str]:
        element_type, size, padding = self._read_tag(end)
        count = math.prod(shape)
        if element_type in _UTF16_TYPES and size:
            code_units = np.empty(count, "<u2")
            self._read_values(code_units, element_type, size, padding)
            return decode_utf16_rows(code_units.reshape(shape, order="F"))
        text = ""
        if size:
            if element_type not in _ENCODINGS:
                raise ValueError(f"expected characters, got an element of type {element_type}")
            encoding = _ENCODINGS[element_type]
            if encoding == "utf-32":
                encoding += "-le" if self.byte_order == "<" else "-be"
            for decoded in codecs.iterdecode(self._iter_chunks(size), encoding, "replace"):
                text += decoded
        self._read_bytes(padding)
        if not count:
            return ""
        text = text or " " * count  # MATLAB may omit the content of a blank string
        row_count = shape[0]
        if row_count > 1 and len(text) != count:
            raise ValueError(f"a char array of shape {shape} has {len(text)} characters")
        return unwrap_single([text[row::row_count] for row in range(row_count)])

    def _read_numeric_array(self, flags: int, shape: Shape, end: int) -> np.ndarray:
        dtype = np.dtype(bool if flags & _LOGICAL_FLAG else _CLASS_DTYPES[flags & _CLASS_MASK])
        if flags & _COMPLEX_FLAG:
            dtype = np.dtype(np.complex64 if dtype == np.float32 else np.complex128)
        array = np.empty(shape, dtype, order="F")
        values = array.reshape(-1, order="F")
        for component in (values.real, values.imag) if flags & _COMPLEX_FLAG else (values,):
            self._read_values(component, *self._read_tag(end))
        return array

    def _read_values(self, output: np.ndarray, element_type: int, size: int, padding: int) -> None:
        """Fill the vector `output`. MATLAB may store the values in a narrower type."""
        if element_type not in _ELEMENT_DTYPES:
            raise ValueError(f"expected numbers, got an element of type {element_type}")
        stored_dtype = np.dtype(self.byte_order + _ELEMENT_DTYPES[element_type])
        if size != output.size * stored_dtype.itemsize:
            raise ValueError(f"expected {output.size} values of {stored_dtype}, got {size} bytes")
        start = 0
        for chunk in self._iter_chunks(size):
            values = np.frombuffer(chunk, stored_dtype)
            output[start : start + len(values)] = values
            start += len(values)
        self._read_bytes(padding)

    def _read_tag(self, end: int) -> tuple[int, int, int]:
        """The type of the next element, its size, and the size of the padding after it."""
        (element_type,) = struct.unpack(self.byte_order + "I", self._read_bytes(4))
        if size := element_type >> 16:  # a small element shares 8 bytes with its tag
            element_type &= 0xFFFF
            padded_size = 4
        else:
            (size,) = struct.unpack(self.byte_order + "I", self._read_bytes(4))
            padded_size = size + -size % 8
        available = min(padded_size, end - self.position)
        if size > available:
            raise ValueError(f"an element needs {size} bytes, but only {available} are left")
        return element_type, size, available - size

    def _read_element(self, end: int) -> bytes:
        _, size, padding = self._read_tag(end)
        return self._read_bytes(size + padding)[:size]

    def _iter_chunks(self, size: int) -> Iterator[bytes]:
        for start in range(0, size, _CHUNK_BYTES):
            yield self._read_bytes(min(size - start, _CHUNK_BYTES))

    def _read_bytes(self, size: int) -> bytes:
        content = self.read(size)
        if len(content) != size:
            raise ValueError(f"a variable ends early: expected {size} bytes, got {len(content)}")
        self.position += size
        return content
