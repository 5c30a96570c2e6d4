"""Second-order methods and linear operators on models."""

import numpy as np
import pytest
from scipy.sparse.linalg import eigsh

import nnmod as nn
import optim

GENERATOR = np.random.default_rng(0)
INPUTS = GENERATOR.normal(size=(23, 4))
TARGETS = GENERATOR.normal(size=(23, 3))
LABELS = TARGETS.argmax(axis=1)


class SquaredError(nn.Criterion):
    def updateOutput(self, input, target):
        return ((input - target) ** 2 * [1, 0, 5]).sum()

    def updateGradInput(self, input, target):
        return 2 * (input - target) * [1, 0, 5]


def create_network(*middle):
    nn.manualSeed(0)
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, 3)).reset().double()


def estimate_hessian(feval, x):
    """By central differences of the gradient, with the same dropout masks throughout."""
    origin = x.copy()
    rng_state = nn.getRNGState()
    rows = []
    for step in np.r_[1e-6 * np.eye(x.size), -1e-6 * np.eye(x.size)]:
        nn.setRNGState(rng_state)
        rows.append(feval(origin + step)[1].copy())
    x[:] = origin
    nn.setRNGState(rng_state)
    return np.subtract(*np.split(np.array(rows), 2)) / 2e-6


def create_two_outputs():
    heads = nn.ConcatTable(nn.Identity(), nn.Linear(3, 1))
    criterion = nn.ParallelCriterion().add(nn.MSECriterion(), 2).add(nn.MSECriterion(False), 0.5)
    return create_network().add(heads).double(), criterion, [TARGETS, TARGETS[:, :1]]


@pytest.mark.parametrize(
    "create_case",
    [
        lambda: (create_network(), nn.MSECriterion(), TARGETS),
        lambda: (create_network(nn.Dropout()), nn.MSECriterion(), TARGETS),
        lambda: (create_network(nn.BatchNormalization(5)), nn.MSECriterion(), TARGETS),
        lambda: (create_network(), nn.CrossEntropyCriterion(), LABELS),
        create_two_outputs,
    ],
)
def test_dense_matrix_matches_the_products(create_case, monkeypatch):
    monkeypatch.setattr("nnmod.tools.gauss_newton.MAX_JACOBIAN_SIZE", 500)
    model, criterion, targets = create_case()
    x = model.getParameters()[0]
    feval = nn.closure(model, criterion, INPUTS, targets)
    feval(x)
    expected = np.array([feval.gaussNewtonProduct(x, unit) for unit in np.eye(x.size)])
    np.testing.assert_allclose(feval.gaussNewtonMatrix(x), expected, atol=1e-12)
    indices = np.array([1, 7, 30])
    actual = feval.gaussNewtonMatrix(x, indices)
    np.testing.assert_allclose(actual, expected[np.ix_(indices, indices)], atol=1e-12)


@pytest.mark.parametrize(
    ("criterion", "targets"),
    [
        (nn.AbsCriterion(), TARGETS),
        (nn.SmoothL1Criterion(), TARGETS),
        (nn.ClassNLLCriterion(), LABELS),
        (nn.CrossEntropyCriterion(), LABELS),
        (nn.BCECriterion(), TARGETS > 0),
        (nn.MultiCriterion().add(nn.MSECriterion()).add(nn.AbsCriterion()), TARGETS),
    ],
)
def test_levenberg_marquardt_rejects_other_criterions(criterion, targets):
    model = create_network().add(nn.Sigmoid())
    feval = nn.closure(model, criterion, INPUTS, targets)
    with pytest.raises(ValueError, match=f"{type(criterion).__name__} is not a least-squares"):
        optim.levenbergMarquardt(feval, model.getParameters()[0])


@pytest.mark.parametrize(
    ("method", "config"),
    [
        (optim.levenbergMarquardt, {}),
        (optim.levenbergMarquardt, {"maxDenseSize": 0}),
        (optim.newtonCG, {}),
        (optim.newtonCG, {"curvature": "gaussNewton"}),
    ],
)
def test_training_the_last_layer_solves_its_linear_regression(method, config):
    model = create_network()
    nn.freeze(model, model[0])
    features = np.c_[np.tanh(model[0].forward(INPUTS)), np.ones(23)]
    method(nn.closure(model, nn.MSECriterion(), INPUTS, TARGETS), model.getParameters()[0], config)
    expected = np.linalg.lstsq(features, TARGETS)[0].T
    np.testing.assert_allclose(np.c_[model[2].weight, model[2].bias], expected, atol=1e-6)


def test_levenberg_marquardt_takes_a_user_s_squared_error():
    model = nn.Linear(4, 3, bias=False).double()
    initial = model.weight.copy()
    feval = nn.closure(model, SquaredError(), INPUTS, TARGETS)
    optim.levenbergMarquardt(feval, model.getParameters()[0])
    expected = np.linalg.lstsq(INPUTS, TARGETS)[0].T
    expected[1] = initial[1]  # its error has the weight 0
    np.testing.assert_allclose(model.weight, expected, atol=1e-7)


def test_secant_matches_the_change_of_the_outputs():
    model, criterion, targets = create_two_outputs()
    x = model.getParameters()[0]
    origin = x.copy()
    step = 1e-3 * np.cos(np.arange(x.size))
    feval = nn.closure(model, criterion, INPUTS, targets)
    actual = feval.gaussNewtonSecant(x, step)
    np.testing.assert_array_equal(x, origin)
    before = model.forward(INPUTS)
    x += step
    after = model.forward(INPUTS)
    weighted = [(after[0] - before[0]) * 4 / 69, (after[1] - before[1]) / 23]
    np.testing.assert_allclose(actual, feval.outputGradientProduct(origin, weighted), atol=1e-8)


def test_levenberg_marquardt_fits_a_smooth_function():
    nn.manualSeed(0)
    model = nn.Sequential(nn.Linear(1, 15), nn.Tanh(), nn.Linear(15, 1)).double()
    inputs = np.linspace(-2, 2, 50)[:, None]
    feval = nn.closure(model, nn.MSECriterion(), inputs, np.sin(2 * inputs))
    assert optim.levenbergMarquardt(feval, model.getParameters()[0])[1][-1] < 1e-9


def test_scipy_falls_back_to_differences_for_a_numpy_module():
    class Double(nn.Module):
        def updateOutput(self, input):
            return 2 * input

        def updateGradInput(self, input, gradOutput):
            return 2 * gradOutput

    model = nn.Sequential(nn.Linear(4, 3, bias=False), Double()).double()
    feval = nn.closure(model, nn.MSECriterion(), INPUTS, TARGETS)
    optim.scipy(feval, model.getParameters()[0], {"method": "Newton-CG", "tol": 1e-9})
    np.testing.assert_allclose(
        2 * model[0].weight.T, np.linalg.lstsq(INPUTS, TARGETS)[0], atol=1e-6
    )


@pytest.mark.parametrize("solver", ["newtonCG", "levenbergMarquardt"])
@pytest.mark.parametrize("sub_batch_count", [1, 3])
def test_fit_reaches_the_ridge_solution(fit, solver, sub_batch_count):
    model = nn.Linear(4, 3).double()
    bias = nn.freeze(model, parameters="bias").bias.copy()
    options = {"learningRate": None, "weightDecay": 0.3, "batchSize": 23, "numEpochs": 1}
    data = INPUTS, TARGETS
    fit(model, nn.MSECriterion(), data, solver=solver, numSubBatches=sub_batch_count, **options)
    system = 2 * INPUTS.T @ INPUTS / 69 + 0.3 * np.eye(4)
    expected = np.linalg.solve(system, 2 * INPUTS.T @ (TARGETS - bias) / 69)
    np.testing.assert_allclose(model.weight.T, expected, atol=1e-7)
    np.testing.assert_array_equal(model.bias, bias)


@pytest.mark.parametrize("sub_batch_count", [1, 3])
def test_products_in_fit_are_derivatives_of_its_gradient(fit, sub_batch_count):
    model = create_network(nn.BatchNormalization(5), nn.Dropout())
    errors = []

    def compare_product(feval, x, config, state):
        vector = np.linspace(-1, 1, x.size)
        expected = estimate_hessian(feval, x) @ vector
        feval(x)
        mean = model[1].running_mean.copy()
        errors.extend(abs(feval.hessianProduct(x, vector) - expected).max() for _ in range(2))
        np.testing.assert_array_equal(model[1].running_mean, mean)

    options = {"numSubBatches": sub_batch_count, "batchSize": 23, "numEpochs": 1}
    fit(
        model,
        nn.CrossEntropyCriterion([1, 5, 2]),
        (INPUTS, LABELS),
        solver=compare_product,
        **options,
    )
    assert len(errors) == 2 and max(errors) < 1e-6


@pytest.mark.parametrize("solver", ["muon", "lion"])
def test_fit_takes_the_steps_of_the_method(fit, solver):
    expected = create_network()
    feval = nn.closure(expected, nn.MSECriterion(), INPUTS, TARGETS)
    config = {"learningRate": 0.01, "weightDecay": 0.1}
    state = {}
    for _ in range(3):
        getattr(optim, solver)(feval, expected.getParameters()[0], config, state)
    model = create_network()
    data = INPUTS, TARGETS
    fit(model, nn.MSECriterion(), data, solver=solver, batchSize=23, numEpochs=3, **config)
    np.testing.assert_allclose(model.getParameters()[0], expected.getParameters()[0], atol=1e-10)


@pytest.mark.parametrize("weights", [None, [1, 5, 2]])
@pytest.mark.parametrize("batch_size", [11, 256])
def test_hessian_operator_is_independent_of_the_batch_size(weights, batch_size):
    model = create_network()
    criterion = nn.CrossEntropyCriterion(weights)
    hessian = estimate_hessian(
        nn.closure(model, criterion, INPUTS, LABELS), model.getParameters()[0]
    )
    operator = nn.hessianOperator(model, criterion, (INPUTS, LABELS), batch_size)
    model.getParameters()[0].fill(0)  # the operator has its own copy
    actual = eigsh(operator, k=3, which="LA", return_eigenvectors=False)
    np.testing.assert_allclose(np.sort(actual), np.linalg.eigvalsh(hessian)[-3:], rtol=1e-6)


def test_gauss_newton_operator_keeps_each_batch_s_dropout_mask():
    operator = nn.gaussNewtonOperator(
        create_network(nn.Dropout()), nn.MSECriterion(), (INPUTS, TARGETS), batchSize=8
    )
    matrix = operator @ np.eye(operator.shape[0])
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-12)
    np.testing.assert_allclose(matrix[-3:, -3:], np.eye(3) * 2 / 3, atol=1e-12)  # the last bias
    assert np.linalg.eigvalsh(matrix)[0] > -1e-12
