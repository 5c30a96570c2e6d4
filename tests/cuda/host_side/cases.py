"""What the host asks of the driver: launches, waits, uploads and memory. No value is computed."""

import collections
import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest

import nnmod as nn
import optim
from nnmod import kernels
from nnmod.core.cache import get_cache
from nnmod.kernels.cuda import libraries, uploads
from nnmod.kernels.cuda.validation import MAX_PENDING_CHECKS
from tests.cuda.host_side.null_driver import DEVICE, PINNED, NullLibrary, count_bytes, state

pytestmark = pytest.mark.filterwarnings("error")
BLOCKING_CALLS = {"cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaMemcpy", "cudaMalloc"}


@pytest.fixture(autouse=True)
def null_libraries(monkeypatch):
    monkeypatch.setattr(libraries, "load", lambda name: NullLibrary())
    yield
    nn.setPrecision("float32")


def record_calls(function, *arguments):
    state.calls.clear()
    function(*arguments)
    return list(state.calls)


def list_names(calls, skipped_prefix="cudaEvent"):
    return [call.name for call in calls if not call.name.startswith(skipped_prefix)]


def measure_device_bytes():
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    return count_bytes(DEVICE)


def create_trainer(*layers, criterion=None):
    """A function that takes one step on a batch, and returns the loss."""
    model = nn.Sequential(*layers).cuda()
    criterion = criterion or nn.CrossEntropyCriterion()
    config = {"momentum": 0.9}

    def run_step(inputs, targets):
        feval = nn.closure(model, criterion, inputs, targets)
        return optim.sgd(feval, model.getParameters()[0], config)[1][0]

    run_step.model = model
    return run_step


def record_replayed_step(run_step, *batch):
    """The calls of a step after every upload slot has its size, and those inside its graph."""
    for _ in range(uploads.SLOT_COUNT):
        run_step(*batch)
    calls = record_calls(run_step, *batch)
    (graph,) = [call.arguments[0] for call in calls if call.name == "cudaGraphLaunch"]
    return calls, state.graphs[graph]


def create_batch(input_shape, xp=cupy):
    return xp.zeros(input_shape, np.float32), xp.zeros(input_shape[0], np.int64)


@pytest.mark.parametrize(
    ("criterion", "target_shape", "checks"),
    [
        (nn.CrossEntropyCriterion(), (5,), []),
        (nn.CrossEntropyCriterion(), (5, 3), ["check_values", "reduction", "check_values"]),
        (nn.BCECriterion(), (5, 3), ["check_values"]),
        (nn.BCEWithLogitsCriterion(), (5, 3), ["check_values"]),
        (nn.DistKLDivCriterion(), (5, 3), ["check_values"]),
        (nn.MarginCriterion(), (5, 3), ["check_values"]),
        (nn.MSECriterion(), (5, 3), []),
    ],
)
def test_step_with_device_batch_never_waits(criterion, target_shape, checks):
    run_step = create_trainer(nn.Linear(4, 3), nn.Sigmoid(), criterion=criterion)
    batch = cupy.zeros((5, 4), np.float32), cupy.zeros(target_shape, np.float32)
    calls, _ = record_replayed_step(run_step, *batch)
    expected = [*checks, "copy_inputs", "cudaGraphLaunch", "cudaMemcpyAsync", "formula"]
    assert list_names(calls) == expected


def test_host_is_at_most_eight_checks_ahead():
    run_step = create_trainer(nn.Linear(4, 3))
    batch = create_batch((5, 4))
    calls = record_calls(lambda: [run_step(*batch) for _ in range(30)])
    assert list_names(calls).count("copy_inputs") == 30  # which also checks the labels
    check_count = recorded_count = completed_count = 0
    for call in calls:
        check_count += call.name == "copy_inputs"
        if call.name == "cudaEventRecord":
            recorded_count = check_count
        if call.name == "cudaEventSynchronize":
            completed_count = recorded_count
        assert check_count - completed_count <= MAX_PENDING_CHECKS


def test_small_host_batch_is_read_from_pinned_memory():
    inputs = np.arange(20, dtype=np.float32).reshape(5, 4)
    calls, _ = record_replayed_step(create_trainer(nn.Linear(4, 3)), inputs, np.zeros(5, int))
    assert list_names(calls) == ["copy_inputs", "cudaGraphLaunch", "cudaMemcpyAsync", "formula"]
    address = next(call.arguments[1] for call in calls if call.name == "copy_inputs")
    assert state.allocations[address].kind == PINNED
    assert ctypes.string_at(address, inputs.nbytes) == inputs.tobytes()


def test_large_upload_runs_on_copy_stream_between_its_events():
    run_step = create_trainer(nn.Linear(1000, 3))
    batch = create_batch((100, 1000), np)
    record_replayed_step(run_step, *batch)
    calls, _ = record_replayed_step(run_step, *batch)
    wait_for_slot, copy, record_copied, wait_for_copy, launch, record_consumed = calls[:6]
    assert (wait_for_slot.name, copy.name) == ("cudaEventSynchronize", "cudaMemcpyAsync")
    destination, source, _, _, copy_stream = copy.arguments
    assert copy_stream != 0 and state.allocations[source].kind == PINNED
    copied_event = record_copied.arguments[0]
    assert record_copied == ("cudaEventRecord", (copied_event, copy_stream))
    assert wait_for_copy == ("cudaStreamWaitEvent", (0, copied_event))
    assert (launch.name, *launch.arguments[:2]) == ("copy_inputs", 0, destination)
    assert record_consumed == ("cudaEventRecord", (*wait_for_slot.arguments, 0))
    # The previous steps are still pending, so the next upload can overlap them.
    assert len(state.pending_events) >= uploads.SLOT_COUNT
    assert not BLOCKING_CALLS.intersection(list_names(calls))


@pytest.mark.parametrize("loop", ["closure", "forward"])
def test_pinned_memory_is_bounded(loop):
    run_step = create_trainer(nn.Linear(4096, 3))
    inputs, labels = create_batch((64, 4096), np)
    initial_bytes = count_bytes(PINNED)
    for _ in range(30):
        run_step(inputs, labels) if loop == "closure" else run_step.model.forward(inputs)
    assert count_bytes(PINNED) - initial_bytes <= uploads.SLOT_COUNT * 1.01 * inputs.nbytes


def create_convolution_layers():
    first = nn.SpatialConvolution(3, 8, 3, 3), nn.SpatialBatchNormalization(8), nn.ReLU()
    return *first, nn.SpatialConvolution(8, 8, 3, 3), nn.View(8 * 28 * 28), nn.Linear(6272, 3)


def test_smaller_last_batch_shares_memory_and_both_shapes_replay():
    run_step = create_trainer(*create_convolution_layers())
    batches = create_batch((256, 3, 32, 32)), create_batch((240, 3, 32, 32))
    initial_bytes = measure_device_bytes()
    run_step(*batches[0])
    step_bytes = count_bytes(DEVICE) - initial_bytes
    for batch in batches * 2:
        run_step(*batch)
    assert count_bytes(DEVICE) - initial_bytes < 1.1 * step_bytes
    calls = record_calls(lambda: [run_step(*batch) for batch in batches * 2])
    assert list_names(calls).count("cudaGraphLaunch") == 4


def test_graph_reuses_buffers_and_frees_them():
    input = cupy.zeros((256, 256), np.float32)
    initial_bytes = measure_device_bytes()
    run_step = create_trainer(*(nn.Mul() for _ in range(60)), criterion=nn.MSECriterion())
    run_step(input, input)
    # One buffer for each output, but not for each gradient.
    assert count_bytes(DEVICE) - initial_bytes < 80 * input.nbytes
    del run_step
    assert measure_device_bytes() <= initial_bytes + input.nbytes


def test_model_is_usable_after_out_of_memory(monkeypatch):
    run_step = create_trainer(*create_convolution_layers())
    small_batch, large_batch = create_batch((2, 3, 32, 32)), create_batch((512, 3, 32, 32))
    run_step(*small_batch)
    monkeypatch.setattr(state, "memory_limit", measure_device_bytes() + (8 << 20))
    with pytest.raises(MemoryError):
        run_step(*large_batch)
    assert not get_cache(run_step.model).get_graphs()
    assert record_replayed_step(run_step, *small_batch)[1]


def test_failed_capture_warns_and_launches_individually(monkeypatch):
    run_step = create_trainer(nn.Linear(4, 3))
    batch = create_batch((5, 4))
    graph_names = list_names(record_replayed_step(run_step, *batch)[1])
    run_step.model.clearState()
    get_cache(run_step.model).clear_graphs()
    run_step(*batch)
    monkeypatch.setitem(state.statuses, "cudaStreamEndCapture", 901)
    with pytest.warns(RuntimeWarning, match="one by one"):
        run_step(*batch)
    assert list_names(record_calls(run_step, *batch))[1:-2] == graph_names


def test_missing_driver_error_says_what_to_install(monkeypatch):
    with pytest.raises(ValueError, match="no GPU 2: CuPy finds 2"):
        nn.Tanh().cuda(2)
    monkeypatch.setitem(state.statuses, "cudaGetDeviceCount", 35)
    with pytest.raises(RuntimeError, match=r"InsufficientDriver.*Install NVIDIA's driver"):
        nn.Tanh().cuda()


def test_kernel_launch_in_new_thread_has_context():
    array = cupy.zeros(3)
    with ThreadPoolExecutor(1) as executor:
        calls = executor.submit(record_calls, kernels.fill, array, 1.0).result()
    assert calls == [("formula", (0, array.data.ptr, [1, 1, 1, 256, 1, 1]))]


def test_losses_are_distinct_arrays_that_stack():
    run_step = create_trainer(nn.Linear(4, 3))
    losses = [run_step(*create_batch((5, 4))) for _ in range(3)]
    assert len({loss.data.ptr for loss in losses}) == 3
    assert cupy.array(losses).shape == (3,)


def test_fit_does_not_wait_at_each_step():
    def record_step(model, params, metrics):
        if params["step"] == 100:
            state.calls.clear()
        if params["step"] == 200:
            raise InterruptedError  # the epoch's final check needs values

    model = nn.Sequential(nn.Linear(4, 3), nn.Dropout())
    samples = create_batch((500, 4), np)
    options = {"batchSize": 2, "verbose": 0, "plotStatistics": False, "postStepFn": record_step}
    with pytest.raises(InterruptedError):
        nn.train.fit(model, nn.CrossEntropyCriterion(), samples, gpus=[0], **options)
    counts = collections.Counter(list_names(state.calls))
    assert counts["cudaGraphLaunch"] == 100
    assert sum(counts[name] for name in BLOCKING_CALLS) <= 15, counts
    assert counts.total() <= 8 * 100, counts
