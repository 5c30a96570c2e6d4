"""AutoModule within the engine and the tools. The catalogue has the checks of every layer."""

import math
import random
import types

import numpy as np
import onnxruntime
import pytest
from catalogue.auto_modules import AutoGatedBlock, AutoMish
from graphs import count_callbacks, get_counts, get_latest_graph, get_names

import nnmod as nn
from nnmod.tools.independence import _is_elementwise
from optim.runtime import portable

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
SETTINGS = {"scale": 2.0}
OFFSETS = np.zeros(4)
GENERATOR = np.random.default_rng(0)


def create_module(function, **attributes):
    """An AutoModule whose `computeOutput(self, input)` is `function`."""
    module = type("Custom", (nn.AutoModule,), {"computeOutput": function})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def run_closure(model, inputs=X, targets=X):
    loss, gradient = nn.closure(model, nn.MSECriterion(), inputs, targets)(model.getParameters()[0])
    return loss, gradient.copy()


def compute_input_gradient(module, input):
    return module.backward(input, np.ones_like(module.forward(input)))


def test_activation_launches_as_many_kernels_as_a_builtin_one():
    counts = []
    for activation in (AutoMish(), nn.SiLU()):
        model = nn.Sequential(nn.Linear(4, 4), activation, nn.Linear(4, 4))
        run_closure(model)
        assert get_counts(model)[0] == 1 and not count_callbacks(get_latest_graph(model))
        counts.append(len(get_names(get_latest_graph(model))))
    assert counts[0] == counts[1]


def test_long_run_is_split_into_several_formulas():
    def iterate_map(self, x):
        for _ in range(400):
            x = 0.999 * x + 0.001
        return x

    with portable():
        gradient = compute_input_gradient(create_module(iterate_map).double(), X)
    np.testing.assert_allclose(gradient, 0.999**400)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda self, x: np.where(x > 0, np.log(x), 0), [0, 0, 0.25]),
        (lambda self, x: np.where(x > 0, np.sqrt(x) * x, x), [1, 1, 3]),
        (lambda self, x: np.where(x != 0, 1 / x, 0), [-1, 0, -1 / 16]),
        (lambda self, x: np.where(x > 0, np.sqrt(x)[:, None].sum(-1), 0), [0, 0, 0.25]),
        (lambda self, x: np.where(x < 1, x, np.exp(-1000 * x)), [1, 1, 0]),
    ],
)
def test_unselected_branch_contributes_no_nan(function, expected):
    gradient = compute_input_gradient(create_module(function), np.float32([-1, 0, 4]))
    np.testing.assert_allclose(gradient, expected, rtol=1e-6)


def test_selected_nan_propagates():
    module = create_module(lambda self, x: np.sqrt(x))
    assert np.isnan(compute_input_gradient(module, np.float32([-1]))).all()


def test_tied_maxima_share_the_gradient():
    module = create_module(lambda self, x: x.max(-1))
    assert compute_input_gradient(module, np.float32([2, 1, 2])).tolist() == [0.5, 0, 0.5]


@pytest.mark.parametrize("uses_closure", [False, True])
def test_changing_float_attribute_is_a_runtime_input(uses_closure):
    module = create_module(
        lambda self, x: np.where(self.slope < x, x, (1 - self.slope) * x), slope=0.0
    )
    model = nn.Sequential(module)
    trace_counts = []
    for step in range(6):
        module.slope = slope = step / 10
        expected = np.where(slope < X, X, (1 - slope) * X)
        if uses_closure:
            assert run_closure(model)[0] == pytest.approx(((expected - X) ** 2).mean(), 1e-5)
        else:
            np.testing.assert_allclose(model.forward(X), expected, rtol=1e-6)
            gradient = model.backward(X, np.ones_like(X))
            np.testing.assert_allclose(gradient, np.where(slope < X, 1, 1 - slope), rtol=1e-6)
        trace_counts.append(get_counts(model)[0])
    assert trace_counts[2] == trace_counts[-1]


def test_mode_selects_the_branch():
    module = create_module(lambda self, x: x * 2 if self.train else x * 3)
    np.testing.assert_array_equal(module.forward(X), X * 2)
    np.testing.assert_array_equal(module.evaluate().forward(X), X * 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, bool])
def test_edited_array_attribute_is_read_again(dtype):
    module = create_module(lambda self, x: x * (self.tables["a"][0] + 1))
    module.tables = {"a": [np.zeros(4, dtype)]}
    np.testing.assert_array_equal(module.forward(X), X)
    module.tables["a"][0][...] = 1
    np.testing.assert_array_equal(module.forward(X), 2 * X)


def apply_settings(x):
    return x * SETTINGS["scale"] + np.exp(OFFSETS)


def test_changed_globals_are_noticed(monkeypatch):
    model = nn.Sequential(create_module(lambda self, x: apply_settings(x)))
    monkeypatch.setitem(globals(), "OFFSETS", np.zeros(4))
    for edit in (
        lambda: None,
        lambda: monkeypatch.setitem(SETTINGS, "scale", 3.0),
        lambda: OFFSETS.fill(1),
        lambda: monkeypatch.setitem(globals(), "apply_settings", np.tanh),
    ):
        edit()
        np.testing.assert_allclose(model.forward(X), apply_settings(X), atol=1e-6)
    trace_count = get_counts(model)[0]
    model.forward(X)
    assert get_counts(model)[0] == trace_count


def test_changed_enclosing_variable_class_attribute_and_field_are_noticed():
    class Scaled(nn.AutoModule):
        factor = 1

        def computeOutput(self, input):
            return input * scale * self.factor * self.options.gain

    scale = 1
    module = Scaled()
    module.options = types.SimpleNamespace(gain=1)
    np.testing.assert_array_equal(module.forward(X), X)
    scale = 2
    np.testing.assert_array_equal(module.forward(X), 2 * X)
    Scaled.factor = 2
    np.testing.assert_array_equal(module.forward(X), 4 * X)
    module.options.gain = 2
    np.testing.assert_array_equal(module.forward(X), 8 * X)


def assign_attribute(self, x):
    self.latest = x
    return x


def assign_item(self, x):
    x[0] = 1
    return x


def draw_after_import(self, x):
    from numpy.random import rand

    return x + rand()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: np.sort(x), "np.sort is not supported"),
        (lambda self, x: np.fft.fft(x), "fft.fft is not supported"),
        (lambda self, x: np.add.outer(x, x), "np.add.outer is not supported"),
        (lambda self, x: np.sum(x, where=x > 0), "np.sum is not supported with .* 'where'"),
        (lambda self, x: np.exp(x, out=x), "np.exp cannot write"),
        (lambda self, x: x if x.sum() > 0 else -x, "cannot branch"),
        (lambda self, x: x * math.exp(x[0, 0]), "Python number"),
        (lambda self, x: np.array([x, x]), "np.stack"),
        (lambda self, x: x[x > 0], "boolean array"),
        (lambda self, x: nn.Tanh()(x), "attribute of self"),
        (lambda self, x: None, "must return an array"),
        (lambda self, x: x + np.random.rand(4), "random generator np.random"),
        (lambda self, x: x + np.random.default_rng().random(), "random generator np.random"),
        (lambda self, x: x + GENERATOR.random(), "random generator GENERATOR"),
        (lambda self, x: x + random.random(), "random generator random"),
        (draw_after_import, "random generator numpy.random"),
        (assign_attribute, "changed self.latest"),
        (assign_item, "item assignment"),
    ],
)
def test_error_names_what_cannot_be_compiled(function, message):
    with pytest.raises(TypeError, match=rf"Sequential\[0\] Custom: .*{message}"):
        nn.Sequential(create_module(function)).forward(X)


def test_parameter_that_bypasses_self_is_rejected():
    module = create_module(lambda self, x: x * module.weight, weight=np.ones(4, np.float32))
    with pytest.raises(TypeError, match="not read through self"):
        module.forward(X)


def test_module_that_is_not_replayable_may_draw_noise():
    class Noisy(nn.AutoModule):
        replayable = False

        def computeOutput(self, input):
            return input * GENERATOR.random(input.shape)

    model = nn.Sequential(Noisy())
    first, second = model.forward(X), model.forward(X)
    assert (first != second).all()
    np.testing.assert_allclose(model.backward(X, X), second, rtol=1e-6)


def test_error_names_the_child():
    module = create_module(lambda self, x: self.layers[0](x), layers=[nn.Linear(5, 2)])
    with pytest.raises(ValueError, match=r"Custom.layers\[0\] Linear: expected"):
        module.forward(X)


def test_replay_rejects_invalid_index():
    module = create_module(lambda self, x: self.weight[x], weight=X.copy())
    np.testing.assert_array_equal(module.forward(np.array([2, -3])), X[[2, -3]])
    with pytest.raises(ValueError, match="index 3 for an axis of size 3"):
        module.forward(np.array([3, 0]))


class NumpyDouble(nn.Module):
    def updateOutput(self, input):
        return 2 * np.asarray(input)

    def updateGradInput(self, input, gradOutput):
        return 2 * gradOutput


def test_children_may_be_random_nested_or_plain_numpy():
    module = create_module(
        lambda self, x: self.dropout(self.inner(self.plain(x * x))),
        dropout=nn.Dropout(0.5),
        inner=create_module(lambda self, x: -x),
        plain=NumpyDouble(),
    )
    x = np.tile(X, (8, 1))
    outputs = [module.forward(x) for _ in range(2)]
    assert (outputs[0] != outputs[1]).any()
    np.testing.assert_allclose(module.backward(x, np.ones_like(x)), 2 * outputs[1] / x, rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x - x.mean(axis=0),
        lambda self, x: x / x.max(),
        lambda self, x: x[::-1],
        lambda self, x: x[[1, 0, 2]],
        lambda self, x: x @ x.T @ x,
        lambda self, x: x.reshape(4, 3).T,
        lambda self, x: (x[:, None] - x).sum(1),
    ],
)
def test_closure_rejects_mixing_of_samples_unless_declared(function):
    with portable():
        with pytest.raises(ValueError, match="mix the 3 samples"):
            run_closure(create_module(function))
        loss, _ = run_closure(create_module(function, mixesSamples=True))
    assert loss == pytest.approx(((function(None, X) - X) ** 2).mean(), 1e-5)


def test_softmax_takes_its_class_axis_from_the_expression():
    sequences = np.stack([X, -X])
    for function, axis in [
        (lambda self, x: np.tanh(x @ self.weight), 2),
        (lambda self, x: (self.linear(x) + x).mT, 1),
    ]:
        module = create_module(function, weight=X.T.copy(), linear=nn.Linear(4, 4))
        with portable():
            output = nn.Sequential(module, nn.SoftMax()).forward(sequences)
        np.testing.assert_allclose(output.sum(axis), 1, rtol=1e-5)


def test_per_sample_gradients_average_to_the_closure_gradient():
    model = nn.Sequential(AutoGatedBlock(4)).double()
    rows = nn.perSampleGradients(model, nn.MSECriterion(), X, X)
    np.testing.assert_allclose(rows.mean(0), run_closure(model)[1], atol=1e-12)
    np.testing.assert_allclose(rows[1], run_closure(model, X[1:2], X[1:2])[1], atol=1e-12)


@pytest.mark.parametrize(
    ("function", "is_batched"),
    [
        (lambda self, x: np.tanh(self.weight * x), True),
        (lambda self, x: self.weight * x / x.shape[0], False),
        (lambda self, x: self.weight * x / x.sum(0), False),
    ],
)
def test_per_sample_gradients_match_the_loop(function, is_batched):
    module = create_module(function, weight=np.linspace(1, 2, 4))
    model = nn.Sequential(nn.Linear(4, 4), module).double()
    criterion = nn.MSECriterion()
    with portable():
        rows = nn.perSampleGradients(model, criterion, X, X)
        for row, x in zip(rows, X, strict=True):
            model.zeroGradParameters()
            model.backward(x, criterion.backward(model.forward(x), x))
            np.testing.assert_allclose(row, model.getParameters()[1], atol=1e-12)
        assert _is_elementwise(module, X.astype(float)) == is_batched


def test_appending_to_a_log_causes_no_new_trace():
    shapes = []
    module = create_module(lambda self, x: shapes.append(x.shape) or 2 * x)
    for _ in range(3):
        module.forward(X)
    assert shapes == [X.shape]


def test_hessian_product_matches_differences_of_gradients():
    model = nn.Sequential(AutoGatedBlock(4), AutoMish()).double()
    feval = nn.closure(model, nn.MSECriterion(), X, X)
    x = model.getParameters()[0].copy()
    direction = np.cos(np.arange(x.size))
    expected = (feval(x + 1e-6 * direction)[1].copy() - feval(x - 1e-6 * direction)[1]) / 2e-6
    np.testing.assert_allclose(feval.hessianProduct(x, direction), expected, rtol=1e-5, atol=1e-6)


def test_frozen_child_gets_no_gradient_through_its_parameter():
    module = create_module(
        lambda self, x: self.linear(x) @ self.linear.weight + self.bias,
        linear=nn.Linear(4, 4),
        bias=np.zeros(4, np.float32),
    )
    expected = run_closure(module)[1]
    assert expected.all()
    nn.freeze(module.linear)
    np.testing.assert_allclose(run_closure(module)[1], [*expected[:4], *[0] * 20], rtol=1e-6)


def test_saved_module_computes_the_same(tmp_path):
    module = AutoGatedBlock(4)
    expected = module.forward(X)
    nn.save(tmp_path / "block.h5", module)
    np.testing.assert_array_equal(nn.load(tmp_path / "block.h5").forward(X), expected)


def test_summary_counts_children_and_matrix_products():
    module = create_module(
        lambda self, x: self.linear(x) @ self.weight, linear=nn.Linear(4, 4), weight=X.T.copy()
    )
    rows = nn.summary(module, (5, 4)).rows
    assert [(row.parameters, row.flops) for row in rows] == [(12, 2 * 60), (20, 2 * 80)]


def test_export_handles_constants_that_grow_with_the_batch(tmp_path):
    def select_maximum(self, x):
        padded = np.concatenate([np.zeros((len(x), 2)), x], axis=-1)
        return padded + x[np.arange(len(x)), x.argmax(-1)][:, None]

    with portable():
        nn.exportONNX(create_module(select_maximum), tmp_path / "model.onnx", (1, 4))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {session.get_inputs()[0].name: X})
    np.testing.assert_allclose(actual, select_maximum(None, X), rtol=1e-6)


def test_export_rejects_noise(tmp_path):
    module = create_module(lambda self, x: x + GENERATOR.random())
    with pytest.raises(ValueError, match="random generator GENERATOR"):
        nn.exportONNX(module, tmp_path / "model.onnx", (1, 4), dynamicBatch=False)


def test_export_rejects_arithmetic_on_the_batch_size(tmp_path):
    module = create_module(lambda self, x: x / len(x))
    with pytest.raises(ValueError, match="depends on the batch size"):
        nn.exportONNX(module, tmp_path / "model.onnx", (1, 4))
