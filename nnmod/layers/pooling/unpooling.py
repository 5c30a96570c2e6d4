"""Max unpooling: scatters values to a max pooling's argmax indices (Zeiler and Fergus, 2014)."""

from optim.runtime import Array, invalidate_trace
from optim.runtime.arrays import SymbolicArray

from ... import kernels
from ..spatial import SpatialModule
from .standard import MaxPooling

__all__ = ["SpatialMaxUnpooling", "VolumetricMaxUnpooling"]


class MaxUnpooling(SpatialModule):
    """The base of unpooling. It is traced only if its pooling ran earlier in the same trace."""

    replayable = True

    def __init__(self, poolingModule: MaxPooling) -> None:
        name = type(self).__name__
        if not isinstance(poolingModule, MaxPooling) or poolingModule.axes != self.axes:
            raise TypeError(
                f"{name}: poolingModule must be the nn.{name.replace('Unpooling', 'Pooling')} "
                f"that it inverts, got {poolingModule!r}"
            )
        if poolingModule._get_per_axis("k", 0) != poolingModule._get_per_axis("d", 0):
            raise ValueError(f"{name}: the stride of {poolingModule} must equal its window")
        self.pooling = poolingModule

    def updateOutput(self, input: Array) -> Array:
        is_traced = isinstance((self.pooling._saved or [None])[0], SymbolicArray)
        if not is_traced:
            invalidate_trace()  # a replay would not see the pooling's later indices
        if self.pooling._saved is None:
            raise RuntimeError(f"its {self.pooling} must run forward first")
        batch = self._as_batch(input)
        argmax_indices, size = self.pooling._saved
        if batch.shape != argmax_indices.shape:
            raise ValueError(
                f"expected the shape of its pooling's latest output, {argmax_indices.shape}, "
                f"got {batch.shape}"
            )
        # The next forward of the pooling's own model overwrites indices from outside the trace.
        self._saved = argmax_indices if is_traced else argmax_indices.copy(order="K")
        output = kernels.scatter_to_argmax(batch, argmax_indices, size)
        self.output = self._restore_layout(output, input)
        return self.output

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        gradInput = kernels.gather_at_argmax(self._as_batch(gradOutput), self._saved)
        self.gradInput = self._restore_layout(gradInput, input)
        return self.gradInput

    def _format_details(self) -> str:
        return f" associated to {self.pooling}"


class SpatialMaxUnpooling(MaxUnpooling):
    """Writes each value to the position where a 2-D max pooling found its maximum; the rest is 0.

    `poolingModule` is a SpatialMaxPooling whose stride equals its window size. The input has the
    shape of its latest output, and the output has the shape of its latest input.
    """


class VolumetricMaxUnpooling(MaxUnpooling):
    """Writes each value to the position where a 3-D max pooling found its maximum; the rest is 0.

    `poolingModule` is a VolumetricMaxPooling. The rules are those of SpatialMaxUnpooling.
    """

    axes = "THW"
