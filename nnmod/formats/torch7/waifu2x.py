"""The modules of waifu2x's package w2nn that have no equivalent in `nn`."""

from optim.runtime import Array, Shape, formula

from ... import kernels, layers
from ...core.arrays import zeros_like
from ...core.checks import expect_arrays, expect_shape, expect_table, validate_integer
from ...core.module import Module
from ...trees import ArrayTree, Table

_mix_branches = formula(lambda a, b, alpha: 2 * ((1 - alpha) * a + alpha * b))
_split_gradient = formula(lambda grad, beta: (beta * grad, (1 - beta) * grad))


class InplaceClip01(layers.HardTanh):
    """y = min(max(x, 0), 1). The gradient passes unchanged, also where x is clipped."""

    replayable = True

    def __init__(self) -> None:
        super().__init__(0.0, 1.0, inplace=True)

    def updateGradInput(self, input: Array, gradOutput: Array) -> Array:
        self.gradInput = gradOutput
        return gradOutput


class AuxiliaryLossTable(Module):
    """Returns its input table in training mode, and only the entry `index` in evaluation mode."""

    takes = "table"
    replayable = True

    def __init__(self, index: int = 0) -> None:
        self.index = validate_integer(self, "index", index, 0)

    def updateOutput(self, input: Table) -> ArrayTree:
        expect_table(input)
        if self.index >= len(input):
            raise ValueError(f"index is {self.index}, but the table has {len(input)} entries")
        self._saved = self.train
        self.output = list(input) if self.train else input[self.index]
        return self.output

    def updateGradInput(self, input: Table, gradOutput: ArrayTree) -> ArrayTree:
        self.gradInput = gradOutput
        if not self._saved:
            self.gradInput = [
                gradOutput if index == self.index else zeros_like(entry)
                for index, entry in enumerate(input)
            ]
        return self.gradInput


class ShakeShakeTable(Module):
    """From [a, b], y = a + b in evaluation mode, and 2 ((1 - alpha) a + alpha b) in training mode.

    alpha is uniform in [0, 1) for each sample. In training mode the gradients are beta gradOutput
    and (1 - beta) gradOutput, for another such draw beta (Gastaldi, 2017).
    """

    takes = "table"
    replayable = True

    def updateOutput(self, input: Table) -> Array:
        expect_arrays(input, 2)
        a, b = input
        expect_shape(b, a.shape)
        if not self.train:
            self._saved = None
            self.output = kernels.add(a, b)
            return self.output
        per_sample = kernels.empty((len(a), *[1] * (a.ndim - 1)), a)
        self.output = _mix_branches(a, b, kernels.uniform(per_sample))
        self._saved = kernels.uniform(per_sample)
        return self.output

    def updateGradInput(self, input: Table, gradOutput: Array) -> Table:
        beta = self._saved
        self.gradInput = [gradOutput] * 2 if beta is None else [*_split_gradient(gradOutput, beta)]
        return self.gradInput


class DepthExpand2x(layers.PixelShuffle):
    """y[c, 2h + i, 2w + j] = x[(2i + j) C + c, h, w], from (N, 4C, H, W) to (N, C, 2H, 2W)."""

    def __init__(self) -> None:
        super().__init__(2)

    def _create_view(self, x: Array) -> tuple[Array, Shape]:
        expect_shape(x, ("N", "C", "H", "W"))
        _, shape = super()._create_view(x)
        blocks = kernels.reshape(x, (len(x), 2, 2, shape[1], *x.shape[2:]))
        return blocks.transpose(0, 3, 4, 1, 5, 2), shape
