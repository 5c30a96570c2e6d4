"""Every method, and ConfusionMatrix, against results recorded from Torch7."""

import numpy as np
import pytest
from torch7_cases import TRAJECTORY_TOLERANCE, assert_close, copy_as_dtype, load_cases

import optim

CASES = load_cases("optim.h5")
RUNS = [
    (name, dtype)
    for name, case in CASES.items()
    for dtype, (calls, _) in case.get("reproducible", {}).items()
    if calls
]


def create_feval(problem):
    def feval(x):
        if problem["kind"] == "rosenbrock":
            head, tail = x[:-1], x[1:]
            valley = tail - head * head
            gradient = np.pad(2 * (head - 1) - 400 * head * valley, (0, 1))
            gradient += np.pad(200 * valley, (1, 0))
            return float(np.sum(100 * valley * valley + (head - 1) ** 2)), gradient
        errors = problem["A"] @ x - problem["b"]
        if problem["kind"] == "least_squares":
            return 0.5 * float(errors @ errors), errors @ problem["A"]
        costs = np.hypot(1, errors)
        return float(costs.sum()), (errors / costs) @ problem["A"]

    return feval


def solve_lasso(feval, x, strength, config):
    solution, history = optim.FistaLS(
        lambda at, mode=None: feval(at),
        lambda at: strength * np.abs(at).sum(),
        lambda at, L: at - np.clip(at, -strength / L, strength / L),
        x,
        config,
    )
    return solution, [record["F"] for record in history]


@pytest.mark.parametrize(("name", "dtype"), RUNS)
def test_trajectory_matches_torch7(name, dtype):
    case = CASES[name]
    problem, config = (
        copy_as_dtype(case["problem"], dtype),
        copy_as_dtype(case.get("config", {}), dtype),
    )
    if "lineSearch" in config:
        config["lineSearch"] = optim.lswolfe
    x = problem["x0"]
    feval = create_feval(problem)
    tolerance = TRAJECTORY_TOLERANCE[dtype]
    state = {} if case["separateState"] else None
    calls, calls_with_all_losses = case["reproducible"][dtype]
    remaining = case["fs"]
    for call, length in enumerate(case["fsLengths"][:calls]):
        if case["method"] == "FistaLS":
            result = solve_lasso(feval, x, problem["l1"], config)
        else:
            result = getattr(optim, case["method"])(feval, x, config, state)
        assert result[0] is x
        assert_close(x, case["x"][call], tolerance, dtype)
        losses, remaining = remaining[:length], remaining[length:]
        assert_close(result[1][0], losses[0], tolerance)
        if call < calls_with_all_losses:
            assert_close(np.array(result[1]), losses, tolerance)
        if "average" in case:
            assert_close(result[2], case["average"][call], tolerance, dtype)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("ConfusionMatrix")])
def test_confusion_matrix_matches_torch7(name):
    case = CASES[name]
    confusion = optim.ConfusionMatrix(case["classes"])
    if case["call"] == "batchAdd":
        confusion.batchAdd(case["predictions"], case["targets"])
    else:
        for prediction, target in zip(case["predictions"], case["targets"], strict=True):
            confusion.add(prediction, target)
    confusion.updateValids()
    np.testing.assert_array_equal(confusion.mat, case["mat"])
    for metric in ("totalValid", "averageValid", "averageUnionValid"):
        assert getattr(confusion, metric) == pytest.approx(case[metric], abs=1e-6)
