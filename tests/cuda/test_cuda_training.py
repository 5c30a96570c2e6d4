"""Training steps on the GPU: graphs, precision, invalid labels, several GPUs and out of memory."""

import copy
import pickle
import sys

import numpy as np
import pytest
from torch7_cases import assert_close

import nnmod as nn
import optim
from nnmod.kernels.cuda import small_products
from nnmod.kernels.cuda.validation import MAX_PENDING_CHECKS, get_validator
from optim.runtime import on_gpu, portable
from tests.cuda.stand_in import libraries

both_loops = pytest.mark.parametrize("manual", [False, True], ids=["closure", "manual"])


def build_network():
    nn.manualSeed(0)
    return nn.Sequential(
        nn.SpatialConvolution(1, 3, 3, 3),
        nn.SpatialBatchNormalization(3),
        nn.ReLU(),
        nn.SpatialMaxPooling(2, 2),
        nn.View(-1).setNumInputDims(3),
        nn.Dropout(0.3),
        nn.Linear(12, 4),
    )


def draw_batch(seed, size=5):
    random = np.random.default_rng(seed)
    return random.normal(size=(size, 1, 6, 6)).astype(np.float32), random.integers(0, 4, size)


def train_model(model, batches, before_step=lambda model, step: None, manual=False):
    """The loss of each step, the final parameters and the final running variance."""
    nn.manualSeed(1)
    criterion = nn.CrossEntropyCriterion()
    config = {"learningRate": 0.1, "momentum": 0.5}
    losses = []
    for step, (inputs, targets) in enumerate(batches):
        before_step(model, step)
        parameters, gradient = model.getParameters()

        def evaluate_manually(x, inputs=inputs, targets=targets, gradient=gradient):
            model.zeroGradParameters()
            loss, gradOutput = criterion(model.forward(inputs), targets)
            model.backward(inputs, gradOutput)
            return loss, gradient

        feval = evaluate_manually if manual else nn.closure(model, criterion, inputs, targets)
        losses += optim.sgd(feval, parameters, config)[1]
    return [losses, parameters, model.modules[1].running_var]


def train_reference(*arguments, **options):
    with portable():
        return train_model(*arguments, **options)


def modify_model(model, step):
    if step == 4:
        model.modules[5].setp(0.6)
    if step in (6, 8):
        model.evaluate() if model.train else model.training()
    if step == 9:
        model.add(nn.Tanh())


@both_loops
@pytest.mark.parametrize("device_batches", [False, True])
def test_training_matches_cpu_while_model_changes(cupy, graph_counts, manual, device_batches):
    batches = [draw_batch(seed, 3 if seed % 4 == 3 else 5) for seed in range(12)]
    expected = train_reference(build_network(), batches, modify_model, manual)
    if device_batches:
        batches = [tuple(map(cupy.asarray, batch)) for batch in batches]
    actual = train_model(build_network().cuda(), batches, modify_model, manual)
    assert all(on_gpu(loss) and loss.shape == () for loss in actual[0])
    assert_close(actual, expected, 1e-4)
    assert graph_counts.launched


@both_loops
def test_losses_stack_into_one_array(cupy, manual):
    batches = [tuple(map(cupy.asarray, draw_batch(seed))) for seed in range(3)]
    losses = train_model(build_network().cuda(), batches, manual=manual)[0]
    assert cupy.array(losses).tolist() == [float(loss) for loss in losses]


class Doubler(nn.Module):
    def updateOutput(self, input):
        return 2 * input

    def updateGradInput(self, input, gradOutput):
        return 2 * gradOutput


class ConvertingDoubler(Doubler):
    """Declares `replayable`, but its dtype conversion invalidates the trace."""

    replayable = True

    def updateOutput(self, input):
        return nn.kernels.convert_like(2 * input.astype(np.float64), input)

    def updateGradInput(self, input, gradOutput):
        return self.updateOutput(gradOutput)


@pytest.mark.parametrize("layer", [Doubler, ConvertingDoubler])
def test_non_replayable_layer_runs_once_per_step(cupy, layer):
    batches = [draw_batch(seed) for seed in range(3)]
    expected = train_reference(build_network().add(layer()), batches)
    assert_close(train_model(build_network().add(layer()).cuda(), batches), expected, 1e-4)


def test_replayed_step_follows_precision(simulated, cupy, monkeypatch):
    monkeypatch.setattr(small_products, "MAX_ROW_COUNT", 0)
    model = build_network().cuda()
    feval = nn.closure(model, nn.CrossEntropyCriterion(), *draw_batch(0))
    # cuDNN's math type and cuBLAS's compute type.
    for name, expected in 2 * [("float32", {3, 68}), ("tf32", {0, 77}), ("bfloat16", {0, 75})]:
        nn.setPrecision(name)
        libraries.arithmetic_types.clear()
        feval(model.getParameters()[0])
        assert set(libraries.arithmetic_types) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tolerance"), [("float32", 1e-5), ("tf32", 1e-2), ("bfloat16", 1e-1)]
)
def test_rounding_error_of_each_precision(cupy, name, tolerance):
    model = nn.Sequential(nn.SpatialConvolution(64, 64, 3, 3), nn.Linear(32, 64))
    input = np.random.default_rng(0).normal(size=(8, 64, 34, 34))
    expected = model.clone().double().forward(input)
    nn.setPrecision(name)
    assert_close(model.cuda().forward(input), expected, tolerance)


@pytest.mark.parametrize("name", ["float16", "TF32", None])
def test_unknown_precision_is_rejected(name):
    with pytest.raises(ValueError, match="'float32', 'tf32', 'bfloat16'"):
        nn.setPrecision(name)


@both_loops
@pytest.mark.parametrize("invalid", [np.int64(4), np.int32(-1), np.uint8(200), np.float32(1.5)])
def test_invalid_device_label_raises_and_keeps_parameters(cupy, manual, invalid):
    model = build_network().cuda()
    inputs, labels = draw_batch(0)
    labels = labels.astype(invalid.dtype)
    valid_batch = inputs, cupy.asarray(labels)
    initial = train_model(model, [valid_batch] * 2, manual=manual)[1].get()
    labels[2] = invalid
    batches = [(inputs, cupy.asarray(labels))] + [valid_batch] * MAX_PENDING_CHECKS
    with pytest.raises(ValueError, match=f"label {invalid}, .* from 0 to 3"):
        train_model(model, batches, manual=manual)
    np.testing.assert_array_equal(model.getParameters()[0].get(), initial)
    losses, parameters, _ = train_model(model, [valid_batch], manual=manual)
    assert np.isfinite(float(losses[0]))
    assert (parameters.get() != initial).any()


@pytest.mark.parametrize("invalid", [np.int64(6), np.int32(-1), np.uint8(9), np.float32(1.5)])
def test_invalid_index_in_replayed_step_raises_and_keeps_parameters(cupy, graph_counts, invalid):
    model = nn.Sequential(nn.LookupTable(6, 3), nn.Mean(1)).cuda()
    criterion = nn.MSECriterion()
    parameters = model.getParameters()[0]

    def run_step(last_index):
        indices = cupy.asarray(np.array([[0, 5], [2, last_index]], invalid.dtype))
        feval = nn.closure(model, criterion, indices, np.ones((2, 3)))
        return float(optim.sgd(feval, parameters, {"learningRate": 0.1})[1][0])

    assert run_step(1) > run_step(1)
    assert graph_counts.launched
    initial = parameters.get()
    with pytest.raises(ValueError, match=f"index {invalid}, .* from 0 to 5"):
        assert np.isnan(run_step(invalid))
        run_step(1)
    np.testing.assert_array_equal(parameters.get(), initial)
    assert run_step(1) > run_step(1)


@pytest.mark.parametrize(
    ("criterion", "valid", "invalid", "message"),
    [
        (
            nn.BCECriterion(),
            [0, 0.5, 1],
            [0, 1.5, 1],
            "target 1.5, but targets lie between 0 and 1",
        ),
        (nn.BCECriterion(), [0, 0.5, 1], [0, np.nan, 1], "target nan, but"),
        (nn.MarginCriterion(), [1, -1, 1], [1, 0, 1], "target 0, but targets are 1 or -1"),
        (nn.CrossEntropyCriterion(), [0, 0.5, 0.5], [1, 0.5, 0], "got the sum 1.5"),
    ],
)
def test_invalid_device_target_raises_later(cupy, criterion, valid, invalid, message):
    model = nn.Sequential(nn.Linear(2, 3), nn.Sigmoid()).cuda()

    def compute_loss(target):
        feval = nn.closure(model, criterion, np.ones((2, 2)), cupy.asarray([valid, target]))
        return float(feval(model.getParameters()[0])[0])

    expected = compute_loss(valid)
    with pytest.raises(ValueError, match=message):
        assert np.isnan(compute_loss(invalid))
        compute_loss(valid)
    assert compute_loss(valid) == expected


@pytest.mark.parametrize("is_on_device", [False, True])
def test_repeated_step_notices_new_values(cupy, is_on_device):
    cpu_model = nn.Linear(2, 3)
    model = cpu_model.clone().cuda()
    cpu_criterion = nn.CrossEntropyCriterion([1.0, 2.0, 3.0])
    criterion = cpu_criterion.clone().cuda()
    move_array = cupy.asarray if is_on_device else np.asarray

    def compute_loss(inputs, labels):
        feval = nn.closure(model, criterion, move_array(inputs), move_array(labels))
        return float(feval(model.getParameters()[0])[0])

    for step in range(5):
        batch = np.full((2, 2), step, np.float32), np.array([step % 3, 1])
        for weights in (criterion.weights, cpu_criterion.weights):
            weights[1:2] += 1
        with portable():
            expected = nn.closure(cpu_model, cpu_criterion, *batch)(cpu_model.getParameters()[0])[0]
        assert compute_loss(*batch) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="got the label 3, but with 3 classes"):
        assert np.isnan(compute_loss(batch[0], np.array([0, 3])))
        compute_loss(*batch)
    assert compute_loss(*batch) == pytest.approx(expected, rel=1e-5)


def test_gradient_is_zero_until_pending_error_is_raised(simulated, cupy, monkeypatch):
    model = build_network().cuda()
    inputs, labels = draw_batch(0)
    initial = model.getParameters()[0].get()
    with monkeypatch.context() as patch:  # as if the GPU had not reached the check yet
        patch.setattr(get_validator(0), "_report", np.zeros(3))
        losses = train_model(model, [(inputs, cupy.asarray(labels + 4)), (inputs, labels)])[0]
        assert np.isnan([float(loss) for loss in losses]).all()
    with pytest.raises(ValueError, match="got the label"):
        train_model(model, [(inputs, labels)])
    np.testing.assert_array_equal(model.getParameters()[0].get(), initial)


def test_host_labels_are_checked_immediately_and_ignored_labels_pass(cupy):
    scores = cupy.zeros((2, 3))
    with pytest.raises(ValueError, match="subtract 1"):
        nn.CrossEntropyCriterion().backward(scores, np.array([1, 3]))
    loss = nn.CrossEntropyCriterion(ignoreIndex=-1).forward(scores, cupy.asarray([-1, 2]))
    assert float(loss) == pytest.approx(np.log(3))


@both_loops
def test_model_on_second_gpu_while_first_is_current(simulated, cupy, manual):
    model = build_network().cuda(1)
    batches = [draw_batch(seed) for seed in range(3)]
    assert cupy.cuda.runtime.getDevice() == 1
    cupy.cuda.runtime.setDevice(0)
    actual = train_model(model, batches, manual=manual)
    assert_close(actual, train_reference(build_network(), batches, manual=manual), 1e-4)
    assert model.getParameters()[0].device.id == 1
    assert cupy.cuda.runtime.getDevice() == 0
    with pytest.raises(TypeError, match="on GPU 0, but the model is on GPU 1"):
        model.forward(cupy.asarray(batches[0][0]))
    with pytest.raises(TypeError, match="on GPU 0, but the model is on the CPU"):
        model.cpu().forward(cupy.asarray(batches[0][0]))


def test_device_move_retires_vectors_and_keeps_weights_tied(cupy):
    first = nn.Linear(3, 2)
    second = nn.Linear(2, 3)
    second.weight = first.weight.T
    second.gradWeight = first.gradWeight.T
    model = nn.Sequential(first, second)
    input = np.ones((2, 3), np.float32)
    cpu_parameters = model.getParameters()[0]
    expected = model.forward(input)
    parameters = model.cuda().getParameters()[0]
    assert on_gpu(parameters) and parameters.shape == (11,)
    assert model.getParameters()[0] is parameters
    for clone in (model, model.clone(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(clone.forward(input), expected, 1e-5)
        assert clone.getParameters()[0].shape == (11,)
    assert model.cpu().getParameters()[0].tolist() == cpu_parameters.tolist()
    for vector in (cpu_parameters, parameters):
        with pytest.raises(ValueError, match="no longer drives"):
            optim.sgd(lambda x: (0, x), vector)


@pytest.mark.parametrize("gpus", [[1], [0, 1]])
def test_resumed_fit_matches_cpu(simulated, tmp_path, gpus):
    def fit_and_resume(**options):
        model = build_network()
        samples = draw_batch(0, 11)
        model.remove(5)
        model.remove(1)
        for epochs in (1, 2):
            settings = {"numEpochs": epochs, "batchSize": 4, "verbose": 0, "plotStatistics": False}
            criterion = nn.CrossEntropyCriterion()
            statistics = nn.train.fit(model, criterion, samples, samples, **settings, **options)
        return [model.getParameters()[0], statistics["val"][-1]["top1err"]]

    actual = fit_and_resume(gpus=gpus, expDir=tmp_path / "gpu")
    assert_close(actual, fit_and_resume(expDir=tmp_path / "cpu"), 1e-5)


def test_missing_cupy_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r'pip install ".\[cuda12\]"'):
        nn.Tanh().cuda()
