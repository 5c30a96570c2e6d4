"""Rewriting the operations of a region as the body of one `Tiled` operation."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

import numpy as np

from ...kernels import arrays
from ...kernels.matrices import MATMUL
from ...kernels.memory import get_address
from ..graph import Buffer, Graph, Operation, View
from ..primitives import Elementwise
from ..tiled import Tiled
from .buffer_planning import maps_in_place
from .splits import Split, slice_first_part


def count_uses(operations: Iterable[Operation]) -> Counter[Buffer]:
    return Counter(view.buffer for operation in operations for view in operation.iter_views())


class TileBuilder:
    """`periods` is from `get_period`. `use_counts` covers the whole graph and its interface."""

    def __init__(
        self,
        members: list[tuple[Operation, Split]],
        periods: dict[Buffer, int],
        tile_count: int,
        use_counts: Counter[Buffer],
    ) -> None:
        self.sums: dict[Operation, list[Operation]] = {}
        """For each member that is a sum over the tiles, the operations that complete it."""
        self._periods = dict(periods)
        self._tile_count = tile_count
        self._private_buffers = {
            buffer: Buffer(-(-buffer.nbytes // period) * period // tile_count)
            for buffer, count in count_uses(member for member, _ in members).items()
            if (period := periods.get(buffer))
            and count == use_counts[buffer]
            and not buffer.is_external
        }
        self._proxies: dict[Buffer, Buffer] = {}  # for the buffers of the enclosing graph
        self._body = [tile for pair in members for tile in self._rewrite_member(*pair)]

    def create_operation(self) -> Operation:
        written = {view.buffer for operation in self._body for view in operation.outputs}
        buffers = sorted(self._proxies, key=lambda buffer: self._proxies[buffer] not in written)
        views = list(map(_view_whole_buffer, buffers))
        output_count = len(written.intersection(self._proxies.values()))
        operands = [(self._proxies[b], self._periods[b] // self._tile_count) for b in buffers]
        outputs, inputs = buffers[:output_count], buffers[output_count:]
        reusable_inputs = self._find_reusable_inputs(outputs, inputs)
        primitive = Tiled(Graph(self._body, [], []), self._tile_count, operands, reusable_inputs)
        return Operation(primitive, tuple(views[:output_count]), tuple(views[output_count:]))

    def _find_reusable_inputs(
        self, outputs: list[Buffer], inputs: list[Buffer]
    ) -> list[list[Buffer]]:
        """The most recently read input comes first, as its tile is probably still cached."""
        first_uses: dict[Buffer, int] = {}
        last_uses: dict[Buffer, int] = {}
        for index, operation in enumerate(self._body):
            for view in operation.iter_views():
                first_uses.setdefault(view.buffer, index)
                last_uses[view.buffer] = index

        def is_reusable(input: Buffer, output: Buffer) -> bool:
            if (input.nbytes, self._periods[input]) != (output.nbytes, self._periods[output]):
                return False
            source, target = self._proxies[input], self._proxies[output]
            if last_uses[source] != first_uses[target]:
                return last_uses[source] < first_uses[target]
            operation = self._body[first_uses[target]]
            writes = [view for view in operation.outputs if view.buffer is target]
            return len(writes) == 1 and maps_in_place(operation, source, writes[0])

        inputs = sorted(inputs, key=lambda buffer: -last_uses[self._proxies[buffer]])
        return [[input for input in inputs if is_reusable(input, output)] for output in outputs]

    def _rewrite_member(self, operation: Operation, split: Split) -> list[Operation]:
        output_count = len(operation.outputs)
        inputs = tuple(map(self._rewrite_value, operation.inputs, split.axes[output_count:]))
        if not split.is_sum:
            outputs = tuple(map(self._rewrite_view, operation.outputs, split.axes))
            return [dataclasses.replace(operation, outputs=outputs, inputs=inputs)]
        self.sums[operation] = []
        outputs = tuple(self._create_partial_sum(operation, view) for view in operation.outputs)
        tile = dataclasses.replace(operation, outputs=outputs, inputs=inputs)
        if not operation.accumulates:
            return [tile]
        if operation.primitive is MATMUL:
            return [dataclasses.replace(tile, inputs=(*inputs[:-1], False), accumulates=False)]
        return [Operation(Elementwise(arrays.identity, None), outputs, (0.0,)), tile]

    def _create_partial_sum(self, operation: Operation, output: View) -> View:
        """The first tile's term of `output`. Also adds the operations that sum the terms."""
        strides = output.strides if output.is_dense() else None
        term = View.allocate(output.shape, output.dtype, strides)
        buffer = Buffer(self._tile_count * term.nbytes)
        self._periods[buffer] = buffer.nbytes
        total = term if operation.accumulates else output
        summation = Operation(
            Elementwise(arrays.identity, None, ("sum", 0)),
            (_prepend_axis(total, 1, total.nbytes),),
            (
                _prepend_axis(
                    dataclasses.replace(term, buffer=buffer), self._tile_count, term.nbytes
                ),
            ),
            label=operation.label,
        )
        self.sums[operation].append(summation)
        if operation.accumulates:
            addition = Elementwise(arrays.add, None)
            self.sums[operation].append(
                Operation(addition, (output,), (output, total), label=operation.label)
            )
        return self._rewrite_view(dataclasses.replace(term, buffer=buffer), None)

    def _rewrite_value(self, value: object, axis: int | None) -> object:
        return self._rewrite_view(value, axis) if isinstance(value, View) else value

    def _rewrite_view(self, view: View, axis: int | None) -> View:
        view = view if axis is None else slice_first_part(view, axis, self._tile_count)
        if view.buffer.is_external:
            if self._periods[view.buffer]:
                self._proxies[view.buffer] = view.buffer
            return view
        if view.buffer not in self._private_buffers:
            proxy = self._proxies.setdefault(view.buffer, Buffer(0, is_external=True))
            return dataclasses.replace(view, buffer=proxy)
        # Only one tile of each period is stored.
        period = self._periods[view.buffer]
        step = period // self._tile_count
        return dataclasses.replace(
            view,
            buffer=self._private_buffers[view.buffer],
            offset=view.offset // period * step + view.offset % period,
            strides=tuple(s if s % period else s // self._tile_count for s in view.strides),
        )


def _view_whole_buffer(buffer: Buffer) -> View:
    if (memory := buffer.memory) is None:
        return View(buffer, 0, (buffer.nbytes,), (1,), np.dtype(np.uint8))
    return View(buffer, get_address(memory), memory.shape, memory.strides, memory.dtype, memory)


def _prepend_axis(view: View, length: int, stride: int) -> View:
    array = None if view.array is None else view.array[None]
    shape, strides = (length, *view.shape), (stride, *view.strides)
    return dataclasses.replace(view, shape=shape, strides=strides, array=array)
