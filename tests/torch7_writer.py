"""Writes Torch7 files for the cases that the reference files lack: GPUs, old versions, Windows.

formats/torch7/test_reading.py checks it against files from Torch7 itself.
"""

import struct

import numpy as np

ELEMENT_TYPES = {"uint8": "Byte", "int8": "Char", "int16": "Short", "int32": "Int", "int64": "Long"}
ELEMENT_TYPES |= {"float16": "Half", "float32": "Float", "float64": "Double"}


class Lua:
    """An instance of a Torch class. `header` is a value that the class writes first."""

    def __init__(self, name, /, header=None, **fields):
        self.name = name
        self.header = header
        self.fields = fields


class Function:
    def __init__(self, kind, *upvalues):
        self.kind = kind
        self.upvalues = list(upvalues)


class Sizes(list):
    """A LongStorage."""


class Writer:
    def __init__(self, ascii=False, long="q", cuda=False, versioned=True):
        self.ascii = ascii
        self.long = long
        self.cuda = cuda
        self.versioned = versioned
        self.chunks = []
        self.indices = {}
        self.written = []  # keeps the values alive, so that their ids stay unique

    def write_numbers(self, code, *values):
        if not self.ascii:
            self.chunks.append(struct.pack(f"<{len(values)}{code}", *values))
        elif values:
            self.chunks.append(" ".join(map(repr, values)).encode() + b"\n")

    def write_string(self, string):
        raw = string.encode() if isinstance(string, str) else string
        self.write_numbers("i", len(raw))
        self.chunks.append(raw + (b"\n" if self.ascii and raw else b""))

    def write_reference(self, kind, value, name=None):
        """Write the type tag and index. Returns whether the value's contents must follow."""
        self.written.append(value)
        is_new = id(value) not in self.indices
        self.write_numbers("i", kind)
        self.write_numbers("i", self.indices.setdefault(id(value), len(self.indices) + 1))
        for string in ["V 1", name][not self.versioned :] if is_new and name else ():
            self.write_string(string)
        return is_new

    def write_storage(self, owner, vector, prefix):
        if self.write_reference(4, owner, f"{prefix}Storage"):
            self.write_numbers(self.long, vector.size)
            self.write_numbers(
                self.long if vector.dtype == np.int64 else vector.dtype.char, *vector.tolist()
            )

    def write_tensor(self, array):
        kind = ELEMENT_TYPES[array.dtype.name]
        prefix = "torch." + (f"Cuda{kind}".removesuffix("Float") if self.cuda else kind)
        if not self.write_reference(4, array, f"{prefix}Tensor"):
            return
        if not array.size:  # Torch7's empty tensor has no axes and no storage
            self.write_numbers("i", 0)
            self.write_numbers(self.long, 1)
            self.write_numbers("i", 0)
        else:
            self.write_numbers("i", array.ndim)
            self.write_numbers(self.long, *array.shape)
            self.write_numbers(
                self.long, *(step // array.itemsize for step in array.copy().strides)
            )
            self.write_numbers(self.long, 1)
            self.write_storage(object(), array.ravel(), prefix)

    def write(self, value):
        """Without recursion, as graphs nest deeply."""
        pending = [value]
        while pending:
            pending += reversed(self.write_head(pending.pop()) or [])
        return b"".join(self.chunks)

    def write_head(self, value):
        """Write the value's own part. Returns the values that follow."""
        if value is None:
            self.write_numbers("i", 0)
        elif isinstance(value, bool):
            self.write_numbers("i", 5)
            self.write_numbers("i", int(value))
        elif isinstance(value, int | float):
            self.write_numbers("i", 1)
            self.write_numbers("d", value)
        elif isinstance(value, str | bytes):
            self.write_numbers("i", 2)
            self.write_string(value)
        elif isinstance(value, np.ndarray):
            self.write_tensor(value)
        elif isinstance(value, Sizes):
            self.write_storage(value, np.array(value, np.int64), "torch.Long")
        elif isinstance(value, Function):
            if value.kind == 6:
                self.write_numbers("i", 6)
            elif not self.write_reference(value.kind, value):
                return []
            self.write_string(b"\x1bLJ\x02 not real code")
            return [value.upvalues]
        elif isinstance(value, Lua):
            if self.write_reference(4, value, value.name):
                return [value.header, value.fields][value.header is None :]
        elif self.write_reference(3, value):
            self.write_numbers("i", len(value))
            pairs = value.items() if isinstance(value, dict) else enumerate(value, 1)
            return [item for pair in pairs for item in pair]
        return []


def serialize(value, **options):
    return Writer(**options).write(value)
