"""The class axis of a softmax without `dimension`, and layers that would mix a batch's samples."""

import numpy as np
import pytest
from catalogue import entries
from loops import create_sample_closure
from numpy.testing import assert_allclose

import nnmod as nn
from nnmod.core.axes import run_batched
from nnmod.formats import onnx
from nnmod.train import predict

SIZE = 3  # of every axis, so that no shape check can detect a wrong axis


class Negation(nn.Module):
    def updateOutput(self, input):
        return -input

    def updateGradInput(self, input, gradOutput):
        return -gradOutput


class Wrapper(nn.Module):
    """A user's module that calls `forward` on its child."""

    def __init__(self, child):
        self.child = child

    def updateOutput(self, input):
        return self.child.forward(input)

    def updateGradInput(self, input, gradOutput):
        return self.child.backward(input, gradOutput)


def create_linear():
    return nn.Linear(SIZE, SIZE)


def create_convolution():
    return nn.SpatialConvolution(SIZE, SIZE, 1, 1)


def create_residual_graph():
    x = nn.Identity()()
    return nn.gModule(x, nn.CAddTable()([x, create_linear()(x)]))


def create_batch(rank, batch_size=SIZE):
    return np.random.default_rng(0).normal(size=(batch_size, *[SIZE] * (rank - 1)))


def compute_softmax(scores, axis):
    return np.exp(scores) / np.exp(scores).sum(axis, keepdims=True)


def evaluate_closure(model, inputs, targets):
    feval = nn.closure(model, nn.MSECriterion(), inputs, targets)
    loss, gradient = feval(model.getParameters()[0])
    return loss, gradient.copy(), feval.output


# The layers before the softmax, the rank of the input, and the expected class axis
CLASS_AXIS_CASES = {
    "lstm": (lambda: [nn.LSTM(SIZE, SIZE), create_linear()], 3, -1),
    "linear_4d": (lambda: [create_linear(), nn.Tanh(), nn.Dropout()], 4, -1),
    "temporal": (lambda: [nn.TemporalConvolution(SIZE, SIZE, 1), nn.TemporalMaxPooling(1)], 3, -1),
    "volumetric": (lambda: [nn.VolumetricConvolution(SIZE, SIZE, 1, 1, 1), nn.ReLU()], 5, 1),
    "transpose": (lambda: [create_convolution(), nn.Transpose((1, 3))], 4, 3),
    "reduction": (lambda: [create_convolution(), nn.Mean(-1)], 4, 1),
    "selection": (lambda: [create_linear(), nn.Select(1, 0)], 4, -1),
    "graph": (lambda: [create_residual_graph()], 3, -1),
    "concat": (lambda: [nn.Concat(-1, create_linear(), nn.Tanh())], 3, -1),
    "bottle": (lambda: [nn.Bottle(create_linear())], 3, -1),
    "view": (lambda: [nn.View(-1, SIZE), create_linear(), nn.View(-1, SIZE, SIZE)], 3, -1),
    "split_scores": (lambda: [nn.Linear(SIZE, 9), nn.View(SIZE, SIZE)], 2, -1),
    "torch7_rule": (lambda: [nn.Mul()], 4, 1),
}
USER_MODULE_CASES = {
    "user_module": (lambda: [create_linear(), Negation()], 3, -1),
    "user_wrapper": (lambda: [Wrapper(create_linear())], 3, -1),
}


@pytest.mark.parametrize("name", CLASS_AXIS_CASES | USER_MODULE_CASES)
def test_forward_closure_and_predict_use_the_class_axis(name):
    create_layers, rank, axis = (CLASS_AXIS_CASES | USER_MODULE_CASES)[name]
    body = nn.Sequential(*create_layers())
    model = nn.Sequential(body, nn.SoftMax()).evaluate()
    inputs = create_batch(rank)
    expected = compute_softmax(body.forward(inputs), axis)
    for _ in ("traced", "replayed"):
        assert_allclose(model.forward(inputs), expected, atol=1e-5)
        assert_allclose(predict(model, inputs), expected, atol=1e-5)
        assert_allclose(evaluate_closure(model, inputs, expected)[2], expected, atol=1e-5)
    assert_allclose(model.updateOutput(inputs.astype("f")), expected, atol=1e-5)


@pytest.mark.parametrize("name", CLASS_AXIS_CASES)
def test_onnx_export_uses_the_class_axis(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    create_layers, rank, _ = CLASS_AXIS_CASES[name]
    model = nn.Sequential(*create_layers(), nn.LogSoftMax()).evaluate()
    inputs = create_batch(rank).astype("f")
    onnx.export(model, tmp_path / "model.onnx", inputs.shape)
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": inputs})
    assert_allclose(actual, model.forward(inputs), atol=1e-5)


def test_onnx_export_of_one_sample_normalizes_the_rows_of_a_bottle(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = nn.Sequential(create_convolution(), nn.Flatten(-2, -1), nn.Bottle(nn.SoftMax()))
    sample = create_batch(3).astype("f")
    onnx.export(model, tmp_path / "model.onnx", sample.shape, dynamicBatch=False)
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": sample})
    assert_allclose(actual, model.forward(sample), atol=1e-5)


@pytest.mark.parametrize("rank", [3, 5])
def test_batch_without_a_class_axis_asks_for_dimension(rank, tmp_path):
    model = nn.Sequential(nn.Mul(), nn.SoftMax())
    inputs = create_batch(rank)
    with pytest.raises(ValueError, match="`dimension`"):
        predict(model, inputs)
    with pytest.raises(ValueError, match="`dimension`"):
        evaluate_closure(model, inputs, inputs)
    pytest.importorskip("onnx")
    with pytest.raises(ValueError, match="`dimension`"):
        onnx.export(model, tmp_path / "model.onnx", inputs.shape)


def test_roles_do_not_outlive_the_pass():
    scores = create_linear().forward(create_batch(3))
    assert_allclose(nn.SoftMax().forward(scores), compute_softmax(scores, 0), atol=1e-6)


def test_transposed_scores_of_width_one_are_normalized_over_time():
    model = nn.Sequential(nn.Linear(SIZE, 1), nn.Transpose((0, 1)), nn.SoftMax())
    assert_allclose(model.forward(create_batch(2)).sum(), 1, 1e-6)


@pytest.mark.parametrize("batch_size", [1, SIZE])
@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [nn.Mean(0)],
        lambda: [nn.Select(0, 0)],
        lambda: [nn.Narrow(0, 0, -1)],
        lambda: [nn.SoftMax(0)],
        lambda: [nn.ConcatTable(nn.Tanh(), nn.Tanh()), nn.JoinTable(0)],
        lambda: [nn.Concat(0, nn.Tanh())],
        lambda: [nn.SplitTable(0), nn.CAddTable()],
        lambda: [nn.Transpose((0, 2)), create_linear(), nn.Transpose((0, 2))],
        lambda: [nn.Mean(1), nn.LSTM(SIZE, SIZE)],
        lambda: [Negation(), nn.Max(0)],
        lambda: [Wrapper(nn.Sum(0))],
        lambda: [nn.Transpose((0, 1))],
        lambda: [nn.Transpose((0, 1)), nn.Contiguous(), nn.Flatten(), nn.Linear(9, SIZE)],
    ],
)
def test_mixing_the_samples_raises_whatever_the_sizes(create_layers, batch_size):
    model = nn.Sequential(create_linear(), *create_layers())
    inputs = create_batch(3, batch_size)
    with pytest.raises(ValueError, match=r"batch|expected"):
        predict(model, inputs)
    with pytest.raises(ValueError, match=r"batch|expected"):
        evaluate_closure(model, inputs, inputs)


def test_reshape_that_splits_samples_raises():
    model = nn.Sequential(nn.View(3, 2), nn.Tanh(), nn.View(2, 3))
    with pytest.raises(ValueError, match=r"reshaping \(2, 3\) to \(3, 2\) mixes the 2 samples"):
        predict(model, create_batch(2, 2))


def test_adding_time_major_to_batch_major_raises():
    model = nn.Sequential(nn.ConcatTable(nn.Identity(), nn.Transpose((0, 1))), nn.CAddTable())
    with pytest.raises(ValueError, match="different batch layouts"):
        predict(model, create_batch(3))


@pytest.mark.parametrize("batch_size", [1, 2, SIZE])
@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [nn.Mean(1)],
        lambda: [nn.Transpose((0, 1)), nn.Tanh(), nn.Transpose((0, 1))],
        lambda: [nn.Transpose((0, 1)), nn.Bottle(create_linear()), nn.Select(0, -1)],
        lambda: [nn.View(-1, SIZE), nn.SoftMax(), nn.View(-1, SIZE, SIZE)],
        lambda: [nn.Replicate(2), nn.Mean(0)],
        lambda: [nn.SplitTable(1), nn.MapTable(create_linear()), nn.JoinTable(1)],
    ],
)
def test_models_written_for_batches_are_accepted(create_layers, batch_size):
    model = nn.Sequential(create_linear(), *create_layers())
    inputs = create_batch(3, batch_size)
    expected = model.forward(inputs)
    assert_allclose(predict(model, inputs), expected, atol=1e-6)
    assert evaluate_closure(model, inputs, expected)[0] < 1e-10


@pytest.mark.parametrize(
    "entry", [e for e in entries() if e.per_sample], ids=lambda e: type(e.build()).__name__
)
def test_catalogue_modules_are_accepted_in_a_batched_pass(entry):
    run_batched(entry.build().forward, entry.draw(0))


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [nn.Bottle(nn.L1Penalty(0.5, True))],
        lambda: [nn.View(-1, SIZE), nn.L1Penalty(0.5, True), nn.View(-1, SIZE, SIZE, SIZE)],
        lambda: [nn.View(-1, 9), nn.SoftMax(), nn.View(SIZE, SIZE, SIZE)],
        lambda: [nn.Flatten(-2, -1), nn.Bottle(nn.SoftMax())],
    ],
)
def test_closure_equals_the_loop_when_the_batch_axis_is_merged(create_layers, batch_size):
    model = nn.Sequential(create_convolution(), *create_layers())
    inputs = create_batch(4, batch_size)
    targets = np.cos(run_batched(model.forward, inputs))
    feval = create_sample_closure(model, nn.MSECriterion(), inputs, targets)
    loss, gradient, _ = evaluate_closure(model, inputs, targets)
    expected_loss, expected_gradient = feval(model.getParameters()[0].copy())
    assert loss == pytest.approx(expected_loss, 1e-5)
    assert_allclose(gradient, expected_gradient, atol=1e-5)


def test_criterion_may_call_a_module_on_one_sample():
    class SoftmaxLoss(nn.Criterion):
        def updateOutput(self, input, target):
            return nn.SoftMax().forward(input).sum()

        def updateGradInput(self, input, target):
            return 0 * input

    model = create_linear()
    feval = nn.closure(model, SoftmaxLoss(), create_batch(2), create_batch(2))
    assert feval(model.getParameters()[0])[0] == pytest.approx(1)
