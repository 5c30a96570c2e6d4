"""InferenceSession, against the reference backend's forward pass."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from catalogue import entries
from graphs import get_names
from torch7_cases import assert_close

import nnmod as nn
from optim.runtime import portable

RANDOM = np.random.default_rng(0)


def compute_expected(model, x):
    with portable():
        return model.clone().evaluate().forward(x)


def get_operation_names(session):
    return get_names(session._function.get_compiled_graphs()[-1].graph)


def create_normalization(layer_class, channel_count):
    layer = layer_class(channel_count)
    layer.running_mean[...] = RANDOM.normal(size=channel_count)
    layer.running_var[...] = RANDOM.uniform(0.5, 2, channel_count)
    layer.bias[...] = RANDOM.normal(size=channel_count)
    return layer


def create_network():
    nn.manualSeed(0)
    return nn.Sequential(
        nn.SpatialConvolution(3, 16, 3, 3, 1, 1, 1, 1),
        create_normalization(nn.SpatialBatchNormalization, 16),
        nn.ReLU(),
        nn.SpatialConvolution(16, 32, 3, 3).noBias(),
        create_normalization(nn.SpatialBatchNormalization, 32),
        nn.MulConstant(-3.0),
        nn.ReLU6(),
        nn.SpatialMaxPooling(2, 2),
        nn.Reshape(32 * 7 * 7),
        nn.Dropout(),
        nn.Linear(32 * 7 * 7, 64),
        create_normalization(nn.BatchNormalization, 64),
    )


@pytest.mark.parametrize("entry", entries(), ids=lambda entry: type(entry.build()).__name__)
def test_each_module_matches_its_forward_pass(entry):
    nn.manualSeed(0)
    module = entry.build().double()
    session, reference = nn.InferenceSession(module), module.clone().evaluate()
    for seed in range(2):
        nn.manualSeed(seed)
        with portable():
            expected = reference.forward(entry.draw(seed))
        nn.manualSeed(seed)
        assert_close(session.forward(entry.draw(seed)), expected, 1e-10)


@pytest.mark.parametrize("shape", [(8, 3, 16, 16), (1, 3, 16, 16), (3, 16, 16)])
def test_normalization_and_scaling_are_folded_into_the_weights(shape):
    model, x = create_network().double(), RANDOM.normal(size=shape)
    session = nn.InferenceSession(model)
    np.testing.assert_allclose(session.forward(x), compute_expected(model, x), atol=1e-11)
    assert not {"compute_gain", "normalize_input"} & set(get_operation_names(session))


@pytest.mark.parametrize("layer", [nn.Square, nn.Tanh, lambda: nn.CMul(4, 3)])
def test_a_nonlinear_or_per_sample_formula_is_not_folded(layer):
    model, x = nn.Sequential(nn.Linear(2, 3), layer()).double(), RANDOM.normal(size=(4, 2))
    session = nn.InferenceSession(model)
    np.testing.assert_allclose(session.forward(x), compute_expected(model, x), atol=1e-14)
    assert len(get_operation_names(session)) == 2


def test_a_result_with_two_readers_is_not_folded():
    branches = nn.ConcatTable(nn.Identity(), create_normalization(nn.BatchNormalization, 3))
    model, x = nn.Sequential(nn.Linear(2, 3), branches).double(), RANDOM.normal(size=(4, 2))
    assert_close(nn.InferenceSession(model).forward(x), compute_expected(model, x), 1e-13)


def test_an_infinite_gain_is_not_folded():
    linear = nn.Linear(2, 1, bias=False)
    linear.weight[...] = [[1, -1]]
    session = nn.InferenceSession(nn.Sequential(linear, nn.MulConstant(1e38), nn.MulConstant(1e3)))
    assert session.forward(np.array([[0.5, 0.5], [1, 0]])).tolist() == [[0], [np.inf]]


def test_the_session_and_the_model_are_independent():
    model, x = create_network(), RANDOM.normal(size=(2, 3, 16, 16)).astype(np.float32)
    expected = compute_expected(model, x)
    session = nn.InferenceSession(model)
    first = session(x)
    model.getParameters()[0][...] = 0
    session(2 * x)
    for output in (first, session(x[:1]), pickle.loads(pickle.dumps(session)).forward(x)):
        np.testing.assert_allclose(output, expected[: len(output)], atol=1e-4)
    assert model.train and model[1].train


class DoublingWrapper(nn.Module):
    """Edits the weight of the built-in layer that it shares with the rest of the model."""

    def __init__(self, layer):
        self.layer = layer

    def updateOutput(self, input):
        self.layer.weight *= 2
        self.output = input
        return self.output


def test_weights_that_python_code_can_reach_are_not_constants():
    linear = nn.Linear(2, 2, bias=False)
    tied = linear.clone("weight", "gradWeight")
    linear.weight[...] = np.eye(2)
    session = nn.InferenceSession(nn.Sequential(DoublingWrapper(tied), linear, nn.MulConstant(3)))
    assert [session(np.ones((4, 2)))[0, 0] for _ in range(3)] == [6, 12, 24]


class GrowingProduct(nn.Module):
    """Adds 1 to its matrix at every call."""

    replayable = True
    bufferNames = ("matrix",)

    def __init__(self):
        self.matrix = np.zeros((64, 64), np.float32)

    def updateOutput(self, input):
        nn.kernels.add(self.matrix, 1.0, out=self.matrix)
        self.output = nn.kernels.matmul(input, self.matrix.T)
        return self.output

    def updateGradInput(self, input, gradOutput):
        self.gradInput = nn.kernels.matmul(gradOutput, self.matrix)
        return self.gradInput


def test_an_array_that_the_graph_updates_is_not_a_constant():
    session = nn.InferenceSession(nn.Sequential(GrowingProduct()))
    assert [session(np.ones((100, 64)))[0, 0] for _ in range(3)] == [64, 128, 192]
    assert "matmul" in get_operation_names(session)


def test_remembered_state_carries_over_until_it_is_reset():
    lstm, x = nn.LSTM(2, 3).double(), RANDOM.normal(size=(2, 6, 2))
    expected = compute_expected(lstm, x)
    lstm.rememberStates = True
    session = nn.InferenceSession(lstm)
    for _ in range(2):
        parts = [session(x[:, start : start + 2]) for start in (0, 2, 4)]
        np.testing.assert_allclose(np.concatenate(parts, 1), expected, atol=1e-12)
        session.resetStates()


def test_threads_get_their_own_results():
    model = create_network()
    session = nn.InferenceSession(model)
    batches = [RANDOM.normal(size=(1 + i % 3, 3, 16, 16)).astype(np.float32) for i in range(12)]
    with ThreadPoolExecutor(4) as executor:
        for x, output in zip(batches, executor.map(session.forward, batches), strict=True):
            np.testing.assert_allclose(output, compute_expected(model, x), atol=1e-4)


def test_another_type_is_rejected():
    with pytest.raises(TypeError, match="model must be a Module, got str"):
        nn.InferenceSession("model.onnx")


def test_a_final_layer_with_a_varying_shape_leaves_one_optimized_graph():
    linear = nn.Linear(3, 4)
    features = nn.Sequential(linear, nn.ReLU())
    model = nn.Sequential(nn.ParallelTable(features, nn.Identity()), nn.MaskedSelect())
    session = nn.InferenceSession(model)
    random = np.random.default_rng(0)
    for count in range(1, 12):
        x, mask = random.normal(size=(3, 3)), np.arange(12).reshape(3, 4) < count
        expected = np.maximum(x @ linear.weight.T + linear.bias, 0)[mask]
        np.testing.assert_allclose(session.forward([x, mask]), expected, atol=1e-6)
    (compiled,) = session._function.get_compiled_graphs()
    assert get_names(compiled.graph) == ["matmul+clamp"]
