"""The errors of table layers and containers."""

import numpy as np
import pytest

import nnmod as nn

X = np.random.default_rng(0).normal(size=(2, 3))


@pytest.mark.parametrize(
    ("module", "input", "message"),
    [
        (nn.JoinTable(0), [X, X.T], "cannot join shapes"),
        (nn.JoinTable(2), [X, X], "no axis 2"),
        (nn.JoinTable(0), X, "expected a list"),
        (nn.SplitTable(0), [X], "np.stack"),
        (nn.SelectTable(2), [X, X], "a list of 2, counted from 0, has no entry 2"),
        (nn.NarrowTable(-1, 2), [X, X], "has no 2 entries"),
        (nn.ZipTable(), [[X, X], [X]], "list of 2"),
        (nn.CMulTable(), [X, X.T], "the same shape"),
        (nn.CSubTable(), [X, X, X], "list of 2"),
        (nn.MixtureTable(), [X, [X, X]], "does not fit"),
        (nn.DotProduct(), [X[None], X[None]], r"\(N, D\)"),
        (nn.MM(), [X, X], "cannot multiply"),
        (nn.MM(), [np.ones((2, 1, 3, 3)), np.ones((3, 2, 3, 3))], "do not broadcast"),
        (nn.MV(), [X, X[:, 0]], r"expected \(3,\)"),
        (nn.Concat(0), X, "add a module"),
        (nn.Parallel(1, 0, nn.Tanh()), X, "one per module"),
        (nn.ParallelTable(nn.Tanh()), [X, X], "list of 1"),
        (nn.MapTable(nn.Linear(3, 1)), [X, X.T], r"\[1\] Linear"),
        (nn.Bottle(nn.Select(1, 0)), X[None], "nOutputDim"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_error_names_layer_and_invalid_input(module, input, message):
    with pytest.raises((TypeError, ValueError), match=f"^{type(module).__name__}.*{message}"):
        module.forward(input)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Concat(nn.Tanh()),
        lambda: nn.NarrowTable(0, 0),
        lambda: nn.PairwiseDistance(0),
        lambda: nn.MapTable(nn.Tanh()).add(nn.Tanh()),
        lambda: nn.Decorator(nn.Tanh()).add(nn.Tanh()),
        lambda: nn.DontCast(nn.Tanh(), moduleType=int),
        lambda: nn.CriterionTable(nn.Tanh()),
    ],
)
def test_constructor_rejects_invalid_argument(build):
    with pytest.raises((TypeError, ValueError)):
        build()
