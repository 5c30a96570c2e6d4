"""NaN, Profile and PrintSize."""

import re

import numpy as np
import pytest

import nnmod as nn

X = np.random.default_rng(0).normal(size=(2, 3))


def test_nan_error_names_layer_and_array():
    model = nn.Sequential(nn.Tanh(), nn.NaN(nn.Linear(3, 3), 7))
    model.forward(X)
    with pytest.raises(FloatingPointError, match=r"Sequential\[1\] .*gradOutput of nn.NaN\(7\)"):
        model.backward(X, X * np.nan)
    with pytest.raises(FloatingPointError, match="the output"):
        model.forward(X * np.nan)


def test_profile_and_print_size_print_on_repeated_calls(capsys):
    model = nn.Sequential(nn.PrintSize("here"), nn.Profile(nn.Tanh(), 2, "activation"))
    for _ in range(4):
        model.backward(X, model.forward(X))
    printed = capsys.readouterr().out
    assert printed.count("here:input (2, 3)") == printed.count("here:gradOutput (2, 3)") == 4
    assert (
        re.findall(r"activation took [\d.]+ ms per (\w+)", printed) == ["forward", "backward"] * 2
    )
