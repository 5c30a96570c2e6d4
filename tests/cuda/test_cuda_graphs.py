"""A replayed CUDA graph has the same effect as its launches run one by one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch7_cases import assert_close

import nnmod as nn
from nnmod import kernels
from nnmod.execution.arena import ScratchPool
from nnmod.execution.executors.cuda import CudaExecutor
from nnmod.kernels.cuda import small_products
from optim.runtime import portable
from optim.runtime.context import LAUNCH_RECORDER, run_with
from optim.runtime.cuda.capture import CapturedGraph

SIZE = 24


def capture_without_running(function):
    """The graph of `function`'s launches, and the arrays that must outlive it."""
    recorder = CudaExecutor(ScratchPool(0), 0)
    run_with(LAUNCH_RECORDER, recorder, function)
    return CapturedGraph(recorder.launches, 0), recorder.retained_arrays


def run_random_kernels(memory, seed):
    """Launch kernels on overlapping views of `memory`, whose shape is (3, SIZE + 1, SIZE)."""
    random = np.random.default_rng(seed)

    def choose_view(index):
        matrix = memory[index]
        views = matrix[:-1], matrix[:-1], matrix[:-1], matrix[1:], matrix[:-1].T, matrix[:0:-1]
        return views[random.integers(len(views))]

    for _ in range(12):
        a, b, out = map(choose_view, random.permutation(3).tolist())
        match random.integers(5):
            case 0:
                kernels.subtract(a, b, out=out)
            case 1:
                kernels.matmul(a, b, out, scale=1 / SIZE, accumulate=True)
            case 2:
                kernels.add_scaled(out, kernels.reduce_sum(a, int(random.integers(2))), 1 / SIZE)
            case 3:
                kernels.add_scaled(out[:, :8], a[:, 8:16], 0.5)
            case 4:
                kernels.copy(kernels.reduce_max(a), out[:1])


def test_graph_preserves_order_of_overlapping_launches(cupy):
    @given(st.integers(0, 2**32))
    def check_seed(seed):
        expected = np.random.default_rng(seed).uniform(-1, 1, (3, SIZE + 1, SIZE))
        memory = cupy.asarray(expected)
        graph, _arrays = capture_without_running(lambda: run_random_kernels(memory, seed))
        graph.replay()
        with portable():
            run_random_kernels(expected, seed)
        assert_close(memory, expected, 1e-12)

    check_seed()


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("tf32", 1e-2)])
def test_library_calls_are_captured_before_they_run(
    cupy, monkeypatch, graph_counts, precision, tolerance
):
    monkeypatch.setattr(small_products, "MAX_ROW_COUNT", 0)
    nn.setPrecision(precision)
    geometry = kernels.ConvolutionGeometry((1, 1), ((1, 1), (1, 1)), (1, 1))
    random = np.random.default_rng(0)
    shapes = (2, 8, 7, 5), (8, 8, 3, 3), (40, 40), (40, 40)
    expected = [random.normal(size=shape).astype(np.float32) for shape in shapes]
    actual = [cupy.asarray(array) for array in expected]

    def update_in_place(input, weight, matrix, product):
        output = kernels.convolve(input, weight, None, geometry)
        kernels.copy(kernels.convolve_transposed(output, weight, geometry, (7, 5)), input)
        kernels.accumulate_weight_gradient(weight, input, output, geometry)
        kernels.matmul(matrix, matrix, product)

    graph, _arrays = capture_without_running(lambda: update_in_place(*actual))
    assert_close(actual, expected, 0)
    graph.replay()
    with portable():
        update_in_place(*expected)
    assert_close(actual, expected, tolerance)
    assert graph_counts.launched == 1


def test_interrupted_capture_leaves_stream_usable(cupy, graph_counts):
    def raise_interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        CapturedGraph([raise_interrupt], 0)
    array = cupy.zeros(3)
    graph, _arrays = capture_without_running(lambda: kernels.fill(array, 2.0))
    graph.replay()
    assert array.tolist() == [2, 2, 2]
    assert graph_counts.launched == 1


NETWORKS = {
    "mlp": (lambda: [nn.Linear(9, 40), nn.Tanh(), nn.Dropout(), nn.Linear(40, 5)], (37, 9)),
    "lstm": (lambda: [nn.LSTM(3, 8), nn.Select(-2, -1), nn.Linear(8, 5)], (4, 20, 3)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_replayed_closure_matches_cpu(cupy, graph_counts, name):
    create_layers, input_shape = NETWORKS[name]
    cpu_model = nn.Sequential(*create_layers(), nn.LogSoftMax())
    gpu_model = cpu_model.clone().cuda()
    criterion = nn.ClassNLLCriterion()
    for seed in range(3):
        random = np.random.default_rng(seed)
        batch = random.normal(size=input_shape), random.integers(5, size=input_shape[0])
        results = []
        for model in (gpu_model, cpu_model):
            nn.manualSeed(seed)
            results.append(list(nn.closure(model, criterion, *batch)(model.getParameters()[0])))
        assert_close(*results, 1e-5)
    assert graph_counts.captured == 1
    assert graph_counts.launched >= 2


def build_resnet18():
    def create_convolution(input_channels, channels, size, stride):
        padding = size // 2
        convolution = nn.SpatialConvolution(
            input_channels, channels, size, size, stride, stride, padding, padding
        )
        return nn.Sequential(convolution, nn.SpatialBatchNormalization(channels))

    model = create_convolution(3, 64, 7, 2).add(nn.ReLU())
    model.add(nn.SpatialMaxPooling(3, 3, 2, 2, 1, 1))
    input_channels = 64
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = channels // input_channels
        residual = create_convolution(input_channels, channels, 3, stride).add(nn.ReLU())
        residual.add(create_convolution(channels, channels, 3, 1))
        shortcut = (
            create_convolution(input_channels, channels, 1, 2) if stride == 2 else nn.Identity()
        )
        model.add(nn.ConcatTable(residual, shortcut)).add(nn.CAddTable()).add(nn.ReLU())
        input_channels = channels
    return model.add(nn.SpatialAveragePooling(4, 4)).add(nn.Reshape(512)).add(nn.Linear(512, 100))


# In float32, rounding moves some activations across ReLU's kink, which changes their gradients.
@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("double", 1e-9), ("float", 2e-2)])
def test_resnet18_gradient_matches_reference(cupy, graph_counts, dtype, tolerance):
    nn.manualSeed(0)
    cpu_model = build_resnet18().double()
    gpu_model = getattr(cpu_model.clone(), dtype)().cuda()
    criterion = nn.CrossEntropyCriterion()
    random = np.random.default_rng(0)
    for _ in range(3):
        batch = random.normal(size=(4, 3, 128, 128)), random.integers(100, size=4)
        loss, gradient = nn.closure(gpu_model, criterion, *batch)(gpu_model.getParameters()[0])
    with portable():
        feval = nn.closure(cpu_model, criterion, *batch)
        expected_loss, expected_gradient = feval(cpu_model.getParameters()[0])
    assert float(loss) == pytest.approx(expected_loss, rel=min(tolerance, 1e-5))
    error = np.linalg.norm(gradient.get() - expected_gradient)
    assert error <= tolerance * np.linalg.norm(expected_gradient)
    assert graph_counts.launched >= 2
