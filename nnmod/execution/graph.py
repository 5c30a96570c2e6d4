"""The graph: a list of primitive operations with explicit reads and writes."""

import bisect
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from optim.runtime import Array, Shape
from optim.runtime.arrays import get_dense_strides

from ..kernels.primitive import Primitive


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory. The graph allocates it, unless it is external, as a parameter is."""

    nbytes: int
    is_external: bool = False
    memory: Array | None = None
    """If known for an external buffer, all of it as a vector."""


@dataclass(frozen=True, slots=True)
class View:
    """An array within a buffer. `offset` and `strides` are in bytes.

    In an external buffer, `offset` is the address and `array` is the array itself.
    """

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype
    array: Array | None = field(default=None, compare=False, repr=False)

    @classmethod
    def allocate(cls, shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> View:
        """A view of the whole of a new buffer, by default in C order."""
        if strides is None:
            strides = get_dense_strides(shape, range(len(shape)), dtype.itemsize)
        return cls(Buffer(math.prod(shape) * dtype.itemsize), 0, shape, strides, dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def get_byte_range(self) -> tuple[int, int]:
        """The offset of the first byte, and that of the byte after the last."""
        start = stop = self.offset
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                start += (length - 1) * stride
            else:
                stop += (length - 1) * stride
        return start, stop + self.dtype.itemsize

    def get_layout(self) -> Shape:
        """The strides of the axes that are longer than 1. The others do not affect addresses."""
        return tuple(s for n, s in zip(self.shape, self.strides, strict=True) if n > 1)

    def is_dense(self) -> bool:
        """Whether the elements fill the byte range, in any order of the axes."""
        expected_stride = self.dtype.itemsize
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride != expected_stride:
                return False
            expected_stride *= length
        return True

    def covers_buffer(self) -> bool:
        """Whether this is the whole of a buffer that the graph allocates."""
        return not self.buffer.is_external and self.nbytes == self.buffer.nbytes and self.is_dense()

    def is_same(self, other: object) -> bool:
        """Whether `other` is a view of the same elements at the same indices."""
        return (
            isinstance(other, View)
            and self.buffer is other.buffer
            and (self.offset, self.shape, self.dtype) == (other.offset, other.shape, other.dtype)
            and self.get_layout() == other.get_layout()
        )

    def overlaps(self, other: View) -> bool:
        """Whether the byte ranges intersect, which they also do for interleaved views."""
        if self.buffer is not other.buffer:
            return False
        start, stop = self.get_byte_range()
        other_start, other_stop = other.get_byte_range()
        return start < other_stop and other_start < stop


@dataclass(frozen=True, slots=True, eq=False)
class Operation:
    """One application of a primitive: `primitive.run(outputs, inputs)`."""

    primitive: Primitive
    outputs: tuple[View, ...]
    inputs: tuple[object, ...]
    """Views, and static arguments such as numbers or a convolution's geometry."""

    accumulates: bool = False
    """Whether the last output is also read."""

    label: str = ""
    """The path of the layer that recorded it, as a prefix for error messages."""

    is_observed: bool = False
    """Whether a callback already received its result. No pass may then change its rounding."""

    def iter_views(self) -> Iterator[View]:
        return (value for value in (*self.outputs, *self.inputs) if type(value) is View)

    def iter_reads(self) -> Iterator[View]:
        for value in self.inputs:
            if type(value) is View:
                yield value
        if self.accumulates:
            yield self.outputs[-1]


@dataclass(frozen=True)
class Graph:
    """Operations in execution order. The caller fills `inputs` and reads `outputs`."""

    operations: list[Operation]
    inputs: list[View]
    outputs: list[View]

    def __str__(self) -> str:
        return "\n".join(_GraphPrinter().format_lines(self))


class BufferUses:
    """For each buffer of a graph, the indices of the operations that read it and that write it."""

    def __init__(self, graph: Graph) -> None:
        self.readers: defaultdict[Buffer, list[int]] = defaultdict(list)
        self.writers: defaultdict[Buffer, list[int]] = defaultdict(list)
        self.graph_inputs = {view.buffer for view in graph.inputs}
        self.graph_outputs = {view.buffer for view in graph.outputs}
        self.barriers = {i for i, op in enumerate(graph.operations) if op.primitive.is_barrier}
        for index, operation in enumerate(graph.operations):
            for buffer in {view.buffer for view in operation.iter_reads()}:
                self.readers[buffer].append(index)
            for buffer in {view.buffer for view in operation.outputs}:
                self.writers[buffer].append(index)

    def is_assigned_once(self, buffer: Buffer) -> bool:
        """Whether the buffer holds the same values from its first write to the graph's end."""
        write_count = len(self.writers[buffer]) + (buffer in self.graph_inputs)
        return not buffer.is_external and write_count == 1

    def find_sole_reader(self, operation: Operation) -> int | None:
        """The index of the one operation that reads the one result, if nothing else needs that."""
        if len(operation.outputs) != 1 or operation.accumulates or operation.is_observed:
            return None
        result = operation.outputs[0]
        readers = self.readers[result.buffer]
        is_private = (
            self.is_assigned_once(result.buffer) and result.buffer not in self.graph_outputs
        )
        return readers[0] if is_private and result.covers_buffer() and len(readers) == 1 else None

    def can_write_early(self, result: View, reader: Operation) -> bool:
        """Whether the producer of `result` could write the one output of `reader` in its place."""
        if len(reader.outputs) != 1 or getattr(reader.primitive, "reduction", None):
            return False
        output = reader.outputs[0]
        return (
            output.covers_buffer()
            and self.is_assigned_once(output.buffer)
            and dataclasses.replace(output, buffer=result.buffer).is_same(result)
        )


class RangeSet:
    """A union of half-open ranges, stored as the sorted edges of its disjoint parts."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def intersects(self, start: int, stop: int) -> bool:
        left, right = self._find_edges(start, stop)
        return left != right or left % 2 == 1

    def add_range(self, start: int, stop: int) -> None:
        left, right = self._find_edges(start, stop)
        self._edges[left:right] = [start][left % 2 :] + [stop][right % 2 :]

    def _find_edges(self, start: int, stop: int) -> tuple[int, int]:
        return bisect.bisect_right(self._edges, start), bisect.bisect_left(self._edges, stop)


class _GraphPrinter:
    """Names allocated buffers %0, %1, ... and external ones $0, $1, ..."""

    def __init__(self) -> None:
        self._names: dict[Buffer, str] = {}
        self._counts = {"%": 0, "$": 0}
        self._origins: defaultdict[Buffer, int] = defaultdict(int)

    def format_lines(self, graph: Graph) -> Iterator[str]:
        self._find_origins(graph)
        yield f"inputs {', '.join(map(self._format_value, graph.inputs))}"
        yield from self._format_operations(graph, "  ")
        yield f"outputs {', '.join(map(self._format_value, graph.outputs))}"

    def _find_origins(self, graph: Graph) -> None:
        for operation in graph.operations:
            for view in operation.iter_views():
                if view.buffer.is_external:
                    origin = self._origins.get(view.buffer, view.offset)
                    self._origins[view.buffer] = min(origin, view.offset)
            if body := getattr(operation.primitive, "body", None):
                self._find_origins(body)

    def _format_operations(self, graph: Graph, indent: str) -> Iterator[str]:
        for operation in graph.operations:
            inputs = ", ".join(map(self._format_value, operation.inputs))
            outputs = ", ".join(map(self._format_value, operation.outputs))
            assignment = "+=" if operation.accumulates else "="
            comment = f"  # {operation.label.rstrip(': ')}" if operation.label else ""
            yield f"{indent}{outputs} {assignment} {operation.primitive.name}({inputs}){comment}"
            if body := getattr(operation.primitive, "body", None):
                yield from self._format_operations(body, indent + "  ")

    def _format_value(self, value: object) -> str:
        if isinstance(value, View):
            offset = (value.offset - self._origins[value.buffer]) // value.dtype.itemsize
            suffix = f"+{offset}" if offset else ""
            return f"{self._get_name(value.buffer)}{suffix}{list(value.shape)}"
        if isinstance(value, float):
            return f"{value:g}"
        return repr(value) if isinstance(value, int | str | None) else type(value).__name__

    def _get_name(self, buffer: Buffer) -> str:
        if buffer not in self._names:
            prefix = "$" if buffer.is_external else "%"
            self._names[buffer] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self._names[buffer]
