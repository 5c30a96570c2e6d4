"""Validation of the options of fit."""

import dataclasses

import numpy as np
import pytest

import nnmod as nn
from nnmod.train.options import FitOptions, Options

NLL = nn.ClassNLLCriterion


def get_weights(model):
    return model.getParameters()[0]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"learningrate": 1}, "Did you mean 'learningRate'"),
        ({"cudnn": True}, "setPrecision"),
        ({"parameterServer": {}}, "mpiexec"),
        ({"batchSize": 0}, "batchSize must be"),
        ({"learningRate": [0.1, -1]}, "learningRate must be"),
        ({"solver": "adm"}, "Did you mean 'adam'"),
        ({"solver": "adam", "momentum": 0.5}, "momentum is for"),
        ({"solver": "adam", "solverOpts": {"beta": 1}}, "unknown option 'beta'"),
        ({"solverOpts": {"weightDecay": 1}}, "use weightDecay="),
        ({"keepLast": 2}, "needs an expDir"),
        ({"monitor": "top1"}, "Did you mean 'top1err'"),
        ({"errorFunction": "multi"}, "unknown errorFunction"),
        ({"errorLabels": ["one"]}, "gives 2 metrics"),
        ({"backPropDepth": 1}, "nothing to learn"),
        ({"val": (np.zeros((0, 4)), np.zeros(0))}, "no samples"),
        ({"val": (np.zeros((3, 4)), np.zeros(2))}, "numbers of samples differ"),
        ({"val": (np.zeros((3, 5)), np.zeros(3))}, "Linear: expected"),
    ],
)
def test_invalid_input_fails_before_the_first_step(fit, samples, build_network, options, message):
    model = build_network()
    before = get_weights(model).copy()
    with pytest.raises((TypeError, ValueError), match=message):
        fit(model, NLL(), samples, **options)
    np.testing.assert_array_equal(get_weights(model), before)


def test_callback_with_the_wrong_signature_is_rejected(fit, samples, build_network):
    with pytest.raises(TypeError, match=r"must take \(model, params, state\), not \(epoch\)"):
        fit(build_network(), NLL(), samples, postEpochFn=lambda epoch: None)


def test_declared_keywords_match_the_validated_options():
    assert FitOptions.__optional_keys__ == {field.name for field in dataclasses.fields(Options)}
