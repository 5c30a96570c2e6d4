"""The primitive that runs a subgraph once for each tile of its operands, on the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optim.runtime import Array
from optim.runtime.context import run_with

from ..kernels.constants import CONSTANTS, ConstantPool, prepare_weight
from ..kernels.primitive import Primitive
from .graph import Buffer, Graph, Operation, View
from .passes.buffer_planning import plan_buffers

if TYPE_CHECKING:
    from optim.runtime.cpu.tiles import TileLoop


class _InvariantPool(ConstantPool):
    """The arrays that all tiles share. A weight is then packed once, before the loop."""

    def __init__(self, loop: TileLoop) -> None:
        super().__init__([])
        self._loop = loop
        self._outer_pool = CONSTANTS.get()

    def __contains__(self, array: Array) -> bool:
        return self._loop.is_invariant(array)

    def _call_function[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return self._loop.run_before_loop(
            lambda: run_with(CONSTANTS, self._outer_pool, prepare_weight, function, *arguments)
        )


class Tiled(Primitive):
    """`body` computes the first tile. Its own buffers are scratch memory of each thread.

    `operands` has an entry for each output and input of the operation: the external buffer that
    stands for it in `body`, and the distance between its tiles in bytes.
    """

    def __init__(
        self,
        body: Graph,
        tile_count: int,
        operands: list[tuple[Buffer, int]],
        reusable_inputs: list[list[Buffer]],
    ) -> None:
        super().__init__(f"tiled<{tile_count}>")
        self.body = body
        self.tile_count = tile_count
        self.reusable_inputs = reusable_inputs
        """For each output, the inputs whose memory it may take, as each tile is done with them."""
        self._operands = operands

    def run(self, outputs: Sequence[Array], inputs: Sequence[Any]) -> None:
        from optim.runtime.cpu.tiles import TileLoop  # deferred, because it loads Numba

        loop = TileLoop(self.tile_count)
        locations: dict[Buffer, tuple[Array, int]] = {}
        for (buffer, step), memory in zip(self._operands, (*outputs, *inputs), strict=True):
            locations[buffer] = memory, 0
            if step:
                loop.add_tiled_array(memory, step)
        plan = plan_buffers(self.body)
        scratch = loop.allocate((plan.work_nbytes,), np.dtype(np.uint8), None, plan.work_nbytes)
        locations |= {buffer: (scratch, at.offset) for buffer, at in plan.locations.items()}

        def resolve_value(value: object) -> Any:
            if type(value) is not View:
                return value
            if value.array is not None:
                return value.array
            memory, start = locations[value.buffer]
            return np.ndarray(value.shape, value.dtype, memory, start + value.offset, value.strides)

        def run_operation(operation: Operation) -> None:
            arrays = list(map(resolve_value, operation.outputs))
            operation.primitive.run(arrays, list(map(resolve_value, operation.inputs)))

        pool = _InvariantPool(loop)
        for operation in self.body.operations:
            loop.record(functools.partial(run_with, CONSTANTS, pool, run_operation, operation))
        loop.submit_launches()
