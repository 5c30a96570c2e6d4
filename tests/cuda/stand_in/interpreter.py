"""NumPy in place of generated kernels, for tests whose subject is not the generated code.

Compiling each formula of each layer with g++ and NVRTC takes minutes.
"""

import functools
import math

import numpy as np

from optim.runtime.cuda.driver import get_common_device
from optim.runtime.cuda.plans import trace_formula
from optim.runtime.cuda.programs import Kernel
from optim.runtime.formula import get_kind
from optim.runtime.trace import ARRAY, LOGIC, NUMBER

from .runtime import cuda, enqueue_work


class _NumPyKernel(Kernel):
    """`compute(numbers)` as a kernel."""

    def __init__(self, compute, device):
        self._compute = compute
        self._device = device
        self._get_device = cuda.runtime.getDevice

    def enqueue(self, addresses, floats=()):
        assert self._get_device() == self._device
        enqueue_work(functools.partial(self._compute, floats), cuda.get_current_stream().ptr)


def _launch_function(compute, arrays, numbers):
    _NumPyKernel(compute, get_common_device(arrays)).launch(arrays, (), numbers)


@np.errstate(all="ignore")
def _evaluate_expression(expression, arrays, numbers, dtype, column_count=1):
    """The results of `expression`. None of them shares memory with `arrays`."""
    values = []
    for node in expression.nodes:
        inputs = [np.asarray(values[i], float if node.uniform else dtype) for i in node.inputs]
        if node.op == "array":
            value = arrays[node.value].copy()
        elif node.op in ("number", "constant"):
            value = numbers[node.value] if node.op == "number" else node.value
        elif node.op in ("sum", "max"):
            terms = inputs[0] * np.ones((1, column_count), dtype)
            value = getattr(terms, node.op)(axis=1, keepdims=True)
        elif node.op in LOGIC:
            value = getattr(np, node.op)(*(x.astype(bool) for x in inputs))
        else:
            value = inputs[0] if node.op == "store" else getattr(np, node.op)(*inputs)
        values.append(value)
    return [np.asarray(values[index], dtype) for index in expression.results if index is not None]


def plan_formula(function, operands, layout):
    kinds = tuple(map(get_kind, operands))
    expression = trace_formula(function, kinds)

    def launch_formula(operands, outputs):
        inputs = [x for x, kind in zip(operands, kinds, strict=True) if kind is ARRAY]
        numbers = [x for x, kind in zip(operands, kinds, strict=True) if kind is NUMBER]
        input_values = [x._values for x in inputs]
        output_values = [x._values for x in outputs]

        def compute_formula(numbers):
            results = _evaluate_expression(expression, input_values, numbers, layout.dtype)
            for output, result in zip(output_values, results, strict=True):
                if layout.reduction is not None:
                    reduce = getattr(np.broadcast_to(result, layout.shape), layout.reduction[0])
                    result = reduce(axis=layout.reduced_axes, keepdims=True)
                output[...] = result

        if all(output.size for output in outputs):
            _launch_function(compute_formula, inputs + outputs, numbers)

    return launch_formula


def launch_rows(kernel, arrays, numbers):
    """`RowKernel.launch`."""
    dtype = arrays[0].dtype
    views = []
    for array, (extents, strides, column_stride) in zip(arrays, kernel.indexings, strict=True):
        assert math.prod(extents) == kernel.row_count
        shape = *extents, kernel.column_count if column_stride else 1
        byte_strides = [stride * dtype.itemsize for stride in (*strides, column_stride)]
        views.append(np.lib.stride_tricks.as_strided(array._values, shape, byte_strides))

    def compute_rows(numbers):
        matrices = [view.reshape(kernel.row_count, -1) for view in views]
        results = _evaluate_expression(
            kernel.expression, matrices, numbers, dtype, kernel.column_count
        )
        for view, result in zip(views[-len(results) :], results, strict=True):
            matrix = np.broadcast_to(result, (kernel.row_count, view.shape[-1]))
            view[...] = matrix.reshape(view.shape)

    _launch_function(compute_rows, arrays, numbers)
