"""Curvature products, against differences of the gradient and against explicit matrices."""

import numpy as np
import pytest
from catalogue import Entry, entries
from criterions.cases import CASES
from graphs import get_counts

import nnmod as nn
from nnmod import kernels
from nnmod.core.axes import run_with_axis_roles
from nnmod.core.container import Container
from nnmod.core.criterion import KernelCriterion
from nnmod.trees import iter_leaves, map_arrays

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 5, 3))
LABELS = np.array([0, 2, 1, 1, 0])


def compute_difference(feval, x, direction, step=1e-6):
    """The central difference of the gradient, with the same noise on both sides."""
    gradients = []
    for sign in (1, -1):
        nn.manualSeed(1)
        gradients.append(feval(x + sign * step * direction)[1].copy())
    return (gradients[0] - gradients[1]) / (2 * step)


def assert_hessian_product(feval, model):
    x = model.getParameters()[0].copy()
    directions = np.random.default_rng(1).normal(size=(2, x.size))
    expected = [compute_difference(feval, x, direction) for direction in directions]
    nn.manualSeed(1)
    feval(x)
    for direction, difference in zip(directions, expected, strict=True):
        tolerance = 2e-6 * max(abs(difference).max(initial=0), 1)
        np.testing.assert_allclose(
            feval.hessianProduct(x, direction), difference, atol=tolerance, rtol=0
        )


class Learned(Container):
    """Runs `module` on `input` times one gain per element, as a batch of one sample.

    The gains make the input vary with the parameters, so that every second derivative counts.
    """

    replayable = True
    _replay_verdict = True

    def __init__(self, module, input):
        # Integral values may be indices or lengths.
        self.is_scaled = [(leaf % 1).any() for leaf in iter_leaves(input)]
        pairs = zip(iter_leaves(input), self.is_scaled, strict=True)
        gains = [nn.CMul(*(leaf.shape or (1,))) for leaf, is_scaled in pairs if is_scaled]
        for gain in gains:
            gain.weight[...] = 1
        super().__init__(module, *gains)

    def updateOutput(self, input):
        return run_with_axis_roles(None, (), self.run_unbatched, input)

    def run_unbatched(self, input):
        calls, flags = [], iter(self.is_scaled)

        def scale_leaf(leaf):
            if not next(flags):
                return leaf[0, ...]
            calls.append(self.run(len(calls) + 1, leaf[0, ...] if leaf.ndim > 1 else leaf))
            return kernels.reshape(calls[-1].output, leaf.shape[1:])

        call = self.run(0, map_arrays(scale_leaf, input))
        self._saved = call, calls
        return map_arrays(lambda y: y[None], call.output)

    def backpropagate(self, input, gradOutput, scale, needed):
        call, calls = self._saved
        gradInput = call.backward(map_arrays(lambda g: g[0, ...], gradOutput), scale, bool(calls))
        pairs = zip(iter_leaves(gradInput), self.is_scaled, strict=False)
        for gain, gradient in zip(calls, (g for g, is_scaled in pairs if is_scaled), strict=True):
            gain.backward(kernels.reshape(gradient, gain.output.shape), scale, False)


_sine = kernels.formula(lambda y: np.sin(y + 1))
_cosine = kernels.formula(lambda y: np.cos(y + 1))


class SumOfSines(KernelCriterion):
    takes = "either"
    replayable = True

    def checkedTarget(self, input, target):
        return None

    def loss(self, input, target):
        return kernels.add(*(_sine.sum(y).reshape(()) for y in iter_leaves(input)))

    def gradient(self, input, target):
        return map_arrays(_cosine, input)


SumOfSines._needs_verification = False


def has_builtin_parts(component):
    return all(part._builtin for part in component._collect_descendants())


# OneHot has no float input, and a lone unpooling uses a NumPy pooling of the catalogue.
EXCLUDED_CLASSES = nn.OneHot, nn.SpatialMaxUnpooling, nn.VolumetricMaxUnpooling
ENTRIES = [
    *(entry for entry in entries() if not isinstance(entry.build(), EXCLUDED_CLASSES)),
    Entry(lambda: nn.LookupTable(4, 3, maxNorm=1.0).evaluate(), lambda _: np.array([0, 3, 3, 1])),
]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: type(entry.build()).__name__)
def test_each_module_matches_differences_of_its_gradient(entry):
    nn.manualSeed(0)
    input = entry.draw(0)
    model = Learned(entry.build(), input).double()
    feval = nn.closure(model, SumOfSines(False), map_arrays(lambda x: np.asarray(x)[None], input))
    assert_hessian_product(feval, model)


@pytest.mark.parametrize("case", CASES, ids=lambda case: type(case.build()).__name__)
def test_each_criterion_matches_differences_of_its_gradient(case):
    input, target = case.draw(0)

    def create_gain(array):
        gain = nn.CMul(1, *array.shape[1:]) if array.ndim > 1 else nn.Mul()
        gain.weight[...] = 1
        return gain

    model = (
        nn.ParallelTable(*map(create_gain, input))
        if isinstance(input, list)
        else create_gain(input)
    )
    nn.manualSeed(0)
    feval = nn.closure(model.double(), case.build().double(), input, target)
    if has_builtin_parts(feval.criterion):
        assert_hessian_product(feval, model)
    else:
        with pytest.raises(TypeError, match="computes in plain NumPy"):
            assert_hessian_product(feval, model)


def create_network(*last):
    nn.manualSeed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3), *last).double()


def compute_jacobian(model, x):
    """Of the first three layers' output, as (N, C, parameters), by central differences."""
    parameters = model.getParameters()[0]
    columns = []
    for step in 1e-6 * np.eye(len(x)):
        outputs = []
        for sign in (1, -1):
            parameters[:] = x + sign * step
            model.forward(X)
            outputs.append(model[2].output.copy())
        columns.append((outputs[0] - outputs[1]) / 2e-6)
    return np.stack(columns, -1)


def test_the_jacobian_products_and_gauss_newton_for_least_squares():
    model = create_network()
    x = model.getParameters()[0].copy()
    jacobian, v = compute_jacobian(model, x), RANDOM.normal(size=x.size)
    feval = nn.closure(model, nn.MSECriterion(), X, Y)
    np.testing.assert_allclose(feval.outputJacobianProduct(x, v), jacobian @ v, atol=1e-8)
    transposed = np.einsum("ncp,nc->p", jacobian, Y)
    np.testing.assert_allclose(feval.outputGradientProduct(x, Y), transposed, atol=1e-8)
    expected = 2 / Y.size * np.einsum("ncp,nc->p", jacobian, jacobian @ v)
    np.testing.assert_allclose(feval.gaussNewtonProduct(x, v), expected, atol=1e-8)


@pytest.mark.parametrize("has_log_softmax", [False, True])
def test_gauss_newton_for_a_classifier_is_the_fisher_matrix(has_log_softmax):
    model = create_network(*[nn.LogSoftMax()] * has_log_softmax)
    criterion = nn.ClassNLLCriterion() if has_log_softmax else nn.CrossEntropyCriterion()
    x = model.getParameters()[0].copy()
    jacobian, v = compute_jacobian(model, x), RANDOM.normal(size=x.size)
    actual = nn.closure(model, criterion, X, LABELS).gaussNewtonProduct(x, v)
    model.forward(X)
    probabilities = np.exp(model[2].output) / np.exp(model[2].output).sum(1, keepdims=True)
    change = jacobian @ v
    weighted = probabilities * (change - (probabilities * change).sum(1, keepdims=True))
    np.testing.assert_allclose(actual, np.einsum("ncp,nc->p", jacobian, weighted) / 5, atol=1e-8)


def test_products_use_the_latest_noise_and_have_no_side_effects():
    model = create_network(nn.BatchNormalization(3), nn.Dropout())
    feval = nn.closure(model, nn.MSECriterion(), X, Y)
    assert_hessian_product(feval, model)
    parameters, gradient = model.getParameters()
    before = [gradient.copy(), model[3].running_mean.copy(), nn.getRNGState()["kernels"]]
    feval.gaussNewtonProduct(0.5 * parameters, parameters)
    after = [gradient, model[3].running_mean, nn.getRNGState()["kernels"]]
    np.testing.assert_equal(after, before)


def test_a_new_point_or_an_edited_batch_is_noticed_without_a_new_trace():
    model, inputs = create_network(), X.copy()
    feval = nn.closure(model, nn.MSECriterion(), inputs, Y)
    x = model.getParameters()[0].copy()
    for scale in (1, 2):
        for shift in (0, 1):
            inputs[...] = X + shift
            actual = feval.hessianProduct(scale * x, x)
            np.testing.assert_allclose(actual, compute_difference(feval, scale * x, x), atol=1e-7)
    assert get_counts(model)[0] == 2


def test_frozen_parameters_have_zero_rows_and_columns():
    model = create_network()
    x = model.getParameters()[0].copy()
    feval, is_trainable = nn.closure(model, nn.MSECriterion(), X, Y), np.arange(x.size) >= 12
    expected = feval.hessianProduct(x, x * is_trainable) * is_trainable
    nn.freeze(model, model[0], "weight")
    np.testing.assert_allclose(feval.hessianProduct(x, x), expected, atol=1e-12)


def test_a_numpy_module_is_named_and_a_wrong_vector_is_rejected():
    class Negate(nn.Module):
        def updateOutput(self, input):
            return -input

    model = create_network(Negate())
    x = model.getParameters()[0]
    feval = nn.closure(model, nn.MSECriterion(), X, Y)
    with pytest.raises(TypeError, match=r"Negate computes in plain NumPy.*AutoModule"):
        feval.hessianProduct(x, x)
    with pytest.raises(ValueError, match=r"31 parameters, got v of shape \(3,\)"):
        feval.hessianProduct(x, np.ones(3))
