"""The optimizers' formulas, which avoid compiling and repeated work where that pays."""

from typing import Any

import numpy as np

from .runtime import Array, Formula, on_gpu
from .runtime.context import HAS_MODE, USE_REFERENCE, run_with
from .runtime.formula import Operands, Reduction, as_tuple
from .runtime.registry import attach_entry, get_trainable_slices, is_model_vector
from .runtime.replay import FormulaReplay

MAX_UNCOMPILED_SIZE = 1024  # elements; NumPy then takes microseconds, and compiling takes seconds


class VectorFormula(Formula):
    """A formula whose first operand has the size of `x`. NumPy computes it if that is small.

    A model's flat vector is exempt, as the model needs the compiler anyway.
    """

    def apply(self, operands: Operands, out: Any, reduction: Reduction) -> Any:
        vector = operands[0]
        is_small = type(vector) is np.ndarray and vector.size <= MAX_UNCOMPILED_SIZE
        if is_small and not is_model_vector(vector):
            return run_with(USE_REFERENCE, True, super().apply, operands, out, reduction)
        return super().apply(operands, out, reduction)


class UpdateFormula(VectorFormula):
    """A formula that updates its first operand `x`, and the method's state, in place.

    For a model's flat vector, it replays the launches of the previous step if the arrays are the
    same. On the CPU it also skips long runs of frozen elements.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._replays: dict[int, FormulaReplay] = {}  # by the id of x

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        x = operands[0]
        values = operands + out if type(out) is tuple else (*operands, out)
        replay = self._replays.get(id(x))
        if replay is not None and not HAS_MODE.get() and replay.try_running(values):
            return out
        if not (is_model_vector(x) and x.size):
            return self.apply(operands, out, None)
        if HAS_MODE.get() or not FormulaReplay.supports_values(values):
            self._update_trainable(operands, out)
        else:
            replay = _import_replay_class(x)(lambda: self._update_trainable(operands, out), values)
            attach_entry(self._replays, x, replay)
            replay.try_running(values)
        return out

    def _update_trainable(self, operands: Operands, out: Any) -> None:
        if on_gpu(operands[0]):  # one launch costs less than one per slice
            Formula.apply(self, operands, out, None)
            return
        for span in get_trainable_slices(operands[0]):
            outputs = _slice_arrays(as_tuple(out), span)
            Formula.apply(self, _slice_arrays(operands, span), outputs, None)


def _import_replay_class(x: Array) -> type[FormulaReplay]:
    if on_gpu(x):
        from .runtime.cuda.replay import CudaFormulaReplay

        return CudaFormulaReplay
    from .runtime.cpu.replay import CpuFormulaReplay  # which loads Numba

    return CpuFormulaReplay


def _slice_arrays(values: Operands, span: slice) -> Operands:
    return tuple(value[span] if isinstance(value, np.ndarray) else value for value in values)


vector_formula = VectorFormula
update_formula = UpdateFormula
