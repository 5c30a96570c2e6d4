"""The GPU's graph passes keep the results, and remove the launches that they should."""

import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn
from nnmod import kernels
from nnmod.core.cache import get_cache
from nnmod.execution.arena import Arena
from nnmod.execution.compiled import CompiledGraph
from nnmod.execution.passes import optimize_graph
from nnmod.execution.tracer import Tracer, TraceSettings
from nnmod.kernels.cuda import matrices, small_products
from optim.runtime import formula, portable
from optim.runtime.context import TRACER, run_with
from tests.cuda.comparison import check_with_many_seeds


def compare_optimized_graph(cupy, function, arrays, tolerance=1e-12):
    """Check the results of `function`, and its effect on `arrays`. Returns the graph's listing."""
    device_arrays = [cupy.asarray(array) for array in arrays]
    tracer = Tracer(TraceSettings(0, None))
    outputs = list(map(tracer.to_view, run_with(TRACER, tracer, function, *device_arrays)))
    graph = optimize_graph(tracer.build_graph(outputs), 0)
    compiled = CompiledGraph(graph, Arena(0))
    compiled.run(None)
    with portable():
        expected = [list(function(*arrays)), arrays]
    assert_close([list(map(compiled.get_array, outputs)), device_arrays], expected, tolerance)
    return [operation.primitive.name for operation in graph.operations]


exponentiate = formula(lambda x, shift: np.exp(x - shift))
blend = formula(lambda a, b, fraction: np.where(a > b, a, a + fraction * (b - a)))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((300, 3), 1, np.float32),
        ((2, 5, 100), 2, np.float64),
        ((7, 3, 5), 1, np.float32),
        ((5, 300), 1, np.float32),
        ((2, 2000), 1, np.float32),
    ],
)
def test_softmax_and_moving_average_are_one_kernel(cupy, generated_kernels, shape, axis, dtype):
    def compute_softmax(x, average):
        maximum = kernels.reduce_max(x, axis)
        weights = exponentiate(x, maximum)
        blend(average, maximum, 0.25, out=average)
        kernels.add(x, average, out=x)
        return [kernels.divide(weights, kernels.reduce_sum(weights, axis))]

    x = np.random.default_rng(0).normal(-9, 1, shape).astype(dtype)
    arrays = [x, x.mean(axis, keepdims=True)]
    assert len(compare_optimized_graph(cupy, compute_softmax, arrays, 1e-5)) == 1


def run_random_formulas(memory, seed):
    """Formulas and reductions on new arrays, and on overlapping views of the (5, 4) `memory`."""
    random = np.random.default_rng(seed)
    values = [memory[:4], memory[1:], memory[:4].T, memory[0][None], memory[:4, :1], memory[0, :1]]
    for _ in range(14):
        a, b = (values[-min(random.geometric(0.25), len(values))] for _ in range(2))
        match random.integers(7):
            case 0 | 1:
                values.append(blend(a, b, random.random()))
            case 2:
                values.append(kernels.subtract.sum(a, b, axis=-1))
            case 3:
                values.append(kernels.reduce_max(a, [0, -1, None][random.integers(3)]))
            case 4:
                values.append(a.T)
            case 5:
                source = kernels.copy(b)
                if np.broadcast_shapes(a.shape, b.shape) == a.shape:
                    kernels.add_scaled(a, source, 0.5)
            case 6 if a.ndim == b.ndim == 2 and a.shape[1] == len(b):
                values.append(kernels.matmul(a, b, scale=0.25))
    return values[-3:]


def test_row_fusion_keeps_results_of_random_programs(cupy):
    names = []

    def check_case(random):
        seed = random.integers(2**32)
        arrays = [random.normal(size=(5, 4))]
        names.extend(compare_optimized_graph(cupy, lambda x: run_random_formulas(x, seed), arrays))

    check_with_many_seeds(check_case, 150)
    assert sum(name.startswith("rows") for name in names) > 100


GEOMETRY = kernels.ConvolutionGeometry((1, 1), ((1, 1), (1, 1)), (1, 1))


@pytest.mark.parametrize(("updates_weight", "copy_count"), [(False, 2), (True, 3)])
def test_convolutions_share_copies_until_source_changes(cupy, updates_weight, copy_count):
    def run_passes(x, weight, bias, gradWeight):
        y = kernels.multiply(kernels.convolve(x, weight, bias, GEOMETRY), 2)
        kernels.accumulate_weight_gradient(gradWeight, x, y, GEOMETRY)
        if updates_weight:
            kernels.multiply(weight, 0.5, out=weight)
        return [kernels.convolve_transposed(y, weight, GEOMETRY, x.shape[2:])]

    nn.setPrecision("tf32")
    random = np.random.default_rng(0)
    shapes = (2, 3, 5, 4), (2, 3, 3, 3), (2,), (2, 3, 3, 3)
    arrays = [random.normal(size=shape).astype(np.float32) for shape in shapes]
    names = compare_optimized_graph(cupy, run_passes, arrays, 1e-2)
    assert " ".join(names).count("identity") == copy_count
    assert "add+multiply" in names  # the bias


def test_matrix_and_transpose_share_aligned_copy(cupy, monkeypatch):
    monkeypatch.setattr(small_products, "MAX_ROW_COUNT", 0)
    monkeypatch.setattr(matrices, "MIN_ALIGNED_MULTIPLICATION_COUNT", 0)
    monkeypatch.setattr(matrices, "MIN_ALIGNED_USE_COUNT", 0)

    def run_passes(x, parameters):
        weight = parameters[2:].reshape(4, 8)
        return [kernels.matmul(kernels.matmul(x, weight.T), weight)]

    nn.setPrecision("tf32")
    arrays = [np.random.default_rng(0).normal(size=s).astype(np.float32) for s in [(3, 8), 34]]
    assert compare_optimized_graph(cupy, run_passes, arrays, 1e-2) == [
        "identity",
        "matmul",
        "matmul",
    ]


@pytest.mark.parametrize(
    ("create_layer", "shape"),
    [
        (nn.LogSoftMax, (6, 8)),
        (lambda: nn.LayerNorm(8), (3, 5, 8)),
        (lambda: nn.RMSNorm(8), (3, 5, 8)),
        (lambda: nn.GroupNorm(2, 4), (3, 4, 5, 8)),
        (lambda: nn.InstanceNorm(4), (3, 4, 5, 8)),
        (lambda: nn.SpatialBatchNormalization(4), (3, 4, 5, 8)),
        (lambda: nn.MultiHeadAttention(8, 2, causal=True), (3, 5, 8)),
    ],
)
def test_layer_is_captured_with_fused_rows(cupy, graph_counts, create_layer, shape):
    nn.manualSeed(0)
    cpu_model = nn.Sequential(nn.Mul(), create_layer())
    model = cpu_model.clone().cuda()
    batch = np.random.default_rng(0).normal(size=(2, *shape))
    for _ in range(2):
        actual = nn.closure(model, nn.MSECriterion(), *batch)(model.getParameters()[0])
    with portable():
        expected = nn.closure(cpu_model, nn.MSECriterion(), *batch)(cpu_model.getParameters()[0])
    assert_close(actual, list(expected), 1e-4)
    assert graph_counts.launched == 1
    (graph,) = get_cache(model).get_graphs()
    assert "rows<" in str(graph)
