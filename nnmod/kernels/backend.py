"""The interface that each backend package implements."""

from typing import Protocol

from optim.runtime import Array, Shape

from .geometry import ConvolutionGeometry, Windows


class Backend(Protocol):
    """The primitives for one device. Arguments are validated, and have one dtype.

    A primitive writes to its leading arguments and returns nothing. The `choose_*_order` functions
    give the memory order, from the slowest axis to the fastest, in which it expects a new output.
    They read only shapes and strides, so they also serve during tracing.
    """

    def choose_matmul_order(self, a: Array, b: Array) -> Shape: ...

    def choose_convolution_order(
        self, like: Array, weight: Array, geometry: ConvolutionGeometry
    ) -> Shape: ...

    def choose_pooling_order(self, like: Array) -> Shape: ...

    def matmul(
        self, out: Array, a: Array, b: Array, bias: Array | None, scale: float, accumulate: bool
    ) -> None: ...

    def convolve(
        self,
        out: Array,
        input: Array,
        weight: Array,
        bias: Array | None,
        geometry: ConvolutionGeometry,
    ) -> None: ...

    def convolve_transposed(
        self, out: Array, gradient: Array, weight: Array, geometry: ConvolutionGeometry
    ) -> None: ...

    def accumulate_weight_gradient(
        self, out: Array, input: Array, gradient: Array, geometry: ConvolutionGeometry, scale: float
    ) -> None: ...

    def max_pool(
        self, out: Array, argmax_indices: Array, input: Array, windows: tuple[Windows, ...]
    ) -> None: ...

    def gather_at_argmax(self, out: Array, input: Array, argmax_indices: Array) -> None: ...

    def scatter_to_argmax(self, out: Array, values: Array, argmax_indices: Array) -> None: ...

    def sum_pool(self, out: Array, input: Array, windows: tuple[Windows, ...]) -> None: ...

    def sum_pool_backward(
        self, out: Array, gradient: Array, windows: tuple[Windows, ...]
    ) -> None: ...

    def take_rows(self, out: Array, table: Array, indices: Array) -> None: ...

    def add_rows(
        self, table: Array, indices: Array, rows: Array, scale: float, skipped_row: int
    ) -> None: ...

    def uniform(self, out: Array, state: Array) -> None: ...
