import numpy as np
import pytest
from graphs import get_latest_graph, get_names, run_graph, trace_graph
from hypothesis import given, settings
from hypothesis import strategies as st

import nnmod as nn
from nnmod import kernels
from nnmod.core.cache import get_cache
from nnmod.execution.graph import Buffer, View
from nnmod.execution.passes import splits, tiling
from nnmod.execution.passes.splits import get_period
from nnmod.execution.tiled import Tiled
from optim.runtime import portable
from optim.runtime.cpu import tiles

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def lower_thresholds():
    """Tile arrays of any size."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MIN_OPERATION_BYTES", "MIN_REGION_BYTES", "MIN_TILE_TRAFFIC"):
            patch.setattr(tiling, name, 1)
        patch.setattr(tiling, "WEIGHT_COST", 0)
        patch.setattr(splits, "MIN_PRODUCT_ROWS", 1)
        yield


@pytest.fixture
def restore_thread_count():
    thread_count = nn.getNumThreads()
    yield
    nn.setNumThreads(thread_count)


def get_tiled_names(graph):
    primitives = (operation.primitive for operation in graph.operations)
    return [get_names(p.body) for p in primitives if isinstance(p, Tiled)]


def test_a_chain_becomes_one_operation_and_a_sum_is_completed_after_it():
    x, weight = RANDOM.normal(size=(32, 6)), RANDOM.normal(size=(6, 32))

    def compute_chain(x):
        y = kernels.multiply(kernels.matmul(x, weight), 2.0)
        return y, kernels.reduce_sum(y, 0)

    graph = tiling.tile_operations(trace_graph(compute_chain, x))
    assert get_names(graph) == ["tiled<16>", "identity.sum"]
    assert get_tiled_names(graph) == [["matmul", "multiply", "identity.sum"]]
    y, total = run_graph(graph, x)
    np.testing.assert_allclose(y, 2 * x @ weight, atol=1e-12)
    np.testing.assert_allclose(total[0], (2 * x @ weight).sum(0), atol=1e-12)


STEPS = {
    "scale": lambda a, b: kernels.multiply(a, 0.5),
    "add": kernels.add,
    "add_in_place": lambda a, b: kernels.add(a, b, out=a),
    "transpose": lambda a, b: kernels.add(a, kernels.copy(b).T),
    "reverse": lambda a, b: kernels.add(a, kernels.copy(b)[::-1]),
    "center": lambda a, b: kernels.subtract(a, kernels.multiply.sum(b, 1 / 8, axis=0)),
    "row_maximum": lambda a, b: kernels.subtract(a, kernels.reduce_max(b, 1)),
    "column_maximum": lambda a, b: kernels.subtract(a, kernels.reduce_max(b, 0)),
    "first_row": lambda a, b: kernels.multiply(a, b[:1]),
    "product": lambda a, b: kernels.matmul(a, b, scale=0.1),
    "gram": lambda a, b: kernels.matmul(a.T, b, scale=0.1),
    "shift": lambda a, b: kernels.concatenate([a[4:], b[:4]], 0),
    "halves": lambda a, b: kernels.concatenate([a[:, 4:], b[:, :4]], 1),
}


@settings(max_examples=120)
@given(
    st.lists(
        st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 3), st.integers(0, 3)),
        min_size=2,
        max_size=10,
    )
)
def test_any_program_keeps_its_results(program):
    x, external = np.split(np.random.default_rng(0).normal(size=(20, 8)), [8])

    def run_program(x):
        values = [kernels.copy(x), kernels.multiply(external[:8], external[4:])]
        for name, *distances in program:
            values.append(STEPS[name](*(values[-1 - d % len(values)] for d in distances)))
        return values[-1], values[len(values) // 2]

    actual = run_graph(tiling.tile_operations(trace_graph(run_program, x)), x)
    with portable():
        expected = run_program(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


@given(st.permutations(range(3)), st.integers(0, 2), st.integers(0, 2), st.integers(0, 2))
def test_parts_lie_in_their_own_fraction_of_the_period(order, axis, sliced_axis, start):
    offsets = np.arange(0, 8 * 4 * 4 * 4, 8).reshape(4, 4, 4).transpose(order)
    offsets = offsets[(slice(None),) * sliced_axis + (slice(start, start + 2),)]
    view = View(Buffer(512), int(offsets.min()), offsets.shape, offsets.strides, np.dtype(float))
    if period := get_period(view, axis):
        for index, part in enumerate(np.split(offsets, 2, axis)):
            assert np.all(part % period // (period // 2) == index)


def build_convolutional_model():
    def create_unit(convolution):
        return nn.Sequential(convolution, nn.SpatialBatchNormalization(16), nn.ReLU())

    branch = create_unit(nn.SpatialConvolution(16, 16, 3, 3, 1, 1, 1, 1))
    return nn.Sequential(
        create_unit(nn.SpatialConvolution(3, 16, 3, 3, 1, 1, 1, 1)),
        create_unit(nn.SpatialConvolution(16, 16, 3, 3, 1, 1, 1, 1, groups=16)),
        nn.ConcatTable(branch, nn.Identity()),
        nn.CAddTable(),
        nn.SpatialMaxPooling(2, 2),
        nn.SpatialConvolution(16, 4, 3, 3, 2, 2),
        nn.SpatialAveragePooling(3, 3),
        nn.Flatten(),
    )


MODELS = {
    "convolutional": (build_convolutional_model, (8, 3, 16, 16)),
    "lstm": (lambda: nn.Sequential(nn.LSTM(3, 4), nn.GRU(4, 4), nn.Select(1, -1)), (8, 5, 3)),
    "transformer": (
        lambda: nn.Sequential(nn.TransformerBlock(4, 2, causal=True), nn.Mean(1)),
        (4, 40, 4),
    ),
}


def create_model(name):
    nn.manualSeed(0)
    build_model, shape = MODELS[name]
    return build_model().double(), np.random.default_rng(0).normal(size=shape)


def compute_results(model, x):
    parameters, gradient = model.getParameters()
    results = []
    for batch in (x, x[::-1].copy()):  # the second is a replay
        feval = nn.closure(model, nn.CrossEntropyCriterion(), batch, np.arange(len(x)) % 4)
        results += [np.array(feval(parameters)[0]), gradient.copy()]
        output = model.forward(batch)
        results += [output, model.backward(batch, output), gradient.copy()]
        parameters *= 0.9
    return [*results, nn.InferenceSession(model).forward(x)]


@pytest.mark.parametrize("name", MODELS)
def test_tiled_models_match_the_reference_backend(name):
    model, x = create_model(name)
    actual = compute_results(model, x)
    for graph in get_cache(model).get_graphs():
        assert max(map(len, get_tiled_names(graph))) >= 4
    with portable():
        expected = compute_results(create_model(name)[0], x)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("restore_thread_count")
def test_results_do_not_depend_on_the_thread_count(name, monkeypatch):
    nn.setNumThreads(1)
    expected = compute_results(*create_model(name))
    for thread_count, cost in (2, 0), (7, 0), (7, 1e9):  # without a cost, threads share each launch
        nn.setNumThreads(thread_count)
        monkeypatch.setattr(tiles, "SYNCHRONIZATION_COST", cost)
        for pair in zip(compute_results(*create_model(name)), expected, strict=True):
            np.testing.assert_array_equal(*pair)


def test_nan_in_one_tile_reaches_only_its_windows():
    model = nn.Sequential(nn.Tanh(), nn.SpatialConvolution(32, 32, 3, 3, 1, 1, 1, 1)).double()
    x = RANDOM.normal(size=(4, 32, 16, 16))
    x[2, 0, 5, 5] = np.nan
    expected = np.zeros(x.shape, bool)
    expected[2, :, 4:7, 4:7] = True
    np.testing.assert_array_equal(np.isnan(model.forward(x)), expected)
    assert get_tiled_names(get_latest_graph(model))
