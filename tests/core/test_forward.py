import gc
import weakref

import numpy as np
import pytest

import nnmod as nn
from nnmod.core.cache import get_cache
from nnmod.execution.function import MAX_GRAPH_COUNT
from optim.runtime import portable

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


class Doubling(nn.Module):
    """Torch7's habits: it reuses its output's memory, and works in place."""

    def __init__(self):
        self.output = self.gradInput = None
        self.weight = np.array([2.0])

    def updateOutput(self, input):
        if self.output is None or self.output.shape != input.shape:
            self.output = np.empty_like(input)
        self.output[...] = input
        input *= self.weight
        self.seen, self.output[...] = self.output.copy(), input
        return self.output

    def updateGradInput(self, input, gradOutput):
        self.gradInput = gradOutput * self.weight
        return self.gradInput

    def accGradParameters(self, input, gradOutput, scale=1):
        self.gradWeight += scale * (gradOutput * self.seen).sum()


def create_network():
    nn.manualSeed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


def compute_expected(model, x):
    return np.tanh(x @ model[0].weight.T + model[0].bias) @ model[2].weight.T + model[2].bias


def test_inner_outputs_are_right_after_every_forward():
    model = create_network()
    for x in (X, X[0], 2 * X, X[1]):
        model.forward(x)
        np.testing.assert_allclose(
            model[0].output, x @ model[0].weight.T + model[0].bias, atol=1e-6
        )
        np.testing.assert_allclose(model.output, compute_expected(model, x), atol=1e-6)


@pytest.mark.parametrize("dtype", ["f2", "f8", ">f4", "i1", "u8", "?"])
def test_any_real_input_is_converted(dtype):
    model, x = create_network(), (X > 0).astype(dtype)
    for _ in range(2):
        actual = model.forward(x)
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, compute_expected(model, X > 0), atol=1e-6)


def test_a_graph_notices_changes():
    model = nn.Sequential(nn.Dropout(0.5), nn.Sequential())
    ones = np.ones(1000)
    assert (model.forward(ones) != model.forward(ones)).any()
    model[0].p = 0.75
    assert set(model.forward(ones)) == {0, 4}
    assert set(model.evaluate().forward(ones)) == {1}
    model[1].modules.append(nn.Tanh())
    np.testing.assert_allclose(model.forward(ones), np.tanh(1), rtol=1e-6)
    model[1][0].updateOutput = lambda input: -input
    assert set(model.forward(ones)) == {-1}


def test_gradients_start_at_zero_and_accumulate_exactly():
    layer = nn.Linear(4, 1)
    for times in (1, 2, 3):
        layer.forward(np.ones(4))
        layer.backward(np.ones(4), np.ones(1))
        assert layer.gradWeight.tolist() == [[times] * 4]


def test_a_module_used_twice_has_the_right_gradient():
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNormalization(4), nn.SoftMax())
    model = nn.Sequential(block, block)
    assert nn.Jacobian.testJacobian(model, X) < 1e-6
    assert nn.Jacobian.testJacobianParameters(model, X) < 1e-6


def test_a_users_module_cannot_disturb_its_neighbours_or_the_caller():
    model, x = nn.Sequential(Doubling(), nn.SoftMax(), Doubling()), X.copy()
    earlier_output = model.forward(x)
    expected = earlier_output.copy()
    model.forward(-x)
    assert (
        (x == X).all() and (earlier_output == expected).all() and earlier_output.dtype == np.float32
    )
    assert nn.Jacobian.testJacobian(model, x) < 1e-6
    assert nn.Jacobian.testJacobianParameters(model, x) < 1e-6


def test_a_users_module_used_twice_is_named():
    layer = Doubling()
    model = nn.Sequential(layer, layer)
    with pytest.raises(RuntimeError, match=r"Sequential\[0\] Doubling: .*clone"):
        model.backward(X, model.forward(X))


def test_a_users_module_may_hold_modules():
    class Residual(nn.Module):
        def __init__(self, inner):
            self.inner = inner

        def updateOutput(self, input):
            return input + self.inner.forward(input)

        def updateGradInput(self, input, gradOutput):
            return gradOutput + self.inner.updateGradInput(input, gradOutput)

        def accGradParameters(self, input, gradOutput, scale=1):
            self.inner.accGradParameters(input, gradOutput, scale)

    model = Residual(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    assert model.getParameters()[0].size == 20
    assert nn.Jacobian.testJacobian(model, X) < 1e-6
    assert nn.Jacobian.testJacobianParameters(model, X) < 1e-6


def test_an_overridden_accGradParameters_freezes_a_layer():
    model = create_network().add(nn.BatchNormalization(2))
    model.backward(X, model.forward(X))
    model.zeroGradParameters()
    model[0].accGradParameters = model[3].accGradParameters = lambda *arguments: None
    model.backward(X, model.forward(X))
    assert [bool(model[i].gradWeight.any()) for i in (0, 2, 3)] == [False, True, False]


def test_the_checker_finds_a_wrong_gradient():
    class Wrong(nn.Tanh):
        def updateGradInput(self, input, gradOutput):
            return gradOutput

    assert nn.Jacobian.testJacobian(Wrong(), X) > 0.5
    assert nn.Jacobian.testJacobian(Wrong(), np.arange(4)) > 0.5
    assert nn.Jacobian.testCriterion(nn.MSECriterion(), np.arange(4), np.ones(4)) < 1e-6


def test_the_first_gradInput_can_be_skipped_and_restored():
    model = create_network()
    model[0].gradInput = model[2].gradInput = None
    for _ in range(2):
        assert model.backward(X, model.forward(X)) is None
        assert model[0].gradInput is None and model[0].gradWeight.any()
        model.clearState()
    model[0].gradInput = np.empty(0)
    assert model.backward(X, model.forward(X)).shape == X.shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda m: m.forward(np.ones((2, 3, 3))),
            r"Sequential\[0\] Linear: expected \(N, 4\).*\(2, 3, 3\); flatten",
        ),
        (
            lambda m: nn.Sequential(nn.Tanh(), m).forward(X.T),
            r"^Sequential\[1\] Sequential\[0\] Linear: ",
        ),
        (lambda m: m.forward([X[0], X[1]]), r"np\.stack"),
        (lambda m: m.forward("text"), "real numbers"),
        (lambda m: m.forward(X.astype(complex)), "complex"),
        (lambda m: m.forward(None), "None"),
        (lambda m: m.backward(X, X), "needs a forward"),
        (lambda m: m.backward(X, m.forward(X)[:1]), r"gradOutput has shape \(1, 2\)"),
        (lambda m: m.backward(X[0], m.forward(X)), "latest forward"),
        (lambda m: m.add(nn.Tanh), "the class Tanh"),
        (lambda m: m.add(m), "itself"),
        (lambda m: m.get(3), "counted from 0"),
        (lambda m: nn.Linear(0, 2), "inputSize"),
    ],
)
def test_errors_say_where_and_what(call, message):
    model = create_network()
    with pytest.raises((ValueError, TypeError, RuntimeError, IndexError), match=message):
        call(model)
    np.testing.assert_allclose(model.forward(X), compute_expected(model, X), atol=1e-6)


def test_graphs_are_bounded_and_freed_with_the_model():
    model = create_network()
    for size in range(300, 0, -1):
        model.forward(np.ones((size, 4)))
    assert len(get_cache(model).get_graphs()) == MAX_GRAPH_COUNT
    reference = weakref.ref(get_cache(model))
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_the_printed_form():
    model = nn.Sequential(nn.SpatialConvolution(1, 2, 5, 3), nn.ConcatTable(nn.View(-1), nn.Tanh()))
    assert str(model).splitlines() == [
        "nn.Sequential {",
        "  [input -> (0) -> (1) -> output]",
        "  (0): nn.SpatialConvolution(1 -> 2, 5x3)",
        "  (1): nn.ConcatTable {",
        "    input",
        "      |`-> (0): nn.View(-1)",
        "       `-> (1): nn.Tanh",
        "       ... -> output",
        "  }",
        "}",
    ]


def test_walking_and_editing_the_tree():
    inner = create_network()
    model = nn.Sequential(inner).insert(nn.ReLU(), 0).add(nn.Sigmoid()).remove()
    assert model.listModules() == [model, model[0], inner, *inner]
    assert model.findModules("nn.Linear") == ([inner[0], inner[2]], [inner, inner])
    model.replace(lambda m: nn.ReLU() if isinstance(m, nn.Tanh) else m)
    assert len(model.findModules(nn.ReLU)[0]) == 2


def test_initialisation_is_uniform_within_the_inverse_root_of_the_fan_in():
    for layer in (nn.Linear(100, 50), nn.SpatialConvolution(4, 50, 5, 5)):
        assert 0.099 < np.abs(layer.weight).max() <= 0.1
        assert layer.reset(2).weight.std() == pytest.approx(2, rel=0.03)


def test_a_single_layer_backpropagates_each_input_argument():
    layer, first, second = nn.Linear(4, 1), X[0].copy(), X[1].copy()
    layer.forward(first), layer.forward(second)
    layer.backward(first, np.ones(1)), layer.backward(second, np.ones(1))
    np.testing.assert_allclose(layer.gradWeight[0], first + second, atol=1e-6)


def test_an_array_like_of_another_shape_is_not_broadcast_into_a_graph():
    model = nn.Tanh()
    model.forward(range(3))
    np.testing.assert_allclose(model.forward(range(2, 3)), [np.tanh(2)], rtol=1e-6, strict=False)
    assert model.forward(range(2, 3)).shape == (1,)


def test_an_empty_batch_gives_an_empty_output():
    model = nn.Sequential(
        nn.SpatialConvolutionLocal(1, 2, 3, 3, 2, 2), nn.View(-1).setNumInputDims(3)
    )
    input = np.zeros((0, 1, 3, 3))
    output = model.forward(input)
    assert (output.shape, model.backward(input, output).shape) == ((0, 8), input.shape)
    assert not model[0].gradWeight.any()


def test_repeated_calls_notice_changed_scale_target_and_attributes():
    def run_passes(model, criterion, x, target, scale):
        model.zeroGradParameters()
        output = model.forward(x)
        loss = criterion.forward(output, target)
        gradInput = model.backward(x, criterion.backward(output, target), scale)
        return np.concatenate([[loss], gradInput, model.getParameters()[1]])

    model = nn.Sequential(nn.Linear(3, 4), nn.MulConstant(2.0))
    criterion = nn.CrossEntropyCriterion()
    x = np.float32([1, -2, 3])
    probabilities = np.float32([0.5, 0, 0.25, 0.25])
    cases = [(np.int64(1), 1, 2.0), (np.int64(3), 1, 2.0), (np.int64(3), 0.5, 2.0)]
    cases += [(probabilities, 0.5, 2.0), (2, 1, 2.0), (list(probabilities), 1, 2.0), (2, 1, 3.0)]
    for target, scale, factor in cases:
        if model[1].constant_scalar != factor:
            model[1].constant_scalar = factor
        with portable():
            expected = run_passes(model.clone(), criterion.clone(), x, target, scale)
        for _ in range(2):
            actual = run_passes(model, criterion, x, target, scale)
            np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("invalid", [4, -1, 0.5, np.nan])
def test_repeated_criterion_call_rejects_an_invalid_label(shape, invalid):
    criterion = nn.ClassNLLCriterion()
    input = np.zeros((*shape, 4), np.float32)
    for _ in range(2):
        criterion.forward(input, np.ones(shape)[()])
    with pytest.raises(ValueError, match="ClassNLLCriterion: got the label"):
        criterion.forward(input, np.full(shape, invalid)[()])
