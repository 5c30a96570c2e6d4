import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnmod as nn

SCORES = np.array([[0.5, -1.0, 2.0], [0.25, 1.5, -0.5]])


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.MSECriterion(np.ones(3)),
        lambda: nn.MultiMarginCriterion(3),
        lambda: nn.MarginCriterion("1"),
        lambda: nn.BCECriterion(np.ones((2, 2))),
        lambda: nn.ClassSimplexCriterion(1),
        lambda: nn.MultiCriterion().add(nn.MSECriterion),
        lambda: nn.ModuleCriterion(nn.Tanh(), nn.MSECriterion()),
        lambda: nn.SequencerCriterion(nn.MSECriterion(), paddingValue="nan"),
        lambda: nn.BCECriterion(np.ones(2)).forward(SCORES * 0, SCORES * 0),
        lambda: nn.ClassNLLCriterion().forward(np.ones((2, 3, 4)), np.ones((2, 3))),
        lambda: nn.CrossEntropyCriterion().forward(np.ones((2, 3, 4)), np.ones((2, 4))),
        lambda: nn.CrossEntropyCriterion(labelSmoothing=2),
        lambda: nn.BCEWithLogitsCriterion(posWeight=-1),
        lambda: nn.ParallelCriterion().add(nn.MSECriterion()).forward([SCORES], SCORES),
    ],
)
def test_error_for_invalid_argument_names_criterion(build):
    with pytest.raises((TypeError, ValueError), match=r"^\w+Criterion"):
        build()


@pytest.mark.parametrize("build", [nn.MSECriterion, lambda: nn.MultiCriterion().add(nn.L1Cost())])
def test_instance_overrides_are_called(build):
    criterion = build()
    model = nn.Add(3).double()
    target = np.ones((2, 3))
    parameters = model.getParameters()[0]
    parameters[:] = 0
    feval = nn.closure(model, criterion, SCORES, target)
    # These calls cache traced graphs, which the new methods must invalidate.
    criterion(SCORES, target)
    feval(parameters)
    criterion.updateOutput = lambda x, t: ((x - t) ** 4).sum()
    criterion.updateGradInput = lambda x, t: 4 * (x - t) ** 3
    assert_allclose(criterion.forward(SCORES, target), ((SCORES - 1) ** 4).sum())
    assert_allclose(criterion.backward(SCORES, target), 4 * (SCORES - 1) ** 3)
    loss, gradient = feval(parameters)
    assert_allclose(loss, ((SCORES - 1) ** 4).sum() / 2)
    assert_allclose(gradient, (4 * (SCORES - 1) ** 3).mean(axis=0))


def test_instance_override_may_call_original_method():
    criterion = nn.MSECriterion()
    original = criterion.updateOutput
    criterion.updateOutput = lambda x, t: 1 + original(x, t)
    loss, gradient = criterion(SCORES, np.zeros((2, 3)))
    assert_allclose(loss, 1 + (SCORES**2).mean())
    assert_allclose(gradient, SCORES / 3)


def test_user_defined_forward_is_inherited():
    class Doubled(nn.MSECriterion):
        def forward(self, input, target):
            return 2 * super().forward(input, target)

    class Subclass(Doubled):
        pass

    assert_allclose(Subclass().forward(SCORES, np.zeros((2, 3))), 2 * (SCORES**2).mean())
